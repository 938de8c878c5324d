"""One child's outreach history, as the patient page and the outreach page show it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date

from cds_service.store import Store
from cds_service.store.outreach import OutreachEvent
from cds_service.web.smart.sessions import SmartSession
from cds_service.web.worklist.staff import fetch_staff_names
from cds_service.workflows.outreach_status import OutreachStatus, compute_status
from cds_service.workflows.rank.rows import OutreachRow, RunMetadata


@dataclass(frozen=True)
class HistoryItem:
    versions: Sequence[OutreachEvent]  # the original event, then its corrections

    @property
    def is_retracted(self) -> bool:
        return self.versions[-1].kind == "retraction"

    @property
    def event(self) -> OutreachEvent:
        """The latest version that has content."""
        return next((event for event in reversed(self.versions) if event.kind != "retraction"), self.versions[0])

    def is_correctable_by(self, user: str) -> bool:
        return self.event.kind == "attempt" and self.event.user == user and not self.is_retracted


@dataclass(frozen=True)
class PatientOutreach:
    metadata: RunMetadata | None  # of the latest run, if it lists the child
    row: OutreachRow | None
    items: list[HistoryItem]  # newest first
    status: OutreachStatus

    @property
    def dka_date(self) -> date | None:
        return self.row.latest_dka_date if self.row else None

    def fetch_names(self, session: SmartSession, other_users: Iterable[str] = ()) -> dict[str, str]:
        users = [user for item in self.items for event in item.versions for user in (event.user, event.assignee)]
        return fetch_staff_names(session, [*users, *other_users])


def load_patient_outreach(store: Store, ehr: str, patient: str, merged_ids: Sequence[str] = ()) -> PatientOutreach:
    """The caller must have checked that the user may read `patient`."""
    metadata, row = store.runs.get_latest_row(ehr, patient, RunMetadata, OutreachRow) or (None, None)
    events = store.outreach.get_history(ehr, patient, merged_ids)
    versions: dict[int, list[OutreachEvent]] = {}
    for event in events:
        versions.setdefault(event.corrects or event.id, []).append(event)
    items = sorted(map(HistoryItem, versions.values()), key=lambda item: (item.event.event_date, item.versions[0].at))
    return PatientOutreach(metadata, row, items[::-1], compute_status(events, row.latest_dka_date if row else None))
