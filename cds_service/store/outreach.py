"""The append-only outreach log: contact attempts, assignments and status changes."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import date, datetime
from typing import Literal

import msgspec
from msgspec import Struct, structs
from sqlalchemy import ColumnElement, bindparam, select, text

from cds_service.store.database import Database
from cds_service.store.merges import read_survivors
from cds_service.store.tables import UtcDateTime, encode_json, hash_key, outreach_events

EventKind = Literal["attempt", "retraction", "assignment", "snooze", "closure", "reopening", "request"]
ContactMethod = Literal["phone", "text", "portal", "video", "in_person", "letter"]
ContactResult = Literal["reached", "left_message", "no_answer", "wrong_number", "declined"]
ContactAction = Literal["sick_day_plan", "insulin_review", "device_help", "supplies", "visit_booked", "referral"]

_COLUMN_FIELDS = ("id", "ehr", "patient", "user", "at", "kind", "corrects")
_SELECT_EVENTS = select(*outreach_events.c["id", "ehr", "patient", "user_id", "at", "kind", "corrects", "detail"])
_INSERT_EVENT = text(
    "INSERT INTO outreach_events (ehr, patient, user_id, at, kind, corrects, digest, detail)"
    " VALUES (:ehr, :patient, :user, :at, :kind, :corrects, :digest, :detail) ON CONFLICT DO NOTHING"
).bindparams(bindparam("at", type_=UtcDateTime))


class OutreachEvent(Struct, frozen=True, kw_only=True):
    id: int = 0  # assigned by the database
    ehr: str
    patient: str
    user: str  # the author, such as "Practitioner/7"
    at: datetime  # when it was recorded
    kind: EventKind
    corrects: int | None = None  # the id of the original attempt that this attempt or retraction supersedes
    attempt_date: date | None = None  # None means the date of `at`
    method: ContactMethod | None = None  # None in a contact mark of format 1
    result: ContactResult | None = None
    actions: tuple[ContactAction, ...] = ()
    note: str = ""
    next_date: date | None = None  # of the next attempt, or the end of a snooze
    assignee: str | None = None  # None in an assignment means unassigned
    reason: str | None = None  # of a snooze or closure
    known_dka_date: date | None = None  # the latest DKA on the list at `at`; `date.min` if none, None if not recorded
    form_id: str | None = None  # of the submitted form, so that the next page can confirm what was stored

    @property
    def event_date(self) -> date:
        return self.attempt_date or self.at.astimezone().date()

    @property
    def is_reached(self) -> bool:
        return self.result == "reached"


class OutreachLog:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add_events(self, events: Iterable[OutreachEvent], *, key: Sequence[str] | None = None) -> None:
        """Append `events` atomically. A repeated call with the same idempotency `key` adds nothing."""
        rows = []
        for index, event in enumerate(events):
            fields = structs.asdict(event)
            columns = {name: fields.pop(name) for name in _COLUMN_FIELDS}
            detail = encode_json({name: value for name, value in fields.items() if value})
            rows.append(columns | {"digest": key and hash_key(*key, index), "detail": detail})
        if rows:
            with self._database.begin_transaction() as connection:
                connection.execute(_INSERT_EVENT, rows)

    def add_request(self, ehr: str, patient: str, user: str, *, card: str, at: datetime) -> None:
        """Record that `user` accepted the outreach suggestion of `card`. Repeated feedback adds nothing."""
        event = OutreachEvent(ehr=ehr, patient=patient, user=user, at=at, kind="request")
        self.add_events([event], key=("request", ehr, card))

    def list_events(self, ehr: str | None = None, patient_ids: Collection[str] | None = None) -> list[OutreachEvent]:
        """Return the events as recorded, oldest first, including corrected ones. None selects all."""
        conditions: list[ColumnElement[bool]] = []
        if ehr is not None:
            conditions.append(outreach_events.c.ehr == ehr)
        if patient_ids is not None:
            conditions.append(outreach_events.c.patient.in_(patient_ids))
        query = _SELECT_EVENTS.where(*conditions).order_by(outreach_events.c.at, outreach_events.c.id)
        with self._database.open_read_connection() as connection:
            rows = connection.execute(query).all()
        fields = [msgspec.json.decode(row[-1]) | dict(zip(_COLUMN_FIELDS, row, strict=False)) for row in rows]
        return msgspec.convert(fields, list[OutreachEvent])

    def get_history(self, ehr: str, patient: str, merged_ids: Collection[str] = ()) -> list[OutreachEvent]:
        """Return the events of `patient`, of `merged_ids` and of the other ids known to be merged into `patient`."""
        survivors = read_survivors(self._database, ehr)
        retired_ids = [retired for retired, survivor in survivors.items() if survivor == patient]
        return self.list_events(ehr, {patient, *merged_ids, *retired_ids})

    def get_histories(self, ehr: str) -> dict[str, list[OutreachEvent]]:
        """Return every child's events by surviving id."""
        survivors, histories = read_survivors(self._database, ehr), defaultdict(list)
        for event in self.list_events(ehr):
            histories[survivors.get(event.patient, event.patient)].append(event)
        return dict(histories)

    def list_attempts(self, ehr: str) -> list[OutreachEvent]:
        """Return the contact attempts by date, with corrections applied and `patient` set to the surviving id."""
        attempts = (
            structs.replace(event, patient=patient)
            for patient, events in self.get_histories(ehr).items()
            for event in apply_corrections(events)
            if event.kind == "attempt"
        )
        return sorted(attempts, key=lambda attempt: (attempt.event_date, attempt.at))


def apply_corrections(events: Sequence[OutreachEvent]) -> list[OutreachEvent]:
    """Replace each attempt with its latest correction, which takes its `id` and `at`, and omit retracted attempts."""
    if not (corrections := {event.corrects: event for event in events if event.corrects}):
        return list(events)
    versions = ((event, corrections.get(event.id, event)) for event in events if not event.corrects)
    return [
        structs.replace(latest, id=original.id, at=original.at, corrects=None)
        for original, latest in versions
        if latest.kind != "retraction"
    ]
