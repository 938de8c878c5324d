"""Update a Gaussian prior with a logistic likelihood. Training and pooling share this update."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from scipy.optimize import lsq_linear

from models.arrays import Floats, Mask, split_batches
from models.features.periods import PERIOD_DAYS
from models.inference.calibration import sigmoid
from models.inference.linear import LinearModel
from models.inference.manifest import HORIZON_DAYS
from models.training.prior import BASIS, PRIOR_TERMS, RAMP_BATCH_SIZE, Gaussian

#: Each admission is the outcome of this many quarterly rows, so a row's likelihood is divided by it.
ROWS_PER_EVENT = HORIZON_DAYS // PERIOD_DAYS

_SIGNS = np.array([0, *(term.sign for term in PRIOR_TERMS)])
_BOUNDS = np.where(_SIGNS > 0, 0, -np.inf), np.where(_SIGNS < 0, 0, np.inf)
_MAX_ITERATIONS, _MAX_STEP, _TOLERANCE = 50, 1.0, 1e-4


@dataclass(frozen=True)
class QuadraticLikelihood:
    """The second-order expansion of a log-likelihood around the parameters `point`."""

    point: Floats
    score: Floats
    information: Floats

    def compute_score_at(self, parameters: Floats) -> Floats:
        return np.asarray(self.score - self.information @ (parameters - self.point))


def expand_likelihood(design: Floats, label: Mask, point: Floats) -> QuadraticLikelihood:
    risk = sigmoid(design @ point)
    deviation, information = np.sqrt(risk * (1 - risk)), np.zeros((len(point), len(point)))
    for batch in split_batches(len(design), RAMP_BATCH_SIZE):
        weighted = design[batch] * deviation[batch, None]
        information += weighted.T @ weighted
    return QuadraticLikelihood(point, (label - risk) @ design / ROWS_PER_EVENT, information / ROWS_PER_EVENT)


def update_prior(prior: Gaussian, likelihoods: Collection[QuadraticLikelihood]) -> Gaussian:
    """Return the posterior. Its mean is the mode among the coefficients that satisfy the monotone constraints."""
    precision = prior.precision + sum(likelihood.information for likelihood in likelihoods)
    gradient = prior.precision @ prior.mean + sum(
        likelihood.compute_score_at(np.zeros_like(prior.mean)) for likelihood in likelihoods
    )
    factor = np.linalg.cholesky(precision)
    mode = lsq_linear(factor.T, np.linalg.solve(factor, gradient), _BOUNDS, method="bvls").x
    return Gaussian(mode.clip(*_BOUNDS), precision)


def fit_posterior(prior: Gaussian, design: Floats, label: Mask, start: Floats | None = None) -> Gaussian:
    """Return the Laplace approximation of the posterior, by Newton's method."""
    point = prior.mean if start is None else start
    for _ in range(_MAX_ITERATIONS):
        posterior = update_prior(prior, [expand_likelihood(design, label, point)])
        step = posterior.mean - point
        if (step_size := np.abs(step).max()) < _TOLERANCE:
            break
        point = point + step / max(step_size / _MAX_STEP, 1)
    return posterior


def compute_prior_share(prior: Gaussian, posterior: Gaussian, design_covariance: Floats) -> float:
    """Return the prior's fraction of the information in the differences between children's log-odds."""
    covariance = posterior.covariance
    from_prior = covariance @ prior.precision @ covariance
    return float((from_prior * design_covariance).sum() / (covariance * design_covariance).sum())


def build_linear_model(posterior: Gaussian, ramp_means: Floats, is_observed: Mask) -> LinearModel:
    """Return the served regression. A term that was constant in training, by `is_observed`, joins the intercept."""
    kept = np.flatnonzero(is_observed)
    transform = np.eye(len(posterior.mean))[[0, *kept + 1]]
    transform[0, 1:] = np.where(is_observed, 0, ramp_means.prod(axis=1))
    intercept, *coefficients = (transform @ posterior.mean).tolist()
    return LinearModel(
        terms=tuple(PRIOR_TERMS[index].term for index in kept.tolist()),
        intercept=intercept,
        coefficients=tuple(coefficients),
        # Rounding keeps a rare term's mean from giving its count.
        ramp_means=tuple(map(tuple, ramp_means[kept].round(2).tolist())),
        covariance=tuple(map(tuple, (transform @ posterior.covariance @ transform.T).round(7).tolist())),
    )


def fit_linear_model(posterior: Gaussian, matrix: Floats) -> LinearModel:
    """Return the served regression, with the catalogue features `matrix` as its SHAP background."""
    return build_linear_model(posterior, *summarise_ramps(matrix))


def summarise_ramps(matrix: Floats) -> tuple[Floats, Mask]:
    """Return the mean of each term's ramps over the catalogue features `matrix`, and whether its first ramp varies."""
    sums, lows, highs = [], [], []
    for batch in split_batches(len(matrix), RAMP_BATCH_SIZE):
        values = BASIS.evaluate_ramps(matrix[batch])
        sums.append(values.sum(axis=0))
        lows.append(values[..., 0].min(axis=0))
        highs.append(values[..., 0].max(axis=0))
    return np.sum(sums, axis=0) / len(matrix), np.min(lows, axis=0) < np.max(highs, axis=0)
