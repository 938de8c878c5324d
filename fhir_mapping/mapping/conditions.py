"""Read a Condition. `diagnoses` later links it to its Encounters."""

import re

from fhir_mapping.caching import cache_by_size
from fhir_mapping.clinical.facts import DKA_CONCEPTS, UNDATED, ExcludedRecord, ExclusionReason
from fhir_mapping.mapping import status
from fhir_mapping.mapping.dates import get_midpoint, localize_time, parse_date_range, parse_end_date
from fhir_mapping.mapping.diagnosis_codes import apply_certainty, classify_diagnosis, classify_note
from fhir_mapping.mapping.patients import decode_list
from fhir_mapping.mapping.records import CodeClassification, ConditionRecord
from fhir_mapping.parsing.references import get_target
from fhir_mapping.parsing.resources import (
    NULL,
    CodeableConcept,
    Condition,
    Element,
    Extension,
    NamedReference,
    Quantity,
)
from fhir_mapping.terminology.lookup import Terminology, decode_concept

_RESOLVED = re.compile(rb'"(resolved|inactive|remission)"', re.I)
_DAYS_PER_UNIT = {"a": 365.25, "y": 365.25, "mo": 30.4375, "w": 7, "d": 1}
_MAX_AGE_DAYS = 44_000
_RECURRENCE = re.compile(rb'"(recurrence|relapse)"', re.I)
_CERTAINTY_URL = "http://fhir.de/StructureDefinition/icd-10-gm-diagnosesicherheit"
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH_AND_YEAR = re.compile(rf"(?:in )?({'|'.join(_MONTHS)})[a-z]*\.?,? (\d{{4}})")


class _ExtendedElement(Element):
    extension: tuple[Extension, ...] = ()
    coding: "tuple[_ExtendedElement, ...]" = ()


class _ConditionAnnotation(Element):
    """An entry of `Condition.note` or `Condition.evidence`."""

    text: str = ""
    code: tuple[CodeableConcept, ...] = ()
    detail: tuple[NamedReference, ...] = ()


class ConditionReader:
    def __init__(self, terms: Terminology) -> None:
        self._terms = terms
        self.classify_code = cache_by_size(self._classify_code)

    def _classify_code(self, raw: bytes) -> CodeClassification:
        return apply_certainty(classify_diagnosis(self._terms, decode_concept(raw)), _read_certainty(raw))

    def _find_mentioned_dka(self, resource: Condition) -> str | None:
        if resource.evidence is NULL and resource.note is NULL:
            return None
        concepts = []
        for raw in (resource.evidence, resource.note):
            for entry in decode_list(raw, _ConditionAnnotation):
                codes = [*entry.code, *(CodeableConcept(text=detail.display) for detail in entry.detail)]
                if any(DKA_CONCEPTS.intersection(classify_diagnosis(self._terms, code).diagnoses) for code in codes):
                    return "suspected_dka"
                concepts.append(classify_note(entry.text))
        return "suspected_dka" if "suspected_dka" in concepts else next(filter(None, concepts), None)

    def __call__(self, resource: Condition, source: str) -> list[ConditionRecord | ExcludedRecord]:
        classification = self.classify_code(bytes(resource.code))
        verification_status = status.get_verification_status(bytes(resource.verification_status))
        is_dka = not DKA_CONCEPTS.isdisjoint(classification.diagnoses)
        is_refuted = is_dka and verification_status == "refuted"
        if verification_status in status.IGNORED_STATUSES["Condition"] and not is_refuted:
            return []
        zone = self._terms.time_zone
        period, age_range = resource.onset_period, resource.onset_range
        onset_text = resource.onset_date_time or (period and (period.start or period.end)) or resource.onset_string
        onset = parse_date_range(localize_time(_normalize_date_text(onset_text), zone)) if onset_text else None
        age = resource.onset_age or ((age_range.low or age_range.high) if age_range else None)
        onset_age_days = _parse_age_range(age) if age else None
        recorded_range = parse_date_range(localize_time(resource.recorded_date, zone))
        abatement = resource.abatement_period
        abatement_text = resource.abatement_date_time or (abatement and (abatement.end or abatement.start))
        if resource.abatement_string and not abatement_text:
            abatement_text = _normalize_date_text(resource.abatement_string)
        is_resolved, is_recurrence = _read_clinical_status(bytes(resource.clinical_status))
        is_problem, is_encounter_diagnosis = _read_category(bytes(resource.category))
        exclusion_reason = verification_status and f"the diagnosis is {verification_status}"
        encounter = None
        if resource.encounter:
            # An encounter named only by an identifier is still one that the chart does not hold.
            encounter = get_target(resource.encounter, "Encounter") or "an Encounter without a reference"
        condition = ConditionRecord(
            source,
            classification,
            encounter,
            recorded_range and get_midpoint(recorded_range),
            onset,
            onset_age_days,
            parse_end_date(localize_time(abatement_text, zone)) if abatement_text else None,
            status.MODIFIER_EXTENSION_REASON if resource.modifier_extension else exclusion_reason,
            is_modified=bool(resource.modifier_extension),
            is_resolved=is_resolved or bool(resource.abatement_string),
            is_problem=is_problem,
            is_encounter_diagnosis=is_encounter_diagnosis,
            is_recurrence=is_dka and is_recurrence,
            is_refuted=is_refuted,
            has_unreadable_onset=bool(onset_text) and onset is None,
            mentioned_dka=None if is_dka else self._find_mentioned_dka(resource),
        )
        if onset_text and not onset:
            unreadable_field = "onset"
        elif age and not onset_age_days:
            unreadable_field = "onset age"
        elif resource.recorded_date and not recorded_range:
            unreadable_field = "recordedDate"
        else:
            return [condition]
        if is_refuted or {"t1d", "dka"}.isdisjoint(classification.diagnoses):
            return [condition]
        event_date, reason = condition.recorded_date or UNDATED, f"its {unreadable_field} cannot be read as a date"
        return [condition, ExcludedRecord(event_date, event_date, source, reason, ExclusionReason.INVALID_DATE)]


def _read_certainty(raw_code: bytes) -> str | None:
    """Return the ICD-10-GM diagnosis certainty, from an extension of the concept or of one of its codings."""
    for concept in decode_list(raw_code, _ExtendedElement) if b"diagnosesicherheit" in raw_code else ():
        for element in (concept, *concept.coding):
            for extension in element.extension:
                if extension.url == _CERTAINTY_URL:
                    return extension.value_coding.code if extension.value_coding else extension.value_code
    return None


def _normalize_date_text(text: str) -> str:
    """Convert "March 2023" to "2023-03". Other text is returned unchanged."""
    match = _MONTH_AND_YEAR.fullmatch(text.strip().lower())
    return f"{match[2]}-{_MONTHS.index(match[1]) + 1:02}" if match else text


@cache_by_size
def _read_clinical_status(raw: bytes) -> tuple[bool, bool]:
    """Return whether the status is resolved, and whether it is a recurrence."""
    # Matched in the raw JSON, so that a malformed optional field does not make the Condition unreadable.
    return bool(_RESOLVED.search(raw)), bool(_RECURRENCE.search(raw))


@cache_by_size
def _read_category(raw: bytes) -> tuple[bool, bool]:
    """Return whether the category is only the problem list, and whether it is an encounter diagnosis."""
    is_encounter_diagnosis = b"encounter-diagnosis" in raw
    return b"problem-list-item" in raw and not is_encounter_diagnosis, is_encounter_diagnosis


def _parse_age_range(age: Quantity) -> tuple[int, int] | None:
    """Return the minimum and maximum age in days. A whole number covers its unit: age 8 spans one year."""
    if not isinstance(age.value, float):
        return None
    unit_name = (age.code or age.unit or "a").lower()
    unit = next((days for prefix, days in _DAYS_PER_UNIT.items() if unit_name.startswith(prefix)), -1)
    if not 0 <= (first := age.value * unit) < _MAX_AGE_DAYS:
        return None
    return round(first), round(first + unit - 1 if age.value.is_integer() else first)
