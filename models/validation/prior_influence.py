"""How much of a model came from its prior, and how the local outcomes moved each coefficient."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from msgspec import Struct

from models.features.catalogue import FeatureSpec
from models.inference.intervals import NORMAL_QUANTILE
from models.inference.manifest import PriorSummary
from models.inference.model import RiskModel
from models.training.fitting import FitResult
from models.training.prior import PRIOR_TERMS, Gaussian
from models.validation.resampling import Estimate, round_significant


class TermUpdate(Struct, frozen=True):
    label: str
    prior_odds_ratio: Estimate
    odds_ratio: Estimate
    prior_share: float  # the posterior variance over the prior variance


class PriorInfluence(Struct, frozen=True):
    source: Literal["literature", "sites"]
    site_count: int
    share: float  # see `PriorSummary`
    tree_inputs: list[str]  # empty if trees added nothing to the regression
    terms: list[TermUpdate]  # only in training

    @property
    def source_name(self) -> str:
        sites = f" and {self.site_count} other site{'s' * (self.site_count > 1)}" if self.site_count else ""
        return f"published studies{sites}"


def describe_prior(
    summary: PriorSummary, model: RiskModel, features: Sequence[FeatureSpec], fitted: FitResult | None = None
) -> PriorInfluence:
    tree_inputs = [features[column].label for column in model.trees.used_columns]
    terms = _describe_terms(fitted) if fitted else []
    return PriorInfluence(summary.source, summary.site_count, summary.share, tree_inputs, terms)


def _describe_terms(fitted: FitResult) -> list[TermUpdate]:
    served = {term.name for term in fitted.model.linear.terms} if fitted.model.linear else set()
    shares = (fitted.posterior.covariance.diagonal() / fitted.prior.covariance.diagonal())[1:]
    before, after = _list_odds_ratios(fitted.prior), _list_odds_ratios(fitted.posterior)
    return [
        TermUpdate(term.label, prior, posterior, round(float(share), 2))
        for term, prior, posterior, share in zip(PRIOR_TERMS, before, after, shares, strict=True)
        if term.term.name in served
    ]


def _list_odds_ratios(distribution: Gaussian) -> list[Estimate]:
    margins = NORMAL_QUANTILE * np.sqrt(distribution.covariance.diagonal())
    return [
        Estimate(*map(round_significant, np.exp([mean, mean - margin, mean + margin])))
        for mean, margin in zip(distribution.mean[1:], margins[1:], strict=True)
    ]
