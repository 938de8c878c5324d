"""The trees, their SHAP values and the tiers, on plain matrices."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
import shap
import xgboost
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

from models.inference import shapley
from models.inference.trees import TreeEnsemble
from models.training.boosting import BoostingOffset, fit_boosted_trees
from models.training.calibration import compute_alert_threshold, fit_recalibration
from models.training.clustering import fit_tiers


def simulate_table(seed, size=4000, columns=12):
    """Only the first three columns matter, and the last two of those only together."""
    rng = np.random.default_rng(seed)
    matrix = rng.normal(size=(size, columns)).round(1).astype(np.float32)
    matrix[:, 1] = matrix[:, 1] > 0
    log_odds = -3 + matrix[:, 0] + 2 * matrix[:, 1] * (matrix[:, 2] > 0.5)
    return matrix, rng.random(size) < expit(log_odds), log_odds


@pytest.mark.parametrize("depth", [1, 2, 4])
def test_shap_values_match_xgboost_and_shap(depth):
    matrix, label, _ = simulate_table(0, size=1500, columns=4)
    parameters = {"objective": "binary:logistic", "max_depth": depth, "nthread": 1}
    booster = xgboost.train(parameters, xgboost.DMatrix(matrix, label), 25)
    trees = TreeEnsemble(bytes(booster.save_raw("json")), [0] * 4)
    actual, data = trees.explain(matrix), xgboost.DMatrix(matrix)
    assert actual == pytest.approx(booster.predict(data, pred_contribs=True)[:, :-1], abs=1e-5)
    assert actual == pytest.approx(shap.TreeExplainer(booster).shap_values(matrix), abs=1e-5)
    assert trees.baseline + actual.sum(axis=1) == pytest.approx(booster.predict(data, output_margin=True), abs=1e-5)


def test_starter_shap_values_match_shap(starter, rows):
    model, matrix = starter.model, rows.current[::10]
    booster = xgboost.Booster(model_file=bytearray(model.trees.booster_json))
    expected = shap.TreeExplainer(booster)(model.trees.to_booster_order(model.trees.impute_missing(matrix)))
    model = replace(model, linear=None)
    risk, actual = model.explain(matrix)
    np.testing.assert_allclose(
        model.trees.to_booster_order(actual), model.calibration.slope * expected.values, atol=1e-5
    )
    np.testing.assert_allclose(
        risk, expit(model.calibration(expected.base_values + expected.values.sum(axis=1))), rtol=1e-4
    )


def test_shapley_weights_match_mean_over_permutations():
    coalition_values, gains = np.random.default_rng(0).normal(size=16), np.zeros(4)
    for order in permutations(range(4)):
        joined = 0
        for player in order:
            gains[player] += coalition_values[joined | 1 << player] - coalition_values[joined]
            joined |= 1 << player
    assert coalition_values @ shapley.build_shapley_weights(4) == pytest.approx(gains / 24)


def build_offset(label, log_odds=None):
    centre = logit(label.mean())
    log_odds = np.full(len(label), centre) if log_odds is None else log_odds
    return BoostingOffset(log_odds, log_odds, np.arange(len(label)) % 3, centre)


@pytest.fixture(scope="module")
def trees():
    matrix, label, _ = simulate_table(1)
    return fit_boosted_trees(matrix, label, build_offset(label), seed=0, likely=[0], directions=[1] + [0] * 11)[0]


def test_boosting_selects_informative_columns(trees):
    matrix, label, truth = simulate_table(2, size=20_000)
    assert trees.used_columns == [0, 1, 2]
    assert roc_auc_score(label, trees.explain(matrix).sum(axis=1)) > roc_auc_score(label, truth) - 0.025


def test_no_trees_are_added_to_an_offset_that_is_already_true():
    matrix, label, truth = simulate_table(1)
    trees, weight = fit_boosted_trees(matrix, label, build_offset(label, truth), seed=0)
    assert (trees.used_columns, weight) == ([], 1)


def test_missing_value_scores_as_median_and_infinity_as_large_value(trees):
    row = np.ones((1, 12))
    score = {
        value: trees.explain(row * [value, *[1] * 11]).sum()
        for value in (np.nan, trees.imputation_values[0], np.inf, 50)
    }
    assert score[np.nan] == score[trees.imputation_values[0]] < score[np.inf] == score[50]


def test_tier_rates_ascend_and_rule_text_matches_conditions(trees):
    matrix, label, _ = simulate_table(3)
    names = ["dose", "switch", *"abcdefghij"]
    tiers, linkage = fit_tiers(
        matrix,
        trees.explain(matrix),
        label,
        names,
        patient_index=np.arange(len(label)),
        risk=np.full(len(label), label.mean()),
        seed=0,
    )
    tier = tiers.assign_tiers(matrix)
    rates = [label[tier == index].mean() for index in range(3)]
    assert list(tiers.rates.values()) == pytest.approx(rates)
    assert rates == sorted(rates)
    for condition in (condition for rule in tiers.leaves for condition in rule.conditions):
        cut = f" {'>' if condition.above else '≤'} {condition.cut:.4g}"
        categorise_flags = ": yes" if condition.above else ": no"
        assert condition.text == names[condition.column] + (categorise_flags if condition.column == 1 else cut)
    assert linkage.shape == (2499, 4)


def test_uninformative_model_has_baseline_score_and_one_tier():
    matrix, label, _ = simulate_table(4, size=600)
    trees, _ = fit_boosted_trees(matrix[:, 3:], label, build_offset(label), seed=0, likely=[])
    shap_values = trees.explain(matrix[:, 3:])
    assert (trees.used_columns, trees.baseline) == ([], 0)
    tiers, _ = fit_tiers(
        matrix[:, 3:],
        shap_values,
        label,
        list("abcdefghi"),
        patient_index=np.arange(600),
        risk=np.full(len(label), label.mean()),
        seed=0,
    )
    assert tiers.describe_rules() == {"medium": ["Everyone"]}


def test_recalibration_corrects_distortion_with_positive_slope():
    _, label, truth = simulate_table(5, size=40_000)
    calibration = fit_recalibration(2 * truth + 1, label)
    assert (calibration.slope, calibration.intercept) == pytest.approx((0.5, -0.5), abs=0.06)
    assert fit_recalibration(-truth, label).slope > 0


def test_alert_threshold_respects_share_with_ties():
    smooth, stepped = np.linspace(0, 1, 1000), np.repeat([0.01, 0.1, 0.3], [700, 280, 20])
    assert [(risk >= compute_alert_threshold(risk, 0.05)).sum() for risk in (smooth, stepped)] == [50, 20]
