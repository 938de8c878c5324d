"""What a clinician is told of an assessment. The cards, the patient page and `assess` share these choices."""

from collections.abc import Collection, Sequence
from datetime import timedelta

from fhir_mapping.clinical.facts import ANTIBODIES, UNDATED, ExcludedRecord, Fact
from fhir_mapping.clinical.timeline import PatientSnapshot
from models import formatting
from models.assessment.drivers import Driver
from models.assessment.results import Assessment, DkaRisk
from models.features.cgm import get_cgm_series
from models.published.risk_factors import GroupRate

#: In log-odds. Less moves the risk by under a twentieth of itself.
MIN_ABS_SHAP = 0.05
#: The labels of the CGM series that are shown as trends.
CGM_TRENDS = {"time_in_range": "Time in range", "wear": "Wear"}

# An interval is wide if it spans this much risk, or a lesser span together with this ratio of its limits.
_WIDE_SPAN, _MIN_SPAN, _WIDE_RATIO = 0.2, 0.05, 3
_CGM_TREND_INTERVAL = timedelta(days=60)
_RECENT_RECORD_WINDOW = timedelta(days=365)
# The record concepts behind a driver, where they differ from the driver's own concept.
_RECORD_CONCEPTS = {"antibodies": ANTIBODIES, "autoimmune": ("coeliac", "thyroid"), "bmi": ("bmi", "height", "weight")}
_PUBLISHED_SCORE_CONCEPTS = ("insurance", "mental_health")
_CONCEPT_LABELS = {
    "hba1c": "HbA1c",
    "t1d": "type 1 diabetes diagnosis",
    "mental_health": "mental health diagnosis",
    "c_peptide": "C-peptide",
    "bmi": "BMI",
    "iga": "IgA",
    "gmi": "GMI",
    "gad_antibody": "GAD antibody",
    "ia2_antibody": "IA-2 antibody",
    "znt8_antibody": "ZnT8 antibody",
    "cgm": "glucose monitor",
    "cgm_glucose": "CGM mean glucose",
    "cgm_variation": "CGM variation",
    "cgm_days_worn": "CGM days worn",
    "cgm_time_active": "CGM wear",
    "pump": "insulin pump",
    "clinic": "clinic visit",
    "video": "video visit",
    "emergency": "emergency visit",
    "inpatient": "inpatient stay",
    "observation": "observation stay",
    "no_show": "missed visit",
}
_TYPE_LABELS = {
    "Appointment": "appointments",
    "Condition": "diagnoses",
    "Coverage": "insurance",
    "Device": "devices",
    "Encounter": "encounters",
    "MedicationRequest": "prescriptions",
    "Observation": "results",
    "Procedure": "procedures",
}


def get_concept_label(concept: str) -> str:
    return _CONCEPT_LABELS.get(concept) or concept.replace("_", " ")


def list_unread_labels(snapshot: PatientSnapshot) -> list[str]:
    return [_TYPE_LABELS.get(name, name) for name in sorted(snapshot.unread_types)]


def select_drivers(dka: DkaRisk) -> tuple[list[Driver], list[Driver]]:
    """Return the recorded drivers that raise the risk and those that lower it, largest first."""
    drivers = [driver for driver in dka.drivers if driver.found and abs(driver.shap) >= MIN_ABS_SHAP]
    # An unconfirmed admission is no evidence of a low risk.
    lowering = [driver for driver in drivers if driver.shap < 0 and (dka.risk_upper is None or driver.concept != "dka")]
    return [driver for driver in drivers if driver.shap > 0], lowering


def get_displayed_tier(dka: DkaRisk) -> str | None:
    """Return the tier's name, or None if a possible DKA could make it untrue."""
    return dka.tier_name if dka.risk_upper is None else None


def is_interval_wide(dka: DkaRisk) -> bool:
    low, high = dka.risk_interval
    return high - low >= _WIDE_SPAN or (high - low >= _MIN_SPAN and high >= _WIDE_RATIO * low)


def describe_group_rate(rate: GroupRate) -> str:
    return f"{rate.rate:.1f} DKA admissions a year per 100 children with {rate.group} ({rate.source})"


def describe_model_priority(assessment: Assessment) -> str | None:
    is_priority = assessment.dka and assessment.dka.is_first_admission_priority
    return "in the top tenth of children with no DKA after onset" if is_priority else None


def describe_cgm_trends(snapshot: PatientSnapshot) -> list[str]:
    """Give the latest time in range and wear, each with the last value from at least `_CGM_TREND_INTERVAL` before."""
    lines = []
    for series, label in CGM_TRENDS.items():
        if results := get_cgm_series(snapshot, series):
            earlier = [item for item in results if results[-1].event_date - item.event_date >= _CGM_TREND_INTERVAL]
            values = (
                f"{result.value:.0f}% on {formatting.format_date(result.event_date, snapshot.as_of)}"
                for result in (results[-1], *earlier[-1:])
            )
            lines.append(f"{label} {', from '.join(values)}")
    return lines


def list_risk_concepts(assessment: Assessment) -> set[str | None]:
    """Return the concepts of the records from which the risk, or the published score, is computed, and None."""
    concepts = [driver.concept for driver in assessment.dka.drivers] if assessment.dka else _PUBLISHED_SCORE_CONCEPTS
    return {None, "hba1c", "t1d", *(name for concept in concepts for name in _RECORD_CONCEPTS.get(concept, (concept,)))}


def describe_material_exclusions(snapshot: PatientSnapshot, concepts: Collection[str | None]) -> list[str]:
    """Name and date the excluded records that could change a result computed from `concepts`, newest first.

    None in `concepts` selects the records whose concept is unknown. DKA evidence is left to the DKA history.
    """
    records_by_label: dict[str, list[ExcludedRecord]] = {}
    for record in reversed(snapshot.excluded_records):
        if record.concept in concepts and not record.concerns_dka and _may_change_result(record, snapshot):
            records_by_label.setdefault(_get_record_label(record), []).append(record)
    labels = sorted(records_by_label, key=lambda label: label != _CONCEPT_LABELS["hba1c"])
    return [_describe_records(label, records_by_label[label], snapshot) for label in labels]


def _may_change_result(record: ExcludedRecord, snapshot: PatientSnapshot) -> bool:
    is_recent = record.event_date == UNDATED or snapshot.as_of - record.event_date <= _RECENT_RECORD_WINDOW
    if record.concept is None:
        return is_recent
    usable = _list_usable_facts(record.concept, snapshot)
    # Every HbA1c of the past year counts towards the mean and the trend. Of other concepts, only the latest counts.
    return not usable or usable[-1].event_date < record.event_date or (record.concept == "hba1c" and is_recent)


def _list_usable_facts(concept: str, snapshot: PatientSnapshot) -> Sequence[Fact]:
    if concept == "insurance":
        return snapshot.insurance_periods
    series = (snapshot.measurements, snapshot.findings, snapshot.diagnoses, snapshot.treatments)
    return next((facts[concept] for facts in series if concept in facts), ())


def _get_record_label(record: ExcludedRecord) -> str:
    if record.concept:
        return get_concept_label(record.concept)
    return _TYPE_LABELS.get(record.source.partition("/")[0], "records")


def _describe_records(label: str, records: Sequence[ExcludedRecord], snapshot: PatientSnapshot) -> str:
    latest_date = records[0].event_date
    timing = "(undated)" if latest_date == UNDATED else f"of {formatting.format_date(latest_date, snapshot.as_of)}"
    return f"{label} {timing}" + (f" and {len(records) - 1} more" if len(records) > 1 else "")
