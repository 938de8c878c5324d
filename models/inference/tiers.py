"""Risk tiers: a shallow tree that assigns each patient to a SHAP cluster, and each cluster's observed event rate."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from msgspec import Struct, structs

from models.arrays import Floats, Integers
from models.inference.manifest import TIERS, TierName


class SplitCondition(Struct, frozen=True):
    column: int  # a catalogue column; tiers.json stores the index in features.json instead
    cut: float
    above: bool
    text: str


class TierRule(Struct, frozen=True):
    """A leaf of the tree. Each patient meets all the conditions of exactly one leaf."""

    tier: TierName
    conditions: tuple[SplitCondition, ...]

    @property
    def text(self) -> str:
        return " and ".join(condition.text for condition in self.conditions) or "Everyone"


class Tiers(Struct, frozen=True):
    leaves: tuple[TierRule, ...]
    rates: dict[TierName, float]

    @property
    def columns(self) -> set[int]:
        return {condition.column for rule in self.leaves for condition in rule.conditions}

    def map_columns(self, convert: Callable[[int], int]) -> "Tiers":
        """Return a copy in which each condition reads the column `convert(column)`."""
        leaves = (
            TierRule(rule.tier, tuple(structs.replace(c, column=convert(c.column)) for c in rule.conditions))
            for rule in self.leaves
        )
        return Tiers(tuple(leaves), self.rates)

    def get_rule(self, row: Sequence[float]) -> TierRule:
        """Return the rule that `row` meets. `row` must have no missing value."""
        return next(rule for rule in self.leaves if all((row[c.column] > c.cut) == c.above for c in rule.conditions))

    def get_tier(self, row: Sequence[float]) -> TierName:
        return self.get_rule(row).tier

    def assign_tiers(self, matrix: Floats) -> Integers:
        """Return each row's index in `TIERS`."""
        tier = np.zeros(len(matrix), np.int8)
        for rule in self.leaves:
            meets = [(matrix[:, c.column].astype(float) > c.cut) == c.above for c in rule.conditions]
            tier[np.logical_and.reduce(meets)] = TIERS.index(rule.tier)
        return tier

    def describe_rules(self) -> Mapping[TierName, list[str]]:
        """Return the text of each tier's rules."""
        return {tier: [rule.text for rule in self.leaves if rule.tier == tier] for tier in self.rates}

    def is_inconsistent(self, tier: TierName, risk: float) -> bool:
        """Return whether `risk` reaches the rate of a higher tier than `tier`, or falls to that of a lower one."""
        tier_index = TIERS.index(tier)
        return any(
            risk >= rate if TIERS.index(other) > tier_index else risk <= rate
            for other, rate in self.rates.items()
            if other != tier
        )
