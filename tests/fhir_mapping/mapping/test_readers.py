"""Laboratory results, growth, insurance, treatment, answers and notes."""

import base64
import random
from datetime import date, timedelta

import pygrowup
import pytest
from pydantic import ValidationError

from fhir_mapping.clinical.derived_measurements import compute_who_bmi_z
from fhir_mapping.terminology.site import SiteMapping
from fhir_mapping.terminology.tables import OBSERVATIONS
from tests.fhir_builders import (
    ACT_CODE,
    ICD9,
    ICD10CM,
    LOINC,
    RXNORM,
    SNOMED,
    build_concept,
    build_condition,
    build_coverage,
    build_encounter,
    build_hba1c,
    build_observation,
    build_patient,
    build_reference,
    build_resource,
    build_snapshot,
)

DAY = "2026-11-02"
SUBJECT = {"subject": build_reference("Patient/p1")}


@pytest.mark.parametrize(
    ("loinc", "value", "unit", "concept", "expected"),
    [
        ("14633-2", 100, "pmol/L", "c_peptide", 0.302),
        ("14647-2", 5.2, "mmol/l", "cholesterol", 201.084),
        ("14927-8", 1.7, "mmol/L", "triglycerides", 150.569),
        ("2746-6", 7.1, "[pH]", "ph", 7.1),
        ("2028-9", 12, "mEq/L", "bicarbonate", 12),
        ("14959-1", 3, "mg/mmol{creat}", "albumin_creatinine", 26.52),
        ("751-8", 4.2, "K/uL", "neutrophils", 4.2),
        ("731-0", 2100, "/µl", "lymphocytes", 2.1),
        ("2458-8", 1.2, "g/L", "iga", 120),
        ("8867-4", 80, "{beats}/min", "heart_rate", 80),
        ("29463-7", 100, "[lb_av]", "weight", 45.359237),
        ("8302-2", 60, "[in_i]", "height", 152.4),
        ("14959-1", 3, "mmol/mol", "albumin_creatinine", None),
        ("2093-3", 180, None, "cholesterol", None),
        ("29463-7", 45000, "kg", "weight", None),
    ],
)
def test_result_units_are_converted(loinc, value, unit, concept, expected):
    chart = build_snapshot(build_observation("o", DAY, loinc, value, unit))
    if expected is None:
        assert (chart.get_latest_measurement(concept), len(chart.excluded_records)) == (None, 1)
    else:
        assert chart.get_latest_measurement(concept).value == pytest.approx(expected)


def test_blood_pressure_components():
    parts = [
        {"code": build_concept(LOINC, code), "valueQuantity": {"value": value, "unit": "mmHg"}}
        for code, value in (("8480-6", 110), ("8462-4", 70))
    ]
    chart = build_snapshot(build_observation("o", DAY, "85354-9", None, None, component=parts))
    assert (chart.get_latest_measurement("systolic").value, chart.get_latest_measurement("diastolic").value) == (
        110,
        70,
    )


def test_ratios_use_same_date_results():
    chart = build_snapshot(
        build_observation("w", DAY, "29463-7", 45, "kg"),
        build_observation("h", DAY, "8302-2", 150, "cm"),
        build_observation("w2", "2026-12-01", "29463-7", 50, "kg"),
        build_observation("n", DAY, "770-8", 60, "%"),
        build_observation("l", DAY, "736-9", 30, "%"),
        build_observation("l2", DAY, "731-0", 2.5, "K/uL"),
    )
    assert (chart.get_latest_measurement("bmi").value, chart.get_latest_measurement("nl_ratio").value) == (20, 2)


def test_who_bmi_z_equals_pygrowup():
    generator = random.Random(7)
    for age_in_days in (1, 1856, 1857, 6939, *generator.choices(range(1, 6940), k=1000)):
        sex, bmi = generator.choice(["female", "male"]), round(generator.uniform(9, 45), 1)
        expected = float(pygrowup.Observation(sex, age_in_days=age_in_days).bmifa(bmi))
        assert compute_who_bmi_z(sex, age_in_days, bmi) == (expected if abs(expected) <= 5 else None)


@pytest.mark.parametrize(
    ("sex", "age_in_days", "bmi", "z_score"),
    [
        ("male", 365, 17, 0.148),
        ("female", 1096, 14, -1.145),
        ("female", 2922, 11, -3.875),
        ("female", 3653, 20, 1.317),
        ("male", 4383, 35, 3.791),
        ("female", 5844, 27, 1.650),
        ("female", 0, 14, None),
        ("female", 6940, 22, None),
        ("female", 4000, 65, None),
        ("other", 4000, 20, None),
    ],
)
def test_who_bmi_z(sex, age_in_days, bmi, z_score):
    born = date.fromisoformat(DAY) - timedelta(days=age_in_days)
    chart = build_snapshot(
        build_patient(birth_date=str(born), gender=sex), build_observation("o", DAY, "39156-5", bmi, "kg/m2")
    )
    assert chart.compute_bmi_z(chart.get_latest_measurement("bmi")) == (z_score and pytest.approx(z_score, abs=0.01))


UP_TO_5 = [{"high": {"value": 5, "unit": "U/mL"}}]


@pytest.mark.parametrize(
    ("value", "fields", "expected"),
    [
        (40, {}, "unknown"),
        (None, {"valueString": "POSITIVE, 45 IU/mL"}, "positive"),
        (40, {"interpretation": [build_concept("s", "H")]}, "positive"),
        (40, {"interpretation": [build_concept("s", "NEG")]}, "negative"),
        (40, {"referenceRange": UP_TO_5}, "positive"),
        (2, {"referenceRange": UP_TO_5}, "negative"),
        (40, {"referenceRange": [{"text": "<5.0"}]}, "positive"),
        (40, {"referenceRange": [{"high": {"value": 0.02, "unit": "nmol/L"}}]}, "unknown"),
        (None, {"valueString": "<5", "referenceRange": UP_TO_5}, "negative"),
        (None, {"valueString": "<10", "referenceRange": UP_TO_5}, "unknown"),
        (None, {"valueString": ">250", "referenceRange": UP_TO_5}, "positive"),
        (None, {"valueCodeableConcept": {"text": "Not detected"}}, "negative"),
    ],
)
def test_antibody_result_is_classified(value, fields, expected):
    assert (
        build_snapshot(build_observation("o", DAY, "56540-8", value, "U/mL", **fields))
        .get_latest_finding("gad_antibody")
        .value
        == expected
    )


@pytest.mark.parametrize(
    ("system", "code", "concept"),
    [
        (ICD10CM, "E10.649", "hypoglycaemia"),
        (ICD10CM, "F32.9", "mental_health"),
        (ICD10CM, "F84.0", "developmental"),
        (ICD10CM, "J20.5", "viral_infection"),
        (ICD10CM, "J20.2", "bacterial_infection"),
        (ICD9, "008.61", "viral_infection"),
        (ICD9, "314.01", "mental_health"),
        (SNOMED, "396331005", "coeliac"),
    ],
)
def test_comorbidity_codes_are_mapped(system, code, concept):
    assert set(build_snapshot(build_condition("c", code, system=system, onset=DAY)).diagnoses) - {"t1d"} == {concept}


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        ([build_coverage("c", "21")], "public"),
        ([build_coverage("c", "512", "2020-01-01", "9999-12-31")], "private"),
        ([build_coverage("c", "81")], "self_pay"),
        ([build_coverage("c", "7")], None),
        ([build_coverage("c", "2", "01/01/2015", "12/31/2016")], None),
        ([build_coverage("c", "7", payor=[{"display": "Commercial (non-Medicaid)"}])], "private"),
        ([build_coverage("c", "2", type=build_concept(ACT_CODE, "PPO"))], None),
        ([build_coverage("c", "2", type=None, payor=[{"display": "State Medicaid"}])], "public"),
        ([build_coverage("c", "2", "2020-01-01", "2026-12-31")], None),
        ([build_coverage("c", "2", "2027-02-01")], None),
        ([build_coverage("c", "2", "2020-01-01", "2027-06-01", status="cancelled")], "public"),
        ([build_coverage("c", "2", status="entered-in-error")], None),
        ([build_coverage("a", "2", "2020-01-01"), build_coverage("b", "5", "2024-01-01")], "private"),
        ([build_coverage("a", "2", "2020-01-01", order=1), build_coverage("b", "5", "2024-01-01", order=2)], "public"),
        (
            [build_observation("o", DAY, "76437-3", None, None, valueCodeableConcept=build_concept(LOINC, "LA6350-8"))],
            "private",
        ),
    ],
)
def test_coverage_is_classified(resources, expected):
    insurance = build_snapshot(*resources).get_primary_insurance()
    assert (insurance and insurance.kind) == expected


def build_order(**fields):
    return build_resource("MedicationRequest", "m", {**SUBJECT, "status": "active", "authoredOn": DAY}, fields)


def build_device(**fields):
    return build_resource(
        "Device", "d", {"patient": build_reference("Patient/p1"), "type": build_concept(SNOMED, "69805005")}, fields
    )


GLARGINE = {"resourceType": "Medication", "id": "g", "code": build_concept(RXNORM, "311041")}
LONG_ACTING = {"medicationCodeableConcept": GLARGINE["code"]}
CGM = build_concept("http://www.ama-assn.org/go/cpt", "95251")


@pytest.mark.parametrize(
    ("resources", "in_use", "set_aside"),
    [
        ([build_order(**LONG_ACTING)], "insulin_long", 0),
        ([build_order(medicationReference=build_reference("Medication/g")), GLARGINE], "insulin_long", 0),
        ([build_order(medicationReference=build_reference("#g"), contained=[GLARGINE])], "insulin_long", 0),
        ([build_order(medicationReference=build_reference("Medication/g"))], None, 1),
        ([build_order(medicationCodeableConcept={"text": "HUMALOG KWIKPEN"})], "insulin_rapid", 0),
        ([build_order(**LONG_ACTING, status="cancelled")], None, 0),
        ([build_order(**LONG_ACTING, doNotPerform=True)], None, 0),
        ([build_order(**LONG_ACTING, authoredOn="2024-01-01", status="active")], None, 0),
        ([build_order(**LONG_ACTING, dispenseRequest={"validityPeriod": {"end": "2026-12-01"}})], None, 0),
        ([build_order(**LONG_ACTING, authoredOn=None)], None, 1),
        ([build_device(manufactureDate="2020-01-01", status="inactive")], None, 1),
        ([build_device(manufactureDate="2020-01-01", expirationDate="2024-01-01")], None, 0),
        ([build_device()], None, 1),
        ([build_condition("c", "Z96.41", recorded="2020-01-01")], "pump", 0),
        ([build_condition("c", "Z96.41", encounter_id="e"), build_encounter("e", "2020-01-01")], None, 0),
        ([build_condition("c", "Z79.4", recorded=DAY)], None, 0),
        ([build_resource("Procedure", "p", SUBJECT, {"code": CGM, "performedDateTime": DAY})], "cgm", 0),
        (
            [build_resource("Procedure", "p", SUBJECT, {"code": CGM, "performedDateTime": DAY, "status": "not-done"})],
            None,
            0,
        ),
        ([build_observation("o", DAY, "97506-0", 7.4, "%")], "cgm", 0),
    ],
)
def test_treatment_evidence_is_mapped(resources, in_use, set_aside):
    chart = build_snapshot(*resources)
    assert [concept for concept in chart.treatments if chart.get_active_treatment(concept)] == (
        [in_use] if in_use else []
    )
    assert len(chart.excluded_records) == set_aside


def test_site_mapping_extends_standard_tables():
    chart = build_snapshot(
        build_condition("c", "E109", system="urn:icd", onset=DAY),
        build_hba1c("a", DAY, 8.2, "pct", code=build_concept("urn:lab", "77")),
        build_hba1c("b", "2026-12-01", 8.4, code={"text": "DCA  vantage"}),
        build_hba1c("c", "2026-12-02", 8.6, loinc="17855-8"),
        build_observation("h", DAY, "", None, None, code=build_concept("urn:sdoh", "home"), valueString="Farm"),
        systems={"urn:icd": ICD10CM},
        codes={"hba1c": ["urn:lab|77"], "home_setting": ["urn:sdoh|home"], "ignore": [f"{LOINC}|17855-8"]},
        names={"hba1c": ["DCA Vantage"]},
        units={"pct": "%"},
        answers={"home_setting": {"farm": "rural"}},
    )
    assert chart.not_t1d_reason is None
    assert [result.value for result in chart.hba1c] == [8.2, 8.4]
    assert chart.get_latest_finding("home_setting").value == "rural"


def test_observation_codes_filter_applies_to_files():
    chart = build_snapshot(
        build_hba1c("a", DAY, 8), build_hba1c("b", DAY, 9, loinc="4549-2"), observation_codes=[f"{LOINC}|4548-4"]
    )
    assert [result.value for result in chart.hba1c] == [8]


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"codes": {"hbA1C": ["s|c"]}}, "not a concept"),
        ({"codes": {"hba1c": ["77"]}}, "system|code"),
        ({"codes": {"hba1c": ["s|c"], "gmi": ["s|c"]}}, "cannot mean both"),
        ({"systems": {"urn:icd": "icd10"}}, "not a code system"),
        ({"units": {"pct": "per cent of"}}, "not a unit"),
        ({"answers": {"income": {"1": "poor"}}}, "not a value of income"),
    ],
)
def test_invalid_mapping_is_rejected(mapping, message):
    with pytest.raises(ValidationError, match=message):
        SiteMapping(**mapping)


def test_coded_events_omit_free_text_and_unfetched_results():
    items = [
        {
            "linkId": "missed",
            "answer": [{"valueInteger": 3, "item": [{"linkId": "why", "answer": [{"valueString": "x"}]}]}],
        },
        {"linkId": "group", "item": [{"linkId": "worried", "answer": [{"valueBoolean": True}]}]},
    ]
    chart = build_snapshot(
        build_resource(
            "QuestionnaireResponse", "q", SUBJECT, {"questionnaire": "urn:intake|2", "authored": DAY, "item": items}
        ),
        build_observation("lab", DAY, "718-7", 13, "g/dL"),
        build_observation("exam", DAY, "8884-9", 1, None, category_code="exam"),
    )
    assert {(entry.code, entry.value) for entry in chart.coded_events} == {
        ("urn:intake|missed", 3),
        ("urn:intake|worried=true", None),
        (f"{LOINC}|718-7|g/dl", 13),
    }


def test_keep_coded_event_gives_measurement_and_coded_event(monkeypatch):
    result = build_observation("a", DAY, "2093-3", 150, "mg/dL")
    assert not build_snapshot(result).coded_events
    monkeypatch.setitem(OBSERVATIONS.rows["cholesterol"], "keep_coded_event", True)
    snapshot = build_snapshot(result)
    assert snapshot.get_latest_measurement("cholesterol").value == 150
    assert [(event.code, event.value) for event in snapshot.coded_events] == [("http://loinc.org|2093-3|mg/dl", 150)]


def test_note_text_is_decoded():
    attachment = {"contentType": "text/html", "data": base64.b64encode(b"<p>Missed&nbsp;doses</p>").decode()}
    fields = {"date": DAY, "type": build_concept(LOINC, "11506-3"), "content": [{"attachment": attachment}]}
    [note] = build_snapshot(build_resource("DocumentReference", "n", SUBJECT, fields)).notes
    assert (note.kind, note.text.split()) == (f"{LOINC}|11506-3", ["Missed", "doses"])
