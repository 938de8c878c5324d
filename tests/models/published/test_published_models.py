"""The published rules, from small charts."""

from itertools import product

import pytest
from scipy.special import expit

from models.features.supplied import apply_supplied_answers
from models.published import apply_published_rules, profile_text
from models.published.measured import compute_measured_control
from models.published.predictors import QUESTIONS
from models.published.profile import build_glycaemic_profile
from tests import fhir_builders

ONSET = "2023-01-10"  # four years before the as-of date, and so under 63 months


def build_hba1c(event_date, percent, **fields):
    return fhir_builders.build_hba1c(f"a1c-{event_date}", event_date, percent, **fields)


def build_bounded_hba1c(event_date, comparator, percent):
    return build_hba1c(event_date, None, valueQuantity={"value": percent, "comparator": comparator, "unit": "%"})


def build_cholesterol(value):
    return fhir_builders.build_observation("cholesterol", "2026-06-01", "2093-3", value, "mg/dL")


def build_triglycerides(value):
    return fhir_builders.build_observation("triglycerides", "2026-06-01", "2571-8", value, "mg/dL")


def build_bmi(event_date, value):
    return fhir_builders.build_observation(
        f"bmi-{event_date}", event_date, "39156-5", value, "kg/m2", category_code="vital-signs"
    )


def build_snapshot(*resources, onset=ONSET, as_of="2027-01-02", **supplied):
    return apply_supplied_answers(
        fhir_builders.build_snapshot(fhir_builders.build_t1d_condition(onset=onset), *resources, as_of=as_of), supplied
    )


def build_transfer_snapshot(*resources, since):
    return fhir_builders.build_snapshot(fhir_builders.build_t1d_condition(onset=None, recorded=since), *resources)


def get_statement_texts(snapshot, **options):
    return {
        statement.key: statement.text
        for statement in profile_text.build_statements(build_glycaemic_profile(snapshot, **options))
    }


LATER_DKA = fhir_builders.build_dka_stay("stay", "2026-08-14", "2026-08-16")


@pytest.mark.parametrize(
    ("results", "as_of", "tier"),
    [
        ([], "2025-03-23", "low"),  # 803 days, just under 2.2 years
        ([], "2025-03-24", None),
        ([build_hba1c("2024-01-10", 9.1)], "2027-01-02", "medium"),
        ([build_hba1c("2024-01-10", 9.2)], "2027-01-02", "high"),
        ([build_hba1c("2024-02-24", 10)], "2027-01-02", "high"),  # 45 days from 12 months
        ([build_hba1c("2024-02-25", 10)], "2027-01-02", None),
        ([build_hba1c("2023-12-20", 10), build_hba1c("2024-01-15", 7)], "2027-01-02", "medium"),
        ([build_bounded_hba1c("2024-01-10", ">", 14)], "2027-01-02", "high"),
        ([build_bounded_hba1c("2024-01-10", ">", 8)], "2027-01-02", None),
        ([build_hba1c("2024-01-10", 10), *LATER_DKA], "2027-01-02", None),
        ([build_hba1c("2024-01-10", 10), *LATER_DKA], "2026-08-01", "high"),
        (
            [build_hba1c("2024-01-10", 10), *fhir_builders.build_dka_stay("onset", ONSET, "2023-01-12")],
            "2027-01-02",
            "high",
        ),
    ],
)
def test_dka_tier(results, as_of, tier):
    assert apply_published_rules(build_snapshot(*results, as_of=as_of)).to_json()["dka_tier"] == tier


def test_tier_requires_confirmed_onset():
    assert (
        apply_published_rules(build_transfer_snapshot(build_hba1c("2026-06-01", 8), since="2026-06-01")).dka_tier.tier
        is None
    )


def test_tier_text_states_outcome_without_horizon():
    text = apply_published_rules(build_snapshot(build_hba1c("2024-01-10", 9.8))).dka_tier.text
    assert "48% of such children were admitted with DKA at some time after diagnosis" in text
    assert "180" not in text


def test_equation_range_covers_unknown_predictors():
    lowest, highest = -5.57 + 0.58 * (-4.61 + 0.738), -5.57 + 3.12 + 2.73 + 2.43 + 0.58 * (2.93 + 0.738)
    assert apply_published_rules(build_snapshot()).poor_control_probability == pytest.approx(expit([lowest, highest]))


@pytest.mark.parametrize(("income", "weight"), [("low", 2.73), ("average", 2.73), ("high", 0)])
def test_equation_gives_point_estimate_for_known_predictors(income, weight):
    # A girl of 3,653 days with a BMI of 20 has a WHO z-score of 1.317.
    snapshot = build_snapshot(
        build_hba1c("2023-05-21", 7.5),
        build_bmi("2023-05-21", 20),
        build_cholesterol(199),
        onset="2023-05-21",
        income=income,
    )
    expected = expit(-5.57 + 3.12 + weight + 0.58 * (1.317 + 0.738))
    assert apply_published_rules(snapshot).poor_control_probability == pytest.approx((expected, expected), abs=0.003)


def test_equation_gives_no_result_after_dka():
    assert apply_published_rules(build_snapshot(*LATER_DKA)).to_json() == {
        "dka_tier": None,
        "poor_control_probability": None,
    }
    assert "15 of 15" in get_statement_texts(build_snapshot(*LATER_DKA))["equation"]


def test_mean_excludes_onset_result():
    measured = compute_measured_control(
        build_snapshot(build_hba1c(ONSET, 12.5), build_hba1c("2023-04-10", 6.8), build_hba1c("2026-11-02", 7.6))
    )
    assert (measured.mean, measured.result_count, measured.poor_control) == (7.2, 2, False)
    assert (
        profile_text.format_headline(measured)
        == "HbA1c 7.6% on 2 Nov 2026, above the 7.0% target; mean 7.2% over 2 results"
    )


def test_onset_result_alone_is_not_poor_control():
    measured = compute_measured_control(build_snapshot(build_hba1c(ONSET, 12.5), as_of="2023-01-20"))
    assert measured.poor_control is None
    assert "around diagnosis" in profile_text.format_headline(measured)


def test_mean_of_a_bound_is_a_bound():
    measured = compute_measured_control(
        build_snapshot(build_hba1c("2026-01-02", 10), build_bounded_hba1c("2026-11-02", ">", 14))
    )
    assert "HbA1c >14.0%" in profile_text.format_headline(measured)
    assert "mean >12.0%" in profile_text.format_headline(measured)


@pytest.mark.parametrize(
    ("onset", "at_onset", "lipid", "later", "supplied", "leaf", "risk_class"),
    [
        ("2020-01-10", 11, 200, [], {}, 6, "high"),
        (ONSET, 11, 230, [], {"home_setting": "rural"}, 10, "high"),
        (ONSET, 11, 230, [], {"home_setting": "urban"}, 9, "low"),
        (ONSET, 11, 150, LATER_DKA, {}, 4, "high"),
        (ONSET, 7.4, 150, [], {}, 8, "low"),
        (ONSET, 11, 150, [], {"income": "low"}, 14, "moderate"),
        (ONSET, 11, 150, [], {"income": "average"}, 13, "low"),
        ("2018-01-10", 11, 150, [], {"home_setting": "urban"}, 15, "high"),
        ("2018-01-10", 11, 150, [], {"home_setting": "rural"}, 16, "moderate"),
    ],
)
def test_tree_leaf_assignment(onset, at_onset, lipid, later, supplied, leaf, risk_class):
    tree = build_glycaemic_profile(
        build_snapshot(build_hba1c(onset, at_onset), build_cholesterol(lipid), *later, onset=onset, **supplied)
    ).tree
    assert ([group.number for group in tree.groups], tree.risk_class) == ([leaf], risk_class)


@pytest.mark.parametrize(
    ("education", "home", "income", "lipid", "later", "clusters"),
    [
        ("not_higher", "urban", "low", 150, [], [1]),
        ("not_higher", "rural", "average", 90, LATER_DKA, [1]),
        ("not_higher", "rural", "low", 90, [], [2]),
        ("not_higher", "urban", "average", 90, [], [3]),
        ("higher", "urban", "high", 160, [], [4]),
        ("higher", "rural", "high", 90, [], []),
        ("higher", "urban", "high", 90, LATER_DKA, []),
        ("not_higher", "urban", "high", 90, [], []),
    ],
)
def test_cluster_assignment(education, home, income, lipid, later, clusters):
    snapshot = build_snapshot(
        build_triglycerides(lipid), *later, maternal_education=education, home_setting=home, income=income
    )
    assert [group.number for group in build_glycaemic_profile(snapshot).cluster.groups] == clusters


def test_undetermined_leaf_names_deciding_predictor():
    snapshot = build_snapshot(build_hba1c(ONSET, 11), build_cholesterol(150))
    tree = build_glycaemic_profile(snapshot).tree
    assert (tree.risk_class, tree.settled_by) == (None, ("income",))
    assert get_statement_texts(snapshot)["tree"].startswith(
        "Not settled: could be low risk (3 of 18 such children had poor control) or moderate risk (8 of 13 such "
        "children had poor control). Knowing family income would settle it."
    )
    poorly_controlled = build_snapshot(build_hba1c(ONSET, 11), build_hba1c("2026-11-02", 9), build_cholesterol(150))
    assert "low risk (against the measured HbA1c)" in get_statement_texts(poorly_controlled)["tree"]


def test_unconfirmed_onset_is_only_a_lower_bound_of_duration():
    assert (
        build_glycaemic_profile(build_transfer_snapshot(build_cholesterol(230), since="2020-01-10")).tree.risk_class
        == "high"
    )
    recent = build_transfer_snapshot(build_cholesterol(230), since="2026-01-10")
    assert build_glycaemic_profile(recent).tree.open_predictors == ("duration", "home_setting")
    assert "seen only from 10 Jan 2026" in get_statement_texts(recent)["caution"]


@pytest.mark.parametrize(
    ("home", "results", "risk_class"),
    [
        ("urban", (6.8, 7.0), "low"),
        ("urban", (9.0, 7.0), None),
        ("urban", (6.0, 8.0), None),
        ("rural", (9.0, 7.0), "high"),
        ("rural", (6.8, 7.0), None),
    ],
)
def test_contradicted_class_is_withheld(home, results, risk_class):
    snapshot = build_snapshot(
        build_cholesterol(230), *map(build_hba1c, ("2026-03-01", "2026-11-02"), results), home_setting=home
    )
    tree = profile_text.serialize_profile(build_glycaemic_profile(snapshot))["tree"]
    assert (tree["class"], tree["withheld"], bool(tree["groups"])) == (risk_class, not risk_class, bool(risk_class))
    assert ("withheld" in get_statement_texts(snapshot)["tree"]) == (risk_class is None)


def test_supplied_income_overrides_diagnosis_code():
    poverty = fhir_builders.build_condition("poverty", "Z59.6", recorded="2025-01-01")
    assert build_glycaemic_profile(build_snapshot(poverty)).answers["income"] == "low"
    assert get_statement_texts(build_snapshot(poverty, income="high"))["supplied"] == "Family income: high."


def test_modifiable_factors():
    factors = profile_text.describe_modifiable_factors(
        build_glycaemic_profile(
            build_snapshot(build_cholesterol(212), build_triglycerides(149), build_bmi("2026-06-01", 30), *LATER_DKA)
        )
    )
    assert [factor.split()[0] for factor in factors] == ["cholesterol", "weight,", "further"]
    assert factors[0] == "cholesterol 212 mg/dL on 1 Jun 2026"


def test_no_profile_claims_certainty():
    answers = [[{}, *({name: value} for value in question.choices)] for name, question in QUESTIONS.items()]
    for results in (
        [],
        [build_hba1c(ONSET, 6.6), build_cholesterol(120), build_bmi(ONSET, 11)],
        [build_cholesterol(260), *LATER_DKA],
    ):
        snapshot = build_snapshot(*results)
        for first, second, third in product(*answers):
            text = " ".join(get_statement_texts(apply_supplied_answers(snapshot, first | second | third)).values())
            assert " 0%" not in text and "100%" not in text


@pytest.mark.parametrize(
    ("comparator", "percent", "against_target", "poor"),
    [
        (">", 6.5, "possibly on either side of", None),
        ("<", 8, "possibly on either side of", None),
        ("<", 7, "below", False),
        (">", 7, "above", None),
        (">", 14, "above", True),
    ],
)
def test_bounded_result_comparison(comparator, percent, against_target, poor):
    measured = compute_measured_control(build_snapshot(build_bounded_hba1c("2026-11-02", comparator, percent)))
    assert profile_text.format_headline(measured).endswith(f"2026, {against_target} the 7.0% target")
    assert measured.poor_control is poor
    assert measured.latest_is_poor is bool(poor)


def test_same_day_mean_is_labelled():
    snapshot = build_snapshot(
        fhir_builders.build_hba1c("meter", "2026-11-02", 6.4),
        fhir_builders.build_hba1c("laboratory", "2026-11-02", 8.0),
    )
    assert profile_text.format_headline(compute_measured_control(snapshot)).startswith(
        "HbA1c 7.2% on 2 Nov 2026 (mean of 2 that day),"
    )


def test_result_before_onset_is_labelled():
    assert "before diagnosis" in profile_text.format_headline(
        compute_measured_control(build_snapshot(build_hba1c("2020-01-11", 5.2)))
    )
