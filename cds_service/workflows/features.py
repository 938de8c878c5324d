"""Load the feature matrix that training would use. It needs the 'train' extra."""

from collections.abc import Iterable
from datetime import date
from pathlib import Path

import pandas as pd

from cds_service.config.settings import Settings
from cds_service.config.site import resolve_site_config
from cds_service.workflows.train import build_clinic_rows
from fhir_mapping.cohort.reader import read_cohort
from fhir_mapping.inputs import select_extra_types
from fhir_mapping.mapping.mapper import Mapper
from fhir_mapping.progress import Progress, ignore_progress
from models.validation.frames import build_feature_frame


def load_features(
    paths: Iterable[Path | str],
    settings: Settings,
    *,
    today: date | None = None,
    end: date | None = None,
    answers: bool = True,
    notes: bool = False,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
) -> pd.DataFrame:
    """Return the rows of `train_pack` with the same arguments. `today` defaults to the current date."""
    site = resolve_site_config(settings, None)
    mapper = Mapper(site.mapping, (*site.types, *select_extra_types(answers=answers, notes=notes)))
    with read_cohort(paths, mapper, scheduler=scheduler, progress=progress) as cohort:
        rows = build_clinic_rows(cohort, today or date.today(), end, progress=progress)
    return build_feature_frame(rows, [feature.name for feature in site.mapping.features])
