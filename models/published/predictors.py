"""The predictors and equation of the glycaemic-control study (doi:10.3390/math11204388). Nothing is imputed."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fhir_mapping.clinical.facts import Measurement
from fhir_mapping.clinical.timeline import PatientSnapshot
from models.inference.calibration import sigmoid

POOR_CONTROL_PERCENT = 7.5
HIGH_CHOLESTEROL = 200  # mg/dL
HIGH_TRIGLYCERIDES = 150  # mg/dL
DAYS_IN_MONTH = 30.4375


class PredictorQuestion(NamedTuple):
    label: str
    choices: Mapping[str, str]  # value to label


#: Predictors that charts rarely hold, which a clinician may supply.
QUESTIONS = {
    "income": PredictorQuestion("Family income", {"low": "Low", "average": "Average", "high": "High"}),
    "home_setting": PredictorQuestion("Home setting", {"urban": "Urban", "rural": "Rural"}),
    "maternal_education": PredictorQuestion(
        "Mother's education", {"higher": "Higher education", "not_higher": "No higher education"}
    ),
}


def get_answer(snapshot: PatientSnapshot, name: str) -> str | None:
    """Return the recorded answer to `QUESTIONS[name]`, or None."""
    finding = snapshot.get_latest_finding(name)
    coded_low = snapshot.diagnoses.get("low_income") if name == "income" else None
    if coded_low and (finding is None or finding.event_date < coded_low[-1].event_date <= snapshot.as_of):
        return "low"
    return finding.value if finding and finding.value in QUESTIONS[name].choices else None


def is_at_least(result: Measurement | None, cut_off: float) -> bool | None:
    """Return None if `result` is missing, or is a bound that allows both sides of `cut_off`."""
    if result is None:
        return None
    if result.bound == "<":
        return False if result.value <= cut_off else None
    if result.bound == ">":
        return True if result.value >= cut_off else None
    return result.value >= cut_off


def has_dka_after_onset(snapshot: PatientSnapshot) -> bool | None:
    if snapshot.dka_episodes:
        return True
    return None if snapshot.dka_unknown_reason or snapshot.possible_dka else False


def has_high_onset_hba1c(snapshot: PatientSnapshot) -> bool | None:
    return is_at_least(snapshot.get_onset_measurement("hba1c"), POOR_CONTROL_PERCENT)


def has_high_cholesterol(snapshot: PatientSnapshot) -> bool | None:
    return is_at_least(snapshot.get_latest_measurement("cholesterol"), HIGH_CHOLESTEROL)


def has_high_triglycerides(snapshot: PatientSnapshot) -> bool | None:
    return is_at_least(snapshot.get_latest_measurement("triglycerides"), HIGH_TRIGLYCERIDES)


def get_onset_bmi_z(snapshot: PatientSnapshot) -> float | None:
    return snapshot.compute_bmi_z(snapshot.get_onset_measurement("bmi"))


def get_duration_months(snapshot: PatientSnapshot) -> float | None:
    """Return the diabetes duration, which is a lower bound if onset is not confirmed."""
    return None if snapshot.onset is None else max((snapshot.as_of - snapshot.onset.event_date).days, 0) / DAYS_IN_MONTH


#: The lowest and highest BMI z-scores at onset in the study, and the mean that its Table 4 implies.
BMI_Z_RANGE = (-4.61, 2.93)
BMI_Z_MEAN = -0.738


def compute_poor_control_probability(snapshot: PatientSnapshot) -> tuple[float, float] | None:
    """Return the equation's range over the unknown predictors, or None unless DKA after onset is ruled out.

    The DKA coefficient, 21.1, reflects complete separation (15 of 15 patients), so using it would claim certainty.
    """
    if has_dka_after_onset(snapshot) is not False:
        return None
    income = get_answer(snapshot, "income")
    terms = (
        (3.12, has_high_onset_hba1c(snapshot)),
        (2.73, None if income is None else income != "high"),
        (2.43, has_high_cholesterol(snapshot)),
    )
    bmi_z = get_onset_bmi_z(snapshot)
    lowest_z, highest_z = BMI_Z_RANGE if bmi_z is None else (bmi_z, bmi_z)
    known_sum = sum(weight for weight, present in terms if present)
    unknown_sum = sum(weight for weight, present in terms if present is None)
    return _evaluate_equation(known_sum, lowest_z), _evaluate_equation(known_sum + unknown_sum, highest_z)


def _evaluate_equation(weight_sum: float, bmi_z: float) -> float:
    return float(sigmoid(np.array(-5.57 + weight_sum + 0.58 * (bmi_z - BMI_Z_MEAN))))
