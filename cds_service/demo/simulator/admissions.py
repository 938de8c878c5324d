"""Sample DKA admissions from a hazard function, and compute their true probability."""

from collections.abc import Callable
from dataclasses import replace
from math import exp
from random import Random

from cds_service.demo.simulator.glycaemia import build_reading
from cds_service.demo.simulator.hazards import Hazard
from cds_service.demo.simulator.trajectory import CONTACT_EFFECT_DAYS, DAYS_PER_YEAR, PatientTrajectory, SimulatedStay

#: Upper bound of every hazard, in admissions per year.
MAX_RATE = 4.0
# Sooner than these, the chart rules would read an admission as part of onset or of the last episode.
_ONSET_GAP_DAYS, _READMISSION_GAP_DAYS = 15, 3


def compute_rate(trajectory: PatientTrajectory, hazard: Hazard, ordinal: int) -> float:
    """Return admissions per year, given the chart at the end of `ordinal`."""
    if trajectory.diabetes != "type1" or ordinal < trajectory.arrival:
        return 0.0
    rate = min(hazard(trajectory.get_view(ordinal)), MAX_RATE)
    is_contacted = trajectory.contacts and any(
        0 <= ordinal - contact < CONTACT_EFFECT_DAYS for contact in trajectory.contacts
    )
    return rate * trajectory.contact_factor if is_contacted else rate


def sample_admissions(create_rng: Callable[[str], Random], trajectory: PatientTrajectory, hazard: Hazard) -> None:
    """Append admissions to `trajectory.stays` by thinning a Poisson process of rate MAX_RATE."""
    rng, follow_up_rng = create_rng("admissions"), create_rng("follow-up")
    event_time = float(_get_risk_start(trajectory))
    while (event_time := event_time + rng.expovariate(MAX_RATE / DAYS_PER_YEAR)) < trajectory.last + 1:
        ordinal = int(event_time)
        if rng.random() * MAX_RATE < compute_rate(trajectory, hazard, ordinal - 1):
            _add_stay(follow_up_rng, trajectory, _sample_stay(rng, trajectory, ordinal))
            event_time = float(_get_risk_start(trajectory))


def compute_probability(trajectory: PatientTrajectory, hazard: Hazard, ordinal: int, horizon_days: int) -> float:
    """Return the probability of a recorded admission within `horizon_days`, given that period's visits and results."""
    truncated = replace(trajectory, stays=[stay for stay in trajectory.stays if stay.start <= ordinal])
    days = range(max(ordinal + 1, _get_risk_start(truncated)), min(ordinal + horizon_days, trajectory.last) + 1)
    return 1 - exp(-sum(compute_rate(truncated, hazard, risk_day - 1) for risk_day in days) / DAYS_PER_YEAR)


def _get_risk_start(trajectory: PatientTrajectory) -> int:
    return (
        trajectory.stays[-1].end + _READMISSION_GAP_DAYS if trajectory.stays else trajectory.arrival + _ONSET_GAP_DAYS
    )


def _add_stay(rng: Random, trajectory: PatientTrajectory, stay: SimulatedStay) -> None:
    """Append `stay`, usually with a follow-up visit. It replaces an emergency visit that would join its episode."""
    follow_up = stay.end + rng.randint(5, 25)
    if rng.random() < 0.7 and follow_up <= trajectory.last:
        stay = stay._replace(follow_up=follow_up)
    trajectory.stays.append(stay)
    trajectory.emergency_visits = [
        visit
        for visit in trajectory.emergency_visits
        if not stay.start - _READMISSION_GAP_DAYS <= visit.ordinal <= stay.end + _READMISSION_GAP_DAYS
    ]


def _sample_stay(rng: Random, trajectory: PatientTrajectory, start: int) -> SimulatedStay:
    end = start + rng.choices((0, 1, 2, 3, 5), (8, 35, 35, 17, 5))[0]
    if trajectory.died:
        end = min(end, trajectory.last)
    coding_delay = rng.randint(1, 20) if rng.random() < 0.15 else 0
    hba1c = None
    if rng.random() < 0.4 and all(visit.ordinal != start for visit in trajectory.visits):
        percent = trajectory.get_view(start - 1).hba1c * rng.lognormvariate(0.04, 0.08)
        hba1c = build_reading(start, start, percent, ifcc=trajectory.ifcc)
    return SimulatedStay(start, end, end + coding_delay, hba1c)
