"""Snapshot queries that the feature computations and the driver text share."""

from bisect import bisect_left
from collections.abc import Sequence
from datetime import date, timedelta
from math import inf
from typing import TypeVar

from fhir_mapping.clinical.facts import STAY_KINDS, EncounterEvent, Episode, Fact, LocalValue, Measurement
from fhir_mapping.clinical.timeline import PatientSnapshot
from fhir_mapping.terminology.local_inputs import LocalFeature
from models.features.cgm import get_cgm_trend
from models.features.model_inputs import get_dka_dates, get_event_date
from models.published import predictors

YEAR_DAYS = 365.25
EARLY_MONTHS = (3, 6, 9, 12, 15, 18, 21, 24)

#: Blood ketones from this value, in mmol/L, are raised.
RAISED_KETONES = 1.5

YEAR = timedelta(365)
_EARLY_TOLERANCE_DAYS = 45
#: By days since onset, the nearest of `EARLY_MONTHS` and the distance from it in days, if that is within tolerance.
_EARLY_MONTH_BY_DAY = {
    round(month * YEAR_DAYS / 12) + offset: (month, abs(offset))
    for month in EARLY_MONTHS
    for offset in range(-_EARLY_TOLERANCE_DAYS, _EARLY_TOLERANCE_DAYS + 1)
}
_LAST_EARLY_DAY = max(_EARLY_MONTH_BY_DAY)
_ONSET_STAY_DAYS = 14

DatedT = TypeVar("DatedT", bound=Fact | Episode)


class FeatureContext:
    """The argument of `FeatureSpec.compute`: a snapshot, plus the queries that several features need, run once."""

    def __init__(self, snapshot: PatientSnapshot) -> None:
        self.snapshot = snapshot
        self.demographics = snapshot.demographics
        self.onset = snapshot.onset
        self.confirmed_onset = snapshot.onset if snapshot.onset and snapshot.onset.confirmed else None
        self.hba1c = snapshot.get_daily_means("hba1c")
        self.early_hba1c = get_early_hba1c(snapshot)
        self.insurance = snapshot.get_primary_insurance()
        self.income = predictors.get_answer(snapshot, "income")
        self.wear = get_cgm_trend(snapshot, "wear")
        self.time_in_range = get_cgm_trend(snapshot, "time_in_range")


def count_days_since(event_date: date, snapshot: PatientSnapshot) -> int:
    """Return at least 0, because a live snapshot includes records dated tomorrow."""
    return max((snapshot.as_of - event_date).days, 0)


def filter_past_year(facts: Sequence[DatedT], snapshot: PatientSnapshot) -> Sequence[DatedT]:
    """Return the `facts`, which must be sorted by date, of the 365 days up to the as-of date."""
    return filter_since(facts, snapshot.as_of - YEAR)


def filter_since(facts: Sequence[DatedT], start_date: date) -> Sequence[DatedT]:
    """Return the `facts`, which must be sorted by date, from `start_date` on."""
    return facts[bisect_left(facts, start_date, key=get_event_date) :]


def get_recent_measurement(snapshot: PatientSnapshot, concept: str) -> Measurement | None:
    """Return the latest measurement of `concept` if it is at most a year old."""
    result = snapshot.get_latest_measurement(concept)
    return result if result and result.event_date >= snapshot.as_of - YEAR else None


def get_early_hba1c(snapshot: PatientSnapshot) -> dict[int, Measurement]:
    """Return HbA1c results keyed by months since onset; empty if onset is not confirmed."""
    if not ((onset := snapshot.onset) and onset.confirmed):
        return {}
    at_onset = snapshot.get_onset_measurement("hba1c")
    results, distances = {0: at_onset} if at_onset else {}, dict.fromkeys(EARLY_MONTHS, inf)
    for result in snapshot.get_daily_means("hba1c"):
        if (days := (result.event_date - onset.event_date).days) > _LAST_EARLY_DAY:
            break
        if days in _EARLY_MONTH_BY_DAY:
            month, distance = _EARLY_MONTH_BY_DAY[days]
            if distance < distances[month]:  # a tie keeps the earlier result
                results[month], distances[month] = result, distance
    return results


def get_non_dka_acute_care(snapshot: PatientSnapshot) -> list[EncounterEvent]:
    """Return the past year's emergency visits and stays, one per date, except those for DKA or at onset."""
    encounters = filter_past_year(snapshot.encounters, snapshot)
    stays = {stay.event_date: stay for stay in encounters if stay.kind in STAY_KINDS}
    if not stays:
        return []
    dka_dates, onset = get_dka_dates(snapshot), snapshot.onset
    return [
        stay
        for stay_date, stay in stays.items()
        if stay_date not in dka_dates
        and not (onset and onset.confirmed and abs((stay_date - onset.event_date).days) <= _ONSET_STAY_DAYS)
    ]


def get_hyperglycaemia_visits(snapshot: PatientSnapshot) -> list[EncounterEvent]:
    """Return those of `get_non_dka_acute_care` at which hyperglycaemia was coded."""
    if not (diagnoses := snapshot.diagnoses.get("hyperglycaemia")):
        return []
    return [
        stay
        for stay in get_non_dka_acute_care(snapshot)
        if any(item.encounter == stay.source or item.event_date == stay.event_date for item in diagnoses)
    ]


def get_raised_ketones(snapshot: PatientSnapshot) -> list[Measurement]:
    """Return the past year's raised results, one per date, except those at onset."""
    onset = snapshot.onset
    raised = {
        result.event_date: result
        for result in filter_past_year(snapshot.measurements.get("ketones", ()), snapshot)
        if result.value >= RAISED_KETONES
        and result.bound != "<"
        and not (onset and onset.confirmed and abs((result.event_date - onset.event_date).days) <= _ONSET_STAY_DAYS)
    }
    return list(raised.values())


def get_local_value(snapshot: PatientSnapshot, feature: LocalFeature) -> LocalValue | None:
    """Return the latest value of `feature`, unless it is older than its `max_age_days`."""
    values = (fact for fact in reversed(snapshot.local_values.get(feature.name, ())) if fact.value is not None)
    latest = next(values, None)
    return latest if latest and count_days_since(latest.event_date, snapshot) <= feature.max_age_days else None
