"""The features that are computed from CGM summaries, appointments, devices, orders and insurance."""

import pytest

from fhir_mapping.inputs import DEFAULT_TYPES
from models.assessment.assess import assess_patient
from models.assessment.drivers import Driver
from models.errors import ModelError
from models.features.catalogue import FEATURES, compute_current_features
from models.features.extraction import extract_features
from models.features.periods import MISSED_APPOINTMENTS
from models.features.supplied import apply_supplied_answers
from models.inference.pack import load_pack
from tests import fhir_builders
from tests.models.features.test_extraction import extract_series, extract_values
from tests.models.inference.test_feature_binding import FORMAT_1
from tests.models.patient_builders import (
    AS_OF,
    build_dka_stay,
    build_hba1c,
    build_regular_care,
    build_timeline,
    build_visit,
    format_days_ago,
)
from tests.models.signal_builders import (
    DAYS_WORN,
    IN_RANGE,
    LOW,
    VERY_LOW,
    WEAR,
    build_appointment,
    build_cgm_result,
    build_order,
    build_pump,
)

NO_SHOW = [{"text": "No show"}]


def build_panel(form):
    members = [build_cgm_result(10, WEAR, 8), build_cgm_result(10, IN_RANGE, 3)]
    values = [{key: member[key] for key in ("code", "valueQuantity")} for member in members]
    if form == "components":
        return [build_cgm_result(10, "107931-8", None, component=values)]
    if form == "contained":
        contained = [{"resourceType": "Observation", "id": f"m{index}"} | value for index, value in enumerate(values)]
        references = [{"reference": f"#{member['id']}"} for member in contained]
        return [build_cgm_result(10, "107931-8", None, contained=contained, hasMember=references)]
    references = [{"reference": f"Observation/{member['id']}"} for member in members]
    return members if form == "single" else [build_cgm_result(10, "107931-8", None, hasMember=references), *members]


def build_ketones(days, value):
    return fhir_builders.build_observation(f"k{days}", format_days_ago(days), "6873-4", value, "mmol/L")


def build_coverage(sopt, start_days, end_days=None):
    end = end_days and format_days_ago(end_days)
    return fhir_builders.build_coverage(f"c{start_days}", sopt, format_days_ago(start_days), end)


def build_driver(concept, shap, *resources):
    snapshot = build_timeline(*resources).get_snapshot(AS_OF)
    features = [feature for feature in FEATURES if feature.concept == concept]
    is_found = any(feature.name in compute_current_features(snapshot) for feature in features)
    return Driver(concept, shap, is_found, snapshot, features, snapshot)


@pytest.mark.parametrize("form", ["components", "contained", "hasMember", "single"])
def test_every_cgm_form_gives_the_same_features(form):
    values = extract_values(build_timeline(build_panel(form)))
    assert (values["cgm_wear"], values["time_in_range_mean"]) == (8, 3)


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        (
            [],
            dict.fromkeys(("cgm_wear", "missed_past_year", "missed_share", "cancelled_past_year", "pump_stopped"))
            | {"insulin_lapsed": None, "insurance_lost": None, "no_show_encounters": 0},
        ),
        (
            [build_cgm_result(days, WEAR, value) for days, value in ((400, 10), (100, 90), (50, 100), (5, 50))],
            {"cgm_wear": 50, "cgm_wear_mean": 80, "cgm_wear_change": -45},
        ),
        ([build_cgm_result(5, DAYS_WORN, 7, "d")], {"cgm_wear": 50}),
        ([build_cgm_result(5, WEAR, 90, period_days=90), build_cgm_result(5, WEAR, 20)], {"cgm_wear": 20}),
        ([build_cgm_result(200, WEAR, 90)], {"cgm_wear": None}),
        ([build_cgm_result(-5, WEAR, 90, issued=f"{format_days_ago(1)}T00:00:00Z")], {"cgm_wear": None}),
        ([build_cgm_result(5, LOW, 4), build_cgm_result(5, VERY_LOW, 2)], {"time_below_range": 6}),
        ([build_cgm_result(5, "97506-0", 8.094)], {"cgm_glucose": pytest.approx(200), "hba1c": None}),
        (
            [
                [build_appointment(days, "noshow") for days in (400, 200, 100)],
                build_visit(100, type=NO_SHOW),
                build_appointment(60, "cancelled", cancelationReason={"text": "Did not attend"}),
                build_appointment(50, "cancelled"),
                build_appointment(40, "entered-in-error"),
                build_visit(30),
            ],
            {"missed_past_year": 3, "missed_share": 75, "cancelled_past_year": 1, "no_show_encounters": None},
        ),
        ([build_appointment(40, "noshow"), build_dka_stay(41)], {"missed_past_year": 0}),
        ([build_appointment(-3, "noshow"), build_appointment(-4, "cancelled")], {"missed_past_year": 0}),
        ([build_visit(100, type=NO_SHOW)], {"missed_past_year": None, "no_show_encounters": 1}),
        ([build_pump("a", "inactive", 40)], {"pump_stopped": 1}),
        ([build_pump("a", "inactive", 40), build_pump("b", "active", 45)], {"pump_stopped": 0}),
        ([build_pump("a", "inactive", -5, manufactureDate="2025-01-01")], {"pump_stopped": 0, "pump": 1}),
        ([build_order("Dexcom G7 sensor", 200, status="stopped", updated_days=40)], {"cgm_stopped": 1}),
        (
            [build_order("Dexcom G6", 200, status="stopped", updated_days=40), build_order("Dexcom G7", 41)],
            {"cgm_stopped": 0},
        ),
        ([build_cgm_result(days, WEAR, 90) for days in (73, 59, 45)], {"cgm_stopped": 1}),
        ([build_cgm_result(days, WEAR, 90) for days in (280, 190, 100)], {"cgm_stopped": 0}),
        ([build_order("insulin glargine", 400, 60)], {"insulin_lapsed": 1}),
        ([build_order("insulin glargine", 400, 60), build_order("insulin lispro", 50)], {"insulin_lapsed": 0}),
        ([build_dka_stay(100), build_order("insulin lispro", 100, 99)], {"insulin_lapsed": None}),
        (
            [build_ketones(20, 2.1), build_ketones(30, 0.4), build_ketones(60, 5), build_dka_stay(60)],
            {"ketones_raised": 1},
        ),
        (
            [
                build_visit(50, kind="EMER"),
                fhir_builders.build_condition("h", "E10.65", encounter_id="v50"),
                build_visit(70, kind="EMER"),
                build_visit(90),
                fhir_builders.build_condition("i", "E10.65", encounter_id="v90"),
            ],
            {"hyperglycaemia_visits": 1, "acute_past_year": 2},
        ),
        ([build_coverage("5", 900, 101), build_coverage("2", 100)], {"insurance_changed": 1, "insurance_lost": 0}),
        ([build_coverage("2", 900, 101), build_coverage("2", 100)], {"insurance_changed": 0}),
        ([build_coverage("2", 900, 100)], {"insurance_lost": 1}),
        ([build_coverage("2", 900, 5)], {"insurance_lost": 0}),
    ],
)
def test_signal_values(resources, expected):
    values = extract_values(build_timeline(*resources))
    assert {name: values[name] for name in expected} == expected


def test_later_appointment_status_does_not_change_earlier_features():
    def extract_inputs(status):
        timeline = build_timeline(build_regular_care(), build_appointment(-1, status, created=format_days_ago(60)))
        features = extract_features(timeline.get_snapshot(AS_OF))
        return str(features.current), features.periods

    assert extract_inputs("noshow") == extract_inputs("fulfilled") == extract_inputs("cancelled")


def test_unread_appointments_are_missing_for_both_models():
    timeline = build_timeline(build_appointment(10, "noshow"))
    assert extract_series(timeline, MISSED_APPOINTMENTS) == [0, 0, 0, 0, 0, 0, 1]
    assert extract_series(build_timeline(), MISSED_APPOINTMENTS) == [None] * 7
    inputs = [name for name in DEFAULT_TYPES if name != "Appointment"]
    assert extract_values(timeline, inputs)["missed_past_year"] is None
    assert build_driver("cancellations", 0.1).phrase == "Cancelled appointments: not read"


def test_new_records_do_not_change_a_format_1_pack():
    pack, (panel,) = load_pack(FORMAT_1), build_panel("contained")
    before = build_timeline(build_regular_care(), {key: panel[key] for key in panel if key != "contained"})
    after = build_timeline(build_regular_care(), panel, build_appointment(10, "noshow"), build_pump("a", "inactive", 9))
    expected, actual = (assess_patient(timeline, AS_OF, pack).dka for timeline in (before, after))
    assert (actual.risk, actual.lstm_risk, actual.features) == (expected.risk, expected.lstm_risk, expected.features)
    assert (after.measurements, after.treatments) == (before.measurements, before.treatments)


def test_what_if_replaces_wear_and_missed_appointments():
    snapshot = build_timeline(build_cgm_result(3, WEAR, 90), build_visit(100, type=NO_SHOW)).get_snapshot(AS_OF)
    answers = {"cgm_wear": "20", "time_in_range": "35", "missed_appointments": "3"}
    values = compute_current_features(apply_supplied_answers(snapshot, answers))
    assert [values[name] for name in ("cgm_wear", "cgm_wear_change", "time_in_range")] == [20, -70, 35]
    assert values["missed_past_year"] == 3
    with pytest.raises(ModelError, match="a whole number from 0 to 24"):
        apply_supplied_answers(snapshot, {"missed_appointments": "1.5"})


@pytest.mark.parametrize(
    ("concept", "shap", "resources", "expected"),
    [
        ("hba1c", -1, [build_hba1c(120, 6.2), build_hba1c(30, 6.5)], "HbA1c 6.5% on 3 Dec"),
        ("hba1c", 1, [build_hba1c(120, 9), build_hba1c(30, 10)], "HbA1c 10.0% on 3 Dec, up from 9.0%"),
        ("hba1c", 1, [build_hba1c(120, 12), build_hba1c(30, 11)], "HbA1c 11.0% on 3 Dec"),
        ("dka", 1, [build_dka_stay(400), build_dka_stay(180)], "2 DKA admissions, most recently on 6 Jul"),
        (
            "mental_health",
            1,
            [fhir_builders.build_condition("m", "F32.9", recorded="2026-10-03") | {"code": {
                "text": "Major depressive disorder", **fhir_builders.build_concept(fhir_builders.ICD10CM, "F32.9"),
            }}],
            "Major depressive disorder",
        ),
        (
            "cgm_wear",
            1,
            [build_cgm_result(100, WEAR, 95), build_cgm_result(10, WEAR, 40)],
            "CGM wear 40% on 23 Dec, down from 95%",
        ),
        ("cgm_wear", -1, [build_cgm_result(100, WEAR, 99), build_cgm_result(10, WEAR, 92)], "CGM wear 92% on 23 Dec"),
        ("missed_appointments", -1, [], "no no-show encounter; appointments not read"),
        ("pump_stopped", 1, [build_pump("a", "inactive", 10)], "pump recorded as stopped on 23 Dec"),
    ],
)  # fmt: skip
def test_driver_phrase(concept, shap, resources, expected):
    assert build_driver(concept, shap, *resources).phrase == expected
