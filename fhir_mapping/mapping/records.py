"""Intermediate records: the content of one resource, before its references are resolved."""

from datetime import date

from msgspec import Struct

from fhir_mapping.clinical import facts
from fhir_mapping.clinical.facts import EncounterKind


class CodeClassification(Struct, frozen=True, gc=False, array_like=True, tag=10):
    """The concepts of a diagnosis or medication code. As a record's only part, it represents a Medication."""

    diagnoses: tuple[str, ...] = ()
    treatment: str | None = None
    token: str | None = None
    exclusion_reason: str | None = None
    name: str | None = None  # the chart's own name for a diagnosis


class ConditionRecord(Struct, frozen=True, gc=False, array_like=True, tag=11):
    """A Condition that is not yet linked to its Encounter or to the patient's birth date."""

    source: str
    classification: CodeClassification
    encounter: str | None = None
    recorded_date: date | None = None
    onset: tuple[date, date] | None = None
    onset_age_days: tuple[int, int] | None = None
    abatement_date: date | None = None
    exclusion_reason: str | None = None
    is_modified: bool = False  # has a modifierExtension
    is_resolved: bool = False  # by clinicalStatus
    is_problem: bool = False  # on the problem list, and not an encounter diagnosis
    is_encounter_diagnosis: bool = False
    is_recurrence: bool = False  # by clinicalStatus
    is_refuted: bool = False  # kept for DKA only, since it contradicts its Encounter's reason
    has_unreadable_onset: bool = False
    mentioned_dka: str | None = None  # the DKA concept of `note` or `evidence`, where `code` has none


class DiagnosisLink(Struct, frozen=True, gc=False, array_like=True):
    """An entry of `Encounter.diagnosis` or `Encounter.reasonReference`."""

    condition: str | None  # source of the Condition; None if the reference is not a literal one
    display: CodeClassification | None = None
    is_modified: bool = False


class EncounterRecord(Struct, frozen=True, gc=False, array_like=True, tag=12):
    """An Encounter that is not yet linked to the Conditions that it references."""

    source: str
    kind: EncounterKind
    start: date | None = None
    end: date | None = None
    reasons: tuple[CodeClassification, ...] = ()
    links: tuple[DiagnosisLink, ...] = ()
    admitted: bool = False
    exclusion_reason: str | None = None
    withdrawn: bool = False
    is_finished: bool = False
    may_start_earlier: bool = False
    parent: str | None = None  # source of `partOf`
    is_bedside: bool = False  # a service given during a stay, such as an inpatient consult
    conflicting_end: date | None = None  # a `period.end` long before `start`: one of the two has a wrong year
    is_booking: bool = False  # a planned visit. It is also `withdrawn`, since it has not taken place


class PrescriptionRecord(Struct, frozen=True, gc=False, array_like=True, tag=13):
    """A MedicationRequest that is not yet linked to the Medication that it references."""

    source: str
    event_date: date | None
    available_date: date | None
    end: date | None
    classification: CodeClassification  # from the request alone
    medication: str | None = None
    end_unknown: bool = False  # the order has ended, and the record has no end date
    stop_date: date | None = None  # when the order was stopped or put on hold


RecordPart = (
    facts.Demographics
    | facts.Measurement
    | facts.CgmResult
    | facts.LocalValue
    | facts.TreatmentStop
    | facts.AppointmentEvent
    | facts.Finding
    | facts.Diagnosis
    | facts.Treatment
    | facts.InsurancePeriod
    | facts.CodedEvent
    | facts.Note
    | facts.ExcludedRecord
    | CodeClassification
    | ConditionRecord
    | EncounterRecord
    | PrescriptionRecord
)

#: The owner of a Medication, which is shared between patients. No id can hold a slash.
SHARED_OWNER = "/"


class MappedRecord(Struct, gc=False, array_like=True):
    """One version of a resource. It is kept even with no parts, because a withdrawn version replaces earlier ones."""

    source: str
    owner: str  # the Patient's id; "" where the record names none
    version: str | int | None
    updated: str | None
    parts: list[RecordPart]
