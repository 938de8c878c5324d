"""Performance for first and repeat admissions apart, since earlier DKA alone gives a high overall AUROC."""

from typing import Literal

import pandas as pd
from msgspec import Struct
from msgspec.structs import asdict, replace

from models.inference.manifest import FIRST_ADMISSION_SHARE
from models.validation import metrics
from models.validation.performance import SERVED_MODEL, SampleCounts, count_sample
from models.validation.resampling import Estimate, Resamples, compute_estimate
from models.validation.subgroups import measure_subgroup
from models.validation.suppression import MIN_CELL_SIZE

AdmissionKind = Literal["first", "repeat"]


class AdmissionPerformance(Struct, frozen=True):
    """Among the assessments with no earlier DKA after onset ("first"), or with one ("repeat")."""

    withheld: str | None = None
    counts: SampleCounts | None = None  # None if they would disclose the other kind's
    auroc: Estimate | None = None
    calibration_slope: Estimate | None = None
    observed_over_expected: Estimate | None = None
    alerted: Estimate | None = None
    recall: Estimate | None = None  # the share of events at or above the alert threshold
    top_tenth_recall: Estimate | None = None  # the share of events in the top tenth of this kind, on each date


def measure_admission_kinds(
    rows: pd.DataFrame, threshold: float, seed: int, min_count: int = MIN_CELL_SIZE
) -> dict[AdmissionKind, AdmissionPerformance]:
    """`rows` has `patient`, `as_of`, `label`, `earlier_dka` and the served risk."""
    is_repeat = rows["earlier_dka"] > 0
    parts: dict[AdmissionKind, pd.DataFrame] = {"first": rows[~is_repeat], "repeat": rows[is_repeat]}
    results = {kind: _measure_kind(part, threshold, seed, max(min_count, 1)) for kind, part in parts.items()}
    if min_count and any(result.withheld for result in results.values()):
        return {kind: _conceal_counts(result) for kind, result in results.items()}
    return results


def _measure_kind(rows: pd.DataFrame, threshold: float, seed: int, min_count: int) -> AdmissionPerformance:
    if min(rows["patient"][rows["label"] == outcome].nunique() for outcome in (True, False)) < min_count:
        return AdmissionPerformance(f"Fewer than {min_count} children had such an admission, or had none.")
    label, resamples = rows["label"].to_numpy(), Resamples(rows["patient"].to_numpy(), seed)
    group = measure_subgroup("", rows, threshold, seed)
    list_position = rows.groupby("as_of")[SERVED_MODEL].rank(ascending=False, pct=True).to_numpy()
    slopes = metrics.compute_calibration_slope(rows[SERVED_MODEL].to_numpy(float), label, resamples)
    return AdmissionPerformance(
        counts=count_sample(rows),
        auroc=group.auroc,
        calibration_slope=compute_estimate(slopes),
        observed_over_expected=group.observed_over_expected,
        alerted=group.alerted,
        recall=group.recall,
        top_tenth_recall=resamples.estimate_share(list_position <= FIRST_ADMISSION_SHARE, label),
    )


def _conceal_counts(result: AdmissionPerformance) -> AdmissionPerformance:
    """Drop the counts, and round the ratios from which they could be recovered."""
    estimates = {
        name: replace(estimate, value=round(estimate.value, 2))
        for name, estimate in asdict(result).items()
        if isinstance(estimate, Estimate)
    }
    return replace(result, counts=None, **estimates)
