"""Count a cohort's assessment statuses, available inputs and excluded records."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import date

from fhir_mapping.clinical.facts import ExcludedRecord
from fhir_mapping.clinical.timeline import PatientSnapshot, Timeline
from fhir_mapping.terminology.tables import OBSERVATIONS
from models.assessment.care_flags import CareFlagThresholds, list_care_flags
from models.assessment.eligibility import get_assessment_status, list_missing_essentials
from models.features.attendance import is_recently_seen

_INPUT_PREDICATES = {
    "confirmed onset": lambda snapshot: snapshot.onset and snapshot.onset.confirmed,
    "HbA1c at onset": lambda snapshot: snapshot.get_onset_measurement("hba1c"),
    "HbA1c in the past 6 months": lambda snapshot: (snapshot.as_of - snapshot.hba1c[-1].event_date).days <= 183,
    "a clinic or video visit": lambda snapshot: snapshot.visits,
    "seen in the past 18 months": is_recently_seen,
    "a later DKA episode": lambda snapshot: snapshot.dka_episodes,
    "sex": lambda snapshot: snapshot.demographics.sex,
    "race": lambda snapshot: snapshot.demographics.race,
    "ethnicity": lambda snapshot: snapshot.demographics.ethnicity,
    "insurance": lambda snapshot: snapshot.get_primary_insurance(),
    "insulin": lambda snapshot: any(name.startswith("insulin") for name in snapshot.treatments),
    "pump": lambda snapshot: "pump" in snapshot.treatments,
    "CGM": lambda snapshot: "cgm" in snapshot.treatments,
    "appointments": lambda snapshot: snapshot.appointments,
    "MRN": lambda snapshot: snapshot.demographics.mrn,
    "phone": lambda snapshot: snapshot.demographics.phone,
    "intake answers": lambda snapshot: any(entry.kind == "answer" for entry in snapshot.coded_events),
    "notes": lambda snapshot: snapshot.notes,
}
#: Every input whose coverage is counted. Observations use their `[mapping]` concept names.
INPUTS = (*_INPUT_PREDICATES, *(name for name, row in OBSERVATIONS.rows.items() if "units" in row or "answers" in row))


@dataclass
class PatientFindings:
    statuses: Counter[tuple[str, str]] = field(default_factory=Counter)  # by status and reason
    input_counts: Counter[str] = field(default_factory=Counter)  # among the assessed
    exclusion_counts: Counter[str] = field(default_factory=Counter)
    exclusion_examples: dict[str, str] = field(default_factory=dict)  # one reason for each key of `exclusion_counts`
    care_flag_counts: Counter[str] = field(default_factory=Counter)  # by code, among the active
    active_count: int = 0  # eligible, and seen in the past 18 months
    with_care_flag: int = 0
    with_possible_dka: int = 0  # among eligible patients

    @property
    def assessed(self) -> int:
        return self.statuses["assessed", ""]

    def merge(self, other: "PatientFindings") -> None:
        self.statuses += other.statuses
        self.input_counts += other.input_counts
        self.exclusion_counts += other.exclusion_counts
        self.care_flag_counts += other.care_flag_counts
        self.active_count += other.active_count
        self.with_care_flag += other.with_care_flag
        self.with_possible_dka += other.with_possible_dka
        for label, reason in other.exclusion_examples.items():
            self.add_exclusion_example(label, reason)

    def add_exclusion_example(self, label: str, reason: str) -> None:
        """Keep the first in sort order, so that the result does not depend on batch order."""
        self.exclusion_examples[label] = min(reason, self.exclusion_examples.get(label, reason))


def count_patients(
    timelines: Iterable[Timeline], *, as_of: date, is_current: bool, thresholds: CareFlagThresholds
) -> PatientFindings:
    findings = PatientFindings()
    for timeline in timelines:
        snapshot = timeline.get_snapshot(as_of, is_current=is_current)
        status, reason = get_assessment_status(snapshot)
        findings.statuses[status, _generalize_reason(snapshot, status, reason or "")] += 1
        for record in snapshot.excluded_records:
            label = _format_exclusion_label(record)
            findings.exclusion_counts[label] += 1
            findings.add_exclusion_example(label, _mask_resource_ids(record.reason))
        findings.with_possible_dka += bool(snapshot.possible_dka) and status != "not_eligible"
        if status != "not_eligible" and is_recently_seen(snapshot):
            care_flags = list_care_flags(snapshot, thresholds)
            findings.care_flag_counts.update(flag.code for flag in care_flags)
            findings.active_count += 1
            findings.with_care_flag += bool(care_flags)
        if status == "assessed":
            findings.input_counts.update(_list_available_inputs(snapshot))
    return findings


def _list_available_inputs(snapshot: PatientSnapshot) -> Iterator[str]:
    yield from (name for name, predicate in _INPUT_PREDICATES.items() if predicate(snapshot))  # type: ignore[no-untyped-call]
    yield from (*snapshot.measurements, *snapshot.findings)


def _generalize_reason(snapshot: PatientSnapshot, status: str, reason: str) -> str:
    if status == "insufficient_data":
        return f"lacks: {', '.join(list_missing_essentials(snapshot))}"
    return "" if status == "in_hospital" else re.sub(r"only \d+ of \d+", "too few", reason)


def _format_exclusion_label(record: ExcludedRecord) -> str:
    category = record.category.replace("_", " ").replace("dka", "DKA")
    return f"{category} ({record.concept})" if record.concept and not record.concerns_dka else category


def _mask_resource_ids(reason: str) -> str:
    return re.sub(r"\b([A-Z][A-Za-z]{5,})/[^\s,]+", r"\1/…", reason)
