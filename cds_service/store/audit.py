"""The audit log: each assessment with its inputs and cards, so that a past card can be explained."""

from collections.abc import Mapping, Sequence
from datetime import date, datetime
from typing import Any

from msgspec import Struct

from cds_service.store.database import Database
from cds_service.store.merges import write_merges
from cds_service.store.tables import assessments, cards, encode_json

_INSERT_ASSESSMENT = assessments.insert().returning(assessments.c.id)
_INSERT_CARD = cards.insert()


class AuditRecord(Struct, frozen=True, kw_only=True):
    at: datetime
    ehr: str  # FHIR base URL; a patient id is unique only within it
    service: str  # such as "dka-risk"
    patient: str
    user: str  # such as "Practitioner/7"
    status: str
    model: str | None = None  # the pack's id
    simulated: bool = False  # the pack was trained on simulated patients
    level: str | None = None
    risk: float | None = None
    last_episode: date | None = None  # the latest DKA episode that was known
    shown: bool = True  # false in silent mode
    lowered: bool = False  # an earlier override downgraded the card to `info`
    inputs: Any = None  # `inputs` and `result` are any value that msgspec can encode as JSON
    result: Any = None
    cards: Sequence[Mapping[str, Any]] = ()  # each has `uuid` and `indicator`; also recorded in silent mode
    merged_ids: Sequence[str] = ()  # ids of the Patients merged into `patient`


class AuditLog:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add_record(self, record: AuditRecord) -> None:
        row = {
            "at": record.at,
            "ehr": record.ehr,
            "service": record.service,
            "patient": record.patient,
            "user_id": record.user,
            "model": record.model,
            "simulated": record.simulated,
            "status": record.status,
            "level": record.level,
            "risk": record.risk,
            "last_episode": record.last_episode,
            "shown": record.shown,
            "lowered": record.lowered,
            "detail": encode_json(
                {name: getattr(record, name) for name in ("inputs", "result", "cards", "merged_ids")}
            ),
        }
        with self._database.begin_transaction(durable=False) as connection:
            assessment_id = connection.execute(_INSERT_ASSESSMENT, row).scalar_one()
            for card in record.cards:
                connection.execute(
                    _INSERT_CARD, {"uuid": card["uuid"], "assessment": assessment_id, "indicator": card["indicator"]}
                )
            write_merges(connection, record.ehr, {record.patient: record.merged_ids}, record.at)
