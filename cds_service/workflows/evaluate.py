"""Evaluate a model pack on a site's files. It needs the 'train' extra."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

from cds_service.config.settings import Settings
from cds_service.config.site import resolve_site_config
from cds_service.errors import ServiceError
from cds_service.output_paths import write_directory_atomically
from cds_service.workflows.train import build_clinic_rows, require_train_extra
from cds_service.workflows.unpooled_report import require_unpooled_path, write_unpooled_report
from fhir_mapping.cohort.reader import read_cohort
from fhir_mapping.progress import Progress, ignore_progress
from models.errors import ModelError
from models.inference.pack import STARTER_DIRECTORY, Pack, load_pack
from models.validation.reference import read_stored_report

if TYPE_CHECKING:
    from models.validation.input_report import InputReport
    from models.validation.report import ValidationReport

_PRELOADED_MODULES = ("models.validation.evaluation", "cds_service.workflows.report_context", "shap")


@dataclass(frozen=True)
class EvaluationResult:
    pack: Pack  # the recalibrated pack, if there is one
    report: "ValidationReport | InputReport"  # the latter if outcomes are too few to measure performance


def evaluate_files(
    paths: Iterable[Path | str],
    out: Path,
    settings: Settings,
    *,
    today: date,
    model: Path | str | None = None,
    recalibrate: bool = False,
    since: date | None = None,
    end: date | None = None,
    seed: int = 0,
    unpooled_report: Path | None = None,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
) -> EvaluationResult:
    """Write the report to the new directory `out` atomically, with a recalibrated pack if `recalibrate` is set."""
    require_train_extra()
    pack_name = model or settings.model
    if not pack_name:
        raise ServiceError("name the pack to evaluate with --model DIR, or with `model` in the settings")
    require_unpooled_path(unpooled_report, out)
    pack, files = load_pack(pack_name), list(paths)
    stored = read_stored_report(STARTER_DIRECTORY if pack_name == "starter" else Path(pack_name))
    site = resolve_site_config(settings, pack)
    with write_directory_atomically(out) as temp_directory:
        with read_cohort(files, site.mapper, scheduler=scheduler, progress=progress) as cohort:
            rows = build_clinic_rows(
                cohort, today, end, inputs=pack.inputs, preloaded_modules=_PRELOADED_MODULES, progress=progress
            )
        from cds_service.workflows.report_context import build_report_context
        from models.validation.evaluation import evaluate_pack
        from models.validation.input_report import TOO_FEW_OUTCOMES, InputReport

        context = build_report_context(files, settings, site.mapper)
        context = replace(context, model_facts={**stored.model_facts, **context.model_facts})
        evaluation = evaluate_pack(
            pack, stored.reference, rows, since=since, context=context, seed=seed, progress=progress
        )
        if isinstance(evaluation, InputReport):
            if recalibrate or unpooled_report:
                raise ModelError(TOO_FEW_OUTCOMES)
            evaluation.write(temp_directory, pack.manifest)
            return EvaluationResult(pack, evaluation)
        if recalibrate:
            pack, report = evaluation.recalibrate(
                temp_directory, site.mapping.model_dump(mode="json", exclude_defaults=True)
            )
        else:
            report = evaluation.build_report()
            report.write(temp_directory, pack.manifest)
        write_unpooled_report(unpooled_report, report, pack)
        return EvaluationResult(pack, report)
