"""DKA evidence that is reused, misdated or loosely worded is neither lost nor invented."""

import pytest

from fhir_mapping.cohort.reader import read_cohort
from fhir_mapping.errors import SourceError
from fhir_mapping.mapping.mapper import Mapper
from models.assessment.eligibility import get_assessment_status
from tests.fhir_builders import (
    ICD10CM,
    SNOMED,
    build_concept,
    build_condition,
    build_dka_stay,
    build_encounter,
    build_hba1c,
    build_patient,
    build_reference,
    build_resource,
    build_snapshot,
    build_t1d_condition,
)
from tests.fhir_mapping.clinical.test_dka_evidence import (
    ABSENT,
    COUNTED,
    END,
    POSSIBLE,
    RESOLVED,
    START,
    STAY,
    build_coded_visit,
    get_dka_dates,
)
from tests.fhir_mapping.mapping.test_identity import write_ndjson

FIRST_START = "2025-02-05"
FIRST_STAY = build_dka_stay("first", FIRST_START, "2025-02-07")
DKA_CODE = build_concept(ICD10CM, "E10.10")
FRACTURE_CODE = build_concept(ICD10CM, "S52.501A", "Fracture of radius")
REASON = {"reasonReference": [build_reference("Condition/c")]}
CERTAINTY_URL = "http://fhir.de/StructureDefinition/icd-10-gm-diagnosesicherheit"


def build_dka(**fields):
    return build_condition("c", "E10.10", **{"encounter_id": "e"} | fields)


def build_certainty_code(certainty):
    extension = {"url": CERTAINTY_URL, "valueCoding": {"code": certainty}}
    return {"coding": [DKA_CODE["coding"][0] | {"extension": [extension]}]}


@pytest.mark.parametrize(
    ("resources", "possible_dates"),
    [
        ([STAY | {"reasonCode": [FRACTURE_CODE]}, build_dka(**RESOLVED)], [START]),
        ([STAY, build_dka(**RESOLVED), build_condition("f", "S52.501A", encounter_id="e")], [START]),
        ([STAY, build_dka(abatementString="February 2025")], []),
        ([STAY, build_dka(recorded=FIRST_START, **RESOLVED)], []),
        ([build_encounter("e", "2025-02-14", "2025-02-16", "IMP"), *build_coded_visit("2025-02-19")], ["2025-02-14"]),
        ([STAY | REASON, build_dka(encounter_id="first", abatementDateTime="2025-02-07")], [START]),
        (
            [
                STAY,
                build_dka(
                    encounter_id="first", recorded=START, onset=FIRST_START, clinicalStatus={"text": "recurrence"}
                ),
            ],
            [START],
        ),
        ([build_dka(encounter_id=None, onsetString="March 2023")], ["2023-03-16"]),
        ([build_dka(encounter_id=None, recorded="2025-04-29")], ["2025-04-29"]),
    ],
)
def test_evidence_beside_counted_episode(resources, possible_dates):
    assert get_dka_dates(*FIRST_STAY, *resources) == ([FIRST_START], possible_dates)


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        ([STAY, build_dka(encounter_id=None, onset="2021-03-04", recorded=END)], POSSIBLE),
        ([STAY, build_dka(recorded="2062-08-14")], COUNTED),
        ([STAY, build_dka(onset="2062-08-14")], COUNTED),
        ([STAY, build_dka(encounter_id=None, onset=START, recorded="2062-08-14")], COUNTED),
        ([build_encounter("e", "2062-08-14", "2062-08-17", "IMP"), build_dka(recorded=START)], "unknown"),
        ([build_encounter("e", "2062-08-14", END, "IMP", reasonCode=[DKA_CODE])], "unknown"),
        ([STAY, build_dka(abatementDateTime="1970-01-01")], COUNTED),
        ([*FIRST_STAY, build_dka(encounter_id=None, onsetString="last spring")], "unknown"),
        ([STAY, build_dka(verificationStatus=build_concept(SNOMED, "415684004", "Suspected"))], POSSIBLE),
        ([STAY | {"reasonCode": [{"text": "DKA"}]}, build_dka(verificationStatus={"text": "refuted"})], POSSIBLE),
        ([STAY | {"reason": [DKA_CODE]}], COUNTED),
        ([STAY | {"reason": [{"value": [{"concept": DKA_CODE}]}]}], COUNTED),
        ([STAY | {"serviceType": {"text": "DKA"}}], POSSIBLE),
        ([STAY, build_dka(code={"text": "Vomiting"}, note=[{"text": "Admitted in DKA."}])], POSSIBLE),
        ([STAY, build_dka(code={"text": "Vomiting"}, evidence=[{"code": [DKA_CODE]}])], POSSIBLE),
        ([build_t1d_condition("c", note=[{"text": "Call if ketones rise, as DKA can follow."}])], ABSENT),
    ],
)
def test_dates_statuses_and_fields(resources, expected):
    assert get_dka_dates(*resources) == expected


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        *(({"text": text}, COUNTED) for text in ("diabetic acidosis", "DMI ketoacd uncontrold", "euDKA")),
        *(({"text": text}, COUNTED) for text in ("DKA due to missed insulin", "Diabetic keto-acidosis")),
        *((build_concept(ICD10CM, code), POSSIBLE) for code in ("?E10.10", "R/O E10.10")),
        (build_certainty_code("G"), COUNTED),
        (build_certainty_code("V"), POSSIBLE),
        (build_certainty_code("A"), ABSENT),
        ({"coding": [*FRACTURE_CODE["coding"], {"system": "urn:local", "code": "25010"}]}, ABSENT),
    ],
)
def test_stay_diagnosis_wording(code, expected):
    assert get_dka_dates(STAY, build_dka(code=code)) == expected


@pytest.mark.parametrize(
    "text",
    [
        *("No history of DKA", "No prior DKA", "No h/o DKA", "No episodes of DKA", "Never had DKA"),
        *("not currently in DKA", "without coma or ketoacidosis", "to avoid DKA", "presented in DKA at diagnosis"),
    ],
)
def test_visit_text_is_not_possible_dka(text):
    assert get_dka_dates(build_encounter("e", START, reasonCode=[{"text": text}])) == ABSENT


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        ([build_t1d_condition(), STAY, build_condition("c", "E13.10", encounter_id="e")], "assessed"),
        *(
            ([build_t1d_condition(code={"text": text})], "assessed")
            for text in ("Type 1 DM, not at goal", "IDDM", "Juvenile diabetes")
        ),
        ([build_t1d_condition(code={"text": "Myotonic dystrophy DM1"})], "not_eligible"),
        ([build_t1d_condition(verificationStatus={"text": "provisional"})], "insufficient_data"),
        (
            [
                build_t1d_condition(),
                build_encounter("e", "2026-12-30", None, "IMP", status="in-progress"),
                build_encounter("f", "2026-12-31", "2026-12-31", type=[{"text": "Inpatient consult"}]),
            ],
            "in_hospital",
        ),
    ],
)
def test_assessment_status(resources, expected):
    assert get_assessment_status(build_snapshot(build_hba1c("a", START, 9.1), *resources))[0] == expected


@pytest.mark.parametrize("text", ["Documentation", "Left without being seen"])
def test_unattended_type_is_not_visit(text):
    assert build_snapshot(build_encounter("e", START, type=[{"text": text}])).visits == []


def test_subject_whitespace_is_ignored():
    assert get_dka_dates(STAY, build_dka(patient="p1 ")) == COUNTED


def test_absent_subject_of_listed_stay_raises(tmp_path):
    path = write_ndjson(tmp_path / "a.ndjson", [build_patient(), STAY, build_dka(patient="absent")])
    with pytest.raises(SourceError, match="Condition/c is a DKA diagnosis"), read_cohort([path], Mapper()):
        pass


@pytest.mark.parametrize("fields", [{"gender": "male"}, {"multipleBirthInteger": 2}])
def test_linked_twins_are_not_merged(fields):
    twin = build_patient("p2", link=[{"type": "seealso", "other": build_reference("Patient/p1")}], **fields)
    assert (
        get_dka_dates(build_patient(multipleBirthInteger=1), twin, *build_dka_stay("e", START, END, patient="p2"))
        == ABSENT
    )


@pytest.mark.parametrize(("intent", "is_in_use"), [("order", True), ("proposal", False)])
def test_proposed_prescription_is_not_in_use(intent, is_in_use):
    fields = {"status": "active", "intent": intent, "authoredOn": START, "subject": build_reference("Patient/p1")}
    order = build_resource("MedicationRequest", "m", fields, {"medicationCodeableConcept": {"text": "Dexcom G7"}})
    assert bool(build_snapshot(order).get_active_treatment("cgm")) == is_in_use
