"""Each statistical method is checked against an independent implementation or data with known ground truth."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from firthmodels import FirthLogisticRegression
from scipy import special, stats
from sklearn.metrics import adjusted_rand_score

from models.study import bivariate, bootstrap, cart, regression
from models.study.analysis import find_outliers
from models.study.clusters import find_clusters
from models.study.options import Options
from models.study.performance import compute_agreement, cross_validate
from models.study.sample import StudySample
from models.study.terms import ModelTerm, build_matrix, build_terms
from models.study.twostep import ClusterFeatures, ClusterSolution, choose_cluster_count


def build_sample(event, patient_index=None, **columns):
    variables = pd.DataFrame(columns).apply(lambda c: c if c.dtype == float else c.astype(str).astype("category"))
    return StudySample(
        variables, np.asarray(event, bool), np.arange(len(event)) if patient_index is None else patient_index
    )


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.fixture
def linear(rng):
    months, rural = rng.normal(60, 25, 200), rng.random(200) < 0.4
    event = rng.random(200) < special.expit(0.04 * (months - 60) + 1.5 * rural - 0.5)
    return build_sample(event, months=months, rural=rural, noise=rng.normal(size=200), twin=months * 2)


def test_numeric_test_selection():
    normal, event = stats.norm.ppf(np.linspace(0.02, 0.98, 40)), np.arange(80) >= 40
    for nonevent_values, event_values, name, expected in [
        (normal, normal + 0.5, "Student's t", stats.ttest_ind(normal, normal + 0.5)),
        (normal, 4 * normal + 1, "Welch's t", stats.ttest_ind(normal, 4 * normal + 1, equal_var=False)),
        (normal, np.exp(normal), "Mann–Whitney", stats.mannwhitneyu(normal, np.exp(normal))),
    ]:
        actual = bivariate.compare_variable(pd.Series(np.append(nonevent_values, event_values)), event)
        assert (actual.test, actual.p) == (name, pytest.approx(expected.pvalue))
        assert actual.with_event.mean_interval == pytest.approx(sm.stats.DescrStatsW(event_values).tconfint_mean())


def test_regression_selects_the_true_terms_and_equals_statsmodels(linear):
    model, _ = regression.select_model(linear, list(linear.variables), resamples=500, seed=0)
    assert {term.variable for term in model.terms} == {"months", "rural"}
    x = build_matrix(linear, model.terms)
    x = np.column_stack([x - np.where([term.level is None for term in model.terms], x.mean(axis=0), 0), np.ones(200)])
    expected = sm.Logit(linear.event, x).fit(disp=0)
    actual = regression.build_coefficients(model)
    assert not model.firth
    assert [term.beta for term in actual] == pytest.approx(expected.params, abs=1e-4)
    assert model.predict(linear) == pytest.approx(expected.predict(), abs=1e-4)
    ratio = 2 * (expected.llf - sm.Logit(linear.event, x[:, 1:]).fit(disp=0).llf)
    assert actual[0].p == pytest.approx(stats.chi2.sf(ratio, 1), rel=1e-3)
    for term, wald in zip(actual, expected.conf_int(), strict=True):
        assert term.profile == pytest.approx(wald, abs=0.1 * np.ptp(wald))
        assert term.bca == pytest.approx(wald, abs=0.2 * np.ptp(wald))


def test_score_test_equals_statsmodels(linear):
    model, rural = regression.fit_logistic(linear, [ModelTerm("months")]), build_terms(linear, ["rural"])
    fitted = sm.GLM(linear.event, model.build_design_matrix(linear), family=sm.families.Binomial()).fit()
    expected = np.ravel(fitted.score_test(exog_extra=build_matrix(linear, rural))[0])[0]
    assert regression.compute_score_statistics(model, linear, [*rural, ModelTerm("twin")]) == pytest.approx(
        [expected, 0], rel=1e-4
    )


def test_separation_uses_firth_method():
    """For one binary term, Firth's estimate adds 0.5 to each cell. The counts are the published DKA table."""
    sample = build_sample(np.repeat([1, 1, 0], [15, 31, 33]), dka=np.repeat(["Yes", "No"], [15, 64]))
    model, _ = regression.select_model(sample, ["dka"], resamples=500, seed=0)
    assert model.firth
    assert regression.build_coefficients(model)[0].beta == pytest.approx(np.log(15.5 / 0.5 * 33.5 / 31.5), abs=1e-3)
    assert model.predict(sample).max() < 0.98


@pytest.mark.parametrize("firth", [False, True])
def test_batched_fits_equal_firthmodels(linear, rng, firth):
    model = regression.fit_logistic(linear, build_terms(linear, ["months", "rural"]))
    x, weights = model.build_design_matrix(linear), rng.multinomial(200, np.full(200, 1 / 200), size=4)
    for actual, counts in zip(
        bootstrap.fit_resamples(x, linear.event, weights, model.beta, firth=firth), weights, strict=True
    ):
        library = FirthLogisticRegression(backend="numpy", fit_intercept=False, penalty_weight=0.5 * firth)
        assert actual == pytest.approx(library.fit(x.repeat(counts, 0), linear.event.repeat(counts)).coef_, abs=1e-3)


def test_separated_resample_has_finite_estimate():
    x, y = np.array([[1.0, 1], [1, 1], [0, 1], [0, 1]]), np.array([1.0, 0, 1, 0])
    actual = bootstrap.fit_resamples(x, y, np.array([[9, 1, 20, 20], [9, 0, 20, 20]]), np.array([2.0, 0]), firth=False)
    assert actual[:, 0] == pytest.approx(np.log([9, 9.5 / 0.5]), abs=1e-3)


def test_bca_equals_scipy_around_statsmodels(linear):
    model = regression.fit_logistic(linear, build_terms(linear, ["months", "rural"]))
    x, y = model.build_design_matrix(linear), linear.event
    expected = stats.bootstrap(
        (np.arange(200),), lambda rows: sm.Logit(y[rows], x[rows]).fit(disp=0).params, n_resamples=300, rng=5
    )
    actual = bootstrap.compute_bca_intervals(x, y, linear.patient_index, model.beta, firth=False, resamples=300, seed=5)
    assert actual == pytest.approx(np.column_stack(expected.confidence_interval), abs=1e-4)


def test_duplicated_patient_rows_do_not_narrow_interval(linear):
    def compute_interval(sample):
        model = regression.fit_logistic(sample, [ModelTerm("months")])
        x = model.build_design_matrix(sample)
        return bootstrap.compute_bca_intervals(
            x, sample.event, sample.patient_index, model.beta, firth=False, resamples=300, seed=0
        )

    assert compute_interval(linear.select_rows(np.arange(200).repeat(4))) == pytest.approx(
        compute_interval(linear), abs=1e-3
    )


def test_hosmer_lemeshow_equals_pearson_over_deciles(rng):
    risk = np.linspace(0.05, 0.95, 200)
    event = rng.random(200) < risk
    observed, expected = event.reshape(10, 20).sum(axis=1), risk.reshape(10, 20).sum(axis=1)
    pearson = stats.chisquare([*observed, *(20 - observed)], [*expected, *(20 - expected)], ddof=11)
    actual = regression.run_hosmer_lemeshow(event, risk, 2)
    assert (actual.statistic, actual.p) == pytest.approx((pearson.statistic, pearson.pvalue))
    assert regression.run_hosmer_lemeshow(event, risk**3, 2).p < 0.001
    assert regression.run_hosmer_lemeshow(event, np.resize([0.2, 0.5, 0.7], 200), 3) is None


def test_log_likelihood_distance_by_hand():
    features = ClusterFeatures(build_sample([0, 1], size=[-1.0, 1.0], home=["urban", "rural"]).variables)
    # Together they have a variance of 1, on top of the table's 1, and an entropy of log 2. Apart they have neither.
    distance = features.compute_distances(features.rows[:1], features.rows[1:]).item()
    assert distance == pytest.approx(2 * (0.5 * np.log(2) + np.log(2)))


def test_mixed_clusters_are_found_through_preclusters(rng):
    truth = rng.integers(3, size=900)
    sample = build_sample(
        rng.random(900) < (truth + 0.5) / 3,
        age=rng.normal(6.0 * truth),
        weight=rng.normal(6.0 * (truth == 1)),
        pump=truth == 2,
        noise=rng.normal(size=900),
    )
    clustering, labels = find_clusters(sample, list(sample.variables), Options("y"))
    assert adjusted_rand_score(truth, labels) > 0.98
    assert clustering.dropped[0] == "noise"
    assert [cluster.risk_class for cluster in clustering.clusters] == ["high", "moderate", "low"]


def test_tree_recovers_rule_and_prunes_noise(rng):
    months, rural = rng.integers(6, 120, 400).astype(float), rng.choice(["rural", "urban"], 400)
    event = ((months > 63) & (rural == "rural")) ^ (rng.random(400) < 0.05)
    tree = cart.fit_tree(
        build_sample(event, months=months, home=rural, noise=rng.random(400)), ["months", "home", "noise"], seed=0
    )
    leaves = list(tree.build_node().iter_leaves())
    assert len(leaves) == 3 < tree.leaves_before_pruning
    assert [set(path) for leaf, path in leaves if leaf.risk_class == "high"] == [{"home is rural", "months > 63.5"}]
    assert sum(leaf.events for leaf, _ in leaves) == event.sum()


def test_pruning_in_one_pass_equals_scikit_learns(linear):
    x, y = build_matrix(linear, build_terms(linear, ["months", "rural", "noise"])), linear.event
    alphas = np.array([0, 0.003, 0.007, 0.012, 0.03, 1])
    estimators = [cart._create_estimator(alpha).fit(x[:150], y[:150]) for alpha in alphas]
    rate = y[:150].mean()
    misclassified = [(tree.predict_proba(x[150:])[:, 1] >= rate) != y[150:] for tree in estimators]
    expected = [rows[y[150:]].sum() / rate + rows[~y[150:]].sum() / (1 - rate) for rows in misclassified]
    assert len(set(expected)) > 3
    assert cart._compute_pruning_errors(estimators[0], alphas, x[150:], y[150:]) == pytest.approx(expected)


def test_folds_are_grouped_and_stratified(rng):
    patient_index = rng.integers(40, size=150)
    sample = build_sample(patient_index < 10, patient_index, x=rng.random(150))
    splits = list(sample.split_folds(5, 0))
    assert (sum(test for _, test in splits) == 1).all()
    for train, test in splits:
        assert set(patient_index[train]).isdisjoint(patient_index[test])
        assert len(set(patient_index[test & sample.event])) == 2


def test_selection_from_noise_validates_at_chance(rng):
    sample = build_sample(np.arange(60) < 30, **{f"v{i}": rng.random(60) < 0.5 for i in range(60)})
    model, _ = regression.select_model(sample, bivariate.screen_variables(sample), resamples=500, seed=0)
    risk = model.predict(sample)
    assert stats.mannwhitneyu(risk[:30], risk[30:]).statistic / 900 > 0.7
    actual = cross_validate(sample, Options("y"), lambda *_: None)
    assert max(actual.regression.auroc, actual.tree.auroc) < 0.62


def test_outliers_are_outside_tukey_fences():
    sample = build_sample(
        np.arange(21) % 2, months=np.append(np.arange(20.0), 252), stays=np.append([1.0, 2], np.zeros(19))
    )
    is_outlier, fences = find_outliers(sample, ["months", "stays"])
    assert np.flatnonzero(is_outlier).tolist() == [20]
    assert [(fence.variable, fence.limits) for fence in fences] == [("months", (-10, 30))]


def test_kappa_is_none_for_single_class():
    assert compute_agreement(["low"] * 4, ["low", "low", "high", "high"]).kappa is None
    assert compute_agreement(["low", "high"] * 5, ["low", "high"] * 5).strength == "almost perfect"


@pytest.mark.parametrize(
    ("last_gain", "ratios", "expected_count"),
    [(3.9, [2.31, 2, 1, 9], 2), (3.9, [2.29, 2, 1, 9], 3), (3.9, [2, 2.29, 1, 9], 3), (4.1, [2.31, 2, 1, 9], 5)],
)
def test_cluster_count_thresholds(last_gain, ratios, expected_count):
    criteria = -np.cumsum([0, 100, 50, 20, last_gain])
    solutions = [ClusterSolution(k + 1, 100, criteria[k], ratio) for k, ratio in enumerate([None, *ratios])]
    assert choose_cluster_count(solutions) == expected_count
