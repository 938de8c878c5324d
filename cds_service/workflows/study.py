"""Run a small-cohort study on files and write its report."""

from collections.abc import Sequence
from datetime import date
from pathlib import Path

import pandas as pd

from cds_service.config.settings import Settings
from cds_service.config.site import resolve_site_config
from cds_service.errors import ServiceError
from cds_service.output_paths import write_directory_atomically
from fhir_mapping.cohort.reader import read_cohort
from fhir_mapping.progress import Progress, ignore_progress
from fhir_mapping.tables.reader import is_table
from models.study.analysis import run_study
from models.study.cohort import CohortOrigin, build_cohort_table
from models.study.options import Options
from models.study.report import StudyReport
from models.study.table_reader import read_table


def study_files(
    paths: Sequence[Path],
    out: Path,
    settings: Settings,
    options: Options,
    *,
    today: date,
    as_of: date | None = None,
    save_table: bool = False,
    progress: Progress = ignore_progress,
) -> StudyReport:
    """`paths` is one table, or the FHIR files of a cohort. `as_of` defaults to the cohort's last date."""
    is_table_input = any(map(is_table, paths))
    if is_table_input and (len(paths) > 1 or as_of or save_table):
        raise ServiceError("give one table; several paths, --as-of and --save-table are for FHIR files")
    with write_directory_atomically(out) as temp_directory:
        if is_table_input:
            table, origin = read_table(paths[0], options.outcome), None
        else:
            table, origin = _build_cohort_table(paths, settings, as_of, today, progress)
        report = StudyReport(
            run_study(table, options, progress), ", ".join(path.resolve().name for path in paths), origin
        )
        report.write(temp_directory)
        if save_table:
            (temp_directory / "table.csv").touch(mode=0o600)
            table.to_csv(temp_directory / "table.csv", index=False, encoding="utf-8-sig")
    return report


def _build_cohort_table(
    paths: Sequence[Path], settings: Settings, as_of: date | None, today: date, progress: Progress
) -> tuple[pd.DataFrame, CohortOrigin]:
    with read_cohort(paths, resolve_site_config(settings, None).mapper, progress=progress) as cohort:
        return build_cohort_table(cohort, as_of or cohort.get_data_end(today))
