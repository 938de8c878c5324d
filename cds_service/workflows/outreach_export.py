"""Flatten saved runs and outreach events for the `records` command."""

from collections.abc import Iterator
from functools import cache, partial
from itertools import zip_longest

from msgspec import structs

from cds_service.store import Store
from cds_service.store.audit_queries import AuditFilter
from cds_service.store.merges import read_survivors
from cds_service.workflows.rank import csv_file
from cds_service.workflows.rank.ranking import RankingRun
from cds_service.workflows.rank.rows import OutreachRow, RunMetadata

RUN_COLUMNS = ("run", "ehr", "saved_at", "current_patient", *csv_file.COLUMNS)
CONTACT_COLUMNS = (
    "id", "ehr", "patient", "current_patient", "user", "at", "kind", "date", "method", "result", "actions", "note",
    "next_date", "assignee", "reason", "corrects", "superseded",
)  # fmt: skip


def iter_run_records(store: Store, selection: AuditFilter, *, is_csv: bool) -> Iterator[dict[str, object]]:
    """Yield one record per patient of each run saved in the selected period, with the columns of `rank`'s CSV."""
    for run in store.runs.list_runs(selection.ehr, RunMetadata):
        if not selection.includes_time(run.saved_at):
            continue
        survivors = read_survivors(store.database, run.ehr)
        saved_at = run.saved_at.isoformat(timespec="seconds")
        # Every row is read even for one patient, because `expected_admissions` is cumulative.
        rows = store.runs.get_rows(run.id, OutreachRow)
        for row, record in zip(rows, csv_file.build_csv_rows(RankingRun(run.metadata, rows), None), strict=True):
            if selection.patient_ids is None or row.patient in selection.patient_ids:
                values = (run.id, run.ehr, saved_at, survivors.get(row.patient, row.patient))
                # In CSV these two are escaped for spreadsheets.
                identifiers = {} if is_csv else {"mrn": row.mrn, "phone": row.phone}
                yield dict(zip_longest(RUN_COLUMNS, values)) | record | identifiers


def iter_contact_records(store: Store, selection: AuditFilter) -> Iterator[dict[str, object]]:
    """Yield every outreach event recorded in the selected period, including those that a later one supersedes."""
    events = store.outreach.list_events(selection.ehr, selection.patient_ids)
    latest_ids = {event.corrects or event.id: event.id for event in events}
    get_survivors = cache(partial(read_survivors, store.database))
    for event in events:
        if selection.includes_time(event.at):
            record = structs.asdict(event) | {
                "current_patient": get_survivors(event.ehr).get(event.patient, event.patient),
                "at": event.at.isoformat(timespec="seconds"),
                "date": event.event_date,
                "actions": "; ".join(event.actions),
                "superseded": latest_ids[event.corrects or event.id] != event.id,
            }
            yield {name: record[name] for name in CONTACT_COLUMNS}
