import json
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from scipy.special import expit

from models import formatting
from models.assessment import details
from models.assessment.assess import assess_patient, assess_timelines
from models.assessment.data_quality import list_missing_inputs
from models.assessment.drivers import Driver
from models.errors import ModelError
from models.features.catalogue import CONCEPTS, FEATURES, LOCAL_SLOTS, compute_current_features
from models.features.model_inputs import filter_model_inputs
from models.inference.calibration import LogisticRecalibration
from models.inference.model import AGE_MARGIN_YEARS
from tests import fhir_builders
from tests.models.patient_builders import (
    AS_OF,
    build_dka_stay,
    build_hba1c,
    build_high_risk_timeline,
    build_regular_care,
    build_timeline,
    build_visit,
    format_days_ago,
)


@pytest.mark.parametrize(
    ("timeline", "status", "reason"),
    [
        (build_timeline(build_regular_care(), age=21), "assessed", None),
        (build_timeline(build_regular_care(), age=22), "not_eligible", "22 or older"),
        (build_timeline(build_regular_care(), deceasedDateTime=format_days_ago(3)), "not_eligible", "died"),
        (
            fhir_builders.build_timeline([fhir_builders.build_patient(), build_hba1c(30, 5.2)]),
            "not_eligible",
            "diabetes",
        ),
        (build_timeline(build_regular_care(), build_dka_stay(1, nights=3)), "in_hospital", "since 1 Jan"),
        (build_timeline(build_regular_care(), build_dka_stay(3, nights=3)), "assessed", None),
        (build_timeline(build_regular_care(), age=None), "insufficient_data", "birth date"),
        (build_timeline(build_regular_care(), age=-1), "insufficient_data", "birth date"),
        (build_timeline(build_visit(30)), "insufficient_data", "HbA1c"),
        (
            build_timeline(
                build_regular_care(),
                fhir_builders.build_condition("d", "E10.10", recorded=format_days_ago(50), encounter_id="absent"),
            ),
            "insufficient_data",
            "DKA history is unknown",
        ),
        (build_timeline(build_hba1c(1400, 9)), "assessed", None),
    ],
)
def test_assessment_status(starter, timeline, status, reason):
    result = assess_patient(timeline, AS_OF, starter).to_json()
    assert result["status"] == status
    assert reason in result["reason"] if reason else result["reason"] is None
    assert ("dka" in result, "published" in result) == (status == "assessed",) * 2
    assert "hba1c" in result["timeline"]


def test_high_risk_assessment_json(starter):
    result = json.loads(
        json.dumps(assess_patient(build_high_risk_timeline(), AS_OF, starter).to_json(), allow_nan=False)
    )
    assert (result["patient"], result["as_of"]) == ("p1", "2027-01-02")
    assert result["model"] == {"id": starter.id, "trained_on": "simulated"}
    assert (result["published"]["dka_tier"], result["published"]["poor_control_probability"]) == (None, None)
    assert result["timeline"]["hba1c"][-1] == {
        "date": format_days_ago(30),
        "percent": 12.5,
        "source": "Observation/a30-12.5",
    }
    assert [episode["date"] for episode in result["timeline"]["dka_episodes"]] == [
        format_days_ago(300),
        format_days_ago(150),
        format_days_ago(41),
    ]
    risk = result["dka"]
    assert (risk["horizon_days"], risk["tier"]) == (180, "high")
    assert min(risk["risk"], risk["lstm_risk"]) > 3 * risk["clinic_average"]
    assert (risk["drivers"][0]["label"], risk["drivers"][0]["value"]) == (
        "Earlier DKA",
        "3 admissions, most recently on 22 Nov",
    )
    assert "Encounter/s41" in risk["drivers"][0]["sources"]


def test_no_pack_gives_no_risk():
    result = assess_patient(build_timeline(build_regular_care()), AS_OF, None)
    assert (result.status, result.dka, result.model, result.level) == ("assessed", None, None, "info")
    assert result.published.poor_control_probability


def test_drivers_sum_to_risk_and_batch_matches_single_call(starter, timelines):
    assessed = [
        pair for pair in zip(timelines, assess_timelines(timelines, AS_OF, starter), strict=True) if pair[1].dka
    ]
    assert len(assessed) > 200
    for timeline, batched in assessed:
        risk, single = batched.dka, assess_patient(timeline, AS_OF, starter).dka
        shap = [driver.shap for driver in risk.drivers]
        assert expit(risk.baseline_log_odds + sum(shap)) == pytest.approx(risk.risk, rel=1e-9)
        assert shap == sorted(shap, key=abs, reverse=True)
        assert (single.risk, single.tier) == (risk.risk, risk.tier)
        assert single.lstm_risk == pytest.approx(risk.lstm_risk, rel=1e-5)


def test_only_site_pack_raises_warning(starter, changed_pack):
    site_pack = changed_pack(trained_on="site")
    assert assess_patient(build_high_risk_timeline(), AS_OF, starter).dka.above_threshold
    levels = [
        assess_patient(timeline, AS_OF, pack).level
        for timeline in (build_high_risk_timeline(), build_timeline(build_regular_care(7)))
        for pack in (site_pack, starter)
    ]
    assert levels == ["warning", "info", "info", "info"]


@pytest.mark.parametrize(
    ("age", "scored"), [(7 - AGE_MARGIN_YEARS, False), (8, True), (15, True), (16 + AGE_MARGIN_YEARS, False)]
)
def test_age_outside_pack_range_gets_no_risk(changed_pack, age, scored):
    result = assess_patient(
        build_high_risk_timeline(age=age), AS_OF, changed_pack({"ages": (8, 15)}, trained_on="site")
    )
    assert (result.status, result.dka is not None) == ("assessed", scored)
    if not scored:
        assert (result.level, "8 to 15" in result.reason) == ("info", True)


def test_unserved_lstm_gives_no_risk(changed_pack):
    pack = changed_pack(lstm_served=False)
    result = assess_patient(build_high_risk_timeline(), AS_OF, pack)
    assert (result.dka.lstm_risk, result.dka.models_disagree) == (None, False)
    with pytest.raises(ModelError):
        details.compute_lstm_curve(result, pack)


def test_model_disagreement_is_flagged(starter, changed_pack):
    calibration = starter.model.lstm_calibration
    lower = changed_pack({"lstm_calibration": LogisticRecalibration(calibration.slope, calibration.intercept - 3)})
    assert [
        assess_patient(build_high_risk_timeline(), AS_OF, pack).dka.models_disagree for pack in (starter, lower)
    ] == [False, True]


def test_sparse_and_stale_data_is_scored_and_flagged(starter):
    result = assess_patient(build_timeline(build_visit(600), build_hba1c(600, 9)), AS_OF, starter)
    assert result.dka
    assert "insurance" in result.missing
    assert {"no HbA1c for 20 months", "no clinic visit for 20 months", "only one HbA1c on record"} < set(result.flags)
    assert assess_patient(build_timeline(build_regular_care()), AS_OF, starter).flags == ()


def test_only_hba1c_from_dka_stay_is_flagged(starter):
    result = assess_patient(build_timeline(build_visit(60), build_dka_stay(20), build_hba1c(20, 14)), AS_OF, starter)
    assert any("during a DKA admission" in flag for flag in result.flags)
    assert not next(driver for driver in result.dka.drivers if driver.concept == "hba1c").found


@pytest.mark.parametrize(("onset", "missing"), [(200, []), (900, ["HbA1c at 12 months"])])
def test_early_hba1c_is_missing_only_when_due(starter, onset, missing):
    result = assess_patient(
        build_timeline(build_hba1c(10, 8), fhir_builders.build_coverage("c", "2"), onset=onset), AS_OF, starter
    )
    features = [feature for feature in FEATURES if feature.name == "hba1c_12m"]
    driver = Driver("early_hba1c", 0.1, False, result.snapshot, features, result.snapshot)
    assert list_missing_inputs(replace(result.dka, drivers=(driver,))) == missing


def test_every_concept_has_driver_text(timelines):
    described = set()
    for snapshot in (filter_model_inputs(timeline.get_snapshot(AS_OF), None) for timeline in timelines):
        values = compute_current_features(snapshot)
        for concept in CONCEPTS:
            features = [feature for feature in FEATURES if feature.concept == concept]
            if any(feature.name in values for feature in features):
                driver = Driver(concept, 0.0, True, snapshot, features, snapshot)
                assert not {"None", "nan", "found"} & {*driver.value.split(), *driver.phrase.split()}, driver
                assert all("/" in source for source in driver.sources)
                described.add(concept)
    assert set(CONCEPTS) - described <= {"income", "area_income", *LOCAL_SLOTS}


@settings(max_examples=50)
@given(st.floats(3, 25), st.floats(3, 25), st.sampled_from([None, 200, 800, 1400]))
def test_risk_and_tier_are_monotone_in_hba1c(starter, first, second, admitted):
    timeline = build_timeline(build_regular_care(), build_dka_stay(admitted) if admitted else [])
    low, high = (
        assess_patient(timeline, AS_OF, starter, supplied={"hba1c": percent}).dka for percent in sorted((first, second))
    )
    assert low.risk <= high.risk * (1 + 1e-9)
    assert low.tier_rate <= high.tier_rate


def test_supplied_answer_matches_record_without_changing_timeline(starter):
    timeline = build_timeline(build_regular_care())
    before = assess_patient(timeline, AS_OF, starter).to_json()
    what_if = assess_patient(timeline, AS_OF, starter, supplied={"hba1c": "11.5", "insurance": "public"})
    recorded = assess_patient(
        build_timeline(
            build_regular_care(), build_hba1c(0, 11.5), fhir_builders.build_coverage("c", "2", format_days_ago(0))
        ),
        AS_OF,
        starter,
    )
    assert (what_if.dka.risk, what_if.dka.lstm_risk) == (recorded.dka.risk, recorded.dka.lstm_risk)
    assert "HbA1c 11.5% (supplied), up from 8.0%" in " ".join(driver.phrase for driver in what_if.dka.drivers)
    assert "insurance" not in (*what_if.missing, *details.list_unanswered_questions(what_if))
    assert assess_patient(timeline, AS_OF, starter).to_json() == before


@pytest.mark.parametrize(
    "supplied", [{"hba1c": 58}, {"hba1c": "nan"}, {"hba1c": "high"}, {"insurance": "gold"}, {"shoe_size": 4}]
)
def test_invalid_supplied_answer_is_rejected(starter, supplied):
    with pytest.raises(ModelError, match=r"must be|expected an answer"):
        assess_patient(build_timeline(build_regular_care()), AS_OF, starter, supplied=supplied)


def test_past_quarters_match_assessments_on_those_dates(starter):
    past = details.assess_past_quarters(build_high_risk_timeline(), AS_OF, starter, quarters=4)
    assert [item.as_of for item in past] == [AS_OF - timedelta(90 * quarter) for quarter in (4, 3, 2, 1, 0)]
    assert [item.dka.risk for item in past] == pytest.approx(
        [assess_patient(build_high_risk_timeline(), e.as_of, starter).dka.risk for e in past]
    )
    assert past[0].dka.risk < past[-1].dka.risk / 2


def test_lstm_curve_and_shapley_values_match_risk(starter):
    result = assess_patient(build_high_risk_timeline(), AS_OF, starter)
    days, curve = zip(*details.compute_lstm_curve(result, starter), strict=True)
    assert (days, curve[0], list(curve)) == (tuple(range(366)), 0, sorted(set(curve)))
    assert curve[180] == pytest.approx(result.dka.lstm_risk)
    baseline, groups = details.explain_lstm_risk(result, starter)
    assert expit(baseline + sum(group.shap for group in groups)) == pytest.approx(result.dka.lstm_risk, rel=1e-4)
    assert (len(groups), groups[0].label) == (8, "Earlier DKA")


def test_tier_is_inconsistent_beyond_adjacent_rate(starter):
    tiers = starter.model.tiers
    low, medium, high = (tiers.rates[name] for name in ("low", "medium", "high"))
    abnormal = [("low", medium), ("medium", low), ("medium", high), ("high", medium)]
    normal = [("low", 0), ("medium", medium), ("high", 1)]
    assert [tiers.is_inconsistent(*case) for case in abnormal + normal] == [True] * 4 + [False] * 3


@pytest.mark.parametrize(("risk", "text"), [(0.0099, "<1%"), (0.214, "21%"), (0.995, ">99%")])
def test_risk_is_never_formatted_as_certain(risk, text):
    assert formatting.format_risk(risk) == text


def test_latest_hba1c_text_shows_bounds_and_same_day_results():
    bound = build_hba1c(61, 14, valueQuantity={"value": 14, "unit": "%", "comparator": ">"})
    text = formatting.describe_latest_hba1c(build_timeline(bound, build_hba1c(61, 13.1)).get_snapshot(AS_OF))
    assert (">14.0%" in text, "13.1%" in text, text.endswith("on 2 Nov")) == (True, True, True)


def test_outlier_results_have_bounded_effect(starter):
    codes = [name.split("|") for name in starter.model.lstm.encoder.period_names if name.startswith("result|")]
    outliers = [
        fhir_builders.build_observation(
            f"w{n}", format_days_ago(5), None, (-1) ** n * 1e14, unit, code=fhir_builders.build_concept(system, code)
        )
        for n, (_, system, code, unit) in enumerate(codes[:5])
    ]
    baseline, abnormal = (
        assess_patient(build_timeline(build_regular_care(), extra), AS_OF, starter).dka for extra in ([], outliers)
    )
    assert abnormal.risk == baseline.risk
    assert baseline.lstm_risk != abnormal.lstm_risk == pytest.approx(baseline.lstm_risk, rel=0.5)
