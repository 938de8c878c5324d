"""Train a model pack on a site's files. It needs the 'train' extra."""

from collections.abc import Collection, Iterable, Sequence
from datetime import date
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from cds_service.config.settings import Settings
from cds_service.config.site import resolve_site_config
from cds_service.errors import ServiceError
from cds_service.output_paths import write_directory_atomically
from cds_service.workflows.data_end import resolve_data_end
from cds_service.workflows.unpooled_report import require_unpooled_path, write_unpooled_report
from fhir_mapping.clinical.timeline import Cohort
from fhir_mapping.cohort.reader import read_cohort
from fhir_mapping.inputs import select_extra_types
from fhir_mapping.mapping.mapper import Mapper
from fhir_mapping.progress import Progress, ignore_progress
from models.inference.manifest import ALERT_SHARE
from models.pooling.statistics_file import STATISTICS_FILE, read_statistics
from models.training.rows import TrainingRows, build_rows
from models.training.sample_size import ModelRefusedError, require_admissions_to_end
from models.validation.patient_description import describe_patient

if TYPE_CHECKING:
    from models.training.pipeline import TrainingResult

#: A smaller clinic seldom has enough admissions for an LSTM, so torch is not imported in advance.
_MIN_TORCH_PRELOAD_SIZE = 300


def train_pack(
    paths: Iterable[Path | str],
    out: Path,
    settings: Settings,
    *,
    today: date,
    end: date | None = None,
    prior: Path | str | None = None,
    seed: int = 0,
    answers: bool = True,
    notes: bool = False,
    use_race: bool = False,
    alert_share: float = ALERT_SHARE,
    unpooled_report: Path | None = None,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
) -> "TrainingResult":
    """Write the pack and its report to the new directory `out` atomically.

    `end` is the last date with complete records. By default it is detected from the records, up to `today`.
    `prior` is an output directory of `pool` or `train`. If the model is refused, `out` gets only the statistics.
    `unpooled_report` names an HTML file, outside `out`, for a copy of the report with no small groups pooled.
    """
    require_train_extra()
    if not 0 < alert_share < 1:
        raise ServiceError(f"alert_share must lie between 0 and 1, found {alert_share}")
    if str(prior) == "starter":
        raise ServiceError("the starter pack is simulated, and is never a prior; train without --prior")
    require_unpooled_path(unpooled_report, out)
    files = list(paths)
    prior_sites = [] if prior is None else read_statistics(Path(prior))
    site = resolve_site_config(settings, None)
    with write_directory_atomically(out) as temp_directory:
        mapper = Mapper(site.mapping, (*site.types, *select_extra_types(answers=answers, notes=notes)))
        with read_cohort(files, mapper, scheduler=scheduler, progress=progress) as cohort:
            modules = ["models.training.pipeline", "cds_service.workflows.report_context"]
            modules += ["models.training.recurrent"] * (cohort.size >= _MIN_TORCH_PRELOAD_SIZE)
            rows = build_clinic_rows(cohort, today, end, preloaded_modules=modules, progress=progress)
        from cds_service.workflows.report_context import build_report_context
        from models.training.pipeline import train_from_rows

        if notes and "DocumentReference" not in rows.inputs:
            raise ServiceError(
                "notes were asked for, and the records hold no DocumentReference with plain text; omit --notes"
            )
        mapping = site.mapping.model_dump(mode="json", exclude_defaults=True)
        try:
            result = train_from_rows(
                rows,
                temp_directory,
                mapping=mapping,
                prior_sites=prior_sites,
                seed=seed,
                use_race=use_race,
                alert_share=alert_share,
                context=build_report_context(files, settings, mapper),
                progress=progress,
            )
            write_unpooled_report(unpooled_report, result.report, result.pack)
            return result
        except ModelRefusedError as error:
            refusal = error  # raised outside the block, so that the statistics are kept
    raise type(refusal)(f"{refusal}. No model was written; {out / STATISTICS_FILE} holds the statistics to pool")


def require_train_extra() -> None:
    """Fail before the records are read. The libraries take seconds to import, so that overlaps with building rows."""
    if not find_spec("xgboost"):
        raise ModuleNotFoundError("No module named 'xgboost'", name="xgboost")


def build_clinic_rows(
    cohort: Cohort,
    today: date,
    end: date | None,
    *,
    inputs: Collection[str] | None = None,
    preloaded_modules: Sequence[str] = (),
    progress: Progress,
) -> TrainingRows:
    """Return training rows whose outcome windows end within the period of complete records."""
    rows = build_rows(
        cohort,
        resolve_data_end(cohort, today, end),
        inputs=inputs,
        describe=describe_patient,
        preloaded_modules=preloaded_modules,
        progress=progress,
    )
    require_admissions_to_end(rows)
    return rows
