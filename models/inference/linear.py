"""The regression part of a model: named terms, their coefficients and the posterior covariance."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from msgspec import Struct

from models.arrays import Floats
from models.features.catalogue import FEATURE_COLUMNS


class FeatureRamp(Struct, frozen=True):
    """0 at `start`, 1 at `stop`, constant outside them, and `fill` if the feature is missing."""

    feature: str
    start: float = 0
    stop: float = 1
    fill: float = 0


class RegressionTerm(Struct, frozen=True):
    """The product of one or two ramps on different features."""

    name: str
    ramps: tuple[FeatureRamp, ...]


class TermBasis:
    """Evaluates terms on a matrix of catalogue features."""

    def __init__(self, terms: Sequence[RegressionTerm]) -> None:
        ramps = [(term.ramps[0], term.ramps[-1]) for term in terms]
        self.columns = np.array([[FEATURE_COLUMNS[r.feature] for r in pair] for pair in ramps], np.intp).reshape(-1, 2)
        parameters = np.array([[(r.start, r.stop, r.fill) for r in pair] for pair in ramps], float).reshape(-1, 2, 3)
        self._start, self._stop, self._fill = np.moveaxis(parameters, -1, 0)
        self._is_padding = np.array([(False, len(term.ramps) == 1) for term in terms], bool).reshape(-1, 2)

    def evaluate_ramps(self, matrix: Floats) -> Floats:
        """Return values indexed by row, term and ramp. A term with one ramp has 1 as its second."""
        values = ((matrix.take(self.columns, axis=1) - self._start) / (self._stop - self._start)).clip(0, 1)
        return np.where(self._is_padding, 1.0, np.where(np.isnan(values), self._fill, values))

    def evaluate(self, matrix: Floats) -> Floats:
        values = self.evaluate_ramps(matrix)
        return np.asarray(values[..., 0] * values[..., 1])


class LinearModel(Struct, dict=True):
    """The log-odds are `intercept` plus the sum of each coefficient times its term."""

    terms: tuple[RegressionTerm, ...]
    intercept: float
    coefficients: tuple[float, ...]
    ramp_means: tuple[tuple[float, float], ...]  # the background of the SHAP values
    covariance: tuple[tuple[float, ...], ...]  # of the intercept, then the coefficients

    @cached_property
    def _basis(self) -> TermBasis:
        return TermBasis(self.terms)

    @cached_property
    def _arrays(self) -> tuple[Floats, Floats, Floats]:
        return np.array(self.coefficients), np.array(self.ramp_means).reshape(-1, 2), np.array(self.covariance)

    @cached_property
    def baseline(self) -> float:
        coefficients, means, _ = self._arrays
        return self.intercept + float(coefficients @ means.prod(axis=1))

    @cached_property
    def used_columns(self) -> list[int]:
        return sorted(set(self._basis.columns[self._arrays[0] != 0].ravel().tolist()))

    def predict_log_odds(self, matrix: Floats) -> Floats:
        return np.asarray(self.intercept + self._basis.evaluate(matrix) @ self._arrays[0])

    def explain(self, matrix: Floats) -> Floats:
        """Return exact SHAP values in the shape of `matrix`, for independent features.

        A ramp's share of a product is its difference from its mean, times the average of the other's value and mean.
        """
        coefficients, means, _ = self._arrays
        values = self._basis.evaluate_ramps(matrix)
        parts = (values - means) * (values + means)[..., ::-1] * (coefficients[:, None] / 2)
        shap = np.zeros(matrix.shape)
        np.add.at(shap.T, self._basis.columns.ravel(), parts.reshape(len(matrix), means.size).T)
        return shap

    def compute_variance(self, matrix: Floats) -> Floats:
        """Return the posterior variance of each row's log-odds."""
        design = np.column_stack([np.ones(len(matrix)), self._basis.evaluate(matrix)])
        # Unlike a matrix product, einsum gives a row the same last digit in any batch.
        return np.asarray((np.einsum("ij,jk->ik", design, self._arrays[2]) * design).sum(axis=1))
