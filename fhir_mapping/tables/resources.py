"""Encode parsed rows as FHIR resources. Clinical meaning is left to the mapper's chart rules.

A resource is joined from groups of elements. Each group depends on a few columns, whose values repeat from row to row.
"""

import re
from collections.abc import Callable
from datetime import date, timedelta
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import numpy as np
from msgspec.json import encode
from xxhash import xxh3_64_hexdigest

from fhir_mapping.clinical.facts import STAY_KINDS
from fhir_mapping.mapping.patients import SIMULATED_TAG
from fhir_mapping.tables.batches import MAX_CACHE_SIZE, EncodedColumn, Indices, ParsedBatch, RowError, join_columns
from fhir_mapping.tables.cells import USUALLY_LARGE_PERCENTAGES, CellNumber
from fhir_mapping.tables.dates import CellTime
from fhir_mapping.tables.schema import (
    CGM_COLUMNS,
    CGM_GLUCOSE_CODES,
    CGM_METRIC_CODES,
    CGM_RANGE_CODES,
    CGM_RANGES_CODE,
    CGM_SUMMARY_CODE,
)
from fhir_mapping.terminology.tables import DEMOGRAPHICS, OBSERVATIONS, SYSTEM_URIS

Json = dict[str, Any]
#: The id of each resource, and then each group of elements for each resource.
_ResourceColumns = tuple[list[str], *tuple[EncodedColumn[bytes], ...]]

_HL7 = "http://terminology.hl7.org/CodeSystem/"
_US_CORE = "http://hl7.org/fhir/us/core/StructureDefinition/us-core-"
_FHIR_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9.-]{0,63}")
_LOINC_CODE = re.compile(r"\d{1,7}-\d")
_ICD10_CODE = re.compile(r"[A-Za-z]\d[\dA-Za-z](?:\.?[\dA-Za-z]{1,4})?")
# ActCode has no class for the last three, which the mapper reads from the type.
_CLASS_CODES = {
    "inpatient": "IMP", "observation": "OBSENC", "emergency": "EMER", "clinic": "AMB", "video": "VR", "home": "HH",
    "telephone": "VR", "no_show": "AMB", "other": "AMB",
}  # fmt: skip
_CLASS_TYPES = {"telephone": "Telephone", "no_show": "No show", "other": "Documentation only"}
_INSURANCE_CODES = {"public": ("actcode", "PUBLICPOL"), "private": ("sopt", "5"), "self_pay": ("self_pay", "pay")}
_INTERPRETATION_CODES = {"positive": "POS", "negative": "NEG", "high": "H", "low": "L", "normal": "N", "abnormal": "A"}
_APPOINTMENT_STATUSES = {"attended": "fulfilled", "no_show": "noshow"}
_DEVICE_NAMES = {"pump": "Insulin pump", "cgm": "Continuous glucose monitor", "other": "Other device"}
_VITAL_SIGNS = frozenset({"heart_rate", "systolic", "diastolic", "height", "weight", "bmi", "bmi_percentile"})
# Sensors report 40 to 400 mg/dL, which is 2.2 to 22.2 mmol/L, so the scales do not overlap.
_MAX_GLUCOSE_MMOL = 35


def build_fhir_id(local_id: str) -> str:
    """Return `local_id` if FHIR allows it, else a stable and distinct id derived from it."""
    if _FHIR_ID.fullmatch(local_id):
        return local_id
    prefix = re.sub(r"[^A-Za-z0-9]+", "-", local_id).strip("-")[:40] or "id"
    return f"{prefix}-{xxh3_64_hexdigest(local_id.encode())}"


class ResourceEncoder:
    """Encodes the rows of one table. `ids` holds the id of each row's first resource."""

    def __init__(self, today: date, has_end_column: bool) -> None:
        self._today = today.isoformat()
        self._has_end_column = has_end_column

    def encode_batch(self, batch: ParsedBatch, ids: list[str]) -> tuple[str, memoryview]:
        """Return the resource type and the NDJSON."""
        encoders: dict[str, tuple[str, Callable[[ParsedBatch, list[str]], _ResourceColumns]]] = {
            "patients": ("Patient", self._encode_patients),
            "encounters": ("Encounter", self._encode_encounters),
            "diagnoses": ("Condition", _encode_conditions),
            "results": ("Observation", _encode_observations),
            "insurance": ("Coverage", _encode_coverages),
            "medications": ("MedicationRequest", _encode_medication_requests),
            "procedures": ("Procedure", _encode_procedures),
            "devices": ("Device", self._encode_devices),
            "appointments": ("Appointment", _encode_appointments),
            "cgm": ("Observation", _encode_cgm_summaries),
        }
        resource_type, encode_resources = encoders[batch.table.name]
        ids, *groups = encode_resources(batch, ids)
        prefix = f'{{"resourceType":"{resource_type}","id":"'.encode()
        id_column = EncodedColumn(list(map(str.encode, ids)), np.arange(len(ids)))
        lines = join_columns([prefix, id_column, b'"', *groups, b"}\n"])
        return resource_type, memoryview(lines.buffers()[2])[: lines.total_values_length]

    def _encode_patients(self, batch: ParsedBatch, ids: list[str]) -> _ResourceColumns:
        return (
            ids,
            batch.map_rows(_encode_simulated_tag, "simulated"),
            batch.map_rows(_encode_us_core_extensions, "race", "ethnicity"),
            batch.map_rows(_encode_patient_identity, "patient_id", "mrn", "name", "family_name", "phone"),
            batch.map_rows(self._encode_demographics, "sex", "birth_date", "death_date", "merged_into"),
            batch.map_rows(_encode_language, "language"),
            batch.map_rows(_encode_patient_link, "patient_id", "merged_into"),
        )

    def _encode_demographics(
        self, sex: str | None, birth: CellTime | None, death: CellTime | None, merged_into: str | None
    ) -> bytes:
        if not (birth or sex or merged_into):  # as in a footnote below the table
            raise RowError("birth_date", "expected a birth date, a sex or merged_into, found none")
        if birth and birth.date_text > self._today:
            raise RowError("birth_date", f"{birth.date_text} is in the future")
        return _encode_elements(gender=sex, birthDate=birth and birth.date_text, deceasedDateTime=death and death.fhir)

    def _encode_encounters(self, batch: ParsedBatch, ids: list[str]) -> _ResourceColumns:
        return (
            ids,
            batch.map_rows(self._encode_encounter_status, "class", "status", "start", "end"),
            batch.map_rows(_encode_encounter_type, "class", "status", "type"),
            batch.map_rows(_encode_subject, "patient_id"),
            batch.map_rows(_encode_period, "start", "end"),
            batch.map_rows(_encode_encounter_class, "class", "status"),
        )

    def _encode_encounter_status(self, kind: str, status: str | None, start: CellTime, end: CellTime | None) -> bytes:
        if status == "no_show":
            status = "cancelled" if kind in STAY_KINDS else "finished"
        elif status is None:
            is_open = kind in STAY_KINDS and self._has_end_column and not end
            status = "planned" if start.date_text > self._today else "unknown" if is_open else "finished"
        return _encode_elements(status=status.replace("_", "-"))

    def _encode_devices(self, batch: ParsedBatch, ids: list[str]) -> _ResourceColumns:
        return (
            ids,
            batch.map_rows(self._encode_device_use, "start", "end", "expiry_date"),
            batch.map_rows(_encode_device_type, "type", "name"),
            batch.map_rows(_encode_device_patient, "patient_id"),
        )

    def _encode_device_use(self, start: CellTime, end: CellTime | None, expiry: CellTime | None) -> bytes:
        """R4 gives a Device no period of use, so these are the elements from which the mapper infers one."""
        _build_period(start, end)
        has_stopped = end is not None and end.date_text < self._today
        stop_date = date.fromisoformat(end.date_text) + timedelta(days=1) if end and has_stopped else None
        return _encode_elements(
            meta=stop_date and {"lastUpdated": f"{stop_date}T00:00:00Z"},
            status="inactive" if has_stopped else "active",
            manufactureDate=start.fhir,
            expirationDate=min((limit.date_text for limit in (end, expiry) if limit), default=None),
        )


def _encode_elements(**elements: object) -> bytes:
    """Return the members of a JSON object, each after a comma. FHIR forbids empty elements, so they are dropped."""
    members = encode({key: value for key, value in elements.items() if value})[1:-1]
    return members and b"," + members


def _encode_reference(element: str, resource_type: str, local_id: str | None) -> bytes:
    return _encode_elements(**{element: local_id and _build_reference(resource_type, local_id)})


def _encode_time(element: str, time: CellTime | None) -> bytes:
    return _encode_elements(**{element: time and time.fhir})


_encode_subject = partial(_encode_reference, "subject", "Patient")
_encode_beneficiary = partial(_encode_reference, "beneficiary", "Patient")
_encode_device_patient = partial(_encode_reference, "patient", "Patient")
_encode_encounter_reference = partial(_encode_reference, "encounter", "Encounter")
_encode_onset_time = partial(_encode_time, "onsetDateTime")
_encode_abatement_time = partial(_encode_time, "abatementDateTime")
_encode_recorded_time = partial(_encode_time, "recordedDate")
_encode_performed_time = partial(_encode_time, "performedDateTime")
_encode_created_time = partial(_encode_time, "created")


def _encode_period(start: CellTime | None, end: CellTime | None) -> bytes:
    return _encode_elements(period=_build_period(start, end))


def _encode_simulated_tag(simulated: str | None) -> bytes:
    system, code = SIMULATED_TAG
    return _encode_elements(meta=simulated == "yes" and {"tag": [{"system": system, "code": code}]})


def _encode_us_core_extensions(race: str | None, ethnicity: str | None) -> bytes:
    values = {"race": race, "ethnicity": ethnicity}
    extensions = [_build_us_core_extension(name, value) for name, value in values.items() if value]
    return _encode_elements(extension=extensions)


def _encode_patient_identity(
    patient_id: str, mrn: str | None, name: str | None, family_name: str | None, phone: str | None
) -> bytes:
    # Where the id had to change, the outreach list shows the original as the MRN.
    mrn = mrn or (patient_id if patient_id != build_fhir_id(patient_id) else None)
    mrn_identifiers = [{"type": _build_concept(f"{_HL7}v2-0203", "MR"), "value": mrn}] if mrn else []
    return _encode_elements(
        identifier=[{"value": patient_id}, *mrn_identifiers],
        name=_build_names(name, family_name),
        telecom=phone and [{"system": "phone", "value": phone}],
    )


def _encode_language(text: str | None) -> bytes:
    return _encode_elements(communication=text and [{"language": _build_language(text), "preferred": True}])


def _encode_patient_link(patient_id: str, survivor_id: str | None) -> bytes:
    if survivor_id is None or survivor_id == patient_id:
        return b""
    return _encode_elements(link=[{"other": _build_reference("Patient", survivor_id), "type": "replaced-by"}])


def _resolve_encounter_kind(kind: str, status: str | None) -> str:
    return "no_show" if status == "no_show" and kind not in STAY_KINDS else kind


def _encode_encounter_type(kind: str, status: str | None, type_text: str | None) -> bytes:
    texts = (_CLASS_TYPES.get(_resolve_encounter_kind(kind, status)), type_text)
    return _encode_elements(type=[{"text": text} for text in texts if text])


def _encode_encounter_class(kind: str, status: str | None) -> bytes:
    concept = _build_concept("actcode", _CLASS_CODES[_resolve_encounter_kind(kind, status)])
    return _encode_elements(**{"class": concept["coding"][0]})


def _encode_conditions(batch: ParsedBatch, ids: list[str]) -> _ResourceColumns:
    code_lists = batch.map_rows(_encode_diagnosis_codes, "system", "code", "description")
    rows, ids, codes = _explode_lists(code_lists, ids)
    batch = batch.take_rows(rows)
    encounters = batch.map_rows(_encode_encounter_reference, "encounter_id")
    category = _encode_elements(category=[_build_concept(f"{_HL7}condition-category", "encounter-diagnosis")])
    return (
        ids,
        batch.map_rows(_encode_condition_status, "status", "resolved_date"),
        EncodedColumn([encounter and category for encounter in encounters.dictionary], encounters.indices),
        codes,
        batch.map_rows(_encode_subject, "patient_id"),
        encounters,
        batch.map_rows(_encode_onset_time, "onset_date"),
        batch.map_rows(_encode_abatement_time, "resolved_date"),
        batch.map_rows(_encode_recorded_time, "date"),
    )


def _encode_diagnosis_codes(system: str | None, text: str, description: str | None) -> list[bytes]:
    """Some warehouses list several ICD-10 codes in one cell."""
    parts = re.split(r" ?[,;|] ?| ", text.strip(",;| "))
    codes = parts if all(map(_ICD10_CODE.fullmatch, parts)) else [text]
    # A shared description would contradict all but one of several codes.
    description = description if len(codes) == 1 else None
    return [_encode_elements(code=_build_concept(system or "icd10cm", code, description)) for code in codes]


def _encode_condition_status(status: str | None, resolved: CellTime | None) -> bytes:
    verification = status if status in ("provisional", "refuted", "entered_in_error") else None
    clinical = "resolved" if resolved or status == "resolved" else "active"
    return _encode_elements(
        clinicalStatus=status != "entered_in_error" and _build_concept(f"{_HL7}condition-clinical", clinical),
        verificationStatus=verification
        and _build_concept(f"{_HL7}condition-ver-status", verification.replace("_", "-")),
    )


def _encode_observations(batch: ParsedBatch, ids: list[str]) -> _ResourceColumns:
    return (
        ids,
        batch.map_rows(_encode_result_kind, "status", "system", "code", "name"),
        batch.map_rows(_encode_subject, "patient_id"),
        batch.map_rows(_encode_result_times, "date", "period_end", "reported_date"),
        batch.map_rows(_encode_result_value, "value", "unit", "interpretation", "reference_high"),
    )


def _encode_result_kind(status: str | None, system: str | None, code: str | None, name: str | None) -> bytes:
    system = system or ("loinc" if code and _LOINC_CODE.fullmatch(code) else "local")
    is_vital_sign = code and not _VITAL_SIGNS.isdisjoint(OBSERVATIONS.find_by_code(system, code))
    return _encode_elements(
        status=(status or "final").replace("_", "-"),
        category=[_build_concept(f"{_HL7}observation-category", "vital-signs" if is_vital_sign else "laboratory")],
        code=_build_concept(system, code, name),
    )


def _encode_result_times(start: CellTime, end: CellTime | None, reported: CellTime | None) -> bytes:
    return _encode_elements(
        effectivePeriod=end and _build_period(start, end, "period_end"),
        effectiveDateTime=not end and start.fhir,
        issued=reported and reported.instant,
    )


def _encode_result_value(
    value: CellNumber | str | None, unit: str | None, interpretation: str | None, limit: CellNumber | str | None
) -> bytes:
    flag = _INTERPRETATION_CODES.get(interpretation or "")
    return _encode_elements(
        valueQuantity=isinstance(value, CellNumber) and _build_quantity(value, unit),
        valueString=isinstance(value, str) and value,
        dataAbsentReason=value is None and _build_concept(f"{_HL7}data-absent-reason", "unknown"),
        interpretation=flag and [_build_concept(f"{_HL7}v3-ObservationInterpretation", flag)],
        referenceRange=isinstance(limit, CellNumber)
        and [{"high": _build_quantity(limit._replace(comparator=None), unit)}],
    )


def _encode_coverages(batch: ParsedBatch, ids: list[str]) -> _ResourceColumns:
    return (
        ids,
        batch.map_rows(_encode_coverage_type, "type"),
        batch.map_rows(_encode_beneficiary, "patient_id"),
        batch.map_rows(_encode_period, "start", "end"),
        batch.map_rows(_encode_payer, "payer", "priority"),
    )


def _encode_coverage_type(kind: str | None) -> bytes:
    code = _INSURANCE_CODES.get(kind or "")
    return _encode_elements(status="active", type=code and _build_concept(*code))


def _encode_payer(payer: str | None, priority: float | None) -> bytes:
    return _encode_elements(payor=[{"display": payer or "Not recorded"}], order=priority and min(int(priority), 99))


def _encode_medication_requests(batch: ParsedBatch, ids: list[str]) -> _ResourceColumns:
    return (
        ids,
        batch.map_rows(_encode_medication_order, "status", "system", "code", "name"),
        batch.map_rows(_encode_subject, "patient_id"),
        batch.map_rows(_encode_validity_period, "start", "end"),
    )


def _encode_medication_order(status: str | None, system: str | None, code: str | None, name: str | None) -> bytes:
    system = system or ("rxnorm" if code and code.isdigit() else "atc" if _is_atc(code) else "local")
    return _encode_elements(
        status=(status or "unknown").replace("_", "-"),
        intent="order",
        medicationCodeableConcept=_build_concept(system, code, name),
    )


def _encode_validity_period(start: CellTime, end: CellTime | None) -> bytes:
    return _encode_elements(authoredOn=start.fhir, dispenseRequest={"validityPeriod": _build_period(start, end)})


def _encode_procedures(batch: ParsedBatch, ids: list[str]) -> _ResourceColumns:
    return (
        ids,
        batch.map_rows(_encode_procedure_kind, "system", "code", "description"),
        batch.map_rows(_encode_subject, "patient_id"),
        batch.map_rows(_encode_performed_time, "date"),
    )


def _encode_procedure_kind(system: str | None, code: str, description: str | None) -> bytes:
    system = system or ("hcpcs" if code[0].isalpha() else "cpt")
    return _encode_elements(status="completed", code=_build_concept(system, code, description))


def _encode_device_type(kind: str | None, name: str | None) -> bytes:
    if not (kind or name):
        raise RowError("type", "expected a type or a name, found neither")
    # The mapper reads a brand name as a pump before it reads the type, so a stated type stands alone.
    return _encode_elements(
        type={"text": _DEVICE_NAMES[kind] if kind else name}, note=kind and name and [{"text": name}]
    )


def _encode_appointments(batch: ParsedBatch, ids: list[str]) -> _ResourceColumns:
    return (
        ids,
        batch.map_rows(_encode_appointment_kind, "status", "type"),
        batch.map_rows(_encode_appointment_time, "start"),
        batch.map_rows(_encode_created_time, "created_date"),
        batch.map_rows(_encode_participant, "patient_id"),
    )


def _encode_appointment_kind(status: str, type_text: str | None) -> bytes:
    return _encode_elements(
        status=_APPOINTMENT_STATUSES.get(status, status.replace("_", "-")),
        serviceType=type_text and [{"text": type_text}],
    )


def _encode_appointment_time(start: CellTime) -> bytes:
    return _encode_elements(start=start.instant, end=start.instant)  # FHIR requires an end with a start


def _encode_participant(patient_id: str) -> bytes:
    return _encode_elements(participant=[{"actor": _build_reference("Patient", patient_id), "status": "accepted"}])


def _encode_cgm_summaries(batch: ParsedBatch, ids: list[str]) -> _ResourceColumns:
    """Each row gives a summary and its members, as the HL7 CGM guide structures them."""
    member_lists = batch.map_rows(_encode_cgm_members, "unit", *CGM_COLUMNS)
    contexts = batch.map_rows(_encode_cgm_context, "patient_id", "start", "end")
    # The empty item is the summary's. A summary alone would count as evidence that a CGM is worn.
    value_lists = [members and [b"", *members] for members in member_lists.dictionary]
    rows, ids, values = _explode_lists(EncodedColumn(value_lists, member_lists.indices), ids)
    member_counts = np.bincount(rows)[rows] - 1
    panels = [
        b"" if value else _encode_cgm_panel(resource_id, member_count)
        for value, resource_id, member_count in zip(values.to_list(), ids, member_counts.tolist(), strict=True)
    ]
    return ids, EncodedColumn(panels, np.arange(len(panels))), contexts.take_rows(rows), values


def _encode_cgm_context(patient_id: str, start: CellTime | None, end: CellTime) -> bytes:
    return _encode_elements(
        status="final",
        category=[_build_concept(f"{_HL7}observation-category", "laboratory")],
        subject=_build_reference("Patient", patient_id),
        effectivePeriod=_build_period(start, end),
    )


def _encode_cgm_panel(summary_id: str, member_count: int) -> bytes:
    members = [{"reference": f"Observation/{_derive_id(summary_id, index + 1)}"} for index in range(member_count)]
    return _encode_elements(code=_build_concept("loinc", CGM_SUMMARY_CODE), hasMember=members)


def _encode_cgm_members(glucose_unit: str | None, *values: float | None) -> list[bytes]:
    """`values` are in the order of CGM_COLUMNS."""
    measures = {name: value for name, value in zip(CGM_COLUMNS, values, strict=True) if value is not None}
    _reject_cgm_fractions(measures)
    ranges = [_build_cgm_value(code, measures[name], "%") for name, code in CGM_RANGE_CODES.items() if name in measures]
    members = [{"code": _build_concept("loinc", CGM_RANGES_CODE), "component": ranges}] if ranges else []
    for name, code in CGM_METRIC_CODES.items():
        if name in measures:
            members.append(_build_cgm_value(code, measures[name], "d" if name == "days_worn" else "%"))
    if glucose := measures.get("mean_glucose"):
        unit = glucose_unit or ("mmol/L" if glucose <= _MAX_GLUCOSE_MMOL else "mg/dL")
        members.append(_build_cgm_value(CGM_GLUCOSE_CODES[unit], glucose, unit))
    return [_encode_elements(**member) for member in members]


def _reject_cgm_fractions(measures: dict[str, float]) -> None:
    """Raise RowError for a row of fractions, which a table that mixes vendors' scales can hold among percentages."""
    ranges = {name: measures[name] for name in CGM_RANGE_CODES if name in measures}
    # Percentages of all five ranges sum to 100.
    is_sum_of_fractions = len(ranges) == len(CGM_RANGE_CODES) and 0 < sum(ranges.values()) < 2
    large_values = [measures[name] for name in USUALLY_LARGE_PERCENTAGES if name in measures]
    # One small value may be a true percentage.
    if is_sum_of_fractions or sum(0 < value <= 1 for value in large_values) > 1:
        column = next(name for name in (*USUALLY_LARGE_PERCENTAGES, *ranges) if 0 < measures.get(name, 0) < 2)
        raise RowError(column, "the row holds fractions of 1; expected percentages from 0 to 100")


def _explode_lists(
    lists: EncodedColumn[list[bytes]], ids: list[str]
) -> tuple[Indices, list[str], EncodedColumn[bytes]]:
    """Return one resource for each item of each row's list: its row, its id and the item."""
    lengths = np.array(list(map(len, lists.dictionary)), int)
    rows = np.repeat(np.arange(len(ids)), lengths[lists.indices])
    item_numbers = np.arange(len(rows)) - np.searchsorted(rows, rows)
    item_ids = [
        _derive_id(ids[row], number) if number else ids[row]
        for row, number in zip(rows.tolist(), item_numbers.tolist(), strict=True)
    ]
    list_offsets = np.cumsum(lengths) - lengths
    items = EncodedColumn(list(chain(*lists.dictionary)), list_offsets[lists.indices[rows]] + item_numbers)
    return rows, item_ids, items


def _derive_id(resource_id: str, index: int) -> str:
    return build_fhir_id(f"{resource_id}.part{index}")


def _build_reference(resource_type: str, local_id: str) -> Json:
    return {"reference": f"{resource_type}/{build_fhir_id(local_id)}"}


@lru_cache(MAX_CACHE_SIZE)
def _build_concept(system: str, code: str | None, text: str | None = None) -> Json:
    """`system` is a short name, a URI or "local"."""
    if not (code or text):
        raise RowError("code", "expected a code or a name, found neither")
    if code and system.startswith("icd"):
        code = code.upper().replace(",", ".")  # a spreadsheet with decimal commas writes 250.13 as 250,13
    uri = {} if system == "local" else {"system": SYSTEM_URIS[system][0] if system in SYSTEM_URIS else system}
    return ({"coding": [uri | {"code": code}]} if code else {}) | ({"text": text} if text else {})


def _is_atc(code: str | None) -> bool:
    return bool(code and re.fullmatch(r"[A-Z]\d\d[A-Z]{1,2}(\d\d)?", code))


def _build_period(start: CellTime | None, end: CellTime | None, end_column: str = "end") -> Json:
    if start and end and end.date_text < start.date_text:
        raise RowError(end_column, f"{end.date_text} is before the start, {start.date_text}")
    return {key: value.fhir for key, value in (("start", start), ("end", end)) if value}


def _build_quantity(number: CellNumber, unit: str | None) -> Json:
    quantity: Json = {"value": number.value}
    if number.comparator:
        quantity["comparator"] = number.comparator
    if unit or number.is_percent:
        quantity["unit"] = unit or "%"
    return quantity


def _build_cgm_value(code: str, value: float, unit: str) -> Json:
    quantity = {"value": value, "unit": unit, "system": "http://unitsofmeasure.org", "code": unit}
    return {"code": _build_concept("loinc", code), "valueQuantity": quantity}


def _build_names(text: str | None, family: str | None) -> list[Json]:
    """The family name comes from its column or from "Family, Given". It is never guessed from word order."""
    given = None
    if text and family:
        given = re.sub(rf"^{re.escape(family)},|(^| ){re.escape(family)}$", "", text, count=1).strip()
    elif text and "," in text:
        family, _, given = map(str.strip, text.partition(","))
    name = {"text": text, "family": family, "given": given and [given]}
    return [{key: value for key, value in name.items() if value}] if text or family else []


def _build_language(text: str) -> Json:
    is_tag = re.fullmatch(r"[A-Za-z]{2}(-[A-Za-z]{2,4})?", text)
    return _build_concept("urn:ietf:bcp:47", text[:2].lower() + text[2:]) if is_tag else {"text": text}


def _build_us_core_extension(name: str, value: str) -> Json:
    # The column does not say which races "multiple" stands for, so it has no OMB category of its own.
    code = DEMOGRAPHICS.rows.get("other" if value == "multiple" else value, {}).get("race")
    part_url = "detailed" if value in ("other", "multiple") else "ombCategory"
    parts = [{"url": part_url, "valueCoding": _build_concept("race", code)["coding"][0]}] if code else []
    return {"url": _US_CORE + name, "extension": [*parts, {"url": "text", "valueString": value.replace("_", " ")}]}
