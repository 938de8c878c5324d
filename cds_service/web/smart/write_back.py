"""Idempotent write-back of a RiskAssessment to the EHR."""

import time
from contextlib import suppress
from datetime import timedelta
from typing import Literal
from uuid import uuid4

from cds_service.config.settings import EhrConfig, Settings
from cds_service.errors import ServiceError
from cds_service.store import Store
from cds_service.web.clock import Clock
from cds_service.web.ehr_gateway import EhrGateway
from cds_service.web.smart import risk_assessment, scopes
from cds_service.web.smart.risk_assessment import IDENTIFIER_SYSTEM
from cds_service.web.smart.sessions import SmartSession
from fhir_mapping.client import rest
from fhir_mapping.client.search import Deadline, FetchError
from models.assessment.results import Assessment

TIMEOUT_SECONDS = 15

#: `missing` and `unconfirmed` mean that the EHR accepted the resource, but its search now finds none, or fails.
SaveStatus = Literal["unsaved", "saved", "missing", "unconfirmed"]

# An identifier includes the as-of date, so it cannot recur after this interval.
_IDEMPOTENCY_TTL = timedelta(days=2)


class WriteBackError(ServiceError):
    """The write-back failed or was refused. The message is displayed to the clinician."""

    def __init__(self, message: str, status: int = 502) -> None:
        super().__init__(message)
        self.status = status


class WriteBackService:
    def __init__(self, settings: Settings, gateway: EhrGateway, store: Store, clock: Clock) -> None:
        self._settings = settings
        self._gateway = gateway
        self._store = store
        self._clock = clock

    def get_ehr_block_reason(self, ehr: EhrConfig) -> str | None:
        """Return the reason why write-back to `ehr` is disabled, or None if it is enabled."""
        if self._gateway.pack is None:
            return "There is no model, and so no risk to save."
        if self._gateway.pack.simulated and not self._settings.sandbox:
            return "A simulated model's result is never saved to a real chart."
        return None if ehr.write_back else "Saving to the chart is not switched on for this EHR."

    def get_session_block_reason(self, session: SmartSession) -> str | None:
        allowed = scopes.has_permission(session.scope, "RiskAssessment", "c")
        return self.get_ehr_block_reason(session.ehr) or (
            None if allowed else "The EHR does not let you save to the chart."
        )

    def check_save_status(self, session: SmartSession, patient: str, identifier: str) -> tuple[SaveStatus, str | None]:
        """Return the status and the id of the latest save. The EHR is asked only if this service recorded one."""
        if (save_id := self._get_save_id(identifier)) is None:
            return "unsaved", None
        try:
            exists = _is_in_chart(session, patient, identifier, Deadline.after(self._settings.deadline_seconds))
        except FetchError:
            return "unconfirmed", save_id
        return "saved" if exists else "missing", save_id

    def save_assessment(self, session: SmartSession, assessment: Assessment, earlier_save_id: str) -> bool:
        """Return whether this call created the resource. Concurrent calls wait for the one that holds the lock.

        A recorded save is repeated only if it is `earlier_save_id`, which the user was shown to be missing.
        """
        identifier = risk_assessment.build_identifier(assessment, session.ehr.fhir_server)
        claims, lock_key, deadline = (
            self._store.claims,
            ("write-back-lock", identifier),
            Deadline.after(TIMEOUT_SECONDS),
        )
        while not claims.claim(
            lock_key, now=self._clock.now(), until=self._clock.now() + timedelta(seconds=4 * TIMEOUT_SECONDS)
        ):
            if deadline.remaining_seconds <= 0:
                raise WriteBackError("This risk is still being saved. Reload the page in a minute.", 409)
            time.sleep(0.05)
        try:
            if self._get_save_id(identifier) not in (None, earlier_save_id):
                return False
            is_created = self._create_if_absent(session, assessment, identifier)
            key, now = ("write-back", identifier), self._clock.now()
            claims.claim(key, now=now, until=now + _IDEMPOTENCY_TTL)
            claims.finish(key, uuid4().hex, until=now + _IDEMPOTENCY_TTL)
            return is_created
        finally:
            claims.release(lock_key)

    def _get_save_id(self, identifier: str) -> str | None:
        return self._store.claims.get_result(("write-back", identifier), now=self._clock.now())

    def _create_if_absent(self, session: SmartSession, assessment: Assessment, identifier: str) -> bool:
        """Search before creating: some servers ignore If-None-Exist, and an earlier response may have been lost."""
        claims, sent_key, now = self._store.claims, ("write-back-sent", identifier), self._clock.now()
        body = risk_assessment.build_risk_assessment(assessment, session.ehr.fhir_server, session.user, now)
        deadline, exists = Deadline.after(TIMEOUT_SECONDS), None
        with suppress(FetchError):
            exists = _is_in_chart(session, assessment.patient, identifier, deadline)
        if exists:
            return False
        is_first_attempt = claims.claim(sent_key, now=now, until=now + _IDEMPOTENCY_TTL)
        if not is_first_attempt and exists is None:
            raise WriteBackError("An earlier try may have been saved, and the EHR would not say. Look in the chart.")
        condition = f"identifier={IDENTIFIER_SYSTEM}|{identifier}"
        try:
            return rest.create_resource(
                session.get_fhir_client(), "RiskAssessment", body, deadline, if_none_exist=condition
            ).is_new
        except FetchError as error:
            if error.status is None or error.status >= 500:
                raise WriteBackError(
                    f"It is not known whether the risk was saved: {error}. It is safe to try again."
                ) from None
            if is_first_attempt:
                claims.release(sent_key)
            raise WriteBackError(f"The risk was not saved: {error}.") from None


def _is_in_chart(session: SmartSession, patient: str, identifier: str, deadline: Deadline) -> bool:
    parameters = {"patient": patient, "identifier": f"{IDENTIFIER_SYSTEM}|{identifier}"}
    resources = rest.search_resources(session.get_fhir_client(), "RiskAssessment", parameters, deadline)
    return any(
        entry.get("value") == identifier
        for resource in resources
        if resource.get("status") not in ("entered-in-error", "cancelled")
        for entry in resource.get("identifier") or ()
    )
