"""Hazard functions: DKA admissions per year as known functions of the chart.

`literature` and `starter` approximate published rates. The others have deliberately different forms, to test that
training recovers each of them; they do not describe real patients.
"""

from collections.abc import Callable
from math import exp

from cds_service.demo.simulator.trajectory import View

#: Must be a module-level function, so that it can be pickled for worker processes.
Hazard = Callable[[View], float]


def literature(view: View) -> float:
    """Smooth and multiplicative: HbA1c, earlier DKA, adolescence, sex, insurance and mental health."""
    teenager = 12 <= view.age < 20
    log_ratio = (
        0.52 * (min(max(view.hba1c, 6.5), 10) - 8.5)
        + 0.12 * min(max(view.hba1c - 10, 0), 3)
        + 0.08 * view.female
        + 0.25 * teenager
        + (view.insurance != "private") * (0.45 if teenager else 0.25)
        + view.mental_health * (0.6 if view.female else 0.2)
    )
    if view.days_since_dka is not None:
        log_ratio += 0.45 + 1.15 * exp(-view.days_since_dka / 500) + 0.08 * min(view.dka_count - 1, 3)
    if view.duration is not None:
        # The HbA1c of diagnosis says little of the months after it.
        log_ratio -= 0.8 * min(max(2 - view.duration, 0), 1) + 0.9 * (view.duration < 0.25)
    return 0.035 * exp(log_ratio)


def starter(view: View) -> float:
    """`literature`, with modest effects of absence, devices, hyperglycaemia and interrupted care."""
    log_ratio = (
        0.3 * min(max(view.days_since_visit - 120, 0) / 180, 1)
        - 0.25 * (view.cgm and not view.cgm_silent)
        + 0.7 * _compute_wear_deficit(view)
        + 0.25 * min(view.no_show_count, 3)
        + 0.4 * _is_recent(view.days_since_pump_stop)
        + 0.4 * _is_recent(view.days_since_emergency_visit)
        + 0.3 * _is_recent(view.days_since_raised_ketones)
        + 0.2 * _is_recent(view.days_since_insurance_change)
        + 0.3 * view.insulin_lapsed
    )
    return 0.85 * literature(view) * exp(log_ratio)


def wear_and_no_shows(view: View) -> float:
    """Low CGM wear and no-shows have large effects, beside HbA1c and earlier DKA."""
    return 0.036 * exp(
        0.35 * (min(max(view.hba1c, 6.5), 11) - 8.5)
        + 0.9 * (view.dka_count > 0)
        + 2.0 * _compute_wear_deficit(view)
        + 0.7 * min(view.no_show_count, 3)
    )


def contrary(view: View) -> float:
    """Insurance and sex act against the literature: boys and privately insured children have the higher rates."""
    return 0.022 * exp(
        1.2 * (view.insurance == "private")
        + 0.9 * (not view.female)
        + 0.15 * (min(view.hba1c, 12) - 8.5)
        + 0.3 * (view.dka_count > 0)
    )


def thresholds(view: View) -> float:
    """Step function of HbA1c and recent DKA."""
    recent_dka = view.days_since_dka is not None and view.days_since_dka <= 365
    return 0.03 * (6 if view.hba1c >= 9.5 else 1) * (4 if recent_dka else 1)


def interaction(view: View) -> float:
    """HbA1c matters only without private insurance, and earlier DKA only in girls."""
    slope = 0.0 if view.insurance == "private" else 0.6
    return 0.05 * exp(slope * (min(view.hba1c, 12) - 8.5)) * (4 if view.female and view.dka_count else 1)


def age_peaks(view: View) -> float:
    """Not monotone: one peak in the youngest children and another at fifteen."""
    peaks = 2.0 * exp(-(((view.age - 4) / 2.5) ** 2)) + 2.4 * exp(-(((view.age - 15) / 2) ** 2))
    return 0.032 * exp(peaks + 0.15 * (min(view.hba1c, 12) - 8.5))


def care_gaps(view: View) -> float:
    """Independent of HbA1c and later DKA; depends on absence, pump use, mental health and DKA at onset."""
    absence = min(view.days_since_visit / 365, 1)
    return 0.022 * exp(1.2 * absence + 1.1 * (not view.pump) + 1.2 * view.mental_health + 0.9 * view.onset_dka)


def unrelated(view: View) -> float:
    """Constant. Any variation between patients would be predictable from earlier DKA."""
    return 0.11


def _compute_wear_deficit(view: View) -> float:
    """Return 0 at a wear of 90% or more, or with no current summary, rising to 1 at 40% or less."""
    return 0.0 if view.cgm_wear is None else min(max(90 - view.cgm_wear, 0) / 50, 1)


def _is_recent(days_since_event: int | None) -> bool:
    return days_since_event is not None and days_since_event <= 180


HAZARDS: dict[str, Hazard] = {
    hazard.__name__: hazard
    for hazard in (
        starter, literature, contrary, wear_and_no_shows, thresholds, interaction, age_peaks, care_gaps, unrelated
    )
}  # fmt: skip
