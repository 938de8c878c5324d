"""Measured glycaemic control, which takes precedence over the published models' predictions."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import pairwise
from statistics import fmean
from typing import Literal

from fhir_mapping.clinical.facts import Bound, Measurement
from fhir_mapping.clinical.hba1c_units import Hba1cUnit
from fhir_mapping.clinical.timeline import PatientSnapshot
from models.published.predictors import POOR_CONTROL_PERCENT

Side = Literal["above", "at", "below"]
Trend = Literal["rising", "falling", "steady", "variable"]

DEFAULT_TARGET = 7.0

# A result this soon after onset shows the untreated disease, not control.
_ONSET_WINDOW = timedelta(days=30)
_TREND_WINDOW = timedelta(days=548)
_TREND_RESULT_COUNT = 4
# In percentage points: the smallest change that is a trend, and the largest step against one.
_MIN_TREND_CHANGE, _MAX_TREND_REVERSAL = 0.5, 0.2


@dataclass(frozen=True, slots=True)
class MeasuredControl:
    target: float
    latest: Measurement | None  # the mean of its day
    latest_result_count: int  # the number of results on that date
    predates_onset: bool  # the latest is from before the diabetes
    mean: float | None  # of follow-up, to one decimal, so that what is shown is what is compared
    mean_bound: Bound  # where some results were bounds
    result_count: int  # days of follow-up with a result
    since: date | None
    recent_results: tuple[Measurement, ...] = ()  # the last few of follow-up, oldest first
    unit: Hba1cUnit = "%"  # of display text

    @property
    def trend(self) -> Trend | None:
        """The direction of `recent_results`. None for fewer than two, or if a bound hides a value."""
        values = [result.value for result in self.recent_results]
        if len(values) < 2 or any(result.bound for result in self.recent_results):
            return None
        if round(max(values) - min(values), 1) < _MIN_TREND_CHANGE:
            return "steady"
        return _find_direction(values) or _find_direction(values[-3:]) or "variable"

    @property
    def poor_control(self) -> bool | None:
        """The study's outcome. None with no follow-up, or where a bound leaves it open."""
        side = None if self.mean is None else compare_to_level(self.mean, self.mean_bound, POOR_CONTROL_PERCENT)
        return None if side is None else side != "below"

    @property
    def above_target(self) -> bool:
        return self._compare_latest(self.target) == "above"

    @property
    def latest_is_poor(self) -> bool:
        return self._compare_latest(POOR_CONTROL_PERCENT) in ("at", "above")

    def _compare_latest(self, level: float) -> Side | None:
        return (
            compare_to_level(self.latest.value, self.latest.bound, level) if self.latest and self.result_count else None
        )


def _find_direction(values: Sequence[float]) -> Trend | None:
    change = round(values[-1] - values[0], 1)
    steps = [round(later - earlier, 1) for earlier, later in pairwise(values)]
    if change >= _MIN_TREND_CHANGE and min(steps) >= -_MAX_TREND_REVERSAL:
        return "rising"
    return "falling" if change <= -_MIN_TREND_CHANGE and max(steps) <= _MAX_TREND_REVERSAL else None


def compare_to_level(percent: float, bound: Bound, level: float) -> Side | None:
    """Compare `percent` to `level` at one decimal. Return None if `bound` allows both sides, as ">6.5" does for 7."""
    rounded, level = round(percent, 1), round(level, 1)
    if bound == ">":
        return "above" if rounded >= level else None
    if bound == "<":
        return "below" if rounded <= level else None
    return "above" if rounded > level else "at" if rounded == level else "below"


def compute_measured_control(snapshot: PatientSnapshot, target: float = DEFAULT_TARGET) -> MeasuredControl:
    results = snapshot.get_daily_means("hba1c")
    start_date = date.min
    if snapshot.onset:
        start_date = snapshot.onset.event_date + (
            _ONSET_WINDOW + timedelta(days=1) if snapshot.onset.confirmed else timedelta()
        )
    follow_up = [result for result in results if result.event_date >= start_date]
    bounds = {result.bound for result in follow_up if result.bound}
    latest = results[-1] if results else None
    return MeasuredControl(
        target=target,
        latest=latest,
        latest_result_count=sum(result.event_date == latest.event_date for result in snapshot.hba1c) if latest else 0,
        predates_onset=bool(
            latest and snapshot.onset and latest.event_date < snapshot.onset.event_date - _ONSET_WINDOW
        ),
        mean=round(fmean(result.value for result in follow_up), 1) if follow_up else None,
        mean_bound=bounds.pop() if len(bounds) == 1 else None,
        result_count=len(follow_up),
        since=follow_up[0].event_date if follow_up else None,
        recent_results=tuple(
            result
            for result in follow_up[-_TREND_RESULT_COUNT:]
            if follow_up[-1].event_date - result.event_date <= _TREND_WINDOW
        ),
        unit=snapshot.hba1c_unit,
    )
