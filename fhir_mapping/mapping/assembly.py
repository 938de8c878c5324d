"""Assemble one patient's records into a Timeline. The result does not depend on record order."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any

from fhir_mapping.clinical import derived_measurements
from fhir_mapping.clinical.facts import (
    UNDATED,
    AppointmentEvent,
    CgmResult,
    CodedEvent,
    Demographics,
    Diagnosis,
    EncounterEvent,
    ExcludedRecord,
    ExclusionReason,
    Finding,
    InsurancePeriod,
    LocalValue,
    Measurement,
    Note,
    Treatment,
    TreatmentStop,
)
from fhir_mapping.clinical.timeline import Timeline
from fhir_mapping.mapping import diagnoses, hba1c, treatments
from fhir_mapping.mapping.record_columns import RecordColumns
from fhir_mapping.mapping.records import (
    CodeClassification,
    ConditionRecord,
    EncounterRecord,
    MappedRecord,
    PrescriptionRecord,
)

_get_event_date = attrgetter("event_date")
_get_sort_key = attrgetter("event_date", "available_date", "source")


def index_medications(records: Iterable[MappedRecord]) -> dict[str, CodeClassification]:
    return {record.source: part for record in records for part in record.parts if isinstance(part, CodeClassification)}


def assemble_timeline(chart: RecordColumns, medications: Mapping[str, CodeClassification]) -> Timeline | None:
    """Build the timeline from one patient's latest record versions. Return None if there is no Patient."""
    parts: dict[type, list[Any]] = defaultdict(list)
    for part in chart.parts:
        parts[type(part)].append(part)
    if Demographics not in parts:
        return None
    demographics: Demographics = parts[Demographics][0]
    birth_date = demographics.birth_date or UNDATED
    for fact in diagnoses.link_diagnoses(
        parts[ConditionRecord], parts[EncounterRecord], set(chart.sources), birth_date
    ):
        parts[type(fact)].append(fact)
    for prescription in parts[PrescriptionRecord]:
        for fact in treatments.build_prescription_facts(prescription, medications):
            parts[type(fact)].append(fact)

    if parts[TreatmentStop]:
        treatments.exclude_migrated_stops(parts, chart)

    measurements = _group_by_concept(parts[Measurement])
    for concept, results in list(measurements.items()):
        if results[0].event_date < birth_date:
            first_valid_index = bisect_left(results, birth_date, key=_get_event_date)
            reason = "it is dated before the child's birth"
            parts[ExcludedRecord] += [
                ExcludedRecord(
                    result.event_date,
                    result.available_date,
                    result.source,
                    reason,
                    ExclusionReason.BEFORE_BIRTH,
                    concept,
                )
                for result in results[:first_valid_index]
            ]
            del results[:first_valid_index]
            if not results:
                del measurements[concept]
    if "hba1c" in measurements:
        measurements["hba1c"] = hba1c.deduplicate_results(measurements["hba1c"])
    derived_measurements.add_ratios(measurements)
    return Timeline(
        demographics=demographics,
        measurements=measurements,
        findings=_group_by_concept(parts[Finding]),
        diagnoses=_group_by_concept(parts[Diagnosis]),
        treatments=_group_by_concept(parts[Treatment]),
        encounters=sorted(parts[EncounterEvent], key=_get_sort_key),
        insurance_periods=sorted(parts[InsurancePeriod], key=_get_sort_key),
        coded_events=sorted(parts[CodedEvent], key=_get_sort_key),
        notes=sorted(parts[Note], key=_get_sort_key),
        cgm_results=_group_by_concept(parts[CgmResult]),
        treatment_stops=_group_by_concept(parts[TreatmentStop]),
        appointments=sorted(parts[AppointmentEvent], key=_get_sort_key),
        local_values=_group_by_concept(parts[LocalValue]),
        excluded_records=sorted(parts[ExcludedRecord], key=_get_sort_key),
    )


def _group_by_concept(facts: Iterable[Any]) -> dict[str, list[Any]]:
    groups = defaultdict(list)
    for fact in facts:
        groups[fact.concept].append(fact)
    for group in groups.values():
        if len(group) > 1:
            group.sort(key=_get_sort_key)
    return dict(sorted(groups.items()))
