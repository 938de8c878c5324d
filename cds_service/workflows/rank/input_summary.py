"""Counts of a cohort's inputs. A saved run keeps them, so that the next run can be compared with it."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import chain

from msgspec import Struct

from fhir_mapping.clinical.facts import ExclusionReason, Fact
from fhir_mapping.clinical.timeline import PatientSnapshot
from models.features.model_inputs import get_source_type

#: The resource types that are compared with a pack. Notes are not counted, and a server may refuse Appointments.
COMPARED_TYPES = (
    "Observation", "Encounter", "Condition", "Coverage", "MedicationRequest", "Procedure", "Device",
    "QuestionnaireResponse",
)  # fmt: skip
_MAX_CODE_COUNT = 200  # the worklist decodes the summary for every page
_UNMAPPED_REASONS = frozenset(
    {
        ExclusionReason.UNMAPPED_CODE,
        ExclusionReason.UNUSABLE_VALUE,
        ExclusionReason.UNKNOWN_ENCOUNTER_KIND,
        ExclusionReason.UNKNOWN_COVERAGE_TYPE,
    }
)


class InputSummary(Struct, frozen=True):
    """Every count is among the eligible patients."""

    types: tuple[str, ...]  # the resource types that were read
    record_counts: dict[str, int]  # usable records by resource type
    patient_counts: dict[str, int]  # patients with a usable record, by resource type
    unmapped_codes: dict[str, int]  # patients by result code that has no concept; the most frequent only
    unusable_inputs: dict[str, int]  # patients by concept and reason for which a record is excluded


@dataclass
class InputCounter:
    record_counts: Counter[str] = field(default_factory=Counter)
    patient_counts: Counter[str] = field(default_factory=Counter)
    unmapped_codes: Counter[str] = field(default_factory=Counter)
    unusable_inputs: Counter[str] = field(default_factory=Counter)

    def add_snapshot(self, snapshot: PatientSnapshot) -> None:
        by_concept = (snapshot.measurements, snapshot.findings, snapshot.diagnoses, snapshot.treatments)
        series = (facts for concepts in by_concept for facts in concepts.values())
        mapped: chain[Fact] = chain(*series, snapshot.encounters, snapshot.appointments, snapshot.insurance_periods)
        mapped_sources = {fact.source: fact for fact in mapped}
        records = {event.source: event for event in snapshot.coded_events} | mapped_sources
        type_counts = Counter(map(get_source_type, records.values()))
        self.record_counts.update(type_counts)
        self.patient_counts.update(type_counts.keys())
        results = (event for event in snapshot.coded_events if event.kind == "result")
        self.unmapped_codes.update({event.code for event in results if event.source not in mapped_sources})
        self.unusable_inputs.update(
            {
                f"{record.concept or get_source_type(record)} ({record.category.replace('_', ' ')})"
                for record in snapshot.excluded_records
                if record.category in _UNMAPPED_REASONS
            }
        )

    def merge(self, other: "InputCounter") -> None:
        for name, counts in vars(other).items():
            getattr(self, name).update(counts)

    def build_summary(self, types: tuple[str, ...]) -> InputSummary:
        codes = sorted(self.unmapped_codes.items(), key=lambda item: (-item[1], item[0]))[:_MAX_CODE_COUNT]
        return InputSummary(
            types, dict(self.record_counts), dict(self.patient_counts), dict(codes), dict(self.unusable_inputs)
        )
