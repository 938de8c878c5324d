"""Rebuild a site's likelihood, and the distribution of any model's log-odds there, from its statistics."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
from scipy.stats import pearson3

from models.arrays import Floats
from models.pooling.site_summary import PARAMETER_NAMES
from models.pooling.statistics_file import ALL_ROWS, INTERCEPT, SiteStatistics
from models.training.regression import ROWS_PER_EVENT, QuadraticLikelihood
from models.validation.suppression import MIN_CELL_SIZE

_QUANTILE_COUNT = 400


class PooledSite:
    """Arrays follow `PARAMETER_NAMES`. A term that the statistics lack is 0 in all of them."""

    def __init__(self, statistics: SiteStatistics) -> None:
        self.statistics = statistics
        terms = statistics.terms
        self._is_shown = np.array([name in terms for name in PARAMETER_NAMES])
        self.covariance = _build_matrix({name: term.covariance for name, term in terms.items()})
        information = _build_matrix({name: term.information for name, term in terms.items()})
        self.likelihood = QuadraticLikelihood(
            _build_vector({name: term.estimate for name, term in terms.items()}),
            statistics.weight * _build_vector({name: term.score for name, term in terms.items()}),
            statistics.weight * information,
        )

    @property
    def row_count(self) -> int:
        return self.statistics.groups[ALL_ROWS].rows

    @cached_property
    def event_counts(self) -> tuple[int, int]:
        """The admitted children and the positive rows, estimated from the noisy score where they are suppressed."""
        statistics = self.statistics
        if statistics.children_with_event is not None and statistics.events is not None:
            return statistics.children_with_event, statistics.events
        intercept = statistics.terms[INTERCEPT]
        admission_count = max(round(intercept.information[INTERCEPT] + intercept.score), 0)
        return min(admission_count, MIN_CELL_SIZE - 1), admission_count * ROWS_PER_EVENT

    def marginalise_intercept(self, variance: float) -> QuadraticLikelihood:
        """Return the likelihood if the site's intercept differs from the common one with this `variance`."""
        point, score, information = self.likelihood.point, self.likelihood.score, self.likelihood.information
        gain = information[0] * variance / (1 + variance * information[0, 0])
        return QuadraticLikelihood(point, score - gain * score[0], information - np.outer(gain, information[0]))

    def estimate_log_odds(self, group_name: str, parameters: Floats) -> Floats:
        """Return evenly spaced quantiles of the log-odds that `parameters` give in a group.

        The site's own distribution is shifted and scaled by the terms' moments. It keeps its skewness as far as the
        two scores are correlated.
        """
        group, point = self.statistics.groups[group_name], self.likelihood.point
        means = _build_vector(self.statistics.groups[ALL_ROWS].term_means | group.term_means)
        is_varying = self._is_shown & (means != 0)
        directions = np.array([point, parameters]) * is_varying
        # The part of the variance that withheld terms cause is the same for both.
        total_variance = self.statistics.groups[ALL_ROWS].standard_deviation ** 2
        withheld_variance = max(total_variance - point @ self.covariance @ point, 1e-9)
        (own, shared), (_, new) = directions @ self.covariance @ directions.T + withheld_variance
        skewness = group.skewness * (shared / np.sqrt(own * new)) ** 3
        quantiles = pearson3.ppf((np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT, skewness)
        scale = group.standard_deviation * np.sqrt(new / own)
        return np.asarray(group.mean + means @ (parameters - point) + scale * quantiles)


def _build_vector(values: Mapping[str, float]) -> Floats:
    return np.array([values.get(name, 0.0) for name in PARAMETER_NAMES])


def _build_matrix(triangle: Mapping[str, Mapping[str, float]]) -> Floats:
    """Return the nearest positive semidefinite matrix, which rounding and withheld pairs need not leave."""
    entries = np.array([_build_vector(triangle.get(name, {})) for name in PARAMETER_NAMES])
    eigenvalues, eigenvectors = np.linalg.eigh(entries + entries.T - np.diag(entries.diagonal()))
    return np.asarray((eigenvectors * eigenvalues.clip(0)) @ eigenvectors.T)
