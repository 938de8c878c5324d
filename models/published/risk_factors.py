"""Published risk factors for DKA in children with type 1 diabetes, and published admission rates.

The ratios come from separate studies and overlap, so their sum in logs orders children and is not a probability.
"""

from collections.abc import Callable, Mapping
from math import isnan, log, nan
from typing import NamedTuple

#: Feature values by catalogue name. A missing value is absent or NaN.
FeatureValues = Mapping[str, float]
#: The features that the factors read.
INPUT_FEATURES = (
    "dka_count", "days_since_dka", "hba1c", "days_since_hba1c", "duration", "onset_confirmed", "age", "female",
    "not_private", "mental_health",
)  # fmt: skip


class Citation(NamedTuple):
    label: str  # short enough for a card
    reference: str


DPV_RECURRENCE = Citation(
    "DPV registry, 29,325 children",
    "Hammersen et al., previous DKA as a risk factor for recurrence in 29,325 children of the DPV registry",
)
KARGES_2015 = Citation("DPV registry, Karges 2015", "Karges et al., Eur J Endocrinol 2015;173(3):341-350")
MAAHS_2015 = Citation("three registries, Maahs 2015", "Maahs et al., Diabetes Care 2015;38(10):1876")
REWERS_2002 = Citation(
    "Denver cohort, Rewers 2002", "Rewers et al., JAMA 2002;287(19):2511-2518, doi:10.1001/jama.287.19.2511"
)


class RiskFactor(NamedTuple):
    name: str
    label: str
    concept: str  # the feature concept whose text describes the factor
    ratio: float  # the published odds or rate ratio for one unit of `compute`
    citation: Citation
    compute: Callable[[FeatureValues], float]  # 0 for the reference group and for a missing value
    shrinkage: float = 1.0  # this project's multiplier of the log ratio; not a published value

    @property
    def coefficient(self) -> float:
        """The log-odds added by one unit of `compute`."""
        return self.shrinkage * log(self.ratio)


#: The HbA1c, in percent, that adds nothing to the score.
REFERENCE_HBA1C = 8.0
# Results beyond these limits are rare in the cohorts, so the slope is not extrapolated to them.
_MIN_HBA1C, _MAX_HBA1C = 6.0, 13.0
# An HbA1c this soon after onset measures the weeks before treatment. The studies are of established diabetes.
_ONSET_HBA1C_DAYS = 60
_ADOLESCENT_AGE = 13  # Rewers 2002 stratifies at this age
_RECENT_DKA_DAYS, _REMOTE_DKA_DAYS = 365, 4 * 365
# For ratios that are not known to be adjusted for HbA1c, which has its own term.
_UNADJUSTED_SHRINKAGE = 0.7


def _get_value(values: FeatureValues, name: str) -> float:
    return values.get(name, nan)


def _is_adolescent(values: FeatureValues) -> bool:
    return _get_value(values, "age") >= _ADOLESCENT_AGE


def _has_earlier_dka(values: FeatureValues) -> bool:
    return _get_value(values, "dka_count") > 0


def _compute_recency_weight(days: float) -> float:
    """Return 1 up to a year, falling linearly to 0 at four years."""
    return min(max((_REMOTE_DKA_DAYS - days) / (_REMOTE_DKA_DAYS - _RECENT_DKA_DAYS), 0), 1)


def _compute_dka_recency(values: FeatureValues) -> float:
    return _compute_recency_weight(_get_value(values, "days_since_dka")) if _has_earlier_dka(values) else 0


def is_onset_hba1c(values: FeatureValues) -> bool:
    """Whether the latest HbA1c was measured at a confirmed onset, in which case it is not scored."""
    days_after_onset = _get_value(values, "duration") * 365.25 - _get_value(values, "days_since_hba1c")
    return _get_value(values, "onset_confirmed") == 1 and days_after_onset < _ONSET_HBA1C_DAYS


def _compute_hba1c_excess(values: FeatureValues) -> float:
    """Return the percentage points by which the latest HbA1c exceeds `REFERENCE_HBA1C`."""
    if isnan(hba1c := _get_value(values, "hba1c")) or is_onset_hba1c(values):
        return 0
    return min(max(hba1c, _MIN_HBA1C), _MAX_HBA1C) - REFERENCE_HBA1C


def _has_adolescent_mental_health(values: FeatureValues) -> bool:
    return _is_adolescent(values) and _get_value(values, "mental_health") == 1


def _is_female(values: FeatureValues) -> bool:
    return _get_value(values, "female") == 1


# fmt: off
RISK_FACTORS = (
    # The odds ratio is 10.0 in the year after an episode and 2.3 four years on.
    RiskFactor("earlier_dka", "DKA admission after onset", "dka", 2.3, DPV_RECURRENCE,
               _has_earlier_dka, _UNADJUSTED_SHRINKAGE),
    RiskFactor("recent_dka", "DKA admission in the past year, against four years ago", "dka", 10.0 / 2.3,
               DPV_RECURRENCE, _compute_dka_recency, _UNADJUSTED_SHRINKAGE),
    RiskFactor("hba1c_under_13", "HbA1c per percentage point, under age 13", "hba1c", 1.68, REWERS_2002,
               lambda values: 0 if _is_adolescent(values) else _compute_hba1c_excess(values)),
    RiskFactor("hba1c_from_13", "HbA1c per percentage point, from age 13", "hba1c", 1.43, REWERS_2002,
               lambda values: _compute_hba1c_excess(values) if _is_adolescent(values) else 0),
    # The study's exposure is underinsurance. Public or no insurance is the nearest value in a chart.
    RiskFactor("underinsured_from_13", "Public or no insurance, from age 13", "insurance", 2.18, REWERS_2002,
               lambda values: _is_adolescent(values) and _get_value(values, "not_private") == 1),
    RiskFactor("mental_health_girls", "Mental health diagnosis in girls, from age 13", "mental_health", 3.22,
               REWERS_2002, lambda values: _has_adolescent_mental_health(values) and _is_female(values)),
    RiskFactor("mental_health_boys", "Mental health diagnosis in boys, from age 13", "mental_health", 1.59,
               REWERS_2002, lambda values: _has_adolescent_mental_health(values) and not _is_female(values)),
    RiskFactor("female", "Female", "sex", 1.23, MAAHS_2015, _is_female),
    # 6.21 admissions per 100 patient-years at ages 15 to 20, against 4.81 at all ages.
    RiskFactor("age_from_15", "Age 15 or older", "age", 6.21 / 4.81, KARGES_2015,
               lambda values: _get_value(values, "age") >= 15, _UNADJUSTED_SHRINKAGE),
)
# fmt: on


def compute_factor_values(values: FeatureValues) -> list[float]:
    """Return the value of each entry of `RISK_FACTORS`. Multiplied by the coefficients, they sum to the score."""
    return [float(factor.compute(values)) for factor in RISK_FACTORS]


# In the DPV registry, all children had 4.4 admissions per 100 patient-years, and those with no earlier DKA had 2.8.
_UNSEEN_HISTORY_RATIO = 4.4 / 2.8


def compute_unseen_history_term(visible_days: int) -> float:
    """Return the log-odds added when only the last `visible_days` are on record, and they show no DKA."""
    return _UNADJUSTED_SHRINKAGE * log(_UNSEEN_HISTORY_RATIO) * _compute_recency_weight(visible_days)


class GroupRate(NamedTuple):
    """A registry's admission rate for a group of children. It is not one child's probability."""

    rate: float  # DKA admissions per 100 patient-years
    interval: tuple[float, float]  # 95%
    group: str  # follows "children with"
    citation: Citation

    @property
    def source(self) -> str:
        return self.citation.label


#: The HbA1c, in percent, from which `HIGH_HBA1C_RATE` applies.
HIGH_HBA1C = 9.0
# The study is of recurrence during follow-up, so this project does not count DKA at onset as an earlier episode.
EARLIER_DKA_RATE = GroupRate(17.6, (15.9, 19.5), "earlier DKA after onset", DPV_RECURRENCE)
NO_EARLIER_DKA_RATE = GroupRate(2.8, (2.7, 3.1), "no DKA after onset", DPV_RECURRENCE)
HIGH_HBA1C_RATE = GroupRate(15.83, (14.44, 17.36), "an HbA1c of 9% (75 mmol/mol) or more", KARGES_2015)
OVERALL_RATE = GroupRate(4.81, (4.51, 5.14), "type 1 diabetes", KARGES_2015)
