"""Possible DKA and the other DKA histories, in every output of an assessment and in training labels."""

import json
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pytest

from cds_service.cli.assessment_text import format_assessment
from cds_service.config.settings import Settings
from cds_service.config.site import load_site_config
from cds_service.web.audit_records import build_audit_record
from cds_service.web.hooks.dka_card import build_dka_card
from cds_service.web.hooks.glycaemic_card import build_glycaemic_card
from cds_service.web.smart.risk_assessment import build_identifier, build_risk_assessment
from fhir_mapping.clinical.facts import CodedEvent, Measurement
from fhir_mapping.clinical.timeline import InMemoryCohort
from models.assessment.assess import assess_patient
from models.errors import ModelError
from models.features.periods import build_periods
from models.formatting import format_risk
from models.training.rows import build_rows
from tests import fhir_builders
from tests.models.patient_builders import (
    AS_OF,
    build_dka_stay,
    build_hba1c,
    build_regular_care,
    build_timeline,
    build_visit,
    format_days_ago,
)

NOW = datetime(2027, 1, 2, tzinfo=UTC)
CURRENT_DKA_STAY = [
    fhir_builders.build_encounter("stay", format_days_ago(1), None, "IMP", status="in-progress"),
    fhir_builders.build_condition("stay-dka", "E10.10", recorded=format_days_ago(1), encounter_id="stay"),
]


def build_possible_dka(days):
    """Return a dated problem-list entry with no stay."""
    return fhir_builders.build_condition(
        f"possible{days}", "E10.10", onset=format_days_ago(days), recorded=format_days_ago(days)
    )


def render_outputs(assessment):
    cards = [build_dka_card(assessment), build_glycaemic_card(assessment, Settings())]
    texts = [text for card in cards for text in (card.summary, card.detail)]
    return "\n".join([*texts, format_assessment(assessment, 7.0), json.dumps(assessment.to_json())])


def get_driver(assessment, concept):
    return next(driver for driver in assessment.dka.drivers if driver.concept == concept)


@pytest.fixture(scope="module")
def possible_timeline():
    return build_timeline(build_regular_care(10.5), build_possible_dka(100))


def test_upper_risk_is_the_risk_of_the_confirmed_admission(starter, possible_timeline):
    result = assess_patient(possible_timeline, AS_OF, starter).to_json()
    without = assess_patient(build_timeline(build_regular_care(10.5)), AS_OF, starter).to_json()
    confirmed = assess_patient(
        build_timeline(build_regular_care(10.5), build_dka_stay(100, nights=0)), AS_OF, starter
    ).to_json()
    assert result["timeline"]["possible_dka"] == [{"date": format_days_ago(100), "sources": ["Condition/possible100"]}]
    assert result["dka"]["risk"] == without["dka"]["risk"]
    assert result["dka"]["risk_upper"] == confirmed["dka"]["risk"] > result["dka"]["risk"]
    assert (without["timeline"]["possible_dka"], without["dka"]["risk_upper"]) == ([], None)


@pytest.mark.parametrize("has_model", [True, False])
def test_possible_dka_is_never_reported_as_no_dka(starter, possible_timeline, has_model):
    assessment = assess_patient(possible_timeline, AS_OF, starter if has_model else None)
    output = render_outputs(assessment).lower()
    assert "no dka admission" not in output
    assert "no earlier dka" not in output
    assert "earlier dka: none" not in output
    assert "possible dka on 24 sep 2026" in build_dka_card(assessment).summary.lower()
    assert assessment.published.dka_tier.tier is None
    assert assessment.published.poor_control_probability is None


def test_card_audit_record_and_risk_assessment_hold_both_risks(starter, possible_timeline):
    assessment = assess_patient(possible_timeline, AS_OF, starter)
    risks = [assessment.dka.risk, assessment.dka.risk_upper]
    assert all(format_risk(risk) in build_dka_card(assessment).summary for risk in risks)
    record = build_audit_record(assessment, at=NOW, ehr="ehr", service="dka", user="user", level="info")
    assert record.result["dka"]["risk_upper"] == risks[1]
    resource = json.loads(build_risk_assessment(assessment, "https://ehr.example", "Practitioner/1", NOW))
    assert [float(item["probabilityDecimal"]) for item in resource["prediction"]] == [round(100 * r, 2) for r in risks]
    assert {"reference": "Condition/possible100"} in resource["basis"]
    without = assess_patient(build_timeline(build_regular_care(10.5)), AS_OF, starter)
    assert build_identifier(assessment, "ehr") != build_identifier(without, "ehr")
    assert build_dka_card(assessment).topic != build_dka_card(without).topic


def test_upper_risk_alone_raises_a_warning(starter, changed_pack, possible_timeline):
    dka_risk = assess_patient(possible_timeline, AS_OF, starter).dka
    for threshold, expected_level in ((dka_risk.risk_upper, "warning"), (dka_risk.risk_upper + 0.01, "info")):
        assessment = assess_patient(
            possible_timeline, AS_OF, changed_pack({"alert_threshold": threshold}, trained_on="site")
        )
        assert (assessment.level, assessment.dka.above_threshold) == (expected_level, False)


def test_window_with_possible_dka_is_unlabelled_and_censored():
    rows = build_rows(InMemoryCohort([build_timeline(build_regular_care(quarters=12), build_possible_dka(200))]), AS_OF)
    days_back = [(AS_OF - as_of).days for as_of in rows.as_of.tolist()]
    assert [days for days, labelled in zip(days_back, rows.labelled, strict=True) if not labelled] == [360, 270, 90]
    assert (rows.follow_up_days[days_back.index(450)], rows.event.any()) == (250, False)
    assert rows.take_labelled().uncertain_patient_count == 1


def test_confirmed_admission_labels_a_window_that_also_holds_possible_dka():
    rows = build_rows(
        InMemoryCohort([build_timeline(build_regular_care(quarters=12), build_possible_dka(260), build_dka_stay(200))]),
        AS_OF,
    )
    assert (rows.label & rows.labelled).sum() == 2
    assert rows.uncertain_patient_count == 0


def test_hba1c_trend_does_not_skip_a_result_from_a_dka_stay(starter):
    timeline = build_timeline(
        build_visit(20), build_hba1c(200, 13.8), build_dka_stay(100), build_hba1c(99, 16.4), build_hba1c(20, 14.1)
    )
    value = get_driver(assess_patient(timeline, AS_OF, starter), "hba1c").value
    assert value == (
        "14.1% on 13 Dec and 13.8% on 16 Jun 2026; not counting 16.4% on 25 Sep, taken during a DKA admission"
    )


def test_hba1c_trend_is_not_stated_against_an_open_bound(starter):
    bounded = build_hba1c(100, None, valueQuantity=fhir_builders.build_quantity(14, "%") | {"comparator": ">"})
    assessment = assess_patient(build_timeline(build_visit(20), bounded, build_hba1c(20, 14.6)), AS_OF, starter)
    assert get_driver(assessment, "hba1c").value == "14.6% on 13 Dec and >14.0% on 24 Sep"


def test_dka_at_onset_is_stated(starter):
    assessment = assess_patient(build_timeline(build_regular_care(), build_dka_stay(1500)), AS_OF, starter)
    assert get_driver(assessment, "dka").phrase == "DKA at onset, none recorded since"
    assert "no earlier DKA" not in render_outputs(assessment)


@pytest.mark.parametrize(
    ("resources", "onset", "expected"),
    [
        ([CURRENT_DKA_STAY], 1, "Admitted with DKA at onset on 1 Jan"),
        (
            [build_regular_care(), build_dka_stay(400), CURRENT_DKA_STAY],
            1500,
            "Admitted with DKA on 1 Jan, after 1 earlier DKA admission",
        ),
        (
            [
                build_regular_care(),
                fhir_builders.build_encounter("stay", format_days_ago(1), format_days_ago(-2), "IMP"),
            ],
            1500,
            "No DKA recorded before this stay",
        ),
    ],
)
def test_current_stay_is_stated(starter, resources, onset, expected):
    assessment = assess_patient(build_timeline(*resources, onset=onset), AS_OF, starter)
    assert build_dka_card(assessment).summary.startswith(f"In hospital now. {expected}")
    assert "No DKA admission" not in render_outputs(assessment)


def test_unseen_history_is_stated(starter):
    timeline = fhir_builders.build_timeline(
        [
            fhir_builders.build_patient(),
            fhir_builders.build_t1d_condition(onset=None, recorded=format_days_ago(660)),
            *build_regular_care(),
        ]
    )
    assert get_driver(assess_patient(timeline, AS_OF, starter), "dka").phrase.endswith("2025, earlier history not seen")


def test_future_dated_fact_does_not_change_the_periods():
    snapshot = build_timeline(
        build_regular_care(), fhir_builders.build_condition("asthma", "J45.909", recorded=format_days_ago(40))
    ).get_snapshot(AS_OF)
    future_date = AS_OF.replace(month=7)
    events = [
        CodedEvent(future_date, AS_OF, "Condition/future", "diagnosis", "system|code"),
        CodedEvent(future_date, AS_OF, "Observation/future", "result", "system|code", 1.0),
    ]
    measurements = {**snapshot.measurements, "bmi": [Measurement(future_date, AS_OF, "Observation/bmi", "bmi", 20)]}
    changed = replace(snapshot, coded_events=[*snapshot.coded_events, *events], measurements=measurements)
    assert any(token.startswith("diagnosis|") for token in build_periods(snapshot)[-1])
    assert build_periods(changed) == build_periods(snapshot)


def test_path_named_starter_is_a_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModelError, match="not a model pack"):
        load_site_config(Settings(), Path("starter"))
    assert load_site_config(Settings(), "starter").pack.simulated
