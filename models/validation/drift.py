"""Input drift from the training population, measured by the population stability index."""

from typing import Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from scipy.special import chdtri

from models.arrays import Floats, Integers
from models.validation.resampling import round_significant
from models.validation.suppression import MIN_CELL_SIZE

# The conventional thresholds of the population stability index.
MODERATE_SHIFT, LARGE_SHIFT = 0.1, 0.25
_MIN_BIN_SHARE = 0.005
_FLAG_CUTS = [0.5]  # separates a flag's two values even when one is rare
#: If this many patients are expected to have an input, the probability that none has is under 1 in 20,000.
MIN_EXPECTED_COUNT = 10


class InputDistribution(Struct, frozen=True):
    """A histogram of one input. Small bins count as empty, so that subtraction cannot recover them."""

    cuts: list[float]  # a value equal to a cut falls below it
    shares: list[float]  # of each bin, and last of missing values
    mean: float | None


class InputShift(Struct, frozen=True):
    name: str
    stability_index: float
    size: str  # small, moderate or large
    mean: tuple[float | None, float | None]  # in training, and now
    missing: tuple[float, float]
    drives_risk: bool = False  # whether the risk uses it, rather than only the LSTM
    is_absent: bool = False  # it was common, and no patient has it now
    dates: Literal["all", "latest"] = "all"  # "latest" is the clinic's list on the data end date


def compute_distribution(values: Floats, patient_index: Integers, min_count: int = MIN_CELL_SIZE) -> InputDistribution:
    observed = values[~np.isnan(values)]
    quantiles = np.quantile(observed, [0.1, 0.3, 0.5, 0.7, 0.9]) if len(observed) else observed
    flag_cuts = _FLAG_CUTS if np.isin(observed, (0, 1)).all() else []
    return _build_histogram(
        values, patient_index, flag_cuts or sorted({float(f"{cut:.2g}") for cut in quantiles}), min_count
    )


def _assign_bins(values: Floats, cuts: list[float]) -> Integers:
    return np.where(np.isnan(values), len(cuts) + 1, np.searchsorted(np.array(cuts, values.dtype), values))


def _build_histogram(
    values: Floats, patient_index: Integers, cuts: list[float], min_count: int = MIN_CELL_SIZE
) -> InputDistribution:
    bins, size = _assign_bins(values, cuts), len(cuts) + 2
    patient_counts = np.bincount(np.unique(patient_index.astype(np.int64) * size + bins) % size, minlength=size)
    is_reported = patient_counts[bins] >= min_count
    shares = np.bincount(bins[is_reported], minlength=size) / max(is_reported.sum(), 1)
    observed = values[is_reported & ~np.isnan(values)]
    return InputDistribution(
        cuts, shares.round(3).tolist(), round_significant(observed.mean()) if len(observed) else None
    )


def compare_samples(name: str, earlier: Floats, later: Floats) -> InputShift:
    """Compare two samples with one value per patient. Suppressing small bins first would look like a shift."""
    earlier_index = np.arange(len(earlier))
    exact, shown = compute_distribution(earlier, earlier_index, 0), compute_distribution(earlier, earlier_index)
    shift = measure_shift(name, exact, len(earlier), later, np.arange(len(later)))
    return replace(shift, mean=(shown.mean, shift.mean[1]), missing=(shown.shares[-1], shift.missing[1]))


def measure_shift(
    name: str, reference: InputDistribution, reference_count: int, values: Floats, patient_index: Integers
) -> InputShift:
    """Compare `values` with the `reference` distribution of `reference_count` patients."""
    current = _build_histogram(values, patient_index, reference.cuts)
    shares = np.bincount(_assign_bins(values, reference.cuts), minlength=len(reference.shares)) / len(patient_index)
    # An empty bin would make the index infinite, and may be a suppressed small cell.
    min_share = max(_MIN_BIN_SHARE, MIN_CELL_SIZE / 2 / reference_count)
    old, new = np.maximum(reference.shares, min_share), np.maximum(shares, min_share)
    index = round(float((new - old) @ np.log(new / old)), 3)
    # Without drift the index is a scaled chi-squared variable, which is large in small samples.
    patient_count = len(np.unique(patient_index))
    critical_value = chdtri(len(old) - 1, 0.01) * (1 / reference_count + 1 / patient_count)
    size = "small" if index < max(MODERATE_SHIFT, critical_value) else "moderate" if index < LARGE_SHIFT else "large"
    # The index understates the loss of an uncommon input, which is what a changed code causes.
    present_bins = slice(1, 2) if reference.cuts == _FLAG_CUTS else slice(-1)
    expected_count = sum(reference.shares[present_bins]) * patient_count
    is_absent = bool(expected_count >= MIN_EXPECTED_COUNT and not shares[present_bins].any())
    means, missing = (reference.mean, current.mean), (reference.shares[-1], current.shares[-1])
    return InputShift(name, index, "large" if is_absent else size, means, missing, is_absent=is_absent)
