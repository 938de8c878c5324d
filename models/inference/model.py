"""The fitted model: regression, trees, LSTM, their calibration, tiers and thresholds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import isnan

import numpy as np

from models.arrays import Floats, Integers, Mask
from models.errors import ModelError
from models.features.catalogue import CONCEPTS, FEATURE_COLUMNS, FEATURES, GROUPS, FeatureSpec
from models.inference import shapley
from models.inference.calibration import LogisticRecalibration, convert_hazard_to_log_odds, logit, sigmoid
from models.inference.intervals import ResidualVariance, compute_interval
from models.inference.linear import LinearModel
from models.inference.lstm import Lstm
from models.inference.tier_names import format_tier_name
from models.inference.tiers import TierRule, Tiers
from models.inference.trees import TreeEnsemble

#: A child this many years outside the training ages is still scored. Ramps and trees are constant beyond their data.
AGE_MARGIN_YEARS = 4


@dataclass(frozen=True)
class RiskModel:
    """The log-odds are the calibrated sum of `linear` and `trees`."""

    trees: TreeEnsemble
    calibration: LogisticRecalibration
    optional_lstm: Lstm | None  # None if the training data had too few events
    lstm_calibration: LogisticRecalibration
    tiers: Tiers
    alert_threshold: float
    clinic_average: float
    ages: tuple[int, int]  # the inclusive range of the training data, in whole years
    residual_variance: ResidualVariance
    linear: LinearModel | None = None  # None in format 1
    first_admission_threshold: float | None = None  # None in format 1

    @property
    def lstm(self) -> Lstm:
        if self.optional_lstm is None:
            raise ModelError("this pack has no LSTM")
        return self.optional_lstm

    @cached_property
    def baseline(self) -> float:
        linear_baseline = self.linear.baseline if self.linear else 0.0
        return self.calibration.slope * (self.trees.baseline + linear_baseline) + self.calibration.intercept

    @cached_property
    def used_columns(self) -> list[int]:
        """The catalogue columns that the risk depends on."""
        return sorted({*self.trees.used_columns, *(self.linear.used_columns if self.linear else ())})

    @cached_property
    def concepts(self) -> dict[str, tuple[list[int], list[FeatureSpec]]]:
        """The catalogue columns and features that the risk depends on, by concept."""
        columns = {
            concept: [column for column in self.used_columns if FEATURES[column].concept == concept]
            for concept in CONCEPTS
        }
        return {concept: (used, [FEATURES[column] for column in used]) for concept, used in columns.items() if used}

    @cached_property
    def _concept_runs(self) -> tuple[Integers, Integers]:
        """The columns of `concepts` in sequence, and the index at which each concept's run starts."""
        runs = [columns for columns, _ in self.concepts.values()]
        starts = np.cumsum([0, *map(len, runs)])[:-1]
        return np.array([column for run in runs for column in run], np.intp), starts

    @cached_property
    def columns(self) -> list[int]:
        """The catalogue columns that the risk, tiers or LSTM read."""
        lstm_names = self.optional_lstm.encoder.current_names if self.optional_lstm else ()
        return sorted({*self.used_columns, *self.tiers.columns, *(FEATURE_COLUMNS[name] for name in lstm_names)})

    @cached_property
    def tier_names(self) -> dict[TierRule, str]:
        return {rule: format_tier_name(rule) for rule in self.tiers.leaves}

    def get_tier_name(self, rule: TierRule, values: Sequence[float]) -> str:
        """Return the name of `rule` for a patient with the catalogue features `values`."""
        return format_tier_name(rule, tuple(c.column for c in rule.conditions if isnan(values[c.column])))

    def supports_age(self, years: int) -> bool:
        return self.ages[0] - AGE_MARGIN_YEARS <= years <= self.ages[1] + AGE_MARGIN_YEARS

    def is_first_admission_priority(self, risk: float, *, has_earlier_dka: bool) -> bool:
        threshold = self.first_admission_threshold
        return not has_earlier_dka and threshold is not None and risk >= threshold

    def explain(self, matrix: Floats) -> tuple[Floats, Floats]:
        """Return the risks, and their SHAP values by feature in calibrated log-odds."""
        shap = self.trees.explain(matrix)
        if self.linear:
            shap += self.linear.explain(matrix)
        shap *= self.calibration.slope
        # Summing in booster order keeps the rounding independent of the catalogue's length and order.
        return sigmoid(self.baseline + self.trees.to_booster_order(shap).sum(axis=1)), shap

    def sum_by_concept(self, matrix: Floats | Mask) -> Floats:
        """Return one column for each of `concepts`: the sum of its columns of `matrix`."""
        columns, starts = self._concept_runs
        return np.add.reduceat(matrix.take(columns, axis=1), starts, axis=1, dtype=np.float64)

    def compute_risk_intervals(self, matrix: Floats, risks: Floats) -> Floats:
        """Return the low and high limit of the 95% interval of each of `risks`, which `explain` gave for `matrix`."""
        log_odds, residual = logit(risks.clip(1e-12, 1 - 1e-12)), self.residual_variance
        variance = residual.constant + residual.slope * (log_odds - self.baseline) ** 2
        if self.linear:
            variance += self.calibration.slope**2 * self.linear.compute_variance(matrix)
        return compute_interval(log_odds, variance)

    def predict_lstm_log_odds(self, current: Floats, periods: Floats) -> Floats:
        """Return calibrated log-odds. All LSTM methods take inputs encoded by `lstm.encoder`."""
        return self.lstm_calibration(convert_hazard_to_log_odds(self.lstm.predict_weibull(current, periods)[0]))

    def predict_lstm_risk(self, current: Floats, periods: Floats) -> Floats:
        return sigmoid(self.predict_lstm_log_odds(current, periods))

    def compute_lstm_shapley(self, current: Floats, periods: Floats) -> tuple[float, dict[str, float]]:
        """Return the log-odds of the average patient, and one patient's exact Shapley values by group label."""
        encoder, groups = self.lstm.encoder, list(GROUPS)
        coalitions = shapley.build_coalitions(len(groups))
        current_mask = coalitions[:, [groups.index(group) for group in encoder.current_groups]]
        period_mask = coalitions[:, None, [groups.index(group) for group in encoder.period_groups]]
        typical = np.array(encoder.typical_period, np.float32)
        log_odds = self.predict_lstm_log_odds(current * current_mask, np.where(period_mask, periods, typical))
        values = log_odds @ shapley.build_shapley_weights(len(groups))
        return float(log_odds[0]), dict(zip(GROUPS.values(), values.tolist(), strict=True))
