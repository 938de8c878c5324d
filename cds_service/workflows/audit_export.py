"""Export audit records as NDJSON or as a flat CSV table."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from cds_service.output_paths import write_file_atomically
from cds_service.store.audit_queries import StoredAuditRecord
from cds_service.store.tables import encode_json
from cds_service.workflows.safe_output import write_csv

COLUMNS = (
    "at", "ehr", "service", "patient", "user", "model", "simulated", "status", "level", "risk", "shown", "lowered",
    "card", "indicator", "summary", "outcome", "reason", "comment",
)  # fmt: skip


def export_audit_records(records: Iterable[StoredAuditRecord], out: Path) -> None:
    is_csv = out.suffix.lower() == ".csv"
    write_records(out, COLUMNS, (row for record in records for row in _flatten_record(record)) if is_csv else records)


def write_records(out: Path, columns: Sequence[str], records: Iterable[Any]) -> None:
    """Write an owner-only file: `columns` of each mapping if `out` ends in .csv, and otherwise NDJSON."""
    with write_file_atomically(out) as temp_path:
        temp_path.touch(mode=0o600)
        if out.suffix.lower() == ".csv":
            write_csv(temp_path, columns, records)
        else:
            with temp_path.open("w", encoding="utf-8") as file:
                file.writelines(f"{encode_json(record)}\n" for record in records)


def _flatten_record(record: StoredAuditRecord) -> Iterator[dict[str, object]]:
    """Yield one row per card with its latest feedback, or one row without card columns if there is no card."""
    call = {name: getattr(record, name) for name in COLUMNS[: COLUMNS.index("card")]}
    call["at"] = record.at.isoformat(timespec="seconds")
    if not record.cards:
        yield call
    latest_feedback = {item.card: item for item in record.feedback}
    for card in record.cards:
        row = call | {"card": card["uuid"], "indicator": card["indicator"], "summary": card.get("summary")}
        if item := latest_feedback.get(card["uuid"]):
            row |= {"outcome": item.outcome, "reason": item.reason, "comment": item.comment}
        yield row
