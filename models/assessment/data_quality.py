"""Flags for sparse and stale data. Such patients are still scored, because missed visits are a risk factor."""

import re

from fhir_mapping.clinical.timeline import PatientSnapshot
from models import formatting
from models.assessment.results import DkaRisk
from models.features.attendance import is_recently_seen
from models.features.care_gaps import describe_absence
from models.features.context import EARLY_MONTHS
from models.features.model_inputs import list_dka_stay_results

STALE_DAYS = 183  # two missed quarters

_DUE_YEARS = {f"hba1c_{month}m": (month + 1.5) / 12 for month in EARLY_MONTHS}
_CGM_CONCEPTS = frozenset({"cgm_wear", "cgm_highs", "cgm_lows", "cgm_variation"})
# These have no value for a patient who never had the device or insurance, which another driver reports.
_CONDITIONAL_CONCEPTS = frozenset({"pump_stopped", "cgm_stopped", "insurance_change"})
_CAPITALIZED_WORD = re.compile(r"[A-Z][a-z]+\b")  # does not match "HbA1c", "DKA" or "C-peptide"


def list_data_flags(snapshot: PatientSnapshot) -> list[str]:
    as_of, flags = snapshot.as_of, []
    if snapshot.onset and not snapshot.onset.confirmed:
        flags.append(
            f"onset is not confirmed: history is seen from {formatting.format_date(snapshot.onset.event_date, as_of)}"
        )
    if results := snapshot.hba1c:
        if (days := (as_of - results[-1].event_date).days) > STALE_DAYS:
            flags.append(f"no HbA1c for {formatting.format_duration(days)}")
        if results[0].event_date == results[-1].event_date:
            flags.append("only one HbA1c on record")
    if not snapshot.visits:
        flags.append("no earlier clinic visit on record")
    elif visit_gap := describe_visit_gap(snapshot):
        flags.append(visit_gap)
    return flags


def describe_visit_gap(snapshot: PatientSnapshot) -> str | None:
    """Return the flag for a last visit that is more than STALE_DAYS ago."""
    if snapshot.visits and (snapshot.as_of - (last_date := snapshot.visits[-1].event_date)).days > STALE_DAYS:
        return describe_absence(snapshot, last_date)
    return None


def list_model_flags(snapshot: PatientSnapshot) -> list[str]:
    """Return flags for inputs that the models exclude or were not trained on."""
    flags = []
    if snapshot.dka_episodes and snapshot.hba1c[-1] in list_dka_stay_results(snapshot, "hba1c"):
        flags.append("the latest HbA1c was taken during a DKA admission, so the models leave it out")
    if not is_recently_seen(snapshot):
        flags.append("not seen for over 18 months, unlike the children that the models learned from")
    return flags


def list_missing_inputs(dka: DkaRisk) -> list[str]:
    """Return the labels of imputed inputs, cased to follow "Not found:"."""
    labels = []
    cgm_drivers = [driver for driver in dka.drivers if driver.concept in _CGM_CONCEPTS]
    has_no_cgm_summary = bool(cgm_drivers) and not any(driver.found for driver in cgm_drivers)
    for driver in (driver for driver in dka.drivers if not driver.found):
        if driver.concept == "early_hba1c":
            duration = dka.features.get("duration") or 0
            labels += [feature.label for feature in driver.features if duration >= _DUE_YEARS.get(feature.name, 0)]
        elif driver.is_unread:
            labels.append("Appointment records")  # "Not found: missed appointments" would read as none missed
        elif driver.concept not in _CONDITIONAL_CONCEPTS:
            is_in_summary = driver.concept in _CGM_CONCEPTS or (
                has_no_cgm_summary and driver.concept == "time_in_range"
            )
            labels.append("CGM summary" if is_in_summary else driver.label)
    # The LSTM reads every input, but of those that the trees dropped only this one is worth a clinician's glance.
    if dka.features.get("not_private", 0) is None and "Insurance" not in labels:
        labels.append("Insurance")
    return [
        label[0].lower() + label[1:] if _CAPITALIZED_WORD.match(label) else label for label in dict.fromkeys(labels)
    ]
