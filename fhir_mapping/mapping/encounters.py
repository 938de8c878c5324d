"""Read an Encounter: its kind, its period and its diagnoses."""

import re
from collections.abc import Iterator
from datetime import date, timedelta
from typing import cast

import msgspec
from msgspec.structs import replace

from fhir_mapping.caching import cache_by_size
from fhir_mapping.clinical.facts import (
    DKA_CONCEPTS,
    STAY_KINDS,
    UNATTENDED_KINDS,
    VISIT_KINDS,
    EncounterKind,
    ExcludedRecord,
)
from fhir_mapping.mapping.conditions import ConditionReader
from fhir_mapping.mapping.dates import get_duration, is_utc_morning, localize_time, parse_event_date
from fhir_mapping.mapping.patients import decode_list
from fhir_mapping.mapping.quantities import quote_text
from fhir_mapping.mapping.records import CodeClassification, ConditionRecord, DiagnosisLink, EncounterRecord
from fhir_mapping.mapping.status import (
    ATTENDED_STATUSES,
    FINISHED_STATUSES,
    IGNORED_STATUSES,
    MODIFIER_EXTENSION_REASON,
)
from fhir_mapping.parsing.references import get_target
from fhir_mapping.parsing.resources import (
    NULL,
    CodeableConcept,
    Coding,
    Condition,
    Encounter,
    NamedReference,
    Period,
    Quantity,
)
from fhir_mapping.terminology.lookup import Terminology
from fhir_mapping.terminology.tables import ENCOUNTERS, SYSTEM_URIS

# A longer encounter that is not classed as a stay is a series of appointments.
_MAX_UNCLASSIFIED_STAY = timedelta(days=60)
_MAX_AMBULATORY_STAY = timedelta(days=14)
# A shorter encounter that crosses midnight is an evening visit, or one written in UTC.
_MIN_OVERNIGHT_DURATION = timedelta(hours=8)
# A later `period.end` is a placeholder.
_MAX_STAY = timedelta(days=365)
# A `period.end` this long before the start shows that one of the two has a wrong year.
_MIN_YEAR_ERROR = timedelta(days=300)
_BEDSIDE_TYPE = re.compile(rb"bedside|ward round|(in-?patient|hospital|icu) (consult|round|progress)", re.I)
_DAYS_PER_UNIT = {"d": 1, "h": 1 / 24, "min": 1 / 1440, "w": 7}
_UNINFORMATIVE_DISPLAY = re.compile(
    r"(\W|\d|encounter|visit|primary|principal|secondary|admi\w+|discharge|diagnosis|condition|problem|unknown)*", re.I
)


class _ContainedHeader(msgspec.Struct, rename="camel"):
    id: str | None = None
    resource_type: str = "Condition"


class _ReasonValue(CodeableConcept):
    """A CodeableConcept (STU3, R4), a CodeableReference (R5) or an entry of R5's `Encounter.reason`."""

    concept: CodeableConcept | None = None
    reference: NamedReference | None = None
    value: "tuple[_ReasonValue, ...]" = ()


class _TypeTraits(msgspec.Struct, frozen=True):
    """What an Encounter's class, type and service type say, whatever its status and period."""

    kind: EncounterKind | None
    type_kind: EncounterKind | None  # from `type` alone
    names_dka: bool
    is_bedside: bool


_class_decoder: msgspec.json.Decoder[Coding | None] = msgspec.json.Decoder(Coding | None)
_types_decoder: msgspec.json.Decoder[list[CodeableConcept] | None] = msgspec.json.Decoder(list[CodeableConcept] | None)
_header_decoder = msgspec.json.Decoder(_ContainedHeader)
_condition_decoder = msgspec.json.Decoder(Condition)


def decode_class(raw: bytes) -> Coding:
    return _class_decoder.decode(raw) or Coding()


class EncounterReader:
    def __init__(self, terms: Terminology, conditions: ConditionReader) -> None:
        self._terms = terms
        self._conditions = conditions
        self.classify_class = cache_by_size(self._classify_class)
        self.classify_type = cache_by_size(self._classify_type)
        self._get_mapped_kind = cache_by_size(self._get_mapped_type_kind)
        self._get_type_traits = cache_by_size(self._read_type_traits)

    def __call__(self, resource: Encounter, source: str) -> list[EncounterRecord | ConditionRecord | ExcludedRecord]:
        status = resource.status and resource.status.lower()
        period, zone = resource.period or Period(), self._terms.time_zone
        start_time, end_time = localize_time(period.start, zone), localize_time(period.end, zone)
        end = parse_event_date(end_time)
        start = parse_event_date(start_time) if start_time else end
        if status in IGNORED_STATUSES["Encounter"]:
            is_booking = status == "planned" and (
                self.classify_encounter(bytes(resource.class_), bytes(resource.type)) in (*VISIT_KINDS, None)
            )
            return [EncounterRecord(source, "other", start, withdrawn=True, is_booking=is_booking)]
        if start and (end is None or end - start > _MAX_STAY):
            end = _get_end_from_length(start, resource.length)
        overnight = timedelta(0)
        if start and end and end > start:
            duration = get_duration(start_time, end_time)
            overnight = end - start if duration is None or duration >= _MIN_OVERNIGHT_DURATION else overnight

        type_traits = self._get_type_traits(bytes(resource.class_), bytes(resource.type), bytes(resource.service_type))
        kind = type_traits.kind
        admitted, exclusion_reason = False, None
        if resource.modifier_extension:
            kind, exclusion_reason = "unknown", MODIFIER_EXTENSION_REASON
        elif status in ("noshow", "no-show") and kind not in STAY_KINDS:
            kind = "no_show"
        elif status not in ATTENDED_STATUSES and (status != "unknown" or kind in VISIT_KINDS):
            kind = "other" if kind and kind not in STAY_KINDS else "unknown"
            exclusion_reason = f'status "{quote_text(status)}" does not say whether the encounter took place'
        elif kind is None:
            has_hospitalization = bytes(resource.hospitalization) not in (b"null", b"{}")
            admitted = has_hospitalization or timedelta(0) < overnight <= _MAX_UNCLASSIFIED_STAY
            kind, exclusion_reason = "unknown", _describe_unmapped_class(decode_class(bytes(resource.class_)))
        elif kind == "clinic":
            admitted = timedelta(0) < overnight <= _MAX_AMBULATORY_STAY and not type_traits.type_kind
        elif kind in STAY_KINDS and end and not overnight and type_traits.type_kind not in (None, *STAY_KINDS):
            kind, exclusion_reason = "unknown", "its class indicates a hospital stay, but its type and period do not"

        reasons = [self._conditions.classify_code(bytes(code)) for code in resource.reason_code or ()]
        if resource.reason is not NULL:
            reason_concepts, reason_references = _read_reasons(resource.reason)
            reasons += map(self._classify_concept, reason_concepts)
            resource = replace(resource, reason_reference=[*(resource.reason_reference or ()), *reason_references])
        if type_traits.names_dka:
            reasons.append(CodeClassification(("suspected_dka",)))
        links, contained = [], []
        if resource.diagnosis or resource.reason_reference:
            for part in self._read_diagnoses(resource, source):
                if isinstance(part, DiagnosisLink):
                    links.append(part)
                else:
                    contained.append(part)
        record = EncounterRecord(
            source,
            kind,
            start,
            end and start and max(start, end),
            tuple(reasons),
            tuple(links),
            admitted,
            exclusion_reason,
            is_finished=status in FINISHED_STATUSES,
            may_start_earlier=is_utc_morning(start_time),
            parent=(get_target(resource.part_of, "Encounter") or "unresolved") if resource.part_of else None,
            is_bedside=(kind == "inpatient" and start == end) or type_traits.is_bedside,
            conflicting_end=end if start and end and start - end > _MIN_YEAR_ERROR else None,
        )
        return [record, *contained]

    def classify_encounter(self, raw_class: bytes, raw_type: bytes) -> EncounterKind | None:
        """Return the kind from `[mapping.encounter_types]`, else from the class as refined by the type."""
        if mapped_kind := self._get_mapped_kind(raw_type):
            return mapped_kind
        class_kind, type_kind = self.classify_class(raw_class), self.classify_type(raw_type)
        # Many servers send every encounter as ambulatory or virtual, so the type is more specific.
        if class_kind in VISIT_KINDS and type_kind in (*STAY_KINDS, *UNATTENDED_KINDS, "video"):
            return type_kind
        return class_kind or type_kind

    def classify_coding(self, coding: Coding) -> EncounterKind | None:
        kinds = self._terms.find_concepts(ENCOUNTERS, CodeableConcept([coding]))
        if not kinds and not coding.system:
            kinds = self._terms.find_concepts(
                ENCOUNTERS, CodeableConcept([Coding(SYSTEM_URIS["actcode"][0], coding.code)])
            )
        return cast(EncounterKind, kinds[0]) if kinds else None

    def _classify_class(self, raw: bytes) -> EncounterKind | None:
        coding = decode_class(raw)
        return self.classify_coding(coding) or _classify_names([coding.display or coding.code or ""])

    def _classify_type(self, raw: bytes) -> EncounterKind | None:
        types = _types_decoder.decode(raw) or []
        coded_kinds = (self.classify_coding(coding) for concept in types for coding in concept.coding or ())
        return (
            self._get_mapped_kind(raw)
            or next(filter(None, coded_kinds), None)
            or _classify_names([name for concept in types for name in concept.get_names()])
        )

    def _get_mapped_type_kind(self, raw: bytes) -> EncounterKind | None:
        return next(filter(None, map(self._terms.get_encounter_type_kind, _types_decoder.decode(raw) or ())), None)

    def _classify_concept(self, concept: CodeableConcept) -> CodeClassification:
        return self._conditions.classify_code(msgspec.json.encode(concept))

    def _read_type_traits(self, raw_class: bytes, raw_type: bytes, raw_service_type: bytes) -> _TypeTraits:
        concepts = [*(_types_decoder.decode(raw_type) or ()), *_read_reasons(raw_service_type)[0]]
        return _TypeTraits(
            kind=self.classify_encounter(raw_class, raw_type),
            type_kind=self.classify_type(raw_type),
            names_dka=any(DKA_CONCEPTS.intersection(self._classify_concept(item).diagnoses) for item in concepts),
            is_bedside=bool(_BEDSIDE_TYPE.search(raw_type)),
        )

    def _read_diagnoses(
        self, resource: Encounter, source: str
    ) -> Iterator[DiagnosisLink | ConditionRecord | ExcludedRecord]:
        headers = ((_header_decoder.decode(raw), raw) for raw in resource.contained or ())
        contained = {f"#{header.id}": (header.resource_type, raw) for header, raw in headers}
        entries = [(reference, False) for reference in resource.reason_reference or ()]
        entries += [
            (entry.condition, bool(entry.modifier_extension)) for entry in resource.diagnosis or () if entry.condition
        ]
        for reference, is_modified in entries:
            text = reference.reference or ""
            if text in contained:
                resource_type, raw = contained[text]
                if resource_type == "Condition":
                    condition = _condition_decoder.decode(raw)
                    for part in self._conditions(condition, source):
                        if isinstance(part, ConditionRecord):
                            exclusion_reason = part.exclusion_reason or (
                                MODIFIER_EXTENSION_REASON if is_modified else None
                            )
                            yield replace(part, encounter=source, exclusion_reason=exclusion_reason)
                        else:
                            yield part
                continue
            display = self._classify_display(reference)
            is_other_type = any(get_target(reference, name) for name in ("Procedure", "Observation"))
            if (condition_source := get_target(reference, "Condition")) or display or not is_other_type:
                yield DiagnosisLink(condition_source, display, is_modified)

    def _classify_display(self, reference: NamedReference) -> CodeClassification | None:
        if not reference.display or _UNINFORMATIVE_DISPLAY.fullmatch(reference.display[:60]):
            return None
        return self._classify_concept(CodeableConcept(text=reference.display))


def _read_reasons(raw: msgspec.Raw | bytes) -> tuple[list[CodeableConcept], list[NamedReference]]:
    values = [value for entry in decode_list(raw, _ReasonValue) for value in entry.value or [entry]]
    concepts = [value.concept or CodeableConcept(value.coding, value.text) for value in values]
    references = [value.reference for value in values if value.reference]
    return [concept for concept in concepts if concept.coding or concept.text], references


def _describe_unmapped_class(coding: Coding) -> str:
    if not coding.code:
        return "the encounter has no class code, and its type is unmapped"
    token = quote_text(f"{coding.system or ''}|{coding.code}")
    return f"unmapped encounter class {token}; add it to [mapping.encounter_classes]"


def _get_end_from_length(start: date, length: Quantity | None) -> date | None:
    if not length or not isinstance(length.value, float):
        return None
    unit = (length.code or length.unit or "").lower()
    days = length.value * next((days for prefix, days in _DAYS_PER_UNIT.items() if unit.startswith(prefix)), 0)
    return start + timedelta(round(days)) if 0 < days <= _MAX_STAY.days else None


def _classify_names(names: list[str]) -> EncounterKind | None:
    """Return None if `names` match both a stay and another kind, as in "clinic visit after admission"."""
    kinds = {kind for name in names for kind in ENCOUNTERS.find_by_name(name)}
    if not kinds or (kinds & STAY_KINDS and kinds - STAY_KINDS):
        return None
    return cast(EncounterKind, next(kind for kind in ENCOUNTERS.rows if kind in kinds))
