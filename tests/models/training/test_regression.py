"""The regression, its prior and its intervals, on the features of a simulated clinic."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from scipy.special import expit, logit

from models.assessment.assess import assess_patient
from models.features.catalogue import FEATURE_COLUMNS, FEATURES
from models.inference.linear import FeatureRamp, LinearModel, RegressionTerm
from models.published.risk_factors import RISK_FACTORS
from models.training.fitting import fit_served_model
from models.training.prior import TERM_NAMES, build_design, build_literature_prior
from models.training.regression import compute_prior_share, fit_posterior
from tests.models.patient_builders import AS_OF, build_regular_care, build_timeline

PRIOR = build_literature_prior()


def get_coefficient(distribution, name):
    return distribution.mean[1 + TERM_NAMES.index(name)]


def fit_on_rows(rows):
    return fit_served_model(rows, PRIOR, seed=0)[0]


def test_prior_is_centred_on_published_coefficients():
    published = {factor.name: factor.coefficient for factor in RISK_FACTORS}
    assert get_coefficient(PRIOR, "recent_dka") == published["recent_dka"]
    assert get_coefficient(PRIOR, "hba1c_9_10") == published["hba1c_from_13"]
    assert get_coefficient(PRIOR, "low_wear") == 0


def test_data_overrule_the_prior_gradually(rows):
    design, rng = build_design(rows.current), np.random.default_rng(0)
    label = rng.random(len(rows)) < np.where(rows.get_column("female") == 1, 0.03, 0.12)
    order = rng.permutation(len(rows))
    posteriors = [fit_posterior(PRIOR, design[order[:size]], label[order[:size]]) for size in (100, 1000, len(rows))]
    female = [get_coefficient(posterior, "female") for posterior in posteriors]
    shares = [compute_prior_share(PRIOR, posterior, np.cov(design.T)) for posterior in posteriors]
    assert female[0] > female[1] > female[2] == pytest.approx(logit(0.03) - logit(0.12), abs=0.45)
    assert 1 > shares[0] > shares[1] > shares[2] > 0


def test_risk_stays_monotone_against_contrary_outcomes(rows):
    label = np.random.default_rng(0).random(len(rows)) < expit(5 - rows.get_column("hba1c"))
    model = fit_on_rows(replace(rows, event=label, follow_up_days=np.full(len(rows), 100)))
    higher = rows.current.copy()
    higher[:, FEATURE_COLUMNS["hba1c"]] += 1
    assert (model.explain(higher)[0] >= model.explain(rows.current)[0] - 1e-12).all()


def test_shap_values_of_a_product_match_enumeration():
    term = RegressionTerm("product", (FeatureRamp("female"), FeatureRamp("pump")))
    model = LinearModel((term,), -3, (2.0,), ((0.5, 0.2),), ((1, 0), (0, 1)))
    columns = [FEATURE_COLUMNS["female"], FEATURE_COLUMNS["pump"]]
    for female, pump in product((0, 1), repeat=2):
        matrix = np.zeros((1, len(FEATURES)))
        matrix[0, columns] = female, pump
        gain_if_first, gain_if_second = 2 * (female - 0.5) * 0.2, 2 * (female - 0.5) * pump
        shap = model.explain(matrix)[0]
        assert shap[columns[0]] == pytest.approx((gain_if_first + gain_if_second) / 2)
        assert model.baseline + shap.sum() == pytest.approx(-3 + 2 * female * pump)


def test_local_feature_reaches_the_trees_and_shap_values_sum_over_both_parts(rows):
    rng, column, current = np.random.default_rng(0), FEATURE_COLUMNS["local_1"], rows.current.copy()
    current[:, column] = rng.random(len(rows)) < np.where(rows.label, 0.7, 0.2)
    model = fit_on_rows(replace(rows, current=current))
    risk, shap = model.explain(current)
    assert column in model.trees.used_columns
    assert model.baseline + shap.sum(axis=1) == pytest.approx(
        model.linear.predict_log_odds(current) + model.trees.baseline + model.trees.explain(current).sum(axis=1)
    )
    assert risk[rows.labelled].mean() == pytest.approx(model.clinic_average, rel=0.1)


def test_intervals_cover_the_true_risk_and_narrow_with_data(rows, clinic):
    test = rows.take(np.arange(0, len(rows), 7))
    children = [clinic.find_patient(patient_id) for patient_id in rows.patient_ids]
    hazard = [children[index].hazard(day) for index, day in zip(test.patient_index, test.as_of.tolist(), strict=True)]
    truth, widths = -np.expm1(-np.array(hazard) * 180 / 365.25), []
    for model in (fit_on_rows(rows.take(rows.patient_index < 80)), fit_on_rows(rows)):
        low, high = model.compute_risk_intervals(test.current, model.explain(test.current)[0]).T
        assert ((low < truth) & (truth < high)).mean() > 0.88
        widths.append(np.median(high / low))
    assert 12 > widths[0] > widths[1]


def test_children_who_leave_do_not_lower_the_admission_rate(rows, clinic):
    """Without censoring, the rows after a departure would count as free of DKA."""
    leavers = rows.take(rows.labelled & (rows.departure < np.datetime64(AS_OF)))
    children = [clinic.find_patient(patient_id) for patient_id in rows.patient_ids]
    days_in_care = [
        min(children[index].trajectory.last - day.toordinal(), 180)
        for index, day in zip(leavers.patient_index, leavers.as_of.tolist(), strict=True)
    ]
    assert len(days_in_care) > 100
    assert np.mean(days_in_care) > 175


@pytest.mark.parametrize(("ages", "is_scored"), [((2, 19), True), ((2, 12), False)])
def test_age_just_beyond_the_training_data_is_scored_with_a_flag(changed_pack, ages, is_scored):
    assessment = assess_patient(build_timeline(build_regular_care(), age=20), AS_OF, changed_pack({"ages": ages}))
    assert (assessment.dka is not None) == is_scored
    assert ("the model was trained on ages 2 to 19" in assessment.flags) == is_scored
