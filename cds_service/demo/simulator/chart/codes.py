"""Code systems and element builders shared by all simulated charts."""

from functools import cache
from typing import Any

Json = dict[str, Any]

LOINC = "http://loinc.org"
SNOMED = "http://snomed.info/sct"
ICD10 = "http://hl7.org/fhir/sid/icd-10-cm"
RXNORM = "http://www.nlm.nih.gov/research/umls/rxnorm"
CPT = "http://www.ama-assn.org/go/cpt"
HCPCS = "http://www.cms.gov/Medicare/Coding/HCPCSReleaseCodeSets"
UCUM = "http://unitsofmeasure.org"
HL7 = "http://terminology.hl7.org/CodeSystem/"
#: Prefix of the simulated clinic's local code systems.
LOCAL = "https://simulated.example.org/"

OIDS = {ICD10: "urn:oid:2.16.840.1.113883.6.90", SNOMED: "urn:oid:2.16.840.1.113883.6.96"}
SIMULATED = {"tag": [{"system": HL7 + "v3-ActReason", "code": "HTEST"}]}


@cache
def build_concept(system: str, code: str, display: str | None = None) -> Json:
    coding = {"system": system, "code": code}
    return {"coding": [coding | {"display": display} if display else coding]}


def build_quantity(value: float, unit: str) -> Json:
    return {"value": value, "unit": unit, "system": UCUM, "code": unit}


def _build_category(code: str) -> list[Json]:
    return [build_concept(HL7 + "observation-category", code)]


LABORATORY = _build_category("laboratory")
VITAL_SIGNS = _build_category("vital-signs")
SOCIAL_HISTORY = _build_category("social-history")
SURVEY = _build_category("survey")
