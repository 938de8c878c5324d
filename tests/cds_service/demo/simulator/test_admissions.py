"""Simulated admissions are calibrated to the hazard function."""

from datetime import date, timedelta

import numpy as np
import pytest

from cds_service.demo.simulator import HAZARDS, Clinic

END = date(2026, 12, 31)


def is_admitted_within(patient, as_of, days):
    return any(as_of < start <= as_of + timedelta(days) for start in patient.admissions)


@pytest.mark.parametrize("name", HAZARDS)
def test_admissions_match_hazard_in_both_risk_halves(name):
    clinic = Clinic(seed=13, end=END, hazard=HAZARDS[name], leavers=False)
    landmarks = [
        (patient.hazard(as_of), is_admitted_within(patient, as_of, 60))
        for patient in map(clinic.child, range(1200))
        for as_of in map(date.fromordinal, range(patient.trajectory.arrival + 15, patient.trajectory.last - 60, 60))
    ]
    hazards, outcomes = np.transpose(sorted(landmarks, key=lambda landmark: landmark[0]))
    probabilities = 1 - np.exp(-hazards * 60 / 365.25)
    middle = np.searchsorted(probabilities.cumsum(), probabilities.sum() / 2)
    for half in (slice(middle), slice(middle, None)):
        assert outcomes[half].sum() == pytest.approx(probabilities[half].sum(), rel=0.2)


def compute_pump_hazard(view):
    return 0.0 if view.pump else 3.0


def test_risk_is_calibrated_for_custom_hazard():
    clinic, as_of = Clinic(seed=14, end=END, hazard=compute_pump_hazard), END - timedelta(400)
    patients = [patient for patient in map(clinic.child, range(600)) if patient.trajectory.arrival < as_of.toordinal()]
    risks = np.array([patient.risk(as_of) for patient in patients])
    outcomes = np.array([is_admitted_within(patient, as_of, 180) for patient in patients])

    assert risks.max() == pytest.approx(1 - np.exp(-3 * 180 / 365.25))
    assert outcomes.sum() == pytest.approx(risks.sum(), rel=0.1)
    assert (risks == 0).sum() > 200
    assert not outcomes[risks == 0].any()


def test_find_patient_by_id():
    clinic = Clinic(seed=15, end=END)
    patient = clinic.child(42)
    assert clinic.find_patient(patient.resources()[0]["id"]) == patient
