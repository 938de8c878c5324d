"""Levels and trends of CGM summaries, shared by the features, the drivers and the care flags."""

from collections.abc import Sequence
from datetime import timedelta
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from fhir_mapping.clinical.facts import CgmResult
from fhir_mapping.clinical.timeline import PatientSnapshot
from models.features import supplied

#: An older summary gives no level, and a baseline reaches this far back from the latest one.
MAX_AGE_DAYS = 183
# Daily summaries are averaged over the standard 14-day report period.
_LEVEL_WINDOW = timedelta(days=14)


class CgmTrend(NamedTuple):
    level: float  # the mean of the summaries that end within 14 days of the latest
    baseline: float | None  # the mean of the earlier ones; None if there are none
    results: Sequence[CgmResult]  # of both, oldest first

    @property
    def latest(self) -> CgmResult:
        return self.results[-1]

    @property
    def change(self) -> float | None:
        return None if self.baseline is None else self.level - self.baseline

    @property
    def mean(self) -> float:
        return fmean([result.value for result in self.results])


def get_cgm_series(snapshot: PatientSnapshot, metric: str, max_age_days: int | None = None) -> list[CgmResult]:
    """Return one result per end date, oldest first. `metric` is a CGM concept, "wear" or "time_below_range"."""

    def index_by_date(concept: str) -> dict[int, CgmResult]:
        results: dict[int, CgmResult] = {}
        for result in reversed(snapshot.cgm_results.get(concept, ())):
            age_days = (snapshot.as_of - result.event_date).days
            if max_age_days is not None and age_days > max_age_days:
                break
            # Of a 14-day and a 90-day report that end together, the shorter is the more current.
            if age_days not in results or (result.period_days or 0) < (results[age_days].period_days or 0):
                results[age_days] = result
        return results

    if metric == "wear":
        by_age = {
            age_days: replace(worn, value=min(100 * worn.value / worn.period_days, 100))
            for age_days, worn in index_by_date("cgm_days_worn").items()
            if worn.period_days
        } | index_by_date("cgm_time_active")
    elif metric == "time_below_range":
        very_low = index_by_date("time_very_low")
        by_age = {
            age_days: replace(low, value=low.value + very_low[age_days].value)
            for age_days, low in index_by_date("time_low").items()
            if age_days in very_low
        }
    else:
        by_age = index_by_date(metric)
    return [by_age[age_days] for age_days in sorted(by_age, reverse=True)]


def get_cgm_trend(snapshot: PatientSnapshot, metric: str, max_age_days: int = MAX_AGE_DAYS) -> CgmTrend | None:
    """Return None if no summary of `metric` ended in the past `max_age_days`."""
    if not snapshot.cgm_results:
        return None
    series = get_cgm_series(snapshot, metric, max_age_days + MAX_AGE_DAYS)
    if not series or (snapshot.as_of - (end_date := series[-1].event_date)).days > max_age_days:
        return None
    results = [result for result in series if (end_date - result.event_date).days <= MAX_AGE_DAYS]
    recent = [result.value for result in results if end_date - result.event_date < _LEVEL_WINDOW]
    if results[-1].source == supplied.SOURCE:  # a what-if answer is the level itself
        recent = recent[-1:]
    earlier = [result.value for result in results[: -len(recent)]]
    return CgmTrend(fmean(recent), fmean(earlier) if earlier else None, results)
