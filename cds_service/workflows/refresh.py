"""The `refresh` workflow: update an EHR's export, rank it, save the list and delete expired records."""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import datetime
from hashlib import sha256
from pathlib import Path

from cds_service.config.settings import EhrConfig, Settings
from cds_service.output_paths import write_file_atomically
from cds_service.store import open_store
from cds_service.store.retention import purge_expired
from cds_service.workflows.export import export_from_server, read_patient_ids
from cds_service.workflows.rank.job import rank_files, require_list_suffix, select_ehr, write_list
from cds_service.workflows.rank.quality_gate import DegradedRunError
from cds_service.workflows.rank.ranking import RankingRun
from fhir_mapping.export.cohort_export import ExportResult
from fhir_mapping.export.directory import create_export_directory, discard_checkpoint, lock_export_directory
from fhir_mapping.progress import Progress, ignore_progress


@dataclass(frozen=True)
class RefreshResult:
    directory: Path
    export: ExportResult
    run: RankingRun
    lists: tuple[Path, ...]


def refresh_ehr(
    settings: Settings,
    *,
    now: datetime,
    ehr: str | None = None,
    full: bool = False,
    restart: bool = False,
    force: bool = False,
    progress: Progress = ignore_progress,
) -> RefreshResult:
    """Refresh the `[[ehr]]` whose `fhir_server` is `ehr`, which may be omitted if there is only one.

    `full` exports everything, `restart` also discards an unfinished export, and `force` saves a degraded run.
    """
    ehr_config = select_ehr(settings, ehr)
    options, url, today = ehr_config.refresh, ehr_config.fhir_server, now.astimezone().date()
    directory, lists = get_export_directory(settings, ehr_config), tuple(map(Path, options.out))
    for path in lists:
        require_list_suffix(path, "refresh.out")
    patient_ids = read_patient_ids(Path(options.patients)) if options.patients else []
    create_export_directory(directory)
    with ExitStack() as stack:
        stack.enter_context(lock_export_directory(directory, exclusive=True))
        # Opened first, so that a database error is raised before an export that may take hours.
        store = stack.enter_context(closing(open_store(settings.database_url)))
        export = export_from_server(
            url, directory, settings, today=today, model=None, group=options.group, patient_ids=patient_ids,
            method=options.method, answers=options.answers, notes=False, restart=restart, workers=options.workers,
            poll=None, trusted_urls=options.trust, full_export_days=0 if full or restart else options.full_export_days,
            progress=progress,
        )  # fmt: skip
        try:
            run = rank_files(
                [directory], settings, now=now, as_of=today, save=True, force=force, ehr=url, is_locked=True,
                progress=progress,
            )  # fmt: skip
        except DegradedRunError:
            # Changes would not bring back the missing records, so the next export must be full.
            discard_checkpoint(directory)
            raise
        for path in lists:
            with write_file_atomically(path) as temp_path:
                write_list(temp_path, run, None, settings)
        purge_expired(store.database, now, settings.retention_days)
    return RefreshResult(directory, export, run, lists)


def get_export_directory(settings: Settings, ehr: EhrConfig) -> Path:
    if ehr.refresh.directory:
        return Path(ehr.refresh.directory)
    return settings.directory / "exports" / sha256(ehr.fhir_server.encode()).hexdigest()[:12]
