"""The regression's fixed terms, and the Gaussian prior that published studies give their coefficients.

Sites exchange statistics by term name. Never change what an existing name computes: add a term with a new name.
"""

from dataclasses import dataclass
from math import log
from typing import NamedTuple

import numpy as np

from models.arrays import Floats, split_batches
from models.features.catalogue import get_feature
from models.inference.linear import FeatureRamp, RegressionTerm, TermBasis
from models.inference.manifest import HORIZON_DAYS
from models.published.risk_factors import NO_EARLIER_DKA_RATE, REFERENCE_HBA1C, RISK_FACTORS


class PriorTerm(NamedTuple):
    term: RegressionTerm
    label: str
    mean: float  # of the coefficient: the log odds ratio between the term's values 1 and 0
    standard_deviation: float

    @property
    def concept(self) -> str:
        return get_feature(self.term.ramps[0].feature).concept

    @property
    def sign(self) -> int:
        """The sign that keeps the risk monotone in the first ramp's feature, or 0 if that has no constraint."""
        ramp = self.term.ramps[0]
        return get_feature(ramp.feature).direction * (1 if ramp.stop > ramp.start else -1)


def _define(name: str, label: str, mean: float, standard_deviation: float, *ramps: FeatureRamp) -> PriorTerm:
    return PriorTerm(RegressionTerm(name, ramps), label, mean, standard_deviation)


_PUBLISHED = {factor.name: factor.coefficient for factor in RISK_FACTORS}
_HBA1C_SLOPE = _PUBLISHED["hba1c_from_13"]
_TYPICAL_ONSET_HBA1C = 11.5
_FROM_13, _UNDER_13 = FeatureRamp("age", 12.5, 13.5), FeatureRamp("age", 13.5, 12.5)
_FEMALE, _NOT_PRIVATE = FeatureRamp("female", fill=0.5), FeatureRamp("not_private", fill=0.4)
_MENTAL_HEALTH = FeatureRamp("mental_health")


def _define_hba1c(start: int, stop: int, standard_deviation: float) -> PriorTerm:
    ramp = FeatureRamp("hba1c", start, stop, fill=float(stop <= REFERENCE_HBA1C))
    label = f"HbA1c from {start}% to {stop}%"
    return _define(f"hba1c_{start}_{stop}", label, _HBA1C_SLOPE * (stop - start), standard_deviation, ramp)


def _define_age(start: int, stop: int, mean: float = 0) -> PriorTerm:
    return _define(f"age_{start}_{stop}", f"Age from {start} to {stop}", mean, 0.2, FeatureRamp("age", start, stop))


# A term with no published ratio is centred on no effect. The standard deviations are this project's choice.
# fmt: off
PRIOR_TERMS = (
    _define("earlier_dka", "DKA admission after onset", _PUBLISHED["earlier_dka"], 0.3, FeatureRamp("dka_count")),
    _define("recent_dka", "DKA in the past year, against four years ago", _PUBLISHED["recent_dka"], 0.3,
            FeatureRamp("days_since_dka", 4 * 365, 365)),
    _define("very_recent_dka", "DKA just now, against a year ago", 0, 0.25, FeatureRamp("days_since_dka", 365, 0)),
    _define("repeated_dka", "Four DKA admissions, against one", 0, 0.3, FeatureRamp("dka_count", 1, 4)),
    _define_hba1c(6, 8, 0.3),
    _define_hba1c(8, 9, 0.25),
    _define_hba1c(9, 10, 0.3),
    _define_hba1c(10, 13, 0.4),
    _define("hba1c_under_13", "HbA1c from 8% to 13%, further effect under age 13",
            5 * (_PUBLISHED["hba1c_under_13"] - _HBA1C_SLOPE), 0.4, FeatureRamp("hba1c", 8, 13), _UNDER_13),
    # The studies are of established diabetes, so this term cancels the HbA1c terms for a typical result at onset.
    _define("onset_period", "First three months after onset", -_HBA1C_SLOPE * (_TYPICAL_ONSET_HBA1C - REFERENCE_HBA1C),
            0.5, FeatureRamp("duration", 0.35, 0.2)),
    _define("first_years", "First year after onset, against two years or more", 0, 0.4, FeatureRamp("duration", 2, 1)),
    _define("not_private", "Public or no insurance", 0, 0.5, _NOT_PRIVATE),
    _define("not_private_from_13", "Public or no insurance, further effect from age 13",
            _PUBLISHED["underinsured_from_13"], 0.3, _NOT_PRIVATE, _FROM_13),
    _define("female", "Female", _PUBLISHED["female"], 0.4, _FEMALE),
    _define("mental_health", "Mental health diagnosis", _PUBLISHED["mental_health_boys"], 0.3, _MENTAL_HEALTH),
    _define("mental_health_girls", "Mental health diagnosis, further effect in girls",
            _PUBLISHED["mental_health_girls"] - _PUBLISHED["mental_health_boys"], 0.3, _MENTAL_HEALTH, _FEMALE),
    _define_age(3, 7),
    _define_age(7, 11),
    _define_age(11, 14),
    _define_age(14, 16, _PUBLISHED["age_from_15"]),
    _define_age(16, 19),
    _define("onset_dka", "DKA at onset", 0, 0.2, FeatureRamp("onset_dka", fill=0.35)),
    _define("absence", "A year since the last visit, against four months", 0, 0.3,
            FeatureRamp("days_since_visit", 120, 365)),
    _define("pump", "Uses a pump", 0, 0.2, FeatureRamp("pump")),
    _define("cgm", "Uses a CGM", 0, 0.2, FeatureRamp("cgm")),
    _define("reduced_wear", "CGM wear of 70%, against 95%", 0, 0.3, FeatureRamp("cgm_wear", 95, 70)),
    _define("low_wear", "CGM wear of 30%, against 70%", 0, 0.4, FeatureRamp("cgm_wear", 70, 30)),
    _define("low_time_in_range", "Time in range of 20%, against 50%", 0, 0.2, FeatureRamp("time_in_range", 50, 20)),
    _define("missed_appointment", "A missed appointment in the past year", 0, 0.25,
            FeatureRamp("missed_past_year", fill=0.4)),
    _define("missed_appointments", "Three missed appointments in the past year, against one", 0, 0.4,
            FeatureRamp("missed_past_year", 1, 3, fill=0.1)),
    _define("no_show_encounters", "Three no-show encounters in the past year", 0, 0.4,
            FeatureRamp("no_show_encounters", 0, 3)),
    _define("pump_stopped", "Pump stopped in the past year", 0, 0.2, FeatureRamp("pump_stopped")),
    _define("cgm_stopped", "CGM stopped or silent in the past year", 0, 0.2, FeatureRamp("cgm_stopped")),
    _define("hyperglycaemia_visit", "Hospital care for hyperglycaemia in the past year", 0, 0.2,
            FeatureRamp("hyperglycaemia_visits")),
    _define("ketones_raised", "Raised ketones in the past year", 0, 0.2, FeatureRamp("ketones_raised")),
)
# fmt: on
TERM_NAMES = tuple(prior_term.term.name for prior_term in PRIOR_TERMS)
BASIS = TermBasis([prior_term.term for prior_term in PRIOR_TERMS])
#: `BASIS` makes several temporary arrays, each larger than its result.
RAMP_BATCH_SIZE = 1024

# Published ratios overlap, and tend to be too large or too small together, within a concept and overall.
_OVERALL_SCALE_DEVIATION, _CONCEPT_SCALE_DEVIATION = 0.25, 0.3
_INTERCEPT_DEVIATION = 1.5  # wide, so that local outcomes set the level of the risks


@dataclass(frozen=True)
class Gaussian:
    """A distribution of the intercept, followed by the coefficient of each of `PRIOR_TERMS`."""

    mean: Floats
    precision: Floats

    @property
    def covariance(self) -> Floats:
        return np.asarray(np.linalg.inv(self.precision))


def build_design(matrix: Floats) -> Floats:
    """Return a column of ones and each term's values, for a matrix of catalogue features."""
    design = np.ones((len(matrix), len(PRIOR_TERMS) + 1))
    for batch in split_batches(len(matrix), RAMP_BATCH_SIZE):
        design[batch, 1:] = BASIS.evaluate(matrix[batch])
    return design


def build_literature_prior() -> Gaussian:
    means = np.array([term.mean for term in PRIOR_TERMS])
    concepts = np.array([term.concept for term in PRIOR_TERMS])
    scale_covariance = _OVERALL_SCALE_DEVIATION**2 + _CONCEPT_SCALE_DEVIATION**2 * (concepts[:, None] == concepts)
    covariance = np.diag([_INTERCEPT_DEVIATION, *(term.standard_deviation for term in PRIOR_TERMS)]) ** 2
    covariance[1:, 1:] += scale_covariance * np.outer(means, means)
    # The published rate is taken to apply at the reference HbA1c, where the first HbA1c term is 1.
    intercept = log(NO_EARLIER_DKA_RATE.rate / 100 * HORIZON_DAYS / 365.25) - means[TERM_NAMES.index("hba1c_6_8")]
    return Gaussian(np.array([intercept, *means]), np.linalg.inv(covariance))
