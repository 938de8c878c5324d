"""Accepting and dismissing cards, and undoing either. Each action stays in the chart's activity log."""

from dataclasses import dataclass, field
from datetime import datetime
from threading import Lock
from typing import Literal
from uuid import uuid4

from cds_service.demo.ehr import cds_client, fhir
from cds_service.demo.ehr.accounts import AccessContext, EhrUser
from cds_service.demo.ehr.cds_client import HookResult, Json
from cds_service.demo.ehr.records import Resource
from cds_service.demo.ehr.state import DemoEhr
from cds_service.errors import ServiceError


@dataclass(kw_only=True)
class CardAction:
    patient: str
    user: EhrUser
    call: HookResult
    card: Json
    outcome: Literal["accepted", "overridden"]
    label: str  # of the suggestion or the override reason
    feedback_details: Json
    comment: str = ""
    resources: list[Resource] = field(default_factory=list)  # created by an accepted suggestion
    feedback_failure: str | None = None
    is_undone: bool = False
    id: str = field(default_factory=lambda: str(uuid4()))
    at: datetime = field(default_factory=lambda: datetime.now().astimezone())


class CardActionLog:
    def __init__(self, ehr: DemoEhr) -> None:
        self._ehr = ehr
        self._actions: dict[str, CardAction] = {}
        self._lock = Lock()  # makes a double click one action

    def get_action(self, action_id: str) -> CardAction | None:
        return self._actions.get(action_id)

    def list_actions(self, patient: str) -> list[CardAction]:
        """Return the actions on the chart of `patient`, latest first."""
        return [action for action in reversed(list(self._actions.values())) if action.patient == patient]

    def find_dismissal(self, patient: str, card: Json) -> CardAction | None:
        """Return the current user's dismissal of a card with this summary. A changed summary is shown again."""
        dismissals = (
            action
            for action in self.list_actions(patient)
            if action.outcome == "overridden" and not action.is_undone and action.user == self._ehr.user
        )
        return next((action for action in dismissals if action.card["summary"] == card["summary"]), None)

    def accept_suggestion(self, patient: str, call: HookResult, card: Json, suggestion: Json) -> None:
        """Create the suggestion's resources and send feedback. A request that is still open is not repeated."""
        ehr = self._ehr
        with self._lock:
            if any(
                (action.outcome, action.label, action.is_undone) == ("accepted", suggestion["label"], False)
                for action in self.list_actions(patient)
            ):
                return
            access = AccessContext(ehr.user, patient, "patient/*.c", ehr.records.find_merged_ids(patient))
            requester = {"requester": {"reference": ehr.user.reference, "display": ehr.user.name}}
            resources = [
                fhir.create_resource(ehr, access, action["resource"] | requester)[0] for action in suggestion["actions"]
            ]
            action = CardAction(
                patient=patient,
                user=ehr.user,
                call=call,
                card=card,
                outcome="accepted",
                label=suggestion["label"],
                feedback_details={"acceptedSuggestions": [{"id": suggestion["uuid"]}]},
                resources=resources,
            )
            self._actions[action.id] = action
        self.send_feedback(action)

    def dismiss_card(self, patient: str, call: HookResult, card: Json, reason: Json, comment: str) -> None:
        with self._lock:
            if self.find_dismissal(patient, card):
                return
            action = CardAction(
                patient=patient,
                user=self._ehr.user,
                call=call,
                card=card,
                outcome="overridden",
                label=reason["display"],
                feedback_details={"overrideReason": {"reason": reason} | ({"userComment": comment} if comment else {})},
                comment=comment,
            )
            self._actions[action.id] = action
        self.send_feedback(action)

    def send_feedback(self, action: CardAction) -> None:
        """Report `action` to the service. A failure is kept in `action.feedback_failure` and undoes nothing."""
        try:
            cds_client.send_feedback(
                self._ehr, action.call, action.card, action.outcome, action.at, **action.feedback_details
            )
            action.feedback_failure = None
        except ServiceError as error:
            action.feedback_failure = str(error)

    def undo_action(self, action: CardAction) -> None:
        """Cancel the created resources, or show the dismissed card again. CDS Hooks cannot retract feedback."""
        for resource in action.resources:
            status = "cancelled" if resource["resourceType"] == "Task" else "revoked"
            self._ehr.records.add(resource | {"status": status})
        action.is_undone = True
