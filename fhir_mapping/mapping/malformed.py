"""Recover the status, date and DKA evidence of a resource that does not match its type."""

from collections.abc import Iterator
from typing import Any

from fhir_mapping.clinical.facts import DKA_CONCEPTS, UNDATED, Demographics, ExcludedRecord, ExclusionReason
from fhir_mapping.mapping.dates import parse_event_date
from fhir_mapping.mapping.diagnosis_codes import classify_diagnosis
from fhir_mapping.mapping.records import CodeClassification, ConditionRecord, DiagnosisLink, EncounterRecord, RecordPart
from fhir_mapping.mapping.status import ERROR, IGNORED_STATUSES
from fhir_mapping.parsing.references import get_target
from fhir_mapping.parsing.resources import CodeableConcept, Coding, Reference, UnparsedResource
from fhir_mapping.terminology.lookup import Terminology

_DATE_FIELDS = ("effectiveDateTime", "recordedDate", "onsetDateTime", "authoredOn", "performedDateTime", "period")


def read_malformed_resource(terms: Terminology, resource: UnparsedResource, source: str) -> list[RecordPart]:
    name = resource.named_type
    statuses = {resource.status, *(coding.code for coding in _iter_codings(resource.get_field("verificationStatus")))}
    if not statuses.isdisjoint(IGNORED_STATUSES.get(name, {ERROR})):
        return [EncounterRecord(source, "other", withdrawn=True)] if name == "Encounter" else []
    date_values = (
        element.get("start") if isinstance(element, dict) else element
        for element in map(resource.get_field, _DATE_FIELDS)
    )
    event_date = next(filter(None, (parse_event_date(text) for text in date_values if isinstance(text, str))), None)
    parts: list[RecordPart] = [
        ExcludedRecord(
            event_date or UNDATED,
            event_date or UNDATED,
            source,
            f"it is not valid FHIR R4 ({resource.fault})",
            ExclusionReason.UNREADABLE,
        )
    ]
    if name == "Patient":
        parts.append(Demographics(str(resource.id)))
    elif name in ("Condition", "Encounter"):
        # It may be an admission, so the history is unknown: as for a code whose Encounter is missing.
        field_values = [resource.get_field(field) for field in resource.fields]
        texts = [element.get(key) for element in _iter_objects(field_values) for key in ("text", "display", "code")]
        concepts = [CodeableConcept([coding]) for coding in _iter_codings(field_values)]
        concepts += [
            CodeableConcept(text=text) for text in (*texts, resource.get_field("code")) if isinstance(text, str)
        ]
        if any(not DKA_CONCEPTS.isdisjoint(classify_diagnosis(terms, concept).diagnoses) for concept in concepts):
            parts.append(ConditionRecord(source, CodeClassification(("dka",)), "a record", event_date))
        references = (
            Reference(str(element["reference"])) for element in _iter_objects(field_values) if "reference" in element
        )
        condition_sources = tuple(filter(None, (get_target(reference, "Condition") for reference in references)))
        if condition_sources and name == "Encounter":
            parts.append(EncounterRecord(source, "unknown", links=tuple(map(DiagnosisLink, condition_sources))))
    return parts


def _iter_codings(value: Any) -> Iterator[Coding]:
    """Yield every nested object that has a `code`."""
    return (
        Coding(str(element.get("system")), str(element["code"]))
        for element in _iter_objects(value)
        if "code" in element
    )


def _iter_objects(value: Any) -> Iterator[dict[str, Any]]:
    """Yield every nested JSON object, keeping only its string and integer values."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            yield {key: member for key, member in value.items() if isinstance(member, str | int)}
            pending += value.values()
        elif isinstance(value, list):
            pending += value
