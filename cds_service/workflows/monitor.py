"""The `monitor` workflow: join the served lists, cards and contacts to the admissions in a later export."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from datetime import date, timedelta
from functools import partial
from pathlib import Path

from cds_service.config.settings import Settings
from cds_service.config.site import load_site_config, resolve_site_config
from cds_service.errors import ServiceError
from cds_service.output_paths import write_directory_atomically
from cds_service.store import Store, open_store
from cds_service.workflows.cohorts import read_assessable_cohort
from cds_service.workflows.data_end import resolve_data_end
from cds_service.workflows.programme_record import read_programme_record
from cds_service.workflows.rank.job import select_ehr
from fhir_mapping.clinical.timeline import Cohort
from fhir_mapping.progress import Progress, ignore_progress
from models.features.catalogue import FEATURE_COLUMNS, label_features
from models.inference.manifest import HORIZON_DAYS
from models.inference.pack import Pack
from models.monitoring.answers import iter_cautions
from models.monitoring.histories import PatientHistory, build_histories
from models.monitoring.programme import ProgrammeRecord, join_programme
from models.monitoring.report import MonitoringReport
from models.monitoring.results import analyse_programme
from models.published.risk_factors import INPUT_FEATURES
from models.validation.suppression import MIN_CELL_SIZE

# Drift is measured over at least this period, however young the programme is.
_MIN_DRIFT_PERIOD = timedelta(90)
# The same children grow older, so these always shift in an export of current patients.
_AGEING_FEATURES = ("age", "duration")


def monitor_files(
    paths: Iterable[Path | str],
    out: Path,
    settings: Settings,
    *,
    today: date,
    end: date | None = None,
    ehr: str | None = None,
    seed: int = 0,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
) -> MonitoringReport:
    """Write report.html and report.json to the new directory `out` atomically.

    `end` is the last date with complete records. By default it is detected from the records, up to `today`.
    """
    if not settings.ehr:
        raise ServiceError("monitor needs --config with the service's database and an [[ehr]] table")
    ehr_config = select_ehr(settings, ehr)
    site = load_site_config(settings, None, ehr_config)
    with write_directory_atomically(out) as temp_directory:
        with closing(open_store(settings.database_url, create=False)) as store:
            record = load_programme(store, ehr_config.fhir_server, site.pack, settings)
        with read_assessable_cohort(paths, site, scheduler=scheduler, progress=progress) as cohort:
            report = build_monitoring_report(
                record,
                cohort,
                site.pack,
                settings,
                end=resolve_data_end(cohort, today, end),
                seed=seed,
                progress=progress,
            )
        report.write(temp_directory)
    return report


def load_programme(store: Store, ehr: str, pack: Pack | None, settings: Settings) -> ProgrammeRecord:
    record = read_programme_record(store, ehr, pack, settings.outreach)
    if not record.predictions:
        raise ServiceError(
            f"the database has no list or card with a prediction for {ehr};"
            " save lists with t1d-cds refresh or rank --save, or serve cards, silently if you wish"
        )
    return record


def build_monitoring_report(
    record: ProgrammeRecord,
    cohort: Cohort,
    pack: Pack | None,
    settings: Settings,
    *,
    end: date,
    seed: int = 0,
    min_cell_size: int = MIN_CELL_SIZE,
    progress: Progress = ignore_progress,
) -> MonitoringReport:
    """`end` is the data end date of `cohort`. Lower `min_cell_size` only for simulated children."""
    baseline_date = min(end - _MIN_DRIFT_PERIOD, *(prediction.as_of for prediction in record.predictions))
    histories: list[PatientHistory] = []
    inputs = pack.inputs if pack else None
    for batch in cohort.map(partial(build_histories, baseline_date=baseline_date, end=end, inputs=inputs)):
        histories += batch
        progress("Reading admissions", len(histories), cohort.size)
    programme = join_programme(record, histories, end)
    if programme.rows["patient"].min() >= len(histories):
        raise ServiceError(
            "no child on the saved lists or cards is in these files; expected an export of the same EHR, with the same"
            " Patient ids"
        )
    mapping = resolve_site_config(settings, pack).mapper.site
    features = label_features(mapping.features)
    columns = pack.model.used_columns if pack else [FEATURE_COLUMNS[name] for name in INPUT_FEATURES]
    results = analyse_programme(
        programme,
        baseline_date=baseline_date,
        input_labels={
            column: features[column].label for column in columns if features[column].name not in _AGEING_FEATURES
        },
        subgroup_labels={subgroup.name: subgroup.label for subgroup in mapping.subgroups},
        seed=seed,
        min_count=min_cell_size,
    )
    cautions = [*_iter_retention_cautions(settings.retention_days), *iter_cautions(results, programme)]
    return MonitoringReport(results, cautions, min_cell_size)


def _iter_retention_cautions(retention_days: int | None) -> Iterator[str]:
    if retention_days and retention_days <= HORIZON_DAYS:
        yield (
            f"retention_days is {retention_days}, so every list and card is deleted before its {HORIZON_DAYS} days"
            " have passed. Raise it to at least 730 to learn whether they predicted."
        )
    elif retention_days:
        yield f"Lists, cards and contacts are deleted after {retention_days} days, so outreach may have begun earlier."
