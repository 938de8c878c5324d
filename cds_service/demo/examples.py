"""Select the demo's patients: the examples and OTHER_PATIENT_COUNT others.

Selection uses only the chart, never a model's output, and gives the same patients on any date.
"""

from collections.abc import Callable, Iterable, Mapping
from datetime import date
from itertools import count

from cds_service.demo import example_charts
from cds_service.demo.ehr import Example
from cds_service.demo.ehr.records import Resource
from cds_service.demo.simulator import Clinic, SimulatedChild, View
from cds_service.demo.simulator.trajectory import PatientTrajectory

SEED = 960  # not the starter model's, which has therefore never seen these children
OTHER_PATIENT_COUNT = 71


def _is_established(trajectory: PatientTrajectory, view: View) -> bool:
    return trajectory.diabetes == "type1" and (view.duration or 0) > 3 and view.insurance != "self_pay"


def _has_recent_hba1c(trajectory: PatientTrajectory) -> bool:
    return any(visit.hba1c and trajectory.end - visit.ordinal < 120 for visit in trajectory.visits)


def _is_high_risk(trajectory: PatientTrajectory, view: View) -> bool:
    readings = [visit.hba1c.percent for visit in trajectory.visits if visit.hba1c]
    rising = len(readings) > 4 and readings[-2] + 0.3 < readings[-1] and _has_recent_hba1c(trajectory)
    recent_dka = view.dka_count >= 2 and 30 < (view.days_since_dka or 0) < 200
    return _is_established(trajectory, view) and rising and recent_dka and 10 < view.hba1c < 13 and 13 < view.age < 18


def _is_low_risk(trajectory: PatientTrajectory, view: View) -> bool:
    supported = view.pump and view.cgm and view.insurance == "private" and not view.mental_health
    steady = 6.3 <= view.hba1c <= 7 and trajectory.hba1c_pattern == "low" and not trajectory.stays
    return _is_established(trajectory, view) and supported and steady and view.age < 16 and view.days_since_visit < 90


def _is_newly_diagnosed(trajectory: PatientTrajectory, view: View) -> bool:
    return trajectory.diabetes == "type1" and view.onset_dka and 0.08 < (view.duration or 0) < 0.16


def _has_sparse_data(trajectory: PatientTrajectory, view: View) -> bool:
    transferred = trajectory.diabetes == "type1" and view.duration is None and not trajectory.stays
    return transferred and len(trajectory.visits) == 1 and 270 < view.days_since_visit < 500


def _is_ifcc_example(trajectory: PatientTrajectory, view: View) -> bool:
    return (
        _is_established(trajectory, view)
        and 8 < view.hba1c < 10
        and view.days_since_visit < 90
        and not trajectory.stays
    )


def _is_first_admission_candidate(trajectory: PatientTrajectory, view: View) -> bool:
    uses_cgm = len(trajectory.cgm_summaries) >= 3 and view.cgm_wear is not None and view.days_since_visit < 120
    has_risk_factors = view.hba1c >= 9.8 and 12 < view.age < 18 and view.insurance == "public"
    return _is_established(trajectory, view) and uses_cgm and has_risk_factors and not trajectory.stays


def _is_possible_dka_candidate(trajectory: PatientTrajectory, view: View) -> bool:
    return _is_established(trajectory, view) and view.hba1c >= 9 and view.days_since_visit < 60 and not trajectory.stays


def _is_merge_candidate(trajectory: PatientTrajectory, view: View) -> bool:
    has_one_recent_dka = view.dka_count == 1 and 45 < (view.days_since_dka or 0) < 365
    return _is_established(trajectory, view) and has_one_recent_dka and _has_recent_hba1c(trajectory)


def _has_no_diabetes(trajectory: PatientTrajectory, view: View) -> bool:
    return trajectory.diabetes == "none" and view.days_since_visit < 365


_IN_MMOL_PER_MOL = Example("mmol/mol units", "The laboratory reports HbA1c in mmol/mol, which the service converts.")
_FIRST_ADMISSION = Example(
    "First-admission risk", "No DKA since diagnosis, but a high HbA1c, falling CGM wear and missed appointments."
)
_POSSIBLE_DKA = Example("Possible DKA", "An emergency visit whose DKA diagnosis was never confirmed or ruled out.")
_MERGED_RECORD = Example(
    "Merged record", "The only DKA admission is in a duplicate record that was merged into this one."
)
_CHART_BUILDERS: dict[Example | None, Callable[[SimulatedChild], list[Resource]]] = {
    _POSSIBLE_DKA: example_charts.build_possible_dka_chart,
    _MERGED_RECORD: example_charts.build_merged_chart,
}
_EXAMPLES: dict[Example, Callable[[PatientTrajectory, View], bool]] = {
    Example(
        "High risk", "Repeated admissions for DKA, one of them recent, and a high HbA1c that is rising."
    ): _is_high_risk,
    _FIRST_ADMISSION: _is_first_admission_candidate,
    Example("Low risk", "HbA1c on target with a pump and a CGM, and no DKA since diagnosis."): _is_low_risk,
    Example("Newly diagnosed", "Diagnosed some weeks ago, in DKA, which is not counted as a later admission."): (
        _is_newly_diagnosed
    ),
    _POSSIBLE_DKA: _is_possible_dka_candidate,
    _MERGED_RECORD: _is_merge_candidate,
    Example("Sparse data", "Diagnosed elsewhere and seen here once, many months ago."): _has_sparse_data,
    _IN_MMOL_PER_MOL: _is_ifcc_example,
    Example(
        "No diabetes", "Nothing in the chart shows type 1 diabetes, so the service stays silent."
    ): _has_no_diabetes,
}


def select_demo_patients(today: date) -> tuple[list[SimulatedChild], dict[str, Example]]:
    """Return the patients, examples first, and the examples by patient id."""
    clinic = Clinic(seed=SEED, end=today)
    matches: dict[Example, SimulatedChild] = {}
    others: list[SimulatedChild] = []
    for patient in map(clinic.child, count(1)):
        if example := _match_example(patient, [candidate for candidate in _EXAMPLES if candidate not in matches]):
            matches[example] = patient
        elif len(others) < OTHER_PATIENT_COUNT and not patient.trajectory.died and patient.view(today).age < 19:
            others.append(patient)
        if len(matches) == len(_EXAMPLES) and len(others) == OTHER_PATIENT_COUNT:
            break
    example_charts.add_disengagement(matches[_FIRST_ADMISSION])
    return [*(matches[candidate] for candidate in _EXAMPLES), *others], {
        matches[candidate].id: candidate for candidate in _EXAMPLES
    }


def build_demo_resources(patients: Iterable[SimulatedChild], examples: Mapping[str, Example]) -> list[Resource]:
    return [
        resource
        for patient in patients
        for resource in _CHART_BUILDERS.get(examples.get(patient.id), SimulatedChild.build_complete_chart)(patient)
    ]


def _match_example(patient: SimulatedChild, unmatched: list[Example]) -> Example | None:
    trajectory = patient.trajectory
    view = trajectory.get_view(trajectory.end)
    if trajectory.last < trajectory.end or view.age >= 18:
        return None
    return next(
        (
            candidate
            for candidate in unmatched
            if trajectory.ifcc == (candidate is _IN_MMOL_PER_MOL) and _EXAMPLES[candidate](trajectory, view)
        ),
        None,
    )
