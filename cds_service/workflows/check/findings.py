"""The `check` workflow: data quality, mapping coverage and sample size."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import date
from functools import partial
from pathlib import Path
from typing import NamedTuple

from cds_service.config.settings import Settings
from cds_service.config.site import resolve_site_config
from cds_service.workflows.check.files import FileFindings, scan_files
from cds_service.workflows.check.patients import PatientFindings, count_patients
from fhir_mapping.clinical.timeline import Timeline
from fhir_mapping.cohort.reader import FileCohort, read_cohort
from fhir_mapping.errors import SourceError
from fhir_mapping.inputs import ALL_TYPES
from fhir_mapping.mapping.mapper import Mapper
from fhir_mapping.parsing.files import find_files
from fhir_mapping.progress import Progress, ignore_progress
from models.assessment.care_flags import CareFlagThresholds
from models.training.landmarks import FollowUp, list_follow_ups
from models.training.sample_size import (
    Sufficiency,
    assess_sufficiency,
    collect_follow_ups,
    list_last_dates,
    select_data_end,
)


@dataclass(frozen=True)
class CheckResult:
    files: FileFindings
    as_of: date | None = None
    children: PatientFindings | None = None
    stopped_by: str | None = None  # the error that prevented counting patients
    merges: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # retired ids by surviving id
    missing_survivors: Mapping[str, str] = field(default_factory=dict)  # absent surviving id by retired id
    sufficiency: Sufficiency | None = None
    unread_types: tuple[str, ...] = ()
    disabled_care_flags: tuple[str, ...] = ()


class _CheckedBatch(NamedTuple):
    findings: PatientFindings
    last_dates: list[date]
    follow_ups: list[FollowUp]


def check_files(
    paths: Iterable[Path | str],
    settings: Settings,
    *,
    today: date,
    as_of: date | None = None,
    validate: bool = True,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
) -> CheckResult:
    paths = list(paths)
    mapping, thresholds = resolve_site_config(settings, None).mapping, settings.assessment_options.care_flags
    mapper = Mapper(mapping, [name for name in ALL_TYPES if name not in settings.unavailable_types])
    files = scan_files(find_files(paths), mapper, validate=validate, scheduler=scheduler, progress=progress)
    try:
        with read_cohort(paths, mapper, as_of=as_of, scheduler=scheduler, progress=progress) as cohort:
            effective_date = as_of or cohort.get_data_end(today)
            children, sufficiency = _check_patients(cohort, as_of, today, thresholds, progress)
    except SourceError as error:
        return CheckResult(files, stopped_by=str(error))
    return CheckResult(
        files, effective_date, children, merges=cohort.merges, missing_survivors=cohort.missing_survivors,
        sufficiency=sufficiency, unread_types=cohort.scope.resolve_unread_types(effective_date).unread_types,
        disabled_care_flags=tuple(thresholds.disabled),
    )  # fmt: skip


def _check_patients(
    cohort: FileCohort, as_of: date | None, today: date, thresholds: CareFlagThresholds, progress: Progress
) -> tuple[PatientFindings, Sufficiency]:
    # Training's data end is known only after a pass over the timelines, and is usually this date.
    expected_end = cohort.get_data_end(as_of or today)
    children, last_dates, follow_ups = PatientFindings(), list[date](), list[FollowUp]()
    for batch in cohort.map(partial(_check_batch, as_of, today, expected_end, thresholds)):
        children.merge(batch.findings)
        last_dates += batch.last_dates
        follow_ups += batch.follow_ups
        progress("Counting children", children.statuses.total(), cohort.size)
    if (end := select_data_end(last_dates, as_of or today)) != expected_end:
        follow_ups = collect_follow_ups(cohort, end)
    return children, assess_sufficiency(follow_ups, end)


def _check_batch(
    as_of: date | None, today: date, end: date, thresholds: CareFlagThresholds, timelines: Iterable[Timeline]
) -> _CheckedBatch:
    batch = list(timelines)
    findings = count_patients(batch, as_of=as_of or end, is_current=as_of is None, thresholds=thresholds)
    return _CheckedBatch(findings, list_last_dates(batch, as_of or today), list_follow_ups(batch, end))
