"""CDS Hooks feedback: accepted and overridden cards."""

from collections.abc import Collection, Iterable
from datetime import date, datetime
from typing import Any, Literal

import msgspec
from msgspec import Struct
from sqlalchemy import Select, bindparam, select, text

from cds_service.store.database import Database
from cds_service.store.tables import UtcDateTime, assessments, cards, encode_json, feedback, hash_key


class Feedback(Struct, frozen=True, kw_only=True):
    card: str
    outcome: Literal["accepted", "overridden"]
    at: datetime  # the EHR's `outcomeTimestamp`
    suggestions: tuple[str, ...] = ()
    reason: str | None = None
    comment: str | None = None


class Override(Struct, frozen=True):
    """The time of an override, and the assessment of the overridden card."""

    at: datetime
    level: str | None
    last_episode: date | None
    possible_dka_dates: frozenset[date] = frozenset()


class Acceptance(Struct, frozen=True):
    """One accepted suggestion."""

    card: str
    patient: str
    user: str
    at: datetime
    resource: dict[str, Any]  # as the card proposed it


_SELECT_SHOWN_CARD = (
    select(assessments.c.patient, assessments.c.user_id, assessments.c.at)
    .join_from(cards, assessments)
    .where(
        cards.c.uuid == bindparam("card"),
        assessments.c.ehr == bindparam("ehr"),
        assessments.c.service == bindparam("service"),
        assessments.c.shown,
    )
)
_INSERT_FEEDBACK = text(
    "INSERT INTO feedback (digest, card, ehr, patient, user_id, at, outcome, detail)"
    " VALUES (:digest, :card, :ehr, :patient, :user_id, :at, :outcome, :detail) ON CONFLICT DO NOTHING"
).bindparams(bindparam("at", type_=UtcDateTime))
_SELECT_OVERRIDES = (
    select(feedback.c.at, assessments.c.level, assessments.c.last_episode, assessments.c.detail)
    .select_from(feedback.join(cards).join(assessments))
    .where(
        feedback.c.ehr == bindparam("ehr"),
        feedback.c.patient == bindparam("patient"),
        feedback.c.user_id == bindparam("user"),
        feedback.c.outcome == "overridden",
        feedback.c.at > bindparam("since"),
        assessments.c.service == bindparam("service"),
        ~assessments.c.lowered,
    )
    .order_by(feedback.c.at.desc())
)
_SELECT_ACCEPTANCES = (
    select(feedback, assessments.c.detail.label("assessment_detail"))
    .select_from(feedback.join(cards).join(assessments))
    .where(feedback.c.ehr == bindparam("ehr"), feedback.c.outcome == "accepted")
    .order_by(feedback.c.at)
)
_SELECT_PATIENT_ACCEPTANCES = _SELECT_ACCEPTANCES.where(
    feedback.c.patient.in_(bindparam("patient_ids", expanding=True)), feedback.c.at > bindparam("since")
)
_SELECT_CARD_ACCEPTANCES = _SELECT_ACCEPTANCES.where(feedback.c.card.in_(bindparam("card_ids", expanding=True)))


class FeedbackLog:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add_items(self, ehr: str, service: str, items: Iterable[Feedback], now: datetime) -> int:
        """Store `items` atomically and durably, ignoring duplicates.

        Items for cards that `service` never showed to `ehr` are skipped. Return their count.
        """
        rows, unknown_count = [], 0
        with self._database.begin_transaction() as connection:
            for item in items:
                parameters = {"card": item.card, "ehr": ehr, "service": service}
                # PostgreSQL refuses to compare text that holds a NUL.
                card = connection.execute(_SELECT_SHOWN_CARD, parameters).first() if item.card.isprintable() else None
                if card is None:
                    unknown_count += 1
                    continue
                # Clamp the timestamp, so that the EHR's clock skew neither extends nor shortens an override.
                at = max(card.at, min(item.at, now))
                digest = hash_key(
                    item.card, item.outcome, item.at.timestamp(), item.suggestions, item.reason, item.comment
                )
                columns = {"digest": digest, "at": at, "outcome": item.outcome, "detail": encode_json(item)}
                rows.append({**parameters, "patient": card.patient, "user_id": card.user_id, **columns})
            if rows:
                # A fixed insertion order prevents deadlock between overlapping batches.
                connection.execute(_INSERT_FEEDBACK, sorted(rows, key=lambda row: row["digest"]))
        return unknown_count

    def list_overrides(self, ehr: str, service: str, patient: str, user: str, *, since: datetime) -> list[Override]:
        """Return the overrides by `user` of the cards of `patient`, newest first.

        Downgraded cards are excluded; otherwise dismissing each one would suppress the warning indefinitely.
        """
        parameters = {"ehr": ehr, "service": service, "patient": patient, "user": user, "since": since}
        with self._database.open_read_connection() as connection:
            rows = connection.execute(_SELECT_OVERRIDES, parameters).all()
        return [Override(row.at, row.level, row.last_episode, _parse_possible_dka_dates(row.detail)) for row in rows]

    def list_patient_acceptances(self, ehr: str, patient_ids: Collection[str], *, since: datetime) -> list[Acceptance]:
        """Return the suggestions that any user accepted for `patient_ids`, oldest first."""
        return self._read_acceptances(_SELECT_PATIENT_ACCEPTANCES, ehr=ehr, patient_ids=list(patient_ids), since=since)

    def list_card_acceptances(self, ehr: str, card_ids: Collection[str]) -> list[Acceptance]:
        printable_ids = [card_id for card_id in card_ids if card_id.isprintable()]
        return self._read_acceptances(_SELECT_CARD_ACCEPTANCES, ehr=ehr, card_ids=printable_ids)

    def _read_acceptances(self, query: Select[*tuple[Any, ...]], **parameters: object) -> list[Acceptance]:
        with self._database.open_read_connection() as connection:
            rows = connection.execute(query, parameters).all()
        return [
            Acceptance(row.card, row.patient, row.user_id, row.at, suggestion["actions"][0]["resource"])
            for row in rows
            for card in msgspec.json.decode(row.assessment_detail)["cards"]
            for suggestion in card.get("suggestions", ())
            if suggestion["uuid"] in msgspec.json.decode(row.detail)["suggestions"]
        ]


def _parse_possible_dka_dates(detail: str) -> frozenset[date]:
    """Return an empty set for records of earlier releases, which have no `possible_dka`."""
    timeline = (msgspec.json.decode(detail)["result"] or {}).get("timeline", {})
    return frozenset(date.fromisoformat(entry["date"]) for entry in timeline.get("possible_dka", ()))
