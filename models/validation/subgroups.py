"""Performance by subgroup, and event rates by tier."""

import numpy as np
import pandas as pd
from msgspec import Struct

from models.arrays import Integers
from models.inference.manifest import TIERS, TierName
from models.inference.tier_names import format_tier_name
from models.inference.tiers import Tiers
from models.validation import metrics
from models.validation.groups import EARLIER_DKA, ORDINAL_CHARACTERISTICS, YEAR, list_audited_characteristics
from models.validation.performance import SERVED_MODEL, SampleCounts, count_sample
from models.validation.resampling import (
    Estimate,
    Resamples,
    compute_estimate,
    compute_share_estimate,
    round_significant,
)
from models.validation.suppression import MIN_CELL_SIZE, list_comparable_levels, pool_categories


class Subgroup(Struct, frozen=True):
    name: str
    counts: SampleCounts
    event_rate: Estimate | None
    auroc: Estimate | None
    lstm_auroc: Estimate | None
    observed_over_expected: Estimate | None
    alerted: Estimate | None  # the share of rows at or above the alert threshold
    recall: Estimate | None  # the share of events at or above the alert threshold


def audit_subgroups(
    rows: pd.DataFrame, groups: pd.DataFrame, threshold: float, seed: int, min_count: int = MIN_CELL_SIZE
) -> dict[str, list[Subgroup]]:
    """Measure each characteristic's subgroups. Its list is empty if pooling leaves no comparison.

    Earlier DKA shows performance on first admissions, and the year exposes periods with missing admissions.
    """
    names = [*list_audited_characteristics(groups), EARLIER_DKA, YEAR]
    groups, results = groups.assign(Year=rows["as_of"].dt.year.astype(str).astype("category")), {}
    for name in names:
        group = pool_categories(
            groups[name],
            rows["patient"],
            rows["label"].to_numpy(),
            ordered=name in ORDINAL_CHARACTERISTICS,
            min_count=min_count,
        )
        levels = list_comparable_levels(group)
        results[name] = [measure_subgroup(level, rows[group == level], threshold, seed) for level in levels]
    return results


def measure_subgroup(name: str, rows: pd.DataFrame, threshold: float, seed: int) -> Subgroup:
    label, risk = rows["label"].to_numpy(), rows[SERVED_MODEL].to_numpy(float)
    resamples = Resamples(rows["patient"].to_numpy(), seed)
    counts = count_sample(rows)
    aurocs = {
        model: compute_share_estimate(
            metrics.RankedList(rows[model].to_numpy(float), label, resamples).compute_auroc(),
            counts.children_with_event,
        )
        for model in (SERVED_MODEL, "lstm")
        if model in rows
    }
    return Subgroup(
        name,
        counts,
        event_rate=resamples.estimate_share(label),
        auroc=aurocs[SERVED_MODEL],
        lstm_auroc=aurocs.get("lstm"),
        observed_over_expected=compute_estimate(metrics.compute_observed_over_expected(risk, label, resamples)),
        alerted=resamples.estimate_share(risk >= threshold),
        recall=resamples.estimate_share(risk >= threshold, label),
    )


class TierRate(Struct, frozen=True):
    name: TierName
    share: float
    observed: Estimate | None


class TierSummary(Struct, frozen=True):
    name: TierName
    rules: list[str]  # alternatives
    rule_names: list[str]  # of each rule, as cards show it
    rate_on_cards: float
    share: float | None  # of the rows tested; None where a tier is small
    observed: Estimate | None


def measure_tier_rates(tier: Integers, rows: pd.DataFrame, seed: int) -> list[TierRate]:
    """Return each non-empty tier's share and event rate, or nothing if any tier is a small cell."""
    if rows.groupby(tier)["patient"].nunique().min() < MIN_CELL_SIZE:
        return []
    resamples = Resamples(rows["patient"].to_numpy(), seed)
    return [
        TierRate(
            name,
            round_significant(np.mean(tier == index)),
            resamples.estimate_share(rows["label"].to_numpy(), tier == index),
        )
        for index, name in enumerate(TIERS)
        if index in tier
    ]


def summarise_tiers(tiers: Tiers, rates: list[TierRate]) -> list[TierSummary]:
    """Combine each tier's rules with its measured `rates`."""
    shares, observed = {rate.name: rate.share for rate in rates}, {rate.name: rate.observed for rate in rates}
    return [
        TierSummary(
            name,
            rules,
            [format_tier_name(rule) for rule in tiers.leaves if rule.tier == name],
            round_significant(tiers.rates[name]),
            shares.get(name, 0 if rates else None),
            observed.get(name),
        )
        for name, rules in tiers.describe_rules().items()
    ]
