"""Discrimination, calibration and net benefit, vectorised over the sample and its bootstrap resamples."""

import numpy as np

from models.arrays import Floats, Mask
from models.inference.calibration import logit
from models.statistics import fit_logistic_batch
from models.validation.resampling import Resamples, divide_arrays

# Log-odds are binned at this width, which changes the slope by less than 0.001.
_LOG_ODDS_STEP = 0.02


class RankedList:
    """Cumulative row and event counts in descending order of score. Ties are interpolated."""

    def __init__(self, score: Floats, label: Mask, resamples: Resamples) -> None:
        # Only the order of events relative to other rows matters: one bin per event score and one per gap between them.
        cuts = np.unique(-score[label])
        step = np.searchsorted(cuts, -score, "left") + np.searchsorted(cuts, -score, "right")
        size = 2 * len(cuts) + 2
        # Each array has a cell per bin and resample, over 100 MB for a large clinic, so the methods avoid copies.
        self._rows = resamples.sum_by_bucket(step + 1, size)
        self._events = resamples.sum_by_bucket(step + 1, size, label)
        for counts in (self._rows, self._events):
            counts.cumsum(axis=0, out=counts)

    def compute_auroc(self) -> Floats:
        """Return the area by the trapezoidal rule."""
        events, non_event_counts = self._events, np.diff(self._rows, axis=0)
        non_event_counts -= events[1:]
        non_event_counts += events[:-1]
        area = sum(np.einsum("br,br->r", non_event_counts, heights) for heights in (events[1:], events[:-1])) / 2
        return divide_arrays(np.asarray(area), events[-1] * (self._rows[-1] - events[-1]))

    def compute_auprc(self) -> Floats:
        """Return the average precision; trapezoidal interpolation would be optimistic."""
        precision = np.maximum(self._rows[1:], 1)
        np.divide(self._events[1:], precision, out=precision)
        return divide_arrays(np.einsum("br,br->r", np.diff(self._events, axis=0), precision), self._events[-1])

    def compute_roc(self, false_positive_rates: Floats) -> Floats:
        """Return the sample's sensitivity at each false positive rate."""
        rows, events = self._rows[:, 0], self._events[:, 0]
        return np.asarray(np.interp(false_positive_rates * (rows[-1] - events[-1]), rows - events, events / events[-1]))

    def compute_precision_recall(self, shares: Floats) -> tuple[Floats, Floats]:
        """Return the precision and recall of each top share of the list."""
        depths = np.outer(shares, self._rows[-1])
        true_positives = np.column_stack(
            [np.interp(*draw) for draw in zip(depths.T, self._rows.T, self._events.T, strict=True)]
        )
        return divide_arrays(true_positives, depths), divide_arrays(true_positives, self._events[-1])


def compute_brier(risk: Floats, label: Mask, resamples: Resamples) -> Floats:
    return divide_arrays(resamples.sum_rows((risk - label) ** 2), resamples.sum_rows())


def compute_observed_over_expected(risk: Floats, label: Mask, resamples: Resamples) -> Floats:
    return divide_arrays(resamples.sum_rows(label), resamples.sum_rows(risk))


def compute_log_odds(risk: Floats) -> Floats:
    return logit(np.clip(risk.astype(float), 1e-7, 1 - 1e-7))


def compute_calibration_slope(risk: Floats, label: Mask, resamples: Resamples) -> Floats:
    """Return the logistic slope of `label` on the log-odds of `risk`, or NaN where it has no finite estimate."""
    steps, step = np.unique(np.round(compute_log_odds(risk) / _LOG_ODDS_STEP), return_inverse=True)
    x = (steps - steps.mean()) * _LOG_ODDS_STEP
    rows, events = resamples.sum_by_bucket(step, len(x)), resamples.sum_by_bucket(step, len(x), label)
    counts = np.stack([events.T, (rows - events).T])  # by outcome, resample and bin
    # The estimate is finite only if the log-odds of events and non-events overlap.
    lowest, highest = np.where(counts > 0, x, np.inf).min(axis=2), np.where(counts > 0, x, -np.inf).max(axis=2)
    overlaps = (lowest < highest[::-1]).all(axis=0)
    intercept = logit((events.sum(axis=0) / rows.sum(axis=0))[overlaps])
    coefficients, converged = fit_logistic_batch(
        np.column_stack([np.ones(2 * len(x)), np.tile(x, 2)]),
        np.repeat([1.0, 0.0], len(x)),
        np.hstack([*counts[:, overlaps]]),
        np.column_stack([intercept, np.zeros_like(intercept)]),
        max_step=0.5,
        max_iterations=50,
    )
    slope = np.full(len(overlaps), np.nan)
    slope[overlaps] = np.where(converged, coefficients[:, 1], np.nan)
    return slope


def compute_net_benefit(risk: Floats, label: Mask, thresholds: Floats, resamples: Resamples) -> Floats:
    """Return the net benefit per row at each of the ascending `thresholds`."""
    passed = np.searchsorted(thresholds, risk, "right")
    size = len(thresholds) + 1
    true_positives, false_positives = (
        resamples.sum_by_bucket(passed, size, kind)[::-1].cumsum(axis=0)[-2::-1] for kind in (label, ~label)
    )
    return divide_arrays(
        true_positives - false_positives * (thresholds / (1 - thresholds))[:, None], resamples.sum_rows()
    )
