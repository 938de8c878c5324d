"""Validation reaches the right conclusion on data with a known truth."""

from datetime import date

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from models.validation import drift, ever_dka, reference, subgroups
from models.validation.acceptance import find_failures
from models.validation.baselines import cross_validate_baselines
from models.validation.groups import group_rows
from models.validation.main_effects import compute_main_effect
from models.validation.patient_description import STUDY_FEATURES
from models.validation.performance import measure_performance


def measure_split(rows, **risks):
    return measure_performance("", "", rows.assign(**risks), seed=0)


def test_each_model_is_tested_against_chance(make_row_table):
    rows = make_row_table()
    noise = np.random.default_rng(5).random(len(rows))
    assert list(find_failures({"unseen": measure_split(rows, lstm=noise)})) == ["lstm"]
    assert "no better than chance" in find_failures({"unseen": measure_split(rows, xgboost=noise)})["xgboost"]
    assert "xgboost" in find_failures({"unseen": measure_split(rows, xgboost=0.05)})


def test_temporal_failure_rejects_model(make_row_table):
    rows = make_row_table()
    result = find_failures({"unseen": measure_split(rows), "later": measure_split(rows, xgboost=1 - rows["xgboost"])})
    assert "in temporal validation" in result["xgboost"]


def test_calibration_metrics_detect_halved_risk(make_row_table):
    rows = make_row_table(3000)
    models = measure_split(rows, lstm=rows["xgboost"] / 2).models
    for result in (models["xgboost"].observed_over_expected, models["xgboost"].calibration_slope):
        assert result.low < 1 < result.high
    assert models["lstm"].observed_over_expected.low > 1.8
    assert models["lstm"].auroc_behind_served.value == 0
    top = models["xgboost"].get_precision_at(0.05)
    assert top.precision.value == pytest.approx(rows.nlargest(900, "xgboost")["label"].mean(), abs=1e-4)
    assert top.number_needed_to_contact.value == pytest.approx(1 / top.precision.value, abs=1e-2)


def test_audit_detects_underestimated_subgroup(make_row_table):
    rows = make_row_table(2000)
    rows.loc[rows["sex"] == "female", "xgboost"] /= 2
    girls, boys = subgroups.audit_subgroups(rows, group_rows(rows), 0.2, seed=0)["Sex"]
    assert girls.observed_over_expected.low > 1.6 > boys.observed_over_expected.high
    assert girls.recall.high < boys.recall.low


def test_audit_detects_incomplete_year_and_missed_first_admissions(make_row_table):
    rows = make_row_table(2000)
    rows.loc[(rows["as_of"].dt.year == 2021) & (rows["patient"] % 3 > 0), "label"] = False
    rows.loc[rows["earlier_dka"] == 0, "xgboost"] = rows["xgboost"].clip(upper=0.19)
    audit = subgroups.audit_subgroups(rows, group_rows(rows), 0.2, seed=0)
    assert [year.name for year in audit["Year"] if year.observed_over_expected.high < 0.6] == ["2021"]
    assert {group.name: group.recall.value > 0 for group in audit["Earlier DKA"]} == {"Yes": True, "No": False}


def test_baselines_are_independent_of_own_fold_labels(make_row_table):
    rows = make_row_table()
    fold = rows["patient"].to_numpy() % 5
    before = cross_validate_baselines(rows, fold)
    after = cross_validate_baselines(rows.assign(label=rows["label"] ^ (fold == 0)), fold)
    for name in ("hba1c_alone", "logistic"):
        assert np.array_equal(before[name][fold == 0], after[name][fold == 0])
        assert not np.allclose(before[name][fold == 1], after[name][fold == 1])


@pytest.mark.parametrize(
    ("shape", "steep"),
    [(lambda x: np.clip(x, 8, 10), (8, 10)), (lambda x: -1.0 * (x > 7), (6.5, 7.5)), (lambda x: x, None)],
    ids=["ramp", "step down", "steady"],
)
def test_steep_range_is_located(shape, steep):
    values = np.linspace(5, 14, 2000)
    result = compute_main_effect("HbA1c", values, shape(values), np.arange(2000)).steep
    assert result == (steep and pytest.approx(steep, abs=0.45))


def test_drift_detects_shift_and_missing_input():
    rng, patient_index = np.random.default_rng(0), np.arange(2000)
    trained = drift.compute_distribution(rng.normal(8, 1, 2000), patient_index)
    same, higher, lost = (
        drift.measure_shift("", trained, 2000, rng.normal(mean, 1, 2000), patient_index) for mean in (8, 9, np.nan)
    )
    assert [shift.size for shift in (same, higher, lost)] == ["small", "large", "large"]
    assert lost.missing == (0, 1)
    assert higher.mean == pytest.approx((8, 9), abs=0.1)


def test_small_sample_does_not_drift_by_chance():
    rng = np.random.default_rng(0)
    trained = drift.compute_distribution(rng.normal(8, 1, 300), np.arange(300))
    shifts = [drift.measure_shift("", trained, 300, rng.normal(8, 1, 50), np.arange(50)) for _ in range(100)]
    assert sum(shift.stability_index > drift.MODERATE_SHIFT for shift in shifts) > 20
    assert sum(shift.size != "small" for shift in shifts) <= 3


def test_fingerprint_matches_only_same_cohort(make_row_table):
    rows, end = make_row_table(), date(2021, 12, 31)
    fingerprints = [reference.build_fingerprint(rows, end)]
    newcomers = make_row_table(seed=1).assign(
        patient=lambda new: new["patient"] + 600, as_of=pd.Timestamp("2023-01-01")
    )
    assert reference.find_training_end(fingerprints, pd.concat([rows[rows["patient"] < 300], newcomers])) == end
    assert not any(reference.find_training_end(fingerprints, make_row_table(seed=seed)) for seed in range(1, 20))


def test_replication_auroc_rises_with_predictive_hba1c():
    rng = np.random.default_rng(0)
    patients = pd.DataFrame(rng.normal(8.5, 1.5, (500, len(STUDY_FEATURES))), columns=STUDY_FEATURES)
    patients["duration"] = rng.uniform(0, 8, 500)
    label = rng.random(500) < expit(-2 + 1.5 * (patients["hba1c_12m"].to_numpy() - 8.5))
    study = ever_dka.replicate_study(patients, label, seed=0)
    aurocs = {step.month: step.auroc[0] for step in study.steps}
    assert aurocs[9] < 0.6 < 0.8 < aurocs[12]
    assert study.published_tiers[2].ever_admitted > 0.5 > study.published_tiers[1].ever_admitted
    assert ever_dka.replicate_study(patients[:60], label[:60], seed=0) is None


def test_baselines_impute_missing_hba1c(make_row_table):
    rows = make_row_table()
    rows.loc[:3, "hba1c"] = np.nan
    risk = cross_validate_baselines(rows, rows["patient"].to_numpy() % 5)["hba1c_alone"]
    assert risk[:4] == pytest.approx(np.median(risk), rel=0.15)


def test_small_effect_has_no_steep_range():
    values = np.linspace(5, 14, 2000)
    assert compute_main_effect("HbA1c", values, 0.05 * (values > 7), np.arange(2000)).steep is None
