"""Shewhart control charts of the admission rate, the mean risk and the alert rate."""

from collections.abc import Sequence
from datetime import date, timedelta
from math import ceil, sqrt

import numpy as np
import pandas as pd
from msgspec import Struct

from models.features.periods import PERIOD_DAYS
from models.monitoring.histories import PatientHistory
from models.training.outcomes import build_outcomes
from models.training.sample_size import require_admissions_to_end
from models.validation.resampling import Estimate, Resamples, compute_estimate, divide_arrays, round_significant
from models.validation.suppression import pool_small_groups

_SIGMA_COUNT = 3
_MIN_EXPECTED_COUNT = 5  # of admissions in a point, for normal limits to apply
_QUARTER_DAYS = 91
_BASELINE_QUARTER_COUNT = 8
_DAYS_PER_100_YEARS = 36_525


class ChartPoint(Struct, frozen=True):
    first_date: date
    last_date: date
    value: float
    low: float  # the control limits
    high: float

    @property
    def is_outside(self) -> bool:
        return not self.low <= self.value <= self.high


class ControlChart(Struct, frozen=True):
    centre: float
    points: list[ChartPoint]


class AdmissionTrend(Struct, frozen=True):
    """Rates are per 100 patient-years, among all children with type 1 diabetes in the export."""

    start_date: date  # of outreach, or without contacts of the predictions
    chart: ControlChart | None = None  # centred on `rate_before`, or without it on `rate_since`
    rate_before: Estimate | None = None
    rate_since: Estimate | None = None
    rate_ratio: Estimate | None = None


def require_complete_admissions(histories: Sequence[PatientHistory], end: date) -> None:
    """Raise ModelError if admissions stop well before `end`, which would look like a successful programme."""
    grid = [end - timedelta(PERIOD_DAYS * index) for index in range(16, 0, -1)]
    follow_ups = [
        history.build_follow_up([as_of for as_of in grid if history.at_risk[0] <= as_of < history.at_risk[1]])
        for history in histories
        if history.at_risk
    ]
    require_admissions_to_end(build_outcomes(follow_ups, end))


def measure_admission_trend(
    histories: Sequence[PatientHistory], start_date: date, end: date, seed: int, min_count: int
) -> AdmissionTrend:
    patients = [(history.at_risk, history.admissions) for history in histories if history.at_risk]
    if not patients:
        return AdmissionTrend(start_date)
    start, stop = min(start_date, end).toordinal(), end.toordinal()
    edges = np.array([*range(start - _BASELINE_QUARTER_COUNT * _QUARTER_DAYS, stop, _QUARTER_DAYS), stop])
    periods = np.array([[limit.toordinal() for limit in at_risk] for at_risk, _ in patients])
    # Both are by patient and quarter.
    exposure = np.diff(edges.clip(periods[:, :1], periods[:, 1:]), axis=1) / _DAYS_PER_100_YEARS
    counts = np.zeros_like(exposure)
    for index, ((first_date, last_date), admissions) in enumerate(patients):
        days = [event_date.toordinal() for event_date in admissions if first_date < event_date <= last_date]
        counts[index] = np.diff(np.searchsorted(days, edges, "right"))

    # Points span equal periods. Pooling quarters by their own counts alone would single out the worst ones.
    admitted_per_quarter = max((counts > 0).sum(), 1) / max(exposure.any(axis=0).sum(), 1)
    quarters_per_point = ceil(max(1.5 * min_count, _MIN_EXPECTED_COUNT) / admitted_per_quarter)

    def pool_quarters(is_before: bool) -> list[list[int]]:
        indices = np.flatnonzero(exposure.any(axis=0) & ((edges[:-1] < start) == is_before))
        chunks = np.array_split(indices, max(len(indices) // quarters_per_point, 1))

        def list_quarters(names: list[str]) -> list[int]:
            return [int(index) for name in names for index in chunks[int(name)]]

        def count_admitted(names: list[str]) -> int:
            return int(counts[:, list_quarters(names)].any(axis=1).sum())

        pools = pool_small_groups(map(str, range(len(chunks))), count_admitted, ordered=True, min_count=min_count)
        return [list_quarters(pool) for pool in pools if count_admitted(pool) >= min_count]

    before, since = pool_quarters(True), pool_quarters(False)
    if not (before or since):
        return AdmissionTrend(start_date)
    resamples = Resamples(np.arange(len(patients)), seed)
    before_draws, since_draws = (
        divide_arrays(
            *(
                resamples.sum_rows(values[:, [i for pool in pools for i in pool]].sum(axis=1))
                for values in (counts, exposure)
            )
        )
        for pools in (before, since)
    )
    pools, reference_count = before + since, len(before or since)
    pool_counts, pool_exposure = (
        np.column_stack([values[:, pool].sum(axis=1) for pool in pools]) for values in (counts, exposure)
    )
    rates = pool_counts.sum(axis=0) / pool_exposure.sum(axis=0)
    centre, reference_exposure = float((before_draws if before else since_draws)[0]), pool_exposure[:, :reference_count]
    # Some children are admitted repeatedly, so counts vary more than a Poisson variable.
    dispersion = max(1, ((pool_counts - rates * pool_exposure) ** 2).sum() / pool_counts.sum())
    points = []
    for index, pool in enumerate(pools):
        # A point outside the reference period is also compared with a centre line that is itself uncertain.
        inverse_exposure = 1 / pool_exposure[:, index].sum() + (index >= reference_count) / reference_exposure.sum()
        dates = date.fromordinal(edges[pool[0]] + 1), date.fromordinal(edges[pool[-1] + 1])
        points.append(_build_point(*dates, rates[index], centre, sqrt(dispersion * centre * inverse_exposure)))
    return AdmissionTrend(
        start_date,
        ControlChart(round_significant(centre), points),
        compute_estimate(before_draws),
        compute_estimate(since_draws),
        compute_estimate(divide_arrays(since_draws, before_draws)),
    )


def build_mean_chart(rows: pd.DataFrame, column: str, min_count: int) -> ControlChart | None:
    """Chart the monthly mean of `column`, from each patient's last prediction in the month.

    The centre line is the mean of the earlier half of the points, so that a recent change does not move it.
    """
    month = rows["as_of"].dt.strftime("%Y-%m")
    patients = {str(name): set(group) for name, group in rows.groupby(month)["patient"]}
    pools = pool_small_groups(
        sorted(patients),
        lambda names: len(set().union(*(patients[name] for name in names))),
        ordered=True,
        min_count=max(min_count, 2),
    )
    parts = [rows[month.isin(pool)].drop_duplicates("patient", keep="last") for pool in pools]
    if len(parts) < 2:
        return None
    centre = float(np.mean([part[column].mean() for part in parts[: len(parts) // 2]]))
    deviation = float(pd.concat(parts)[column].astype(float).std())
    points = [
        _build_point(
            part["as_of"].min().date(),
            part["as_of"].max().date(),
            part[column].mean(),
            centre,
            deviation / sqrt(len(part)),
        )
        for part in parts
    ]
    return ControlChart(round_significant(centre), points)


def _build_point(first_date: date, last_date: date, value: float, centre: float, sigma: float) -> ChartPoint:
    limits = max(centre - _SIGMA_COUNT * sigma, 0), centre + _SIGMA_COUNT * sigma
    return ChartPoint(first_date, last_date, *map(round_significant, (value, *limits)))
