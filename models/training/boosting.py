"""Boost trees on top of the regression. Events are few, so trees are shallow and use only selected features."""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import xgboost

from models.arrays import Floats, Integers, Mask
from models.errors import ModelError
from models.inference.trees import TreeEnsemble
from models.training.term_selection import sample_cases_and_controls, select_terms

PARAMETERS: dict[str, Any] = {
    "objective": "binary:logistic",
    "base_score": 0.5,  # log-odds of 0: the regression holds the intercept
    "max_depth": 2,
    "eta": 0.1,
    "min_child_weight": 3,
    "reg_lambda": 20,
    "max_bin": 128,
    "nthread": 1,  # makes a seed reproducible on any machine
}
MAX_TREE_COUNT = 400
# Features and tree count are chosen on the same rows, so a smaller gain can be chance.
_MIN_LOG_LIKELIHOOD_GAIN = 4.0
# Divided by the event count, it adds to that minimum: with few events, trees chosen by chance do the most harm.
_SMALL_SAMPLE_PENALTY = 200
# Monotone trees cannot take back an effect that holds in only one subgroup, so a shrunken offset is tried too.
_OFFSET_WEIGHTS = (1.0, 0.25)
_EARLY_STOPPING_ROUNDS = 15


class BoostingOffset(NamedTuple):
    """The log-odds of the model that the trees add to."""

    fitted: Floats
    held_out: Floats  # from models fitted without each row's fold
    fold: Integers
    centre: float  # the log-odds of the event rate

    def shrink(self, log_odds: Floats, weight: float) -> Floats:
        return self.centre + weight * (log_odds - self.centre)


def fit_boosted_trees(
    matrix: Floats,
    label: Mask,
    offset: BoostingOffset,
    *,
    seed: int,
    allowed: Sequence[int] | None = None,
    likely: Collection[int] | None = None,
    directions: Sequence[int] | None = None,
    rows_per_event: int = 1,
) -> tuple[TreeEnsemble, float]:
    """Return trees, and the weight of the `offset` that they add to. Everything is derived from these rows only.

    The ensemble is empty, and the weight 1, unless trees lower the held-out loss. Columns in `likely` (default: all)
    have a lower selection threshold. `directions` holds a monotone constraint (-1, 0 or 1) per column.
    """
    label, medians = label.astype(bool), compute_medians(matrix)
    imputed = np.where(np.isnan(matrix), medians, matrix).astype(np.float32, copy=False)
    allowed = list(range(matrix.shape[1]) if allowed is None else allowed)
    sample = sample_cases_and_controls(label, seed)
    likely_indices = [index for index, column in enumerate(allowed) if likely is None or column in likely]
    terms = select_terms(
        imputed[sample][:, allowed], label[sample], len(allowed), likely=likely_indices, rows_per_event=rows_per_event
    )
    columns = sorted({allowed[ramp.column] for term in terms for ramp in term})
    if not columns:
        return build_empty_trees(medians), 1.0
    constraints = np.array(directions or [0] * matrix.shape[1])
    parameters = PARAMETERS | {"seed": seed, "monotone_constraints": tuple(constraints[columns].tolist())}
    gain, tree_count, weight = max(_tune_tree_counts(parameters, imputed[:, columns], label, offset))
    if gain / rows_per_event < _MIN_LOG_LIKELIHOOD_GAIN + _SMALL_SAMPLE_PENALTY * rows_per_event / label.sum():
        return build_empty_trees(medians), 1.0

    # Dropped columns are made missing, which takes no memory, so that the booster keeps the matrix's column indices.
    imputed[:, np.setdiff1d(np.arange(matrix.shape[1]), columns)] = np.nan
    parameters["monotone_constraints"] = tuple(constraints.tolist())
    margin = offset.shrink(offset.fitted, weight)
    booster = xgboost.train(parameters, xgboost.DMatrix(imputed, label, base_margin=margin, nthread=1), tree_count)
    trees = TreeEnsemble(bytes(booster.save_raw("json")), medians.tolist())
    _verify_shap_values(trees, booster, matrix[sample[:: max(len(sample) // 500, 1)]])
    return trees, weight


def build_empty_trees(imputation_values: Floats) -> TreeEnsemble:
    """Return an ensemble of one leaf with the value 0."""
    data = xgboost.DMatrix(np.zeros((2, len(imputation_values))), [0, 1], nthread=1)
    booster = xgboost.train(PARAMETERS | {"min_child_weight": 0}, data, 1)
    return TreeEnsemble(bytes(booster.save_raw("json")), imputation_values.tolist())


def compute_medians(matrix: Floats) -> Floats:
    """Return each column's median, for imputation.

    XGBoost's default direction for missing values is arbitrary where training had none, and would turn missingness into
    a risk factor.
    """
    observed = (column[~np.isnan(column)] for column in matrix.T)
    return np.array([np.quantile(values, 0.5, method="lower") if len(values) else 0 for values in observed], np.float32)


def _tune_tree_counts(
    parameters: dict[str, Any], matrix: Floats, label: Mask, offset: BoostingOffset
) -> Iterator[tuple[float, int, float]]:
    """Yield the best gain in held-out log-likelihood over the whole offset alone, its tree count and offset weight.

    `xgboost.cv` would also score the training rows in every round, and bin the inputs again for each weight.
    """
    masks = [(offset.fold != index, offset.fold == index) for index in np.unique(offset.fold)]
    folds = [[xgboost.DMatrix(matrix[mask], label[mask], nthread=1) for mask in pair] for pair in masks]
    offset_loss = np.mean([_compute_log_loss(offset.held_out[mask], label[mask]) for _, mask in masks])
    for weight in _OFFSET_WEIGHTS:
        for data, mask in zip(chain(*folds), chain(*masks), strict=True):
            data.set_base_margin(offset.shrink(offset.held_out[mask], weight))
        boosters, losses = [xgboost.Booster(parameters, fold) for fold in folds], []
        for round_index in range(MAX_TREE_COUNT):
            fold_losses = []
            for booster, (training, test), (_, mask) in zip(boosters, folds, masks, strict=True):
                booster.update(training, round_index)
                log_odds = booster.predict(test, output_margin=True, validate_features=False)
                fold_losses.append(_compute_log_loss(log_odds, label[mask]))
            losses.append(np.mean(fold_losses))
            if round_index - np.argmin(losses) >= _EARLY_STOPPING_ROUNDS:
                break
        yield float((offset_loss - min(losses)) * len(label)), int(np.argmin(losses)) + 1, weight


def _compute_log_loss(log_odds: Floats, label: Mask) -> float:
    # `np.logaddexp` is not vectorised, and log-odds never approach the overflow of `exp`.
    return float((np.log1p(np.exp(log_odds)) - label * log_odds).mean(dtype=float))


def _verify_shap_values(trees: TreeEnsemble, booster: xgboost.Booster, matrix: Floats) -> None:
    """Raise ModelError unless serving, which parses the trees itself, reproduces XGBoost's SHAP values."""
    expected = booster.predict(xgboost.DMatrix(trees.impute_missing(matrix), nthread=1), pred_contribs=True)
    actual = np.column_stack([trees.explain(matrix), np.full(len(matrix), trees.baseline)])
    if not np.allclose(actual, expected, rtol=0, atol=1e-4):
        raise ModelError(f"cannot parse the tree format of xgboost {xgboost.__version__}; install xgboost 3.2")
