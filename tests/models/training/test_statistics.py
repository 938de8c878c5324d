import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression

from models.statistics import assign_grouped_folds, fit_logistic_batch


def test_folds_keep_groups_together_and_stratify_events():
    groups = np.repeat(np.arange(100), 4)
    fold = assign_grouped_folds(groups, groups < 10, 5, seed=0)
    assert (fold.reshape(100, 4) == fold[::4, None]).all()
    assert np.bincount(fold[groups < 10]).tolist() == [8] * 5


@pytest.mark.parametrize("fit_count", [1, 3])
@pytest.mark.parametrize("ridge", [1e-9, 5.0])
def test_weighted_fits_match_scikit_learn(fit_count, ridge):
    rng = np.random.default_rng(0)
    split = np.column_stack([np.ones(300), rng.normal(size=(300, 2))])
    outcome, weights = rng.random(300) < expit(split @ [-1, 1, 0.5]), rng.poisson(1, (fit_count, 300)).astype(float)
    coefficients, converged = fit_logistic_batch(split, outcome, weights, np.zeros(3), ridge=ridge)
    model = LogisticRegression(C=1 / ridge, fit_intercept=False, solver="newton-cholesky", tol=1e-10)
    assert converged.all()
    np.testing.assert_allclose(coefficients, [model.fit(split, outcome, row).coef_[0] for row in weights], atol=1e-6)


def test_separated_data_converges_only_with_firth_penalty():
    arguments = np.array([[1.0, 0], [1, 1]]), np.array([0.0, 1]), np.array([[4.0, 9]]), np.zeros(2)
    assert not fit_logistic_batch(*arguments, max_iterations=12)[1].any()
    coefficients, converged = fit_logistic_batch(*arguments, firth=True)
    assert converged.all()
    # In a saturated model, Firth's method adds a half to each cell.
    assert coefficients[0].cumsum() == pytest.approx(logit([0.5 / 5, 9.5 / 10]), abs=1e-4)
