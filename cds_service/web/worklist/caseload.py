"""The team's caseload and its views. Capacities and ranks count only the children whom the user may read."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import date, datetime, timedelta
from itertools import islice

from cds_service.config.outreach import OutreachSection
from cds_service.store.outreach import OutreachEvent
from cds_service.web.smart.sessions import SmartSession
from cds_service.web.worklist.access import PatientAccess
from cds_service.web.worklist.list_view import WORK_VIEWS, ListGroup
from cds_service.workflows.outreach_status import OutreachStatus, compute_status, select_within_capacity
from cds_service.workflows.rank.rows import OutreachRow

NEW_PERIOD = timedelta(days=7)
#: Numbering a row takes a read of every Patient above it, so rows past this rank are numbered only if those are read.
MAX_COMPUTED_RANK = 100

_INITIAL_STATUS = OutreachStatus()


def build_unlisted_row(patient: str) -> OutreachRow:
    """Return the row of a child who has outreach events but is absent from the run."""
    return OutreachRow(patient, "not_scored", reason="not in the saved list; open the child's page for today's result")


class Caseload:
    """One run and the events before `cutoff`."""

    def __init__(
        self,
        rows: Sequence[OutreachRow],
        histories: Mapping[str, Sequence[OutreachEvent]],
        access: PatientAccess,
        settings: OutreachSection,
        cutoff: datetime | None = None,
    ) -> None:
        self._access, self._settings = access, settings
        listed_rows = {row.patient: row for row in rows if row.patient in histories}
        self.unlisted_ids = histories.keys() - listed_rows.keys()
        self.rows = [*rows, *map(build_unlisted_row, sorted(self.unlisted_ids))]
        self._statuses = {
            patient: compute_status(
                [event for event in events if cutoff is None or event.at < cutoff],
                listed_rows[patient].latest_dka_date if patient in listed_rows else None,
            )
            for patient, events in histories.items()
        }
        self._member_ids: set[str] | None = None

    def get_status(self, patient: str) -> OutreachStatus:
        return self._statuses.get(patient, _INITIAL_STATUS)

    @property
    def member_ids(self) -> set[str]:
        """The open children within the capacity of either ranking, and those with work under way."""
        # In Python 3.11, `cached_property` would hold one lock for all instances while the EHR is read.
        if self._member_ids is None:
            self._member_ids = self._find_member_ids()
        return self._member_ids

    def _find_member_ids(self) -> set[str]:
        closed_ids = {patient for patient, status in self._statuses.items() if status.is_closed}
        active_ids = {patient for patient, status in self._statuses.items() if status.is_active}
        open_rows = [row for row in self.rows if row.patient not in closed_ids]
        members = (
            *select_within_capacity(open_rows, self._settings, self._iter_living),
            *self._iter_living(row for row in open_rows if row.patient in active_ids),
        )
        return {row.patient for row in members}

    def select_group(
        self, group: ListGroup, session: SmartSession, today: date, earlier: "Caseload"
    ) -> list[OutreachRow]:
        """Return the rows of `group`, which may include unreadable ones. `earlier` is the caseload a week ago."""
        team = session.ehr.outreach_users

        def is_new(row: OutreachRow, status: OutreachStatus) -> bool:
            dates = (status.request and status.request.event_date, status.reopening_dka_date)
            return row.patient not in earlier.member_ids or any(today - day < NEW_PERIOD for day in dates if day)

        predicates: dict[ListGroup, Callable[[OutreachRow, OutreachStatus], object]] = {
            "due": lambda row, status: status.get_state(today) == "due",
            "mine": lambda row, status: status.assignee == session.user and not status.is_closed,
            "new": is_new,
            "unassigned": lambda row, status: status.assignee not in team,
            "first_admission": lambda row, status: row.first_admission_rank,
            "paused": lambda row, status: status.pause and status.get_state(today) != "due",
            "unknown_dka": lambda row, status: row.has_unknown_dka_history and row.patient not in self.unlisted_ids,
        }
        if group not in predicates:
            return [row for row in self.rows if row.group == group]
        rows = self.rows
        if group in WORK_VIEWS:  # every page counts these, so only their few candidates are tested
            candidate_ids = self._statuses if group == "mine" else self.member_ids
            rows = [row for row in rows if row.patient in candidate_ids]
        return [row for row in rows if predicates[group](row, self.get_status(row.patient))]

    def compute_ranks(self, rows: Iterable[OutreachRow], *, is_first_admission: bool) -> dict[str, int]:
        """Return the rank of each of `rows` among readable children, regardless of filters and order."""
        ranking = [row for row in self.rows if (row.first_admission_rank if is_first_admission else row.rank)]
        pending_ids = {row.patient for row in rows} & {row.patient for row in ranking}
        max_rank = max(MAX_COMPUTED_RANK, len(self._access.patients))
        readable_rows, ranks = enumerate(islice(self._access.iter_readable(ranking), max_rank), 1), {}
        while pending_ids and (item := next(readable_rows, None)):
            rank, row = item
            ranks[row.patient] = rank
            pending_ids.discard(row.patient)
        return ranks

    def _iter_living(self, rows: Iterable[OutreachRow]) -> Iterator[OutreachRow]:
        patients = self._access.patients
        return (row for row in self._access.iter_readable(rows) if not patients[row.patient].demographics.death_date)
