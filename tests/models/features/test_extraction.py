from math import isnan

import pytest

from fhir_mapping.inputs import REQUIRED_TYPES
from models.features.catalogue import FEATURE_NAMES, LOCAL_SLOTS, LONG_AGO_DAYS, compute_current_features
from models.features.extraction import extract_features
from models.features.notes import tokenize_note
from models.features.periods import AGE_WITHOUT_HBA1C, HBA1C
from tests import fhir_builders
from tests.models.patient_builders import (
    AS_OF,
    build_dka_stay,
    build_hba1c,
    build_timeline,
    build_visit,
    format_days_ago,
)


def extract_values(timeline, inputs=None, live=False):
    values = extract_features(timeline.get_snapshot(AS_OF, live=live), inputs).current
    return {name: None if isnan(value) else value for name, value in zip(FEATURE_NAMES, values, strict=True)}


def extract_series(timeline, token):
    return [period.get(token) for period in extract_features(timeline.get_snapshot(AS_OF)).periods]


def build_heart_rate(days, value):
    return fhir_builders.build_observation(
        f"h{days}", format_days_ago(days), "8867-4", value, "/min", category_code="vital-signs"
    )


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        ([], {"dka_count": 0, "days_since_dka": LONG_AGO_DAYS, "hba1c": None, "not_private": None, "pump": 0}),
        (
            [build_dka_stay(700), build_dka_stay(300), build_dka_stay(100)],
            {"dka_count": 3, "dka_past_year": 2, "days_since_dka": 100, "days_between_dka": 300, "acute_past_year": 0},
        ),
        ([build_dka_stay(1500)], {"dka_count": 0, "onset_dka": 1}),
        (
            [build_hba1c(500, 12), build_hba1c(200, 7), build_hba1c(20, 9), build_hba1c(20, 11)],
            {"hba1c": 10, "hba1c_change": 3, "hba1c_year": 8.5, "hba1c_first": 12, "days_since_hba1c": 20},
        ),
        ([build_hba1c(500, 9)], {"hba1c_year": 9, "hba1c_change": None}),
        ([build_hba1c(1490, 12), build_hba1c(1500 - 365 - 45, 8)], {"hba1c_0m": 12, "hba1c_12m": 8, "hba1c_9m": None}),
        ([build_visit(400), build_visit(200), build_visit(0)], {"days_since_visit": 200, "visits_past_year": 1}),
        (
            [build_visit(50, kind="EMER"), build_visit(400, kind="EMER")],
            {"acute_past_year": 1, "days_since_visit": 1500},
        ),
        ([fhir_builders.build_coverage("c", "2")], {"not_private": 1, "self_pay": 0}),
        ([build_heart_rate(400, 90)], {"heart_rate": None}),
    ],
)
def test_feature_values(resources, expected):
    values = extract_values(build_timeline(*resources))
    assert {name: values[name] for name in expected} == expected


def test_features_have_unique_names_and_are_computed(timelines):
    computed = set().union(*(compute_current_features(timeline.get_snapshot(AS_OF)) for timeline in timelines))
    assert len(set(FEATURE_NAMES)) == len(FEATURE_NAMES)
    optional = {"no_show_encounters", *LOCAL_SLOTS}  # the simulator writes Appointments, and declares no features
    assert {name for name in set(FEATURE_NAMES) - computed - optional if "income" not in name} == set()


def test_unconfirmed_onset_has_no_onset_features():
    resources = [
        fhir_builders.build_patient(),
        fhir_builders.build_t1d_condition(onset=None, recorded=format_days_ago(400)),
        build_hba1c(400, 11),
        build_hba1c(35, 8),
    ]
    values = extract_values(fhir_builders.build_timeline(resources))
    assert (values["onset_confirmed"], values["hba1c_first"]) == (0, 11)
    assert [values[name] for name in ("hba1c_0m", "hba1c_12m", "onset_age", "onset_dka", "duration")] == [None] * 5
    resources[1] = fhir_builders.build_t1d_condition(onset=None, recorded=format_days_ago(1461))
    assert extract_values(fhir_builders.build_timeline(resources))["duration"] == 4


def test_dka_stay_results_are_excluded_except_at_onset():
    timeline = build_timeline(
        build_dka_stay(1500),
        build_hba1c(1500, 13),
        build_hba1c(200, 8),
        build_dka_stay(40),
        build_hba1c(39, 14),
        build_heart_rate(40, 150),
    )
    values = extract_values(timeline)
    assert (values["hba1c_0m"], values["hba1c"], values["heart_rate"]) == (13, 8, None)
    assert extract_series(timeline, "measurement|heart_rate") == [None] * 7


def test_live_snapshot_counts_tomorrow_as_today():
    timeline = build_timeline(build_hba1c(-1, 9))
    assert extract_values(timeline, live=True)["days_since_hba1c"] == 0
    assert extract_features(timeline.get_snapshot(AS_OF, live=True)).periods[-1][HBA1C] == 9


def test_resource_type_outside_pack_inputs_is_ignored():
    pump = fhir_builders.build_resource(
        "Device",
        "d",
        {
            "status": "active",
            "patient": fhir_builders.build_reference("Patient/p1"),
            "type": fhir_builders.build_concept(fhir_builders.SNOMED, "69805005"),
        },
        {"manufactureDate": format_days_ago(20)},
    )
    timeline = build_timeline(pump, fhir_builders.build_coverage("c", "2"))
    assert (extract_values(timeline)["pump"], extract_values(timeline)["not_private"]) == (1, 1)
    restricted = extract_values(timeline, REQUIRED_TYPES)
    assert (restricted["pump"], restricted["not_private"]) == (0, None)


def test_level_is_carried_forward():
    timeline = build_timeline(
        build_heart_rate(900, 70), build_heart_rate(269, 80), build_heart_rate(180, 85), build_heart_rate(89, 95)
    )
    assert extract_series(timeline, "measurement|heart_rate") == [70, 70, 70, 70, 85, 85, 95]


def test_hba1c_imputation_order():
    timeline = build_timeline(build_hba1c(540, 8), build_hba1c(270, 11))
    assert extract_series(timeline, HBA1C) == pytest.approx([8, 9, 10, 11, 11, 11, None])
    assert extract_series(timeline, AGE_WITHOUT_HBA1C)[-1] == pytest.approx(14, abs=0.01)


def test_hba1c_interpolation_ignores_future_results():
    assert extract_series(build_timeline(build_hba1c(100, 8), build_hba1c(-30, 14)), HBA1C)[-1] == 8


def test_code_counts_once_per_date():
    asthma = [
        fhir_builders.build_condition(f"c{n}", "J45.909", recorded=format_days_ago(days))
        for n, days in enumerate((10, 10, 20, 100))
    ]
    *_, before, last = extract_features(build_timeline(asthma).get_snapshot(AS_OF)).periods
    (token,) = (token for token in last if token.startswith("diagnosis|"))
    assert (before[token], last[token]) == (1, 2)


def test_days_since_dka_is_capped_per_period():
    assert extract_series(build_timeline(build_dka_stay(460)), "level|days_since_dka") == [
        365,
        10,
        100,
        190,
        280,
        365,
        365,
    ]


def test_note_tokens_exclude_names():
    tokens = dict(tokenize_note("clinic", "Missed insulin with Zed. Dr. Quill saw no DKA.\nYara Quill, nurse"))
    assert {"word|missed", "word|dka", "pair|missed insulin", "pair|no dka"} <= set(tokens)
    assert (tokens["note|clinic"], tokens["note_length|clinic"]) == (1, 12)
    assert not [token for token in tokens if any(name in token for name in ("zed", "quill", "yara"))]
