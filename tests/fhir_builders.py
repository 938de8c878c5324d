"""Builders of small FHIR resources for tests. Keyword arguments are FHIR fields; None removes a field."""

import json
from datetime import date

from fhir_mapping.inputs import ALL_TYPES
from fhir_mapping.mapping.mapper import Mapper
from fhir_mapping.parsing.documents import read_document
from fhir_mapping.terminology.site import SiteMapping

LOINC = "http://loinc.org"
SNOMED = "http://snomed.info/sct"
ICD10CM = "http://hl7.org/fhir/sid/icd-10-cm"
ICD10 = "http://hl7.org/fhir/sid/icd-10"
ICD9 = "http://hl7.org/fhir/sid/icd-9-cm"
RXNORM = "http://www.nlm.nih.gov/research/umls/rxnorm"
UCUM = "http://unitsofmeasure.org"
ACT_CODE = "http://terminology.hl7.org/CodeSystem/v3-ActCode"
CATEGORY = "http://terminology.hl7.org/CodeSystem/observation-category"


def build_concept(system, code, display=None):
    return {"coding": [{"system": system, "code": code} | ({"display": display} if display else {})]}


def build_reference(reference):
    return {"reference": reference}


def build_quantity(value, unit):
    return {"value": value} | ({"unit": unit, "system": UCUM, "code": unit} if unit else {})


def build_resource(resource_type, id, defaults, fields):
    merged = {"resourceType": resource_type, "id": id, **defaults, **fields}
    return {key: value for key, value in merged.items() if value is not None}


def build_patient(id="p1", birth_date="2013-05-20", **fields):
    return build_resource("Patient", id, {"birthDate": birth_date, "gender": "female"}, fields)


def build_observation(id, effective, loinc, value, unit, *, patient="p1", category_code="laboratory", **fields):
    defaults = {
        "status": "final",
        "category": [build_concept(CATEGORY, category_code)],
        "code": build_concept(LOINC, loinc),
        "subject": build_reference(f"Patient/{patient}"),
        "effectiveDateTime": effective,
        "valueQuantity": None if value is None else build_quantity(value, unit),
    }
    return build_resource("Observation", id, defaults, fields)


def build_hba1c(id, effective, value, unit="%", loinc="4548-4", **fields):
    return build_observation(id, effective, loinc, value, unit, **fields)


def build_condition(id, icd, *, system=ICD10CM, onset=None, recorded=None, encounter_id=None, patient="p1", **fields):
    defaults = {
        "code": build_concept(system, icd),
        "subject": build_reference(f"Patient/{patient}"),
        "onsetDateTime": onset,
        "recordedDate": recorded,
        "encounter": encounter_id and build_reference(f"Encounter/{encounter_id}"),
    }
    return build_resource("Condition", id, defaults, fields)


def build_t1d_condition(id="t1d", onset="2021-03-04", **fields):
    return build_condition(id, "E10.9", onset=onset, **fields)


def build_encounter(id, start, end=None, kind="AMB", *, patient="p1", **fields):
    defaults = {
        "status": "finished",
        "class": {"system": ACT_CODE, "code": kind} if isinstance(kind, str) else kind,
        "subject": build_reference(f"Patient/{patient}"),
        "period": {key: day for key, day in (("start", start), ("end", end)) if day} or None,
    }
    return build_resource("Encounter", id, defaults, fields)


def build_dka_stay(id, start, end, kind="IMP", *, patient="p1", **fields):
    """Return an Encounter and its DKA Condition."""
    return [
        build_encounter(id, start, end, kind, patient=patient, **fields),
        build_condition(f"{id}-dka", "E10.10", encounter_id=id, patient=patient),
    ]


def build_coverage(id, sopt, start=None, end=None, *, patient="p1", **fields):
    defaults = {
        "status": "active",
        "type": build_concept("https://nahdo.org/sopt", sopt),
        "beneficiary": build_reference(f"Patient/{patient}"),
        "payor": [{"display": "A plan"}],
        "period": {key: day for key, day in (("start", start), ("end", end)) if day} or None,
    }
    return build_resource("Coverage", id, defaults, fields)


def build_bundle(resources, kind="collection"):
    return {"resourceType": "Bundle", "type": kind, "entry": [{"resource": resource} for resource in resources]}


def build_timeline(resources, patient_id="p1", *, searched_types=(), **mapping):
    """`searched_types` count as read even if `resources` has none, as after a complete search."""
    document = read_document(json.dumps(build_bundle(resources)).encode())
    return Mapper(SiteMapping(**mapping), ALL_TYPES).build_timeline(document.resources, patient_id, searched_types)


def build_snapshot(*resources, as_of="2027-01-02", live=False, **mapping):
    """Return the snapshot of patient p1. A default Patient is added if `resources` has none."""
    if not any(resource["resourceType"] == "Patient" for resource in resources):
        resources = (build_patient(), *resources)
    return build_timeline(resources, **mapping).get_snapshot(date.fromisoformat(as_of), live=live)
