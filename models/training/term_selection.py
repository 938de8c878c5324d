"""Forward selection of logistic regression terms by score test.

A few hundred events cannot support hundreds of free parameters. Each step adds the term whose score statistic most
exceeds its threshold. A term is a ramp function of one input, or the product of two ramps.
"""

from collections.abc import Collection, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from models.arrays import Floats, Integers, Mask, split_batches
from models.inference.calibration import sigmoid
from models.statistics import fit_logistic_batch

MAX_TERM_COUNT = 24
_CONTROLS_PER_CASE = 10
_MAX_CASE_COUNT = 3000
_KNOT_QUANTILES = (0.0, 0.1, 0.25, 0.4, 0.55, 0.7, 0.85, 0.97)
# Chi-squared thresholds. They are higher for the larger candidate sets, to limit false selections.
_LIKELY_THRESHOLD, _DEFAULT_THRESHOLD, _TOKEN_THRESHOLD = 5.0, 12.0, 18.0
_RIDGE = 0.25  # keeps the coefficient of a separating term finite
_BLOCK_CELL_COUNT = 200_000  # candidates are evaluated in blocks that fit in the CPU cache


class Ramp(NamedTuple):
    """A piecewise linear function: 0 at `start`, 1 at `stop`, and constant outside.

    It decreases if `start` > `stop`.
    """

    column: int
    start: float
    stop: float


Term = tuple[Ramp, ...]


def sample_cases_and_controls(event: Mask, seed: int) -> Integers:
    """Return the row indices of a case-control sample, which preserves odds ratios."""
    order = np.random.default_rng(seed).permutation(len(event))
    cases = order[event[order]][:_MAX_CASE_COUNT]
    return np.concatenate([cases, order[~event[order]][: _CONTROLS_PER_CASE * len(cases)]])


def select_terms(
    matrix: Floats, event: Mask, feature_count: int, *, likely: Collection[int], rows_per_event: int = 1
) -> dict[Term, float]:
    """Return the selected terms with their log odds ratios. `matrix` must have no missing value.

    The first `feature_count` columns may take any ramp and enter products. Each later column, a vocabulary token, gets
    one linear term. `likely` columns are tried first at a lower threshold, so that proxies do not displace them.
    """
    matrix = np.asfortranarray(matrix, np.float32)
    ramps = [ramp for column in range(feature_count) for ramp in _list_ramps(matrix, column)]
    binary_ramps = [ramp for ramp in ramps if ramp.column in likely and len(np.unique(matrix[:, ramp.column])) == 2]
    low, high = matrix.min(axis=0).tolist(), matrix.max(axis=0).tolist()
    linear_ramps = [Ramp(c, low[c], high[c]) for c in range(feature_count, matrix.shape[1]) if low[c] < high[c]]
    terms: list[Term] = [(ramp,) for ramp in (*ramps, *linear_ramps)]
    thresholds = [_LIKELY_THRESHOLD if ramp.column in likely else _DEFAULT_THRESHOLD for ramp in ramps] + [
        _TOKEN_THRESHOLD
    ] * len(linear_ramps)
    selected: list[int] = []
    design = np.ones((len(event), 1))
    coefficients = _fit_coefficients(design, event, np.zeros(1))

    def find_best(*, is_likely: bool) -> int | None:
        """Return the index of the unselected term that most exceeds its threshold, or None if none does."""
        indices = np.setdiff1d(np.flatnonzero((np.array(thresholds) == _LIKELY_THRESHOLD) == is_likely), selected)
        if not len(indices):
            return None
        statistics = _compute_score_statistics([terms[index] for index in indices], matrix, design, coefficients, event)
        margin = statistics / rows_per_event - np.take(thresholds, indices)
        return int(indices[margin.argmax()]) if margin.max() > 0 else None

    while len(selected) < MAX_TERM_COUNT:
        if (best := find_best(is_likely=True)) is None and (best := find_best(is_likely=False)) is None:
            break
        selected.append(best)
        design = np.column_stack([design, evaluate_terms([terms[best]], matrix)[0]])
        coefficients = _fit_coefficients(design, event, np.append(coefficients, 0))
        if best < len(ramps):
            partners = {*binary_ramps, *(ramps[index] for index in selected if index < len(ramps))}
            products = _list_products(ramps[best], sorted(partners))
            terms, thresholds = terms + products, thresholds + [_DEFAULT_THRESHOLD] * len(products)
    return {terms[index]: float(coefficient) for index, coefficient in zip(selected, coefficients[1:], strict=True)}


def _list_ramps(matrix: Floats, column: int) -> list[Ramp]:
    values = matrix[:, column]
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) > 2:
        # The mode often encodes "never" or an imputed value, and would take all the knots.
        mode = distinct[counts.argmax()]
        knots = np.quantile(values[values != mode], _KNOT_QUANTILES, method="nearest")
        distinct = np.unique([*knots, *([mode] if not knots[0] < mode < knots[-1] else [])])
    return [Ramp(column, start, stop) for start, stop in combinations(distinct.tolist(), 2)]


def _list_products(ramp: Ramp, partners: list[Ramp]) -> list[Term]:
    """Return the products of `ramp` with both orientations of each partner on another column."""
    others = [partner for partner in partners if partner.column != ramp.column]
    # Sorting gives a product one canonical form; otherwise rounding error would break the tie between two forms.
    return [
        tuple(sorted((ramp, oriented)))
        for other in others
        for oriented in (other, Ramp(other.column, other.stop, other.start))
    ]


def evaluate_terms(terms: Sequence[Term], matrix: Floats) -> Floats:
    """Return values indexed by term and row of `matrix`."""
    values = _evaluate_ramps([term[0] for term in terms], matrix)
    if products := [index for index, term in enumerate(terms) if len(term) > 1]:
        values[products] *= _evaluate_ramps([terms[index][1] for index in products], matrix)
    return values


def _evaluate_ramps(ramps: Sequence[Ramp], matrix: Floats) -> Floats:
    parameters = np.array([(ramp.start, ramp.stop - ramp.start) for ramp in ramps], np.float32).reshape(-1, 2)
    values = matrix.T[[ramp.column for ramp in ramps]]
    values -= parameters[:, :1]
    values /= parameters[:, 1:]
    return values.clip(0, 1, out=values)


def _fit_coefficients(design: Floats, event: Mask, start: Floats) -> Floats:
    coefficients, _ = fit_logistic_batch(
        design, event, np.ones((1, len(event))), start, ridge=_RIDGE, max_step=1, tolerance=1e-3
    )
    return coefficients.ravel()


def _compute_score_statistics(
    candidates: Sequence[Term], matrix: Floats, design: Floats, coefficients: Floats, event: Mask
) -> Floats:
    """Return the score test statistic (chi-squared, one degree of freedom) for adding each candidate."""
    risk = sigmoid(design @ coefficients)
    weighted_design = design * (risk * (1 - risk))[:, None]
    factors = np.column_stack([event - risk, weighted_design]).astype(np.float32)
    row_variance, block_size = weighted_design[:, 0].astype(np.float32), _BLOCK_CELL_COUNT // len(matrix) + 1
    sums, square_sums = np.empty((len(candidates), factors.shape[1])), np.empty(len(candidates))
    for block in split_batches(len(candidates), block_size):
        values = evaluate_terms(candidates[block], matrix)
        sums[block] = values @ factors
        square_sums[block] = np.square(values, out=values) @ row_variance
    information = design.T @ weighted_design + _RIDGE * np.eye(design.shape[1])
    explained = np.einsum("ck,kc->c", sums[:, 1:], np.linalg.solve(information, sums[:, 1:].T))
    return np.asarray(sums[:, 0] ** 2 / ((square_sums - explained).clip(0) + _RIDGE))
