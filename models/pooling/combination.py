"""Update the literature prior with several sites' likelihoods. Each site has its own random intercept."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from models.arrays import Floats
from models.pooling.site_likelihood import PooledSite
from models.pooling.statistics_file import SiteStatistics
from models.training.prior import PRIOR_TERMS, Gaussian, build_literature_prior
from models.training.regression import update_prior

# The half-normal prior of the standard deviation of site intercepts, which a few sites cannot estimate alone.
_SPREAD_PRIOR_SCALE = 0.4
_SPREAD_GRID = np.linspace(0.005, 2, 400)
#: A coefficient varies between sites by this fraction of its standard deviation in the literature prior.
_COEFFICIENT_HETEROGENEITY = 0.4
# For unrelated cohorts the correlation of bucket counts has a standard deviation of 0.09.
_MIN_SAME_SITE_CORRELATION = 0.4


@dataclass(frozen=True)
class Combination:
    posterior: Gaussian  # its intercept is that of the average site
    intercept_variance: float  # between sites
    spread_quantiles: tuple[float, float, float]  # of the standard deviation between sites: 50%, 2.5% and 97.5%

    def build_site_prior(self) -> Gaussian:
        """Return the prior for one more site, which may differ from the average as these do."""
        variances = [(_COEFFICIENT_HETEROGENEITY * term.standard_deviation) ** 2 for term in PRIOR_TERMS]
        covariance = self.posterior.covariance + np.diag([self.intercept_variance, *variances])
        return Gaussian(self.posterior.mean, np.linalg.inv(covariance))


def combine_sites(sites: Sequence[PooledSite]) -> Combination:
    def update(variance: float) -> Gaussian:
        return update_prior(build_literature_prior(), [site.marginalise_intercept(variance) for site in sites])

    probability = _compute_spread_posterior(sites, update(_SPREAD_PRIOR_SCALE**2).mean)
    variance = float(probability @ _SPREAD_GRID**2)
    median, low, high = _SPREAD_GRID[np.searchsorted(probability.cumsum(), [0.5, 0.025, 0.975])].tolist()
    return Combination(update(variance), variance, (median, low, high))


def _compute_spread_posterior(sites: Sequence[PooledSite], parameters: Floats) -> Floats:
    """Return the probability of each value of `_SPREAD_GRID`, from the restricted likelihood of the site intercepts."""
    information = np.array([site.likelihood.information[0, 0] for site in sites])
    offsets = np.array([site.likelihood.compute_score_at(parameters)[0] for site in sites]) / information
    weights = 1 / (1 / information + _SPREAD_GRID[:, None] ** 2)
    residuals = offsets - (weights @ offsets / weights.sum(axis=1))[:, None]
    deviance = (weights * residuals**2 - np.log(weights)).sum(axis=1) + np.log(weights.sum(axis=1))
    deviance += (_SPREAD_GRID / _SPREAD_PRIOR_SCALE) ** 2
    probability = np.exp((deviance.min() - deviance) / 2)
    return np.asarray(probability / probability.sum())


def is_same_site(first: SiteStatistics, second: SiteStatistics) -> bool:
    """Return whether the two share most of their children, as two exports of one clinic do."""
    return bool(np.corrcoef(first.buckets, second.buckets)[0, 1] > _MIN_SAME_SITE_CORRELATION)
