"""Read a Patient: its demographics and its links to other Patients."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

import msgspec
from msgspec import Raw

from fhir_mapping.caching import cache_by_size
from fhir_mapping.clinical.facts import UNDATED, Demographics, Sex
from fhir_mapping.mapping.dates import get_midpoint, parse_date_range, parse_start_date
from fhir_mapping.mapping.quantities import quote_text
from fhir_mapping.parsing.references import IDENTIFIER_QUERY, ParsedReference, parse_reference
from fhir_mapping.parsing.resources import (
    NULL,
    CodeableConcept,
    Element,
    Extension,
    HumanName,
    Patient,
    Period,
    Reference,
)
from fhir_mapping.terminology.lookup import Terminology
from fhir_mapping.terminology.tables import DEMOGRAPHICS

T = TypeVar("T")

SIMULATED_TAG = ("http://terminology.hl7.org/CodeSystem/v3-ActReason", "HTEST")

_US_CORE = "http://hl7.org/fhir/us/core/StructureDefinition/us-core-"
# HL7 v3 RoleCode, and the same relationships in words.
_GUARDIAN = re.compile(r"\b(guard|prn|n?mth|n?fth|guardian|parent|mother|father)\b", re.IGNORECASE)
# HL7 v2 table 0131: employer, federal agency, insurance company and state agency.
_ORGANIZATION_ROLES = frozenset("EFIS")
_ITEM_ERRORS = (msgspec.ValidationError, UnicodeDecodeError, RecursionError)
_SEXES: dict[str | None, Sex] = {
    **dict.fromkeys(("female", "F", "248152002"), "female"),
    **dict.fromkeys(("male", "M", "248153007"), "male"),
}


class _PatientLink(Element):
    other: Reference | None = None
    type: str | None = None


class _TypedIdentifier(Element):
    use: str | None = None
    type: CodeableConcept | None = None
    value: str | None = None


class _ContactPoint(Element):
    system: str | None = None
    value: str | None = None
    use: str | None = None
    rank: int | None = None
    period: Period | None = None


class _PatientContact(Element):
    relationship: list[CodeableConcept] | None = None
    telecom: list[_ContactPoint] | None = None
    period: Period | None = None


class _Communication(Element):
    language: CodeableConcept | None = None
    preferred: bool | None = None


class PatientLink(NamedTuple):
    type: str | None  # replaced-by, replaces, refer or seealso
    other: ParsedReference
    reference: str  # as written; a logical reference becomes a conditional one


def read_links(patient: Patient) -> list[PatientLink]:
    """Return the links to other Patients. Links to a RelatedPerson are skipped."""
    links = []
    for link in decode_list(patient.link, _PatientLink):
        if link.other and (other := parse_reference(link.other, "Patient")):
            conditional = f"Patient{IDENTIFIER_QUERY}{quote(other.token or '', safe=':/|')}"
            links.append(PatientLink(link.type, other, (other.id and link.other.reference) or conditional))
    return links


def get_linked_patient_ids(patient: Patient) -> list[str]:
    """Return the ids that `patient.link` names, in either direction, sorted."""
    return sorted({link.other.id for link in read_links(patient) if link.other.id})


def get_linked_patient_references(patient: Patient) -> list[str]:
    """Return the references in `patient.link`, including absolute and conditional ones, sorted."""
    return sorted({link.reference for link in read_links(patient)})


def read_patient(terms: Terminology, resource: Patient, source: str) -> list[Demographics]:
    extensions = {extension.url: extension for extension in decode_list(resource.extension, Extension)}
    birth_range = parse_date_range(resource.birth_date)
    death_date = None
    if resource.deceased_date_time or resource.deceased_boolean:
        death_date = parse_start_date(resource.deceased_date_time) or UNDATED
    races = _find_categories(terms, extensions.get(f"{_US_CORE}race"))
    ethnicities = _find_categories(terms, extensions.get(f"{_US_CORE}ethnicity"))
    tags = [*(resource.meta.tag or ()), *(resource.meta.security or ())] if resource.meta else []
    name = min(decode_list(resource.name, HumanName), key=_rank_name, default=HumanName())
    demographics = Demographics(
        id=str(resource.id),
        birth_date=birth_range and get_midpoint(birth_range),
        sex=_get_sex(resource, extensions),
        race="multiple" if len(races) > 1 else next(iter(races), None),
        ethnicity=next(iter(ethnicities), None),
        death_date=death_date,
        name=" ".join(filter(None, (*(name.given or ()), name.family))) or name.text,
        family_name=name.family,
        mrn=_find_mrn(resource),
        phone=_find_phone(resource),
        language=_find_language(resource),
        simulated=any((tag.system, tag.code) == SIMULATED_TAG for tag in tags),
    )
    return [demographics]


def decode_list(raw: Raw | bytes, item_type: type[T]) -> list[T]:
    """Decode the items that fit `item_type`, so that one malformed item loses neither the others nor the chart."""
    if raw is NULL:
        return []
    try:
        return _get_list_decoder(item_type)(raw)
    except _ITEM_ERRORS:
        pass
    decoded: Sequence[Raw | bytes] = msgspec.json.decode(raw, type=list[Raw]) if bytes(raw).startswith(b"[") else [raw]
    items = []
    for item in decoded:
        with suppress(*_ITEM_ERRORS):
            items.append(msgspec.json.decode(item, type=item_type))
    return items


@cache_by_size
def _get_list_decoder(item_type: Any) -> Callable[[Raw | bytes], list[Any]]:
    return msgspec.json.Decoder(list[item_type]).decode


def _get_sex(resource: Patient, extensions: dict[str | None, Extension]) -> Sex | None:
    # Growth references go by sex at birth, so it comes before the administrative gender.
    for name in ("birthsex", "individual-sex", "sex"):
        extension = extensions.get(_US_CORE + name, Extension())
        if sex := _SEXES.get(extension.value_coding.code if extension.value_coding else extension.value_code):
            return sex
    return _SEXES.get(resource.gender)


def _find_categories(terms: Terminology, extension: Extension | None) -> list[str]:
    parts = (extension and extension.extension) or ()
    return terms.find_concepts(
        DEMOGRAPHICS, CodeableConcept([part.value_coding for part in parts if part.value_coding])
    )


def _rank_name(name: HumanName) -> bool:
    return name.use not in ("official", "usual")


def _find_mrn(resource: Patient) -> str | None:
    """Only an identifier typed as an MRN counts: an untyped one may be a social security number."""
    for identifier in decode_list(resource.identifier, _TypedIdentifier):
        if identifier.value and identifier.type and identifier.use != "old":
            words = {word.casefold() for word in (*identifier.type.get_codes(), *identifier.type.get_names())}
            if not words.isdisjoint(("mr", "mrn", "medical record number")):
                return identifier.value
    return None


def _find_phone(resource: Patient) -> str | None:
    """Prefer a guardian's number, then the patient's own, then another personal contact's."""
    guardians, others = [], []
    for contact in decode_list(resource.contact, _PatientContact):
        words = [word for role in contact.relationship or () for word in (*role.get_codes(), *role.get_names())]
        if contact.period and parse_date_range(contact.period.end):
            continue
        if any(map(_GUARDIAN.search, words)) or "N" in words or not words:  # N is next of kin
            guardians.append(contact.telecom or [])
        elif _ORGANIZATION_ROLES.isdisjoint(words):
            others.append(contact.telecom or [])
    for telecom in (*guardians, decode_list(resource.telecom, _ContactPoint), *others):
        if phones := list(filter(_is_current_phone, telecom)):
            return min(phones, key=lambda phone: (phone.rank is None, phone.rank or 0)).value
    return None


def _is_current_phone(point: _ContactPoint) -> bool:
    has_ended = point.use == "old" or (point.period and parse_date_range(point.period.end))
    return point.system in ("phone", "sms") and bool(point.value) and not has_ended


def _find_language(resource: Patient) -> str | None:
    entries = sorted(decode_list(resource.communication, _Communication), key=lambda entry: not entry.preferred)
    for language in filter(None, (entry.language for entry in entries)):
        tags = (re.fullmatch(r"([a-z]{2,3})([-_].*)?", code.lower()) for code in sorted(language.get_codes()))
        if text := next((tag[1] for tag in tags if tag), None) or next(iter(language.get_names()), None):
            return quote_text(text)
    return None
