"""Bias and coverage of the estimate around the threshold, on arrays with a known effect."""

import numpy as np
import pytest
from scipy.special import expit, logit

from models.monitoring.discontinuity import ThresholdSample, estimate_discontinuity

CUTOFF_RISK, LIST_COUNT = 0.12, 4


def build_sample(seed, factor, patient_count=900, contact_shares=(0.05, 0.85)):
    """Each child is on several lists, and has a frailty that correlates the outcomes."""
    rng = np.random.default_rng(seed)
    patient_index = np.repeat(np.arange(patient_count), LIST_COUNT)
    log_odds = rng.normal(-3, 1, patient_count)[patient_index] + rng.normal(0, 0.3, len(patient_index))
    distance = log_odds - logit(CUTOFF_RISK)
    is_contacted = rng.random(len(distance)) < np.where(distance > 0, *contact_shares[::-1])
    risk = expit(log_odds) * rng.uniform(0.1, 1.9, patient_count)[patient_index] * np.where(is_contacted, factor, 1)
    return ThresholdSample(patient_index, distance, distance > 0, rng.random(len(risk)) < risk, is_contacted * 1.0)


@pytest.mark.parametrize("factor", [1, 0.4])
def test_estimate_is_unbiased_and_its_interval_covers(factor):
    effects = [estimate_discontinuity(build_sample(seed, factor), seed) for seed in range(60)]
    expected_effect = CUTOFF_RISK * (factor - 1)

    for name, expected in (("risk_difference", 0.8 * expected_effect), ("contact_effect", expected_effect)):
        estimates = [getattr(effect, name) for effect in effects]
        assert np.mean([estimate.value for estimate in estimates]) == pytest.approx(expected, abs=0.012)
        assert np.mean([estimate.low <= expected <= estimate.high for estimate in estimates]) >= 0.88
    detected_share = np.mean([effect.status == "fewer" for effect in effects])
    assert detected_share < 0.1 if factor == 1 else detected_share > 0.3


def test_few_admissions_give_no_estimate():
    effect = estimate_discontinuity(build_sample(0, 0.4, patient_count=60), 0)

    assert (effect.status, effect.risk_difference) == ("too_few", None)


def test_contact_that_ignores_the_threshold_gives_no_estimate():
    effect = estimate_discontinuity(build_sample(0, 0.4, contact_shares=(0.4, 0.4)), 0)

    assert (effect.status, effect.risk_difference) == ("no_contact_jump", None)
