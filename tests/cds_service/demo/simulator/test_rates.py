"""The simulated clinic approximates published marginal rates, within deliberately wide tolerances."""

from collections import Counter
from datetime import date
from functools import cache

import numpy as np
import pytest

from cds_service.demo.simulator import Clinic

END = date(2026, 12, 31)
MONTH, YEAR = 30.44, 365.25


@cache
def generate_trajectories():
    clinic = Clinic(seed=11, end=END)
    return [trajectory for number in range(8000) if (trajectory := clinic.child(number).trajectory).diabetes == "type1"]


@cache
def build_landmarks():
    """Return yearly landmarks (age 8 to 18, 21 months of records), with whether DKA followed within 180 days."""
    return [
        (
            trajectory,
            ordinal,
            trajectory.get_view(ordinal),
            any(ordinal < stay.start <= ordinal + 180 for stay in trajectory.stays),
        )
        for trajectory in generate_trajectories()
        for ordinal in range(trajectory.arrival + 640, trajectory.last - 180, 365)
        if 8 <= trajectory.get_age(ordinal) < 19
    ]


def compute_odds_ratio(exposed, reference):
    def compute_odds(group):
        outcomes = Counter(admitted for _, _, view, admitted in build_landmarks() if group(view))
        return outcomes[True] / outcomes[False]

    return compute_odds(exposed) / compute_odds(reference)


@pytest.mark.parametrize(("months", "mean", "sd"), [(0, 11.4, 2.3), (3, 7.2, 1.1), (6, 7.3, 1.3), (12, 7.8, 1.5)])
def test_first_year_hba1c_distribution(months, mean, sd):  # PMC3844085
    values = [
        reading.percent
        for trajectory in generate_trajectories()
        if trajectory.diagnosed_here
        for reading in trajectory.get_hba1c_readings()
        if abs(reading.ordinal - trajectory.onset - months * MONTH) < (45 if months else 1)
    ]
    assert (np.mean(values), np.std(values)) == pytest.approx((mean, sd), abs=0.15)


def test_established_patient_characteristics():  # doi:10.2196/47592
    views = [view for _, _, view, _ in build_landmarks()]
    tested = [
        any(ordinal - 90 < item.ordinal <= ordinal for item in trajectory.get_hba1c_readings())
        for trajectory, ordinal, _, _ in build_landmarks()
    ]

    assert np.percentile([view.hba1c for view in views], [25, 50, 75]) == pytest.approx([7.6, 8.6, 9.8], abs=0.2)
    assert np.mean([view.pump for view in views]) == pytest.approx(0.58, abs=0.04)
    assert np.mean([view.cgm for view in views]) == pytest.approx(0.29, abs=0.04)
    assert np.mean([view.insurance == "private" for view in views]) == pytest.approx(0.5, abs=0.04)
    assert np.mean([(view.days_since_dka or 999) < 21 * MONTH for view in views]) == pytest.approx(0.14, abs=0.035)
    assert np.mean([admitted for *_, admitted in build_landmarks()]) == pytest.approx(0.05, abs=0.01)
    assert np.mean(tested) == pytest.approx(0.61, abs=0.06)


@pytest.mark.parametrize(("months", "correlation"), [(3, 0.77), (6, 0.70), (12, 0.58)])
def test_hba1c_autocorrelation(months, correlation):  # the JDRF CGM trial, ages 8 to 17
    series = (
        [item for item in trajectory.get_hba1c_readings() if item.ordinal - trajectory.onset > 2 * YEAR]
        for trajectory in generate_trajectories()[:2500]
    )
    pairs = [
        (first.percent, later.percent)
        for readings in series
        for first in readings
        for later in readings
        if abs(later.ordinal - first.ordinal - months * MONTH) < 30
    ]
    assert np.corrcoef(np.transpose(pairs))[0, 1] == pytest.approx(correlation, abs=0.06)


def test_hba1c_pattern_proportions():  # a study of three registries, 2021
    shares = {
        name: count / len(generate_trajectories())
        for name, count in Counter(item.hba1c_pattern for item in generate_trajectories()).items()
    }
    assert shares["low"] + shares["middling"] > 0.5
    assert (shares["high"], shares["rising"]) == pytest.approx((0.15, 0.16), abs=0.02)


def test_admissions_per_100_person_years():  # doi:10.2196/53338; PMC3844085
    def compute_rate(followed, days):
        admissions = sum(
            stay.start - trajectory.arrival <= days for trajectory in followed for stay in trajectory.stays
        )
        return 100 * YEAR * admissions / sum(min(trajectory.last - trajectory.arrival, days) for trajectory in followed)

    assert 8 <= compute_rate(generate_trajectories(), 99 * YEAR) <= 16
    assert compute_rate(
        [trajectory for trajectory in generate_trajectories() if trajectory.diagnosed_here], YEAR
    ) == pytest.approx(1.5, abs=0.7)


def match_teenagers(**traits):
    return lambda view: view.age >= 13 and all(getattr(view, name) == value for name, value in traits.items())


# HbA1c and sex: Diabetes Care 38(10):1876. Earlier DKA: the DPV registry. Teenagers: Rewers and others, 2002.
ODDS_RATIOS = {
    "HbA1c of 7.5 to 9": (2.5, lambda view: 7.5 <= view.hba1c < 9, lambda view: view.hba1c < 7.5),
    "HbA1c of 9 or more": (8.7, lambda view: view.hba1c >= 9, lambda view: view.hba1c < 7.5),
    "girls": (1.2, lambda view: view.female, lambda view: not view.female),
    "DKA in the past year": (10, lambda view: (view.days_since_dka or 999) < YEAR, lambda view: not view.dka_count),
    "DKA years ago": (2.3, lambda view: (view.days_since_dka or 0) > 3 * YEAR, lambda view: not view.dka_count),
    "public insurance": (2.2, match_teenagers(insurance="public"), match_teenagers(insurance="private")),
    "mental health, boys": (
        1.6,
        match_teenagers(female=False, mental_health=True),
        match_teenagers(female=False, mental_health=False),
    ),
    "mental health, girls": (
        3.2,
        match_teenagers(female=True, mental_health=True),
        match_teenagers(female=True, mental_health=False),
    ),
}


@pytest.mark.parametrize("name", ODDS_RATIOS)
def test_odds_ratio_is_within_factor_of_two(name):
    """The figures come from separate studies and cannot all hold in one clinic, so a factor of two is allowed."""
    published, exposed, reference = ODDS_RATIOS[name]
    assert max(published / 2, 1) < compute_odds_ratio(exposed, reference) < published * 2
