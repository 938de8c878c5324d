"""Export a cohort from a FHIR server to a directory of NDJSON files."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Literal

from fhir_mapping.client.http import FhirClient
from fhir_mapping.client.operation_outcomes import AccessRefusedError
from fhir_mapping.errors import SourceError
from fhir_mapping.export.bulk import BulkExport
from fhir_mapping.export.bulk_job import BulkDataUnsupportedError, JobLostError
from fhir_mapping.export.change_search import IncrementalUnsupportedError
from fhir_mapping.export.directory import MESSAGES_FILE_NAME, ExportDirectory, ExportRequest, open_export_directory
from fhir_mapping.export.incremental import IncrementalExport
from fhir_mapping.export.patient_export import PatientExport, PatientListUnavailableError, get_input_name
from fhir_mapping.inputs import Query
from fhir_mapping.mapping.mapper import Mapper
from fhir_mapping.parsing.files import INCOMPLETE_MARKER
from fhir_mapping.progress import Progress, ignore_progress

ExportMethod = Literal["auto", "bulk", "crawl"]

_INCREMENTAL_REFUSALS = (IncrementalUnsupportedError, AccessRefusedError, JobLostError)


@dataclass(frozen=True, slots=True)
class ExportResult:
    method: Literal["bulk", "crawl"]
    patients: int
    files: list[Path]
    messages: Path | None  # the server's warnings, if it had any
    is_incremental: bool = False
    unread_types: tuple[str, ...] = ()  # refused by the server, and omitted


def export_cohort(
    client: FhirClient,
    queries: Sequence[Query],
    mapper: Mapper,
    out: Path,
    *,
    today: date,
    group: str | None = None,
    patients: Sequence[str] = (),
    method: ExportMethod = "auto",
    restart: bool = False,
    workers: int = 2,
    poll: float | None = None,
    unread_types: Collection[str] = (),
    full_export_days: int | None = None,
    progress: Progress = ignore_progress,
) -> ExportResult:
    """Resume an unfinished export in `out`, or replace a finished one.

    With `full_export_days`, a finished export is updated incrementally until its last full export is that old.
    `unread_types` are omitted, and recorded as not read.
    """
    if group is not None and not group.strip():
        raise SourceError("the group's id is empty")
    if patients and (group or method == "bulk"):
        raise SourceError("a list of patients is read one by one; it cannot be combined with a group or with Bulk Data")
    request = ExportRequest(
        client.base_url, group, tuple(sorted(set(patients))), tuple(query.build_url("") for query in queries)
    )
    client = client.with_accepted_withheld(mapper.site.accepted_withheld)
    is_recurring = full_export_days is not None
    with open_export_directory(out, request, today=today, restart=restart, may_change_ids=is_recurring) as directory:

        def build_exporters(omitted_types: Collection[str]) -> tuple[BulkExport, PatientExport]:
            directory.set_unread_types(omitted_types)
            read_queries = [query for query in queries if get_input_name(query) not in directory.draft.unread_types]
            bulk = BulkExport(client, directory, read_queries, mapper, workers, poll, progress)
            bulk.delete_abandoned_job()
            return bulk, PatientExport(
                client, directory, read_queries, mapper, workers, progress, records_server_time=is_recurring
            )

        try:
            checkpoint = directory.get_checkpoint(full_export_days or 0)
            if checkpoint and method in ("auto", checkpoint.method) and {*unread_types} <= {*directory.unread_types}:
                try:
                    IncrementalExport(directory, *build_exporters(directory.unread_types), checkpoint).run()
                except _INCREMENTAL_REFUSALS as error:
                    progress(f"Making a full export, since {error}", 0, None)
                    directory.reset_draft(request)
            if directory.draft.base is None:
                _run_export(directory, *build_exporters(unread_types), "crawl" if patients else method, progress)
        except (SourceError, OSError) as error:
            cause = f"cannot write the export: {error.strerror or error}" if isinstance(error, OSError) else error
            state = (
                "is marked as incomplete" if (out / INCOMPLETE_MARKER).exists() else "still holds the earlier export"
            )
            message = f"{cause}; {out} {state}"
            raise (
                AccessRefusedError(message, error.types)
                if isinstance(error, AccessRefusedError)
                else SourceError(message)
            ) from None
        draft, messages = directory.draft, out / MESSAGES_FILE_NAME
        if draft.unread_types:
            directory.add_message(f"Not read, because the server refused access: {', '.join(draft.unread_types)}")
    return ExportResult(
        draft.method, draft.patient_count, directory.files, messages if messages.exists() else None,
        is_incremental=draft.base is not None, unread_types=tuple(draft.unread_types),
    )  # fmt: skip


def _run_export(
    directory: ExportDirectory,
    bulk: BulkExport,
    patient_export: PatientExport,
    method: ExportMethod,
    progress: Progress,
) -> None:
    if directory.draft.final_names is not None:
        directory.publish()
    elif method == "crawl" or (method == "auto" and directory.draft.patients):
        patient_export.run()
    else:
        try:
            bulk.run()
        except BulkDataUnsupportedError as refusal:
            if method == "bulk":
                raise
            progress(f"Going patient by patient, since {refusal}", 0, None)
            try:
                patient_export.run()
            except PatientListUnavailableError as error:
                raise AccessRefusedError(f"{refusal}, and {error}") from None
