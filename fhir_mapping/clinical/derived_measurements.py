"""Derived measurements: BMI, the neutrophil-to-lymphocyte ratio and the WHO BMI z-score."""

from collections.abc import Callable, Sequence
from datetime import date
from functools import cache
from importlib import import_module

from fhir_mapping.clinical.facts import Measurement, Sex
from fhir_mapping.terminology.tables import OBSERVATIONS

_MIN_BMI, _MAX_BMI = OBSERVATIONS.rows["bmi"]["plausible"]
_MAX_AGE_DAYS = 6939  # WHO's reference ends at 19 years
_MAX_DAILY_TABLE_DAYS = 1856
_DAYS_PER_MONTH = 365 / 12
_MAX_ABSOLUTE_Z = 5

_RATIOS: tuple[tuple[str, str, str, Callable[[float, float], float], float, float], ...] = (
    ("bmi", "weight", "height", lambda kg, cm: kg / (cm / 100) ** 2, _MIN_BMI, _MAX_BMI),
    ("nl_ratio", "neutrophils", "lymphocytes", float.__truediv__, 0, 200),
    ("nl_ratio", "neutrophil_percent", "lymphocyte_percent", float.__truediv__, 0, 200),
)


def add_ratios(measurements: dict[str, list[Measurement]]) -> None:
    """Add ratios of same-date results, unless a recorded value was available as early. Lists remain sorted."""
    for concept, numerator_concept, denominator_concept, compute_ratio, min_value, max_value in _RATIOS:
        if numerator_concept not in measurements or denominator_concept not in measurements:
            continue
        recorded = measurements.get(concept, [])
        recorded_by_date, denominators = (
            _index_first_by_date(recorded),
            _index_first_by_date(measurements[denominator_concept]),
        )
        derived = []
        for event_date, numerator in _index_first_by_date(measurements[numerator_concept]).items():
            denominator = denominators.get(event_date)
            if denominator is None or not denominator.value or numerator.bound or denominator.bound:
                continue
            available_date = max(numerator.available_date, denominator.available_date)
            if event_date in recorded_by_date and recorded_by_date[event_date].available_date <= available_date:
                continue
            if min_value <= (value := compute_ratio(numerator.value, denominator.value)) <= max_value:
                derived.append(Measurement(event_date, available_date, numerator.source, concept, value))
        if derived:
            measurements[concept] = sorted(
                recorded + derived, key=lambda result: (result.event_date, result.available_date, result.source)
            )


def _index_first_by_date(results: Sequence[Measurement]) -> dict[date, Measurement]:
    return {result.event_date: result for result in reversed(results)}


def compute_who_bmi_z(sex: Sex, age_in_days: int, bmi: float) -> float | None:
    """Apply WHO's LMS formula to pygrowup's tables. Its own Decimal arithmetic is 50 times slower."""
    if not (1 <= age_in_days <= _MAX_AGE_DAYS and 5 <= bmi <= 60):
        return None
    power, median, variation = _get_lms_parameters(sex, age_in_days)
    z_score: float = round(((bmi / median) ** power - 1) / (variation * power), 2)
    if abs(z_score) > 3:  # the tails are linear, in units of the distance from 2 SD to 3 SD
        sign = 1 if z_score > 0 else -1
        sd2, sd3 = (median * (1 + power * variation * sign * z) ** (1 / power) for z in (2, 3))
        z_score = round(3 * sign + (bmi - sd3) / abs(sd3 - sd2), 2)
    return z_score if abs(z_score) <= _MAX_ABSOLUTE_Z else None


@cache
def _get_lms_parameters(sex: Sex, age_in_days: int) -> tuple[float, float, float]:
    is_daily = age_in_days <= _MAX_DAILY_TABLE_DAYS
    table = import_module(f"pygrowup.tables.{'by_day' if is_daily else 'by_month'}.bmifa").DATA[sex]
    row = table[age_in_days if is_daily else round(age_in_days / _DAYS_PER_MONTH)]
    return float(row["l"]), float(row["m"]), float(row["s"])
