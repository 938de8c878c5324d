"""Cluster bootstrap confidence intervals. A patient's rows are correlated, so patients are resampled."""

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.special import betaincinv

from models.arrays import Floats, Integers, Mask, split_batches
from models.reporting.formats import format_interval, format_number, format_percent, format_percent_interval

_RESAMPLE_COUNT = 500
_DRAW_BATCH_SIZE = 50  # limits the memory of the drawn indices


class Estimate(Struct, frozen=True):
    """A point estimate with its 95% confidence interval. An undefined or infinite limit is None."""

    value: float
    low: float | None
    high: float | None


class Resamples:
    """Bootstrap resamples of patients, stored as one weight per patient.

    Every metric is a function of sums over rows, so all resamples take one sparse product. The last axis of a result
    holds the original sample and then the resamples.
    """

    def __init__(self, patient_index: Integers, seed: int, draws: int = _RESAMPLE_COUNT) -> None:
        patients, self._patient_index = np.unique(patient_index, return_inverse=True)
        patient_count = len(patients)
        rng, self.weights = np.random.default_rng(seed), np.ones((patient_count, draws + 1))
        for batch in split_batches(draws, _DRAW_BATCH_SIZE):
            weights = self.weights[:, 1:][:, batch]
            drawn = rng.integers(patient_count, size=weights.shape)
            cells = drawn * weights.shape[1] + np.arange(weights.shape[1])
            weights[:] = np.bincount(cells.ravel(), minlength=weights.size).reshape(weights.shape)

    def sum_by_bucket(self, bucket: Integers | Mask, size: int, values: ArrayLike = 1.0) -> Floats:
        """Return the sum of `values` in each of `size` buckets."""
        cells = np.broadcast_to(np.asarray(values, dtype=float), bucket.shape)
        table = sparse.csr_array((cells, (bucket.astype(int), self._patient_index)), shape=(size, len(self.weights)))
        table.eliminate_zeros()
        return np.asarray(table @ self.weights)

    def sum_rows(self, values: ArrayLike = 1.0) -> Floats:
        cells = np.broadcast_to(np.asarray(values, dtype=float), self._patient_index.shape)
        return np.asarray(np.bincount(self._patient_index, cells) @ self.weights)

    def count_patients(self, selected: Mask) -> int:
        return int(np.count_nonzero(np.bincount(self._patient_index[selected])))

    def estimate_share(self, selected: Mask, among: Mask | None = None) -> Estimate | None:
        """Return the share of the rows `among` (default: all) that are `selected`."""
        among = np.ones(len(selected), bool) if among is None else among
        draws = divide_arrays(self.sum_rows(selected & among), self.sum_rows(among))
        return compute_share_estimate(draws, self.count_patients(among))


def divide_arrays(numerator: Floats, denominator: Floats) -> Floats:
    """Divide without warnings: 0 / 0 is NaN and x / 0 is infinite, which `compute_estimate` handles."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return numerator / denominator


def compute_estimate(draws: Floats) -> Estimate | None:
    """Return the estimate with its percentile interval, or None if the sample's own value is not finite."""
    if not np.isfinite(draws[0]):
        return None
    defined = draws[1:][~np.isnan(draws[1:])]
    if len(defined) < 0.95 * (len(draws) - 1):
        return Estimate(round_significant(draws[0]), None, None)
    low, high = (
        round_significant(limit) if np.isfinite(limit) else None
        for limit in np.quantile(defined, [0.025, 0.975], method="nearest")
    )
    if low == high:  # resampling cannot vary an outcome that was never seen, which is not certainty
        return Estimate(round_significant(draws[0]), None, None)
    return Estimate(round_significant(draws[0]), low, high)


def compute_share_estimate(draws: Floats, patient_count: int) -> Estimate | None:
    """Like `compute_estimate`, for a share whose denominator holds `patient_count` patients.

    The bootstrap is too narrow near 0 and 1. An interval that reaches either is widened to the Clopper-Pearson one.
    """
    if (estimate := compute_estimate(draws)) is None:
        return None
    if estimate.low and estimate.high and estimate.high < 1:
        return estimate
    count = patient_count * float(np.clip(draws[0], 0, 1))
    low = betaincinv(count, patient_count - count + 1, 0.025) if count > 0 else 0
    high = betaincinv(count + 1, patient_count - count, 0.975) if count < patient_count else 1
    if estimate.low is not None and estimate.high is not None:
        low, high = min(low, estimate.low), max(high, estimate.high)
    return Estimate(estimate.value, round_significant(low), round_significant(high))


def round_significant(value: float | np.floating) -> float:
    return float(f"{value:.4g}")


def format_estimate(estimate: Estimate, digits: int = 2) -> str:
    """Return the value and its interval, such as "0.75, 0.70 to 0.80"."""
    has_limits = estimate.low is not None and estimate.high is not None
    limits = f", {format_interval((estimate.low, estimate.high), digits)}" if has_limits else ""
    return f"{format_number(estimate.value, digits)}{limits}"


def format_share_estimate(estimate: Estimate) -> str:
    """Return the share and its interval, such as "7% (2% to 15%)"."""
    has_limits = estimate.low is not None and estimate.high is not None
    limits = f" ({format_percent_interval((estimate.low, estimate.high))})" if has_limits else ""
    return f"{format_percent(estimate.value)}{limits}"
