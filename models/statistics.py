"""Grouped cross-validation folds and logistic regression, shared by training, validation and the study."""

import numpy as np
from scipy.special import expit

from models.arrays import Floats, Integers, Mask


def assign_grouped_folds(groups: Integers, label: Mask, fold_count: int, seed: int) -> Integers:
    """Return each row's fold index. A group's rows share one fold, and folds are stratified by event count.

    scikit-learn's StratifiedGroupKFold takes seconds for thousands of groups, too slow for nested cross-validation.
    """
    _, group_index = np.unique(groups, return_inverse=True)
    event_counts = np.bincount(group_index, weights=label)
    order = np.lexsort((np.random.default_rng(seed).random(len(event_counts)), event_counts))
    return (np.argsort(order) % fold_count)[group_index]


def fit_logistic_batch(
    design: Floats,
    outcome: Floats | Mask,
    weights: Floats,
    start: Floats,
    *,
    ridge: float = 1e-9,
    firth: bool = False,
    max_iterations: int = 25,
    max_step: float = 3.0,
    tolerance: float = 1e-5,
) -> tuple[Floats, Mask]:
    """Fit one logistic regression per row of `weights` by Newton's method; return coefficients and convergence flags.

    `design` is (observations, terms), `weights` is (fits, observations), and `start` is (terms,) or (fits, terms).
    The default `ridge` only keeps the information matrix invertible when a resample lacks a level. Steps are limited
    to `max_step`, because rare events make them overshoot.
    """
    term_count = design.shape[1]
    coefficients = np.array(np.broadcast_to(start, (len(weights), term_count)), float)
    # Outer products make a batch one matrix product, but cost a single unpenalised fit more than they save.
    is_single = len(weights) == 1 and not firth
    products = design if is_single else (design[:, :, None] * design[:, None, :]).reshape(len(design), -1)

    def compute_information(row_weights: Floats) -> Floats:
        information = design.T @ (design * row_weights.T) if is_single else row_weights @ products
        return information.reshape(-1, term_count, term_count) + ridge * np.eye(term_count)

    active = np.arange(len(weights))
    for _ in range(max_iterations):
        if not active.size:
            break
        beta, counts = coefficients[active], weights[active]
        probability = expit(beta @ design.T)
        variance, residual = probability * (1 - probability), counts * (outcome - probability)
        if firth:
            # Firth's penalty is equivalent to adding each row's leverage as half an event and half a non-event.
            inverse = np.linalg.inv(compute_information(counts * variance)).reshape(len(beta), -1)
            leverage = counts * variance * (inverse @ products.T)
            residual, counts = residual + leverage * (0.5 - probability), counts + leverage
        score = residual @ design - ridge * beta
        step = np.linalg.solve(compute_information(counts * variance), score[..., None])[..., 0]
        step_size = np.abs(step).max(axis=1, keepdims=True)
        coefficients[active] += step / np.maximum(step_size / max_step, 1)
        active = active[step_size[:, 0] > tolerance]
    return coefficients, ~np.isin(np.arange(len(weights)), active)
