"""Read records from the audit log."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Row, select

from cds_service.store.audit import AuditRecord
from cds_service.store.database import Database
from cds_service.store.feedback import Feedback
from cds_service.store.tables import assessments, cards, feedback

_PAGE_SIZE = 500


class StoredAuditRecord(AuditRecord, frozen=True, kw_only=True):
    feedback: list[Feedback]  # oldest first


@dataclass(frozen=True, kw_only=True)
class AuditFilter:
    since: datetime | None = None
    before: datetime | None = None
    ehr: str | None = None
    patient_ids: Collection[str] | None = None  # every id of one child
    card: str | None = None

    def includes_time(self, at: datetime) -> bool:
        return (self.since is None or at >= self.since) and (self.before is None or at < self.before)

    def build_conditions(self) -> list[ColumnElement[bool]]:
        conditions = []
        if self.since is not None:
            conditions.append(assessments.c.at >= self.since)
        if self.before is not None:
            conditions.append(assessments.c.at < self.before)
        if self.ehr is not None:
            conditions.append(assessments.c.ehr == self.ehr)
        if self.patient_ids is not None:
            conditions.append(assessments.c.patient.in_(self.patient_ids))
        if self.card is not None:
            conditions.append(
                assessments.c.id.in_(select(cards.c.assessment).filter_by(uuid=self.card).correlate(None))
            )
        return conditions


def iter_audit_records(database: Database, audit_filter: AuditFilter) -> Iterator[StoredAuditRecord]:
    """Yield matching records in insertion order. No connection is held between pages."""
    query = select(assessments).where(*audit_filter.build_conditions()).order_by(assessments.c.id).limit(_PAGE_SIZE)
    feedback_query = select(cards.c.assessment, feedback.c.detail).join_from(cards, feedback).order_by(feedback.c.at)
    last_id = 0
    while True:
        feedback_by_id = defaultdict(list)
        with database.open_read_connection() as connection:
            page = connection.execute(query.where(assessments.c.id > last_id)).all()
            for assessment_id, detail in connection.execute(
                feedback_query.where(cards.c.assessment.in_(row.id for row in page))
            ):
                feedback_by_id[assessment_id].append(msgspec.json.decode(detail, type=Feedback))
        if not page:
            return
        yield from (_decode_record(row, feedback_by_id[row.id]) for row in page)
        last_id = page[-1].id


def _decode_record(row: Row[*tuple[Any, ...]], feedback_items: list[Feedback]) -> StoredAuditRecord:
    columns = {name: value for name, value in row._asdict().items() if name in AuditRecord.__struct_fields__}
    detail = msgspec.json.decode(row.detail)
    detail["merged_ids"] = tuple(detail.get("merged_ids", ()))
    return StoredAuditRecord(**columns, user=row.user_id, **detail, feedback=feedback_items)
