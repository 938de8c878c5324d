"""BCa intervals of logistic coefficients. Resamples are fitted in batches: 10,000 separate fits are too slow."""

import numpy as np
from scipy import sparse, stats

from models.arrays import Floats, Integers, Mask
from models.statistics import fit_logistic_batch
from models.study.options import ALPHA

_BATCH_CELL_COUNT = 200_000  # resamples × rows: few enough to stay in the processor's cache
# Newton's method converges in about six steps, unless the estimate is infinite.
_MAX_ML_ITERATIONS = 12
_MAX_FIRTH_ITERATIONS = 100


def compute_bca_intervals(
    x: Floats, event: Mask, patient_index: Integers, estimate: Floats, *, firth: bool, resamples: int, seed: int
) -> Floats:
    """Return the lower and upper limit for each column of `x`, from a cluster bootstrap over `patient_index`."""
    _, unit = np.unique(patient_index, return_inverse=True)
    patient_count = int(unit.max()) + 1
    # Identical rows are fitted as one weighted row, so a categorical model is cheap at any sample size.
    patterns, pattern = np.unique(np.column_stack([x, event]), axis=0, return_inverse=True)
    patient_patterns = sparse.csr_array((np.ones(len(unit)), (unit, pattern)))

    def compute_coefficients(resampled: Integers, axis: int) -> Floats:
        batch = resampled.reshape(-1, resampled.shape[axis])
        flat = (batch + patient_count * np.arange(len(batch))[:, None]).ravel()
        multiplicities = np.bincount(flat, minlength=patient_count * len(batch)).reshape(-1, patient_count)
        fitted = fit_resamples(
            patterns[:, :-1], patterns[:, -1], multiplicities @ patient_patterns, estimate, firth=firth
        )
        return fitted.T.reshape(-1, *resampled.shape[:-1])

    result = stats.bootstrap(
        (np.arange(patient_count),),
        compute_coefficients,
        n_resamples=resamples,
        batch=max(_BATCH_CELL_COUNT // len(x), 1),
        vectorized=True,
        confidence_level=1 - ALPHA,
        method="BCa",
        rng=seed,
    )
    return np.column_stack(result.confidence_interval)


def fit_resamples(x: Floats, y: Floats, weights: Floats, start: Floats, *, firth: bool) -> Floats:
    """Return one fit per row of `weights`. A resample with separation uses Firth's method even if `firth` is false."""
    max_iterations = 0 if firth else _MAX_ML_ITERATIONS
    fitted, converged = fit_logistic_batch(x, y, weights, start, max_iterations=max_iterations)
    fitted[~converged], _ = fit_logistic_batch(
        x, y, weights[~converged], start, firth=True, max_iterations=_MAX_FIRTH_ITERATIONS
    )
    return fitted
