"""The `rank` workflow: read files, rank the cohort, and write or save the outreach list."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from cds_service.config.settings import EhrConfig, Settings
from cds_service.config.site import load_site_config
from cds_service.errors import ServiceError
from cds_service.output_paths import write_file_atomically
from cds_service.workflows.cohorts import read_assessable_cohort
from cds_service.workflows.rank.csv_file import write_csv_list
from cds_service.workflows.rank.previous import read_previous_run
from cds_service.workflows.rank.quality_gate import DegradedRunError, find_input_problems, list_new_codes
from cds_service.workflows.rank.ranking import PreviousRun, RankingRun, get_model_id, rank_cohort
from cds_service.workflows.rank.rows import MAX_DATA_LAG, OutreachRow, RunMetadata
from fhir_mapping.export.directory import is_export_directory, lock_export_directory
from fhir_mapping.progress import Progress, ignore_progress
from models.inference.pack import Pack

if TYPE_CHECKING:
    from cds_service.store import Store

# In a smaller cohort, months without a record may be real non-attendance rather than an old export.
_MIN_CLINIC_SIZE = 20
_MAX_NOTED_CODE_COUNT = 5


def rank_files(
    paths: Iterable[Path | str],
    settings: Settings,
    *,
    now: datetime,
    out: Path | None = None,
    model: Path | str | None = None,
    as_of: date | None = None,
    top: int | None = None,
    previous: Path | None = None,
    save: bool = False,
    force: bool = False,
    ehr: str | None = None,
    scheduler: str | None = None,
    is_locked: bool = False,
    progress: Progress = ignore_progress,
) -> RankingRun:
    """Rank the patients in `paths`. `top` limits only `out`: the result and a saved run include every patient.

    Without a model, published risk factors set the order. With `save`, a run whose inputs are much worse than the last
    run's raises ServiceError and writes nothing, unless `force` is set. `is_locked` states that the caller holds the
    lock of the export directory.
    """
    paths, today = list(paths), now.astimezone().date()
    if out:
        require_list_suffix(out, "--out")
    if as_of and as_of > today:
        raise ServiceError(f"--as-of {as_of} is in the future, when every child would seem to have missed visits")
    ehr_config = select_ehr(settings, ehr) if save or ehr else None
    site = load_site_config(settings, model, ehr_config)
    previous_run = read_previous_run(previous, get_model_id(site.pack)) if previous else None

    notes = [site.notice] if site.notice else []
    with ExitStack() as stack:
        for path in map(Path, paths):
            if save and not is_locked and is_export_directory(path):
                stack.enter_context(lock_export_directory(path, exclusive=False))
        # Both are opened first, so that an error in either is raised before the cohort is read.
        temp_path = stack.enter_context(write_file_atomically(out)) if out else None
        store = stack.enter_context(closing(_open_store(settings))) if save else None
        with read_assessable_cohort(paths, site, as_of=as_of, scheduler=scheduler, progress=progress) as cohort:
            data_end = cohort.get_data_end(today)
            run_date = as_of or data_end
            if run_date - data_end > MAX_DATA_LAG and cohort.size >= _MIN_CLINIC_SIZE:
                # The model would read the missing records as missed visits and tests.
                notes.append(f"The records end on {data_end}, so the list is as of that date and not {run_date}.")
                run_date = data_end
            if previous_run and previous_run.as_of > run_date:
                raise ServiceError(f"{previous} is as of {previous_run.as_of}, which is after this list's {run_date}")
            if store and ehr_config and not previous_run and (saved := _load_run(store, ehr_config, before=run_date)):
                previous_run = PreviousRun.from_rows(saved.metadata, saved.rows)
            previous_run = previous_run and previous_run.apply_merges(cohort.merges)
            notes += [
                f"Patient {retired} has no risk: it was merged into {survivor}, who is not in the files."
                for retired, survivor in sorted(cohort.missing_survivors.items())
            ]
            run = rank_cohort(
                cohort, site.pack, run_date, now=now, options=settings.assessment_options, data_end=data_end,
                is_current=as_of is None, previous_run=previous_run, summarized_types=site.types if save else (),
                unread_types=cohort.scope.resolve_unread_types(run_date).unread_types, progress=progress,
            )  # fmt: skip
        if store and ehr_config:
            # A list for an earlier date is compared with the runs up to that date, which had fewer records.
            baseline = _load_run(store, ehr_config, before=as_of + timedelta(days=1) if as_of else date.max)
            notes += _check_inputs(run, baseline, site.pack, cohort.merges, force=force)
        if temp_path:
            write_list(temp_path, run, top, settings)
        if store and ehr_config:
            store.runs.save_run(ehr_config.fhir_server, run_date, run.metadata, run.rows, now=now, merges=cohort.merges)
    return replace(run, notes=(*run.notes, *notes))


def require_list_suffix(path: Path, option: str) -> None:
    if path.suffix.lower() not in (".csv", ".html"):
        raise ServiceError(f"{option} must end in .csv or .html, found {path.name}")


def select_ehr(settings: Settings, url: str | None) -> EhrConfig:
    if not settings.ehr:
        raise ServiceError("refresh, --save and --ehr need --config with an [[ehr]] table")
    if url is None and len(settings.ehr) == 1:
        return settings.ehr[0]
    if url and (ehr_config := settings.find_ehr(url)):
        return ehr_config
    raise ServiceError(f"--ehr must be one of {', '.join(ehr.fhir_server for ehr in settings.ehr)}")


def _open_store(settings: Settings) -> "Store":
    from cds_service.store import open_store  # slow to import, and most runs save nothing

    return open_store(settings.database_url)


def _load_run(store: "Store", ehr: EhrConfig, *, before: date) -> RankingRun | None:
    latest = store.runs.get_latest_run(ehr.fhir_server, RunMetadata, OutreachRow, before=before)
    return RankingRun(*latest) if latest else None


def _check_inputs(
    run: RankingRun, baseline: RankingRun | None, pack: Pack | None, merges: Mapping[str, Sequence[str]], *, force: bool
) -> list[str]:
    """Return notes for the operator, or raise DegradedRunError."""
    problems = "; ".join(find_input_problems(run, baseline, pack.manifest if pack else None, merges))
    if problems and not force:
        kept = f" The list as of {baseline.metadata.as_of} stays in use." if baseline else ""
        raise DegradedRunError(
            f"the list was not saved, because the records seem incomplete: {problems}.{kept}"
            " Run `t1d-cds check` on the files, or add --force if the change is real"
        )
    notes = [f"Saved with --force, although {problems}."] if problems else []
    if new_codes := list_new_codes(run, baseline):
        more = f" and {len(new_codes) - _MAX_NOTED_CODE_COUNT:,} more" if new_codes[_MAX_NOTED_CODE_COUNT:] else ""
        notes.append(
            f"Unmapped or excluded, and new since the last run: {', '.join(new_codes[:_MAX_NOTED_CODE_COUNT])}{more}."
            " `t1d-cds check` suggests settings for them."
        )
    if baseline and baseline.metadata.as_of > run.metadata.as_of:
        notes.append(f"The web list still shows the later run, as of {baseline.metadata.as_of}.")
    return notes


def write_list(temp_path: Path, run: RankingRun, top: int | None, settings: Settings) -> None:
    temp_path.touch(mode=0o600)
    if temp_path.suffix.lower() == ".html":
        from cds_service.workflows.rank.html_file import write_html_list

        write_html_list(temp_path, run, top, settings.outreach.first_admission_capacity)
    else:
        write_csv_list(temp_path, run, top)
