"""Read and assess a cohort in batches."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import date
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import TypeVar

from cds_service.config.site import SiteConfig
from cds_service.errors import ServiceError
from fhir_mapping.clinical.timeline import Cohort, Timeline
from fhir_mapping.cohort.reader import FileCohort, read_cohort
from fhir_mapping.inputs import BEST_EFFORT_TYPES
from fhir_mapping.progress import Progress, ignore_progress
from models.assessment.assess import assess_snapshots
from models.assessment.options import DEFAULT_OPTIONS, AssessmentOptions
from models.assessment.results import Assessment
from models.inference.pack import Pack

T = TypeVar("T")

_MIN_PROGRESS_SIZE = 2000  # smaller cohorts finish too quickly to need a progress bar
# A resource type may be absent if at most this many patients are expected to have it, as in a small sample.
_MAX_EXPECTED_PATIENT_COUNT = 50

_log = logging.getLogger(__name__)


@contextmanager
def read_assessable_cohort(
    paths: Iterable[Path | str],
    site: SiteConfig,
    *,
    as_of: date | None = None,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
) -> Iterator[FileCohort]:
    with read_cohort(paths, site.mapper, as_of=as_of, scheduler=scheduler, progress=progress) as cohort:
        if site.pack:
            _require_types(cohort, site.pack, (name for name in site.types if name not in BEST_EFFORT_TYPES))
        yield cohort


def _require_types(cohort: FileCohort, pack: Pack, types: Iterable[str]) -> None:
    """Raise if a model input type is absent, since an omitted file would bias every risk."""
    prevalence = pack.manifest.held_by or {}
    expected_types = (name for name in types if prevalence.get(name, 0) * cohort.size > _MAX_EXPECTED_PATIENT_COUNT)
    if missing_types := [name for name in expected_types if name not in cohort.types]:
        message = (
            f"model reads {' and '.join(missing_types)}, and the files hold none for any of {cohort.size:,} patients"
        )
        if not pack.simulated:
            raise ServiceError(f"the {message}; add those files, or train or recalibrate on records without them")
        _log.warning("The %s; only a simulated model goes on without them", message)


def assess_cohort(
    cohort: Cohort,
    as_of: date,
    pack: Pack | None,
    transform: Callable[[Assessment], T],
    *,
    options: AssessmentOptions = DEFAULT_OPTIONS,
    live: bool = False,
    patient_id: str | None = None,
    progress: Progress = ignore_progress,
) -> list[T]:
    """Return `transform` of each assessment, in order of patient id. `transform` runs in the worker processes."""
    results: list[tuple[str, T]] = []
    for batch in cohort.map(partial(_assess_batch, as_of, pack, options, transform, live, patient_id)):
        results += batch
        if cohort.size >= _MIN_PROGRESS_SIZE:
            progress("Assessing", len(results), cohort.size)
    return [result for _, result in sorted(results, key=itemgetter(0))]


def _assess_batch(
    as_of: date,
    pack: Pack | None,
    options: AssessmentOptions,
    transform: Callable[[Assessment], T],
    live: bool,
    patient_id: str | None,
    batch: Iterable[Timeline],
) -> list[tuple[str, T]]:
    snapshots = (
        timeline.get_snapshot(as_of, live=live) for timeline in batch if patient_id in (None, timeline.demographics.id)
    )
    return [(assessment.patient, transform(assessment)) for assessment in assess_snapshots(snapshots, pack, options)]
