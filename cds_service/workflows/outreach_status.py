"""Derive a child's outreach status from the event log and the latest known DKA, and who is within the capacity."""

from collections.abc import Callable, Iterable, Sequence
from datetime import date, timedelta
from itertools import islice
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from cds_service.config.outreach import OutreachSection
from cds_service.store.outreach import OutreachEvent, apply_corrections
from cds_service.workflows.rank.rows import OutreachRow

#: The time to the next attempt, if the user gave no date.
FOLLOW_UP_INTERVAL = timedelta(days=30)
RETRY_INTERVAL = timedelta(days=3)

OutreachState = Literal["due", "scheduled", "snoozed", "closed"]

_SCHEDULING_KINDS = ("attempt", "snooze", "closure", "reopening", "request")


class OutreachStatus(Struct, frozen=True):
    assignee: str | None = None
    due_date: date | None = None  # None if nothing was scheduled, which means due now
    pause: OutreachEvent | None = None  # the snooze or closure in effect
    last_attempt: OutreachEvent | None = None
    request: OutreachEvent | None = None  # an accepted suggestion, until the family answers
    reopening_dka_date: date | None = None  # a DKA after the last scheduling event
    has_open_task: bool = False  # a user scheduled the next step, or a DKA reopened the child

    @property
    def is_closed(self) -> bool:
        return self.pause is not None and self.pause.kind == "closure"

    @property
    def is_active(self) -> bool:
        """Whether the child stays in the caseload regardless of rank."""
        return not self.is_closed and bool(self.assignee or self.request or self.has_open_task)

    def get_state(self, today: date) -> OutreachState:
        if self.is_closed:
            return "closed"
        if self.due_date is None or self.due_date <= today:
            return "due"
        return "snoozed" if self.pause else "scheduled"


def compute_status(history: Sequence[OutreachEvent], dka_date: date | None) -> OutreachStatus:
    """Replay `history`. `dka_date` reopens the child if it was not known at the preceding scheduling event."""
    status, is_dka_pending = OutreachStatus(), False
    for event in sorted(apply_corrections(history), key=lambda event: (event.event_date, event.at)):
        if dka_date and event.kind in _SCHEDULING_KINDS:
            precedes_dka = _precedes_dka(event, dka_date)
            if is_dka_pending and not precedes_dka:
                status = _reopen(status, dka_date, dka_date=dka_date)
            is_dka_pending = precedes_dka
        status = _apply_event(status, event)
    return _reopen(status, dka_date, dka_date=dka_date) if dka_date and is_dka_pending else status


def select_within_capacity(
    open_rows: Sequence[OutreachRow],
    settings: OutreachSection,
    filter_rows: Callable[[Iterable[OutreachRow]], Iterable[OutreachRow]] = iter,
) -> list[OutreachRow]:
    """Return the top of either ranking, and the rows that a possible DKA would put there. A row may repeat.

    `open_rows` omits closed children, so the next ones take their ranks. `filter_rows` lazily omits others.
    """
    top_rows = list(islice(filter_rows(row for row in open_rows if row.rank), settings.capacity))
    first_admission_rows = filter_rows(row for row in open_rows if row.rank and row.first_admission_rank)
    return [
        *top_rows,
        *islice(first_admission_rows, settings.first_admission_capacity),
        *filter_rows(row for row in open_rows if top_rows and _may_outrank(row, top_rows[-1])),
    ]


def _may_outrank(row: OutreachRow, other: OutreachRow) -> bool:
    """Return whether `row` would rank with `other` if its possible DKA was an admission."""
    upper, cutoff = row.upper_priority, other.priority
    return upper is not None and cutoff is not None and upper >= cutoff


def _precedes_dka(event: OutreachEvent, dka_date: date) -> bool:
    """An admission reaches the list days after its date, so an event may be later and still not account for it."""
    return dka_date > min(event.event_date, event.known_dka_date or date.max)


def _reopen(status: OutreachStatus, due_date: date, dka_date: date | None = None) -> OutreachStatus:
    return replace(status, pause=None, due_date=due_date, reopening_dka_date=dka_date, has_open_task=True)


def _apply_event(status: OutreachStatus, event: OutreachEvent) -> OutreachStatus:
    match event.kind:
        case "assignment":
            return replace(status, assignee=event.assignee)
        case "request":
            return replace(_reopen(status, event.event_date, status.reopening_dka_date), request=event)
        case "reopening":
            return _reopen(status, event.event_date)
        case "snooze":
            return replace(_reopen(status, event.next_date or event.event_date), pause=event)
        case "closure":
            return OutreachStatus(status.assignee, pause=event, last_attempt=status.last_attempt)
        case _:
            return _apply_attempt(status, event)


def _apply_attempt(status: OutreachStatus, attempt: OutreachEvent) -> OutreachStatus:
    if status.is_closed and not attempt.next_date:
        return replace(status, last_attempt=attempt)
    is_answered = attempt.result in ("reached", "declined")
    return OutreachStatus(
        status.assignee,
        due_date=attempt.next_date or attempt.event_date + (FOLLOW_UP_INTERVAL if is_answered else RETRY_INTERVAL),
        last_attempt=attempt,
        request=None if is_answered else status.request,
        has_open_task=bool(attempt.next_date) or not is_answered,
    )
