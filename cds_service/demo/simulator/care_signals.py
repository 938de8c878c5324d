"""Add appointments, CGM summaries, device stops, prescriptions, ketone tests and emergency visits to a trajectory.

Each kind has its own random stream, so that a change to one leaves the others and the visits as they were.
"""

from collections.abc import Callable
from math import exp, log, sqrt
from random import Random
from statistics import NormalDist

from cds_service.demo.simulator.trajectory import (
    DAYS_PER_YEAR,
    NEVER,
    PRESCRIPTION_DAYS,
    AppointmentStatus,
    KetoneReading,
    PatientTrajectory,
    SimulatedAppointment,
    SimulatedCgmSummary,
)

_PUMP_STOP_RATE, _CGM_STOP_RATE = 0.02, 0.04  # per year
_REMOTE_UPLOAD_FRACTION = 0.25
# Consensus limits of the five glucose ranges, in mg/dL.
_RANGE_LIMITS = (54, 70, 180, 250)
# Autocorrelated drift of the log odds of wear.
_WEAR_DRIFT, _WEAR_DRIFT_YEARS = 0.8, 1.0


def sample_care_signals(create_rng: Callable[[str], Random], trajectory: PatientTrajectory) -> None:
    """Fill the signal fields of `trajectory`. `create_rng` returns the random stream for a purpose."""
    _sample_appointments(create_rng("appointments"), trajectory)
    if trajectory.diabetes == "type1":
        _sample_device_stops(create_rng("device stops"), trajectory)
        _sample_cgm_summaries(create_rng("cgm"), trajectory)
        _sample_prescriptions(create_rng("prescriptions"), trajectory)
        _sample_hyperglycaemia(create_rng("hyperglycaemia"), trajectory)


def _sample_appointments(rng: Random, trajectory: PatientTrajectory) -> None:
    no_show_fraction = rng.betavariate(0.8, 1.4)  # of unattended appointments; the family cancels the others
    statuses: dict[int, AppointmentStatus] = {
        visit.ordinal: "fulfilled" for visit in trajectory.visits if visit.ordinal > trajectory.arrival
    }
    for ordinal in trajectory.missed_visits:
        statuses[ordinal] = "noshow" if rng.random() < no_show_fraction else "cancelled"
    if trajectory.last == trajectory.end:
        statuses[trajectory.next_visit] = "booked"
    previous_ordinal = trajectory.arrival
    for ordinal, status in sorted(statuses.items()):
        # Most families book at the previous appointment; after a no-show, half book only weeks before the next.
        is_booked_late = rng.random() < (0.5 if statuses.get(previous_ordinal) == "noshow" else 0.05)
        created = ordinal - rng.randint(7, 45) if is_booked_late else previous_ordinal
        if created <= trajectory.last:
            trajectory.appointments.append(SimulatedAppointment(ordinal, created, status))
        previous_ordinal = ordinal


def _sample_device_stops(rng: Random, trajectory: PatientTrajectory) -> None:
    pump_due = trajectory.pump_from + 60 + rng.expovariate(_PUMP_STOP_RATE) * DAYS_PER_YEAR
    # The clinic records a stopped pump at a visit. A stopped CGM only stops producing summaries.
    trajectory.pump_until = next((visit.ordinal for visit in trajectory.visits if visit.ordinal >= pump_due), NEVER)
    cgm_due = trajectory.cgm_from + 60 + round(rng.expovariate(_CGM_STOP_RATE) * DAYS_PER_YEAR)
    trajectory.cgm_until = cgm_due if cgm_due <= trajectory.last else NEVER


def _sample_cgm_summaries(rng: Random, trajectory: PatientTrajectory) -> None:
    stop = min(trajectory.cgm_until, trajectory.last + 1)
    ordinals = {visit.ordinal for visit in trajectory.visits if trajectory.cgm_from <= visit.ordinal < stop}
    if rng.random() < _REMOTE_UPLOAD_FRACTION:
        ordinals.update(range(trajectory.cgm_from, stop, 45))
    wear_level = rng.gauss(2.3 if trajectory.hba1c_pattern in ("high", "rising") else 2.7, 1.0)
    glucose_bias, typical_variation = rng.gauss(0, 10), rng.gauss(34, 3)
    drift, previous_ordinal = rng.gauss(0, _WEAR_DRIFT), trajectory.cgm_from
    for ordinal in sorted(ordinals):
        autocorrelation = exp((previous_ordinal - ordinal) / DAYS_PER_YEAR / _WEAR_DRIFT_YEARS)
        drift = autocorrelation * drift + rng.gauss(0, _WEAR_DRIFT * sqrt(1 - autocorrelation**2))
        previous_ordinal = ordinal
        wear = max(round(100 / (1 + exp(-wear_level - drift))), 3)
        hba1c = trajectory.get_latest_hba1c(ordinal).percent
        glucose = round(min(max(24 * hba1c - 18 + glucose_bias + rng.gauss(0, 7), 105), 380))
        variation = round(typical_variation + rng.gauss(0, 2), 1)
        ranges = _compute_range_percentages(glucose, variation)
        trajectory.cgm_summaries.append(SimulatedCgmSummary(ordinal, wear, glucose, variation, ranges))


def _compute_range_percentages(mean_glucose: float, variation: float) -> tuple[int, ...]:
    """Return the percentage of time in each range for log-normal glucose. The percentages add up to 100."""
    log_variance = log(1 + (variation / 100) ** 2)
    distribution = NormalDist(log(mean_glucose) - log_variance / 2, sqrt(log_variance))
    cumulative = [round(100 * distribution.cdf(log(limit))) for limit in _RANGE_LIMITS]
    return tuple(upper - lower for lower, upper in zip([0, *cumulative], [*cumulative, 100], strict=True))


def _sample_prescriptions(rng: Random, trajectory: PatientTrajectory) -> None:
    """Renew insulin at most visits, and usually by a refill order before the previous prescription expires."""
    regimen_changes = (trajectory.pump_from, trajectory.pump_until)
    renewals = [
        visit.ordinal
        for visit in trajectory.visits
        if visit.ordinal > trajectory.arrival and (visit.ordinal in regimen_changes or rng.random() < 0.75)
    ]
    prescriptions = trajectory.prescriptions = [trajectory.arrival]
    for ordinal in [*renewals, trajectory.last + 1]:
        while prescriptions[-1] + PRESCRIPTION_DAYS < ordinal and rng.random() < 0.85:
            prescriptions.append(prescriptions[-1] + PRESCRIPTION_DAYS - rng.randint(3, 20))
        if ordinal <= trajectory.last:
            prescriptions.append(ordinal)


def _sample_hyperglycaemia(rng: Random, trajectory: PatientTrajectory) -> None:
    """Add ketone tests at visits, and emergency visits without acidosis. Both are likelier at a high HbA1c."""
    for visit in trajectory.visits[1:]:
        if visit.hba1c and rng.random() < (0.08 if visit.hba1c.percent >= 10 else 0.015):
            ketones = round(min(rng.lognormvariate(-0.7, 0.9), 2.8), 1)
            trajectory.ketone_tests.append(KetoneReading(visit.ordinal, ketones))
    annual_rate = 0.08 if trajectory.hba1c_pattern in ("high", "rising") else 0.025
    ordinal = trajectory.arrival
    while (ordinal := ordinal + 30 + round(rng.expovariate(annual_rate) * DAYS_PER_YEAR)) <= trajectory.last:
        trajectory.emergency_visits.append(KetoneReading(ordinal, round(rng.uniform(0.2, 2.6), 1)))
