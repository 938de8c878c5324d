"""Leave-one-site-out validation, as far as aggregates allow.

The calibration slope comes from the held-out site's likelihood. The AUROC is the model-based concordance that this
slope implies for the site's distribution of log-odds, so it is an approximation and not a count of pairs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from models.arrays import Floats
from models.inference.calibration import sigmoid
from models.inference.intervals import NORMAL_QUANTILE
from models.pooling.combination import combine_sites
from models.pooling.site_likelihood import PooledSite
from models.pooling.statistics_file import ALL_ROWS
from models.training.regression import ROWS_PER_EVENT
from models.validation.resampling import Estimate, round_significant

_LIMITS = np.array([0, -NORMAL_QUANTILE, NORMAL_QUANTILE])


class HeldOutSite(Struct, frozen=True):
    """One site's results under the model of all the others. None is suppressed: fewer than 11 were admitted."""

    name: str
    simulated: bool
    children: int
    children_with_event: int | None
    event_rate: float | None
    auroc: Estimate | None
    calibration_slope: Estimate | None
    observed_over_expected: Estimate | None


class SiteValidation(Struct, frozen=True):
    sites: list[HeldOutSite]
    auroc: Estimate  # over all sites, the small ones included
    calibration_slope: Estimate


class _SlopeFit(NamedTuple):
    slope: float
    precision: float
    log_odds: Floats


def validate_across_sites(sites: Sequence[PooledSite]) -> SiteValidation:
    fits = [
        _fit_slope(site, combine_sites([other for other in sites if other is not site]).posterior.mean)
        for site in sites
    ]
    precisions = [fit.precision for fit in fits]
    slopes = np.average([fit.slope for fit in fits], weights=precisions) + _LIMITS / np.sqrt(sum(precisions))
    aurocs = np.average([_compute_concordance(fit.log_odds, slopes) for fit in fits], axis=0, weights=precisions)
    results = [_describe_site(site, fit) for site, fit in zip(sites, fits, strict=True)]
    return SiteValidation(results, _build_estimate(aurocs), _build_estimate(slopes))


def _fit_slope(site: PooledSite, parameters: Floats) -> _SlopeFit:
    """Maximise the site's likelihood over an intercept and a multiplier of the coefficients in `parameters`."""
    directions = np.array([np.eye(len(parameters))[0], [0, *parameters[1:]]])
    covariance = np.linalg.inv(directions @ site.likelihood.information @ directions.T + 1e-9 * np.eye(2))
    _, slope = covariance @ directions @ site.likelihood.compute_score_at(np.zeros_like(parameters))
    return _SlopeFit(float(slope), float(1 / covariance[1, 1]), site.estimate_log_odds(ALL_ROWS, parameters))


def _compute_concordance(log_odds: Floats, slopes: Floats) -> Floats:
    """Return the AUROC of the ascending `log_odds` if the true log-odds were each of `slopes` times them."""
    events = sigmoid(log_odds.mean() + np.outer(slopes, log_odds - log_odds.mean()))
    lower_non_events = (1 - events).cumsum(axis=1) - (1 - events) / 2
    return np.asarray((events * lower_non_events).sum(axis=1) / events.sum(axis=1) / (1 - events).sum(axis=1))


def _describe_site(site: PooledSite, fit: _SlopeFit) -> HeldOutSite:
    statistics = site.statistics
    if statistics.events is None:
        return HeldOutSite(statistics.name, statistics.simulated, statistics.children, None, None, None, None, None)
    slopes, event_rate = fit.slope + _LIMITS / np.sqrt(fit.precision), statistics.events / site.row_count
    ratios = event_rate / sigmoid(fit.log_odds).mean() * np.exp(_LIMITS / np.sqrt(statistics.events / ROWS_PER_EVENT))
    return HeldOutSite(
        statistics.name,
        statistics.simulated,
        statistics.children,
        statistics.children_with_event,
        round_significant(event_rate),
        _build_estimate(_compute_concordance(fit.log_odds, slopes)),
        _build_estimate(slopes),
        _build_estimate(ratios),
    )


def _build_estimate(values: Floats) -> Estimate:
    return Estimate(*map(round_significant, values))
