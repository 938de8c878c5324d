"""The vectorised metrics match scikit-learn's, for the sample and its resamples."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, brier_score_loss, roc_auc_score

from models.validation import metrics
from models.validation.resampling import Estimate, Resamples, compute_estimate


def simulate_sample(seed, decimals=8):
    rng = np.random.default_rng(seed)
    patient_index = rng.integers(300, size=2000)
    log_odds = rng.normal(-3, 1.2, 300)[patient_index] + rng.normal(0, 0.5, 2000)
    return patient_index, expit(1.3 * log_odds + 0.5).round(decimals), rng.random(2000) < expit(log_odds)


def fit_reference_slope(label, risk, sample_weight):
    model = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-9)
    return model.fit(metrics.compute_log_odds(risk)[:, None], label, sample_weight).coef_[0, 0]


@pytest.mark.parametrize("decimals", [8, 2, 1], ids=["distinct", "tied", "mostly zero"])
def test_metrics_match_scikit_learn(decimals):
    patient_index, risk, label = simulate_sample(decimals, decimals)
    resamples = Resamples(patient_index, seed=0, draws=3)
    ranked = metrics.RankedList(risk, label, resamples)
    for draw in range(4):
        weight = resamples.weights[np.unique(patient_index, return_inverse=True)[1], draw]
        for actual, reference_metric, tolerance in [
            (ranked.compute_auroc(), roc_auc_score, 1e-12),
            (ranked.compute_auprc(), average_precision_score, 1e-12),
            (metrics.compute_brier(risk, label, resamples), brier_score_loss, 1e-12),
            (metrics.compute_calibration_slope(risk, label, resamples), fit_reference_slope, 2e-3),
        ]:
            assert actual[draw] == pytest.approx(reference_metric(label, risk, sample_weight=weight), abs=tolerance)


def test_precision_and_recall_at_k():
    risk = np.array([1.0, 0.9, 0.8, 0.5, 0.5, 0.4, 0.3, 0.2, 0.1, 0.0])
    label = np.array([1, 0, 1, 1, 0, 0, 0, 0, 0, 1], bool)
    precision, recall = metrics.RankedList(risk, label, Resamples(np.arange(10), 0)).compute_precision_recall(
        np.array([0.1, 0.2, 0.4, 1])
    )
    # The top four end inside a tie, which holds half an event per row.
    assert precision[:, 0] == pytest.approx([1, 0.5, 2.5 / 4, 0.4])
    assert recall[:, 0] == pytest.approx([0.25, 0.25, 2.5 / 4, 1])


def test_net_benefit_includes_risk_equal_to_threshold():
    risk, label = np.array([0.5, 0.2, 0.2, 0.1, 0.0]), np.array([1, 1, 0, 0, 1], bool)
    benefit = metrics.compute_net_benefit(risk, label, np.array([0.1, 0.2, 0.6]), Resamples(np.arange(5), 0))
    assert benefit[:, 0] == pytest.approx([(2 - 2 / 9) / 5, (2 - 1 / 4) / 5, 0])


def test_duplicated_rows_do_not_narrow_interval():
    patient_index, risk, label = simulate_sample(1)
    once = metrics.RankedList(risk, label, Resamples(patient_index, 0)).compute_auroc()
    repeated = metrics.RankedList(
        np.tile(risk, 9), np.tile(label, 9), Resamples(np.tile(patient_index, 9), 0)
    ).compute_auroc()
    assert compute_estimate(repeated) == compute_estimate(once)


def test_interval_coverage_is_near_95_percent():
    covered = 0
    for seed in range(200):
        rng = np.random.default_rng(seed)
        patient_index = np.repeat(np.arange(150), 6)
        label = rng.random(900) < rng.beta(0.5, 2, 150)[patient_index]
        ratio = compute_estimate(
            metrics.compute_observed_over_expected(np.full(900, 0.2), label, Resamples(patient_index, seed, draws=200))
        )
        covered += ratio.low <= 1 <= ratio.high
    assert 180 <= covered <= 197


@pytest.mark.parametrize("risk", [[0.1, 0.1, 0.1, 0.1], [0.1, 0.2, 0.8, 0.9]], ids=["constant", "separated"])
def test_undefined_calibration_slope_is_none(risk):
    slope = metrics.compute_calibration_slope(np.array(risk), np.array([0, 0, 1, 1], bool), Resamples(np.arange(4), 0))
    assert compute_estimate(slope) is None


def test_infinite_upper_limit_is_none():
    assert compute_estimate(np.array([4.0] + [2.0] * 50 + [np.inf] * 50)) == Estimate(4, 2, None)
