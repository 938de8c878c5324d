"""Generate a patient's trajectory, except for DKA after onset.

Dates are sampled as offsets from the data's end, so changing the end date shifts the same patients in time.
"""

from random import Random

from cds_service.demo.simulator.glycaemia import Hba1cProcess, build_reading
from cds_service.demo.simulator.trajectory import (
    DAYS_PER_YEAR,
    NEVER,
    DiabetesType,
    Hba1cPattern,
    InsuranceKind,
    PatientTrajectory,
    SimulatedVisit,
)

RECORD_YEARS = 10

_DIABETES: dict[DiabetesType, float] = {"type1": 0.96, "type2": 0.025, "none": 0.015}
_INSURANCE: dict[InsuranceKind, float] = {"private": 0.50, "public": 0.47, "self_pay": 0.03}
_HBA1C_PATTERNS: tuple[Hba1cPattern, ...] = ("low", "middling", "high", "rising")
_PATTERN_WEIGHTS = {True: (0.37, 0.39, 0.10, 0.14), False: (0.23, 0.39, 0.20, 0.18)}  # by private insurance
_TRANSFER_FRACTION = 0.12
_LEAVING_RATE, _DEATH_RATE = 0.025, 0.0008  # a year


def generate_trajectory(rng: Random, end: int, *, leavers: bool) -> PatientTrajectory:
    trajectory = _sample_baseline(rng, end, leavers=leavers)
    hba1c_process = Hba1cProcess(rng, trajectory.onset, trajectory.hba1c_pattern)
    if trajectory.diabetes == "type1" and trajectory.diagnosed_here:
        _sample_onset(rng, trajectory)
    else:
        first = _sample_hba1c(rng, trajectory, hba1c_process, trajectory.arrival)
        trajectory.first_hba1c = build_reading(trajectory.arrival, trajectory.arrival, first, ifcc=trajectory.ifcc)
    if trajectory.onset_discharge is None:
        trajectory.visits.append(SimulatedVisit(trajectory.arrival, hba1c=trajectory.first_hba1c))
    _sample_follow_up(rng, trajectory, hba1c_process)
    _sample_start_dates(rng, trajectory)
    return trajectory


def _sample_baseline(rng: Random, end: int, *, leavers: bool) -> PatientTrajectory:
    diabetes = rng.choices(list(_DIABETES), list(_DIABETES.values()))[0]
    arrival = end - rng.randrange(3, round(RECORD_YEARS * DAYS_PER_YEAR))
    onset_age = rng.triangular(1, 17.5, 10.5) if diabetes != "type2" else rng.uniform(10, 17)
    years_before_transfer = rng.uniform(1.5, 6) if rng.random() < _TRANSFER_FRACTION and onset_age < 12 else 0
    onset = arrival - round(years_before_transfer * DAYS_PER_YEAR)
    birth = onset - round(onset_age * DAYS_PER_YEAR)
    death = arrival + 60 + round(rng.expovariate(_DEATH_RATE) * DAYS_PER_YEAR)
    moves_away = arrival + 60 + round(rng.expovariate(_LEAVING_RATE) * DAYS_PER_YEAR)
    adult_care = birth + round(rng.uniform(19, 22) * DAYS_PER_YEAR)
    last = min(end, death, min(moves_away, adult_care) if leavers else birth + round(23 * DAYS_PER_YEAR))
    insurance_periods = _sample_insurance_periods(rng, arrival, last)
    return PatientTrajectory(
        diabetes=diabetes,
        female=rng.random() < 0.49,
        birth=birth,
        onset=onset,
        arrival=arrival,
        last=last,
        end=end,
        died=last == death,
        ifcc=rng.random() < 0.06,
        hba1c_pattern=rng.choices(_HBA1C_PATTERNS, _PATTERN_WEIGHTS[insurance_periods[0][1] == "private"])[0],
        insurance_periods=insurance_periods,
        first_hba1c=build_reading(arrival, arrival, max(rng.gauss(11.4, 2.3), 6.6), ifcc=False),
    )


def _sample_insurance_periods(rng: Random, ordinal: int, last: int) -> list[tuple[int, InsuranceKind]]:
    insurance_periods = []
    while ordinal <= last:
        insurance_periods.append((ordinal, rng.choices(list(_INSURANCE), list(_INSURANCE.values()))[0]))
        ordinal += 90 + round(rng.expovariate(0.12) * DAYS_PER_YEAR)
    return insurance_periods


def _sample_onset(rng: Random, trajectory: PatientTrajectory) -> None:
    percent = trajectory.first_hba1c.percent
    trajectory.first_hba1c = build_reading(trajectory.onset, trajectory.onset, percent, ifcc=trajectory.ifcc)
    trajectory.onset_dka = rng.random() < 0.33 + 0.05 * (percent - 11.4)
    if trajectory.onset_dka or rng.random() < 0.6:
        trajectory.onset_discharge = trajectory.onset + rng.randint(1, 3)
    if rng.random() < 0.85:
        trajectory.c_peptide = max(round(rng.lognormvariate(-0.95 if trajectory.onset_dka else -0.45, 0.65), 2), 0.1)


def _sample_hba1c(rng: Random, trajectory: PatientTrajectory, hba1c_process: Hba1cProcess, ordinal: int) -> float:
    if trajectory.diabetes == "none":
        return min(rng.gauss(5.2, 0.2), 5.6)
    return hba1c_process.sample(ordinal)


def _sample_follow_up(rng: Random, trajectory: PatientTrajectory, hba1c_process: Hba1cProcess) -> None:
    """Add roughly quarterly appointments, attended with a patient-specific probability."""
    attendance_rate = rng.betavariate(7.5, 1.8) - (0.1 if trajectory.hba1c_pattern in ("high", "rising") else 0)
    if rng.random() < 0.05:
        attendance_rate *= 0.35
    spacing = 4 if trajectory.diabetes == "none" else 1
    ordinal = trajectory.arrival + rng.randint(75, 105)
    while ordinal <= trajectory.last:
        first_year = ordinal - trajectory.onset < DAYS_PER_YEAR
        if rng.random() < (attendance_rate + (1 - attendance_rate) / 2 if first_year else attendance_rate):
            trajectory.visits.append(_sample_visit(rng, trajectory, hba1c_process, ordinal))
        else:
            trajectory.missed_visits.append(ordinal)
        ordinal += spacing * (rng.randint(80, 102) if first_year else rng.randint(84, 122))
    trajectory.next_visit = ordinal


def _sample_visit(
    rng: Random, trajectory: PatientTrajectory, hba1c_process: Hba1cProcess, ordinal: int
) -> SimulatedVisit:
    video = rng.random() < 0.08
    point_of_care = rng.random() < 0.7
    available_ordinal = ordinal if point_of_care else ordinal + rng.randint(0, 2)
    if rng.random() > (0.3 if video else 0.97) or available_ordinal > trajectory.end:
        return SimulatedVisit(ordinal, video)
    percent = _sample_hba1c(rng, trajectory, hba1c_process, ordinal)
    return SimulatedVisit(
        ordinal,
        video,
        build_reading(ordinal, available_ordinal, percent, ifcc=trajectory.ifcc, point_of_care=point_of_care),
    )


def _sample_start_dates(rng: Random, trajectory: PatientTrajectory) -> None:
    """Set the start dates of devices and mental health diagnoses to visit dates, when a chart would record them."""

    def sample_start_visit(probability: float, start: float, mean_years: float) -> int:
        due = start + rng.expovariate(1 / mean_years) * DAYS_PER_YEAR
        if rng.random() > probability:
            return NEVER
        return next((visit.ordinal for visit in trajectory.visits if visit.ordinal >= due), NEVER)

    private = trajectory.insurance_periods[0][1] == "private"
    if trajectory.diabetes == "type1":
        trajectory.pump_from = sample_start_visit(0.75 if private else 0.53, trajectory.onset + 120, 1.0)
        trajectory.cgm_from = sample_start_visit(0.42 if private else 0.21, trajectory.onset + 30, 1.2)
    has_high_hba1c = trajectory.hba1c_pattern in ("high", "rising")
    trajectory.mental_health_from = sample_start_visit(
        0.45 if has_high_hba1c else 0.22, max(trajectory.birth + 10 * DAYS_PER_YEAR, trajectory.arrival), 2.5
    )
