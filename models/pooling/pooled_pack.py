"""Build one pack from several sites' statistics. It has the regression, and neither trees nor an LSTM."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np
from msgspec import Struct

from fhir_mapping.inputs import ALL_TYPES, select_extra_types
from models.arrays import Floats, Mask
from models.errors import ModelError
from models.features.catalogue import FEATURE_COLUMNS, FEATURES
from models.inference.calibration import LogisticRecalibration, sigmoid
from models.inference.intervals import MISSPECIFICATION_VARIANCE, NORMAL_QUANTILE, ResidualVariance
from models.inference.manifest import (
    ALERT_SHARE,
    FIRST_ADMISSION_SHARE,
    TIERS,
    PackManifest,
    Population,
    PriorSummary,
    ValidationMetric,
)
from models.inference.model import RiskModel
from models.inference.pack import Pack, write_pack
from models.inference.tiers import TierRule, Tiers
from models.pooling.combination import Combination, combine_sites, is_same_site
from models.pooling.site_likelihood import PooledSite
from models.pooling.site_summary import POOLED_TIER_RULES
from models.pooling.site_validation import SiteValidation, validate_across_sites
from models.pooling.statistics_file import ALL_ROWS, LATEST, LATEST_WITHOUT_DKA, SiteStatistics, write_statistics
from models.published.risk_factors import REFERENCE_HBA1C
from models.training.boosting import build_empty_trees
from models.training.prior import PRIOR_TERMS, TERM_NAMES, build_literature_prior
from models.training.regression import build_linear_model, compute_prior_share
from models.training.sample_size import MIN_EVENT_PATIENT_COUNT
from models.validation.acceptance import MIN_STANDARD_ERRORS, is_inconclusive
from models.validation.resampling import Estimate, round_significant


class PooledTerm(Struct, frozen=True):
    label: str
    prior_odds_ratio: float
    odds_ratio: Estimate
    site_count: int  # the sites whose statistics show the term varying


class PoolResults(Struct, frozen=True):
    simulated: bool
    population: Population  # its event counts are estimates if a site suppressed its own
    prior_share: float
    validation: SiteValidation
    is_better_than_chance: bool  # if false, the admissions are too few to prove or refute the ranking
    #: The factor by which a site one standard deviation from the average differs in odds, for the same child.
    site_odds_ratio: Estimate
    terms: list[PooledTerm]


@dataclass(frozen=True)
class PoolResult:
    pack: Pack
    results: PoolResults
    sites: Sequence[SiteStatistics]


def pool_sites(
    statistics: Sequence[SiteStatistics], output_directory: Path, *, alert_share: float = ALERT_SHARE
) -> PoolResult:
    """Write the pooled pack and all the sites' statistics into the existing `output_directory`."""
    sites = [PooledSite(site) for site in statistics]
    _require_poolable(sites)
    combination, validation = combine_sites(sites), validate_across_sites(sites)
    is_better_than_chance = _test_ranking(validation)
    design_covariance = np.average([site.covariance for site in sites], 0, [site.row_count for site in sites])
    results = PoolResults(
        simulated=any(site.simulated for site in statistics),
        population=_sum_populations(sites),
        prior_share=round(compute_prior_share(build_literature_prior(), combination.posterior, design_covariance), 3),
        validation=validation,
        is_better_than_chance=is_better_than_chance,
        site_odds_ratio=Estimate(*map(round_significant, np.exp(combination.spread_quantiles))),
        terms=_describe_terms(sites, combination),
    )
    held_by, auroc = _average_resource_shares(statistics), validation.auroc
    manifest = PackManifest(
        trained_on="simulated" if results.simulated else "site",
        population=results.population,
        inputs=tuple(held_by),
        held_by=held_by,
        mapping={},
        uses_race=False,
        seed=0,
        alert_share=alert_share,
        validation=(ValidationMetric("Approximate AUROC on unseen sites", auroc.value, auroc.low, auroc.high),),
        lstm_served=False,
        prior=PriorSummary("literature", 0, results.prior_share),
        pooled_site_count=len(sites),
    )
    write_statistics(output_directory, statistics)
    pack = write_pack(output_directory, manifest, build_pooled_model(sites, combination, alert_share))
    return PoolResult(pack, results, statistics)


def _require_poolable(sites: Sequence[PooledSite]) -> None:
    if len(sites) < 2:
        raise ModelError(f"cannot pool {len(sites)} site; name the output directories of at least 2 sites")
    for first, second in combinations((site.statistics for site in sites), 2):
        if is_same_site(first, second):
            raise ModelError(
                f"cannot pool {first.name} and {second.name}: they describe the same children; give each site once"
            )
    if sum(site.event_counts[0] for site in sites) < MIN_EVENT_PATIENT_COUNT:
        raise ModelError(
            f"too few events to pool: {MIN_EVENT_PATIENT_COUNT} children with a DKA admission after onset are needed"
            " over all sites; add sites, or run t1d-cds rank without a model"
        )


def _test_ranking(validation: SiteValidation) -> bool:
    """Return whether the ranking is clearly better than chance. Raise ModelError if the outcomes contradict it."""
    slope, auroc = validation.calibration_slope, validation.auroc
    if slope.low is not None and slope.value > MIN_STANDARD_ERRORS * (slope.value - slope.low) / NORMAL_QUANTILE:
        return True
    if is_inconclusive(auroc.value, auroc.high or 1):
        return False
    raise ModelError(
        f"the pooled model validates no better than chance on the sites left out: its AUROC is {auroc.value:.2f}"
        f" (95% interval {auroc.low:.2f} to {auroc.high:.2f}); run t1d-cds check at each site, or add sites"
    )


def build_pooled_model(sites: Sequence[PooledSite], combination: Combination, alert_share: float) -> RiskModel:
    parameters = combination.posterior.mean

    def estimate_risks(group_name: str) -> tuple[Floats, Floats] | None:
        """Return risks that represent a group over all sites that disclose it, and their weights."""
        samples = [
            (sigmoid(site.estimate_log_odds(group_name, parameters)), group.rows)
            for site in sites
            if (group := site.statistics.groups.get(group_name))
        ]
        weights = [np.full(len(risks), row_count) for risks, row_count in samples]
        return (np.concatenate([risks for risks, _ in samples]), np.concatenate(weights)) if samples else None

    def estimate_threshold(group_name: str, share: float) -> float | None:
        sample = estimate_risks(group_name)
        return float(np.quantile(sample[0], 1 - share, weights=sample[1], method="inverted_cdf")) if sample else None

    rates = {
        name: float(np.average(sample[0], weights=sample[1]))
        for name in (ALL_ROWS, *TIERS)
        if (sample := estimate_risks(name))
    }
    tier_rates = {name: rates[name] for name in TIERS if name in rates}
    is_ascending = len(tier_rates) == len(TIERS) and list(tier_rates.values()) == sorted(tier_rates.values())
    imputation_values = np.zeros(len(FEATURES))
    imputation_values[FEATURE_COLUMNS["hba1c"]] = REFERENCE_HBA1C
    return RiskModel(
        trees=build_empty_trees(imputation_values),
        linear=build_linear_model(combination.posterior, _average_ramp_means(sites), _mark_served_terms(sites)),
        calibration=LogisticRecalibration(),
        optional_lstm=None,
        lstm_calibration=LogisticRecalibration(),
        tiers=Tiers(POOLED_TIER_RULES, tier_rates)
        if is_ascending
        else Tiers((TierRule("medium", ()),), {"medium": rates[ALL_ROWS]}),
        alert_threshold=estimate_threshold(LATEST, alert_share) or estimate_threshold(ALL_ROWS, alert_share) or 1,
        first_admission_threshold=estimate_threshold(LATEST_WITHOUT_DKA, FIRST_ADMISSION_SHARE),
        clinic_average=rates[ALL_ROWS],
        ages=(min(site.statistics.ages[0] for site in sites), max(site.statistics.ages[1] for site in sites)),
        # The clinic that serves the pack has its own intercept, which is unknown.
        residual_variance=ResidualVariance(MISSPECIFICATION_VARIANCE + combination.intercept_variance),
    )


def _count_varying_sites(sites: Sequence[PooledSite]) -> list[int]:
    terms = [site.statistics.terms for site in sites]
    return [sum(name in site and site[name].covariance[name] > 0 for site in terms) for name in TERM_NAMES]


def _mark_served_terms(sites: Sequence[PooledSite]) -> Mask:
    """Mark the terms that vary at some site, or that have a published effect."""
    counts = _count_varying_sites(sites)
    return np.array([count > 0 or term.mean != 0 for term, count in zip(PRIOR_TERMS, counts, strict=True)])


def _average_ramp_means(sites: Sequence[PooledSite]) -> Floats:
    """Return the SHAP background: the mean of each term's ramps over the sites that disclose it."""
    means = []
    for name in TERM_NAMES:
        shown = [site for site in sites if name in site.statistics.ramp_means]
        values, row_counts = [site.statistics.ramp_means[name] for site in shown], [site.row_count for site in shown]
        means.append(np.average(values, 0, row_counts) if shown else (0, 1))
    return np.array(means)


def _sum_populations(sites: Sequence[PooledSite]) -> Population:
    return Population(
        children=sum(site.statistics.children for site in sites),
        children_with_event=sum(site.event_counts[0] for site in sites),
        rows=sum(site.row_count for site in sites),
        events=sum(site.event_counts[1] for site in sites),
        first_day=min(site.statistics.first_day for site in sites),
        last_day=max(site.statistics.last_day for site in sites),
    )


def _average_resource_shares(sites: Sequence[SiteStatistics]) -> dict[str, float]:
    """Return the share of children with each resource type. Only an LSTM would read answers and notes."""
    unread_types, weights = select_extra_types(answers=True, notes=True), [site.children for site in sites]
    return {
        name: round(float(np.average([site.held_by.get(name, 0) for site in sites], weights=weights)), 2)
        for name in ALL_TYPES
        if name not in unread_types and any(name in site.held_by for site in sites)
    }


def _describe_terms(sites: Sequence[PooledSite], combination: Combination) -> list[PooledTerm]:
    posterior = combination.posterior
    margins = NORMAL_QUANTILE * np.sqrt(posterior.covariance.diagonal())
    return [
        PooledTerm(
            term.label,
            round_significant(np.exp(term.mean)),
            Estimate(*map(round_significant, np.exp([mean, mean - margin, mean + margin]))),
            site_count,
        )
        for term, mean, margin, site_count in zip(
            PRIOR_TERMS, posterior.mean[1:], margins[1:], _count_varying_sites(sites), strict=True
        )
    ]
