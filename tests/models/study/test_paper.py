"""Reproduce the results of doi:10.3390/math11204388 from its published tables."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

from models.published.groups import CLUSTERS, LEAVES, find_cluster
from models.study.bivariate import compare_variable
from models.study.clusters import compute_importance, find_clusters
from models.study.options import Options
from models.study.performance import compute_agreement, compute_performance
from models.study.sample import prepare_sample
from tests.models.study import sibiu

TABLE_6 = ["maternal education", "home", "income", "DKA", "high triglycerides"]


@pytest.mark.parametrize(
    ("good_and_poor", "test", "p"),
    [
        pytest.param([(22, 23), (11, 23)], "chi-square", 0.140, id="sex"),
        pytest.param([(26, 26), (7, 20)], "chi-square", 0.040, id="environment"),
        pytest.param([(24, 42), (9, 4)], "chi-square", 0.028, id="maternal education"),
        pytest.param([(2, 11), (31, 35)], "chi-square", 0.035, id="triglycerides"),
        pytest.param([(11, 25), (22, 21)], "chi-square", 0.064, id="viral infections"),
        pytest.param([(8, 17), (25, 29)], "chi-square", 0.231, id="microalbuminuria"),
        pytest.param([(12, 23), (21, 23)], "chi-square", 0.229, id="regimen"),
        pytest.param([(11, 6), (18, 30), (4, 10)], "chi-square", 0.080, id="nutrition"),
        pytest.param([(27, 42), (6, 4)], "Fisher", 0.305, id="paternal education"),
        pytest.param([(4, 7), (29, 39)], "Fisher", 0.754, id="hypoglycaemia"),
        pytest.param([(8, 2), (25, 44)], "Fisher", 0.014, id="onset HbA1c, printed as 0.011"),
    ],
)
def test_bivariate_p_values(good_and_poor, test, p):
    counts = np.ravel(good_and_poor)
    level, poor = np.divmod(np.repeat(np.arange(len(counts)), counts), 2)
    actual = compare_variable(pd.Series(level).astype(str).astype("category"), poor == 1)
    assert (actual.test, round(actual.p, 3)) == (test, p)


def test_tree_performance():
    event = np.concatenate([np.arange(leaf.children) < leaf.poor for leaf in LEAVES.values()])
    risk = np.concatenate([np.full(leaf.children, leaf.poor / leaf.children) for leaf in LEAVES.values()])
    actual = compute_performance(event, risk)
    assert (len(event), event.sum()) == (79, 46)
    assert np.round([actual.auroc, actual.accuracy, actual.sensitivity, actual.specificity], 3).tolist() == [
        0.954, 0.886, 0.913, 0.848,
    ]  # fmt: skip


def test_kappa():
    pairs = [
        (CLUSTERS[cluster].risk_class, LEAVES[leaf].risk_class)
        for cluster, leaves in sibiu.LEAVES_BY_CLUSTER.items()
        for leaf, children in leaves.items()
        for _ in range(children)
    ]
    actual = compute_agreement(*zip(*pairs, strict=True))
    assert (len(pairs), round(actual.kappa, 3), actual.strength) == (79, 0.363, "fair")
    assert actual.p < 0.01


def test_predictor_importance():
    table = sibiu.build_table_6()
    actual = compute_importance(table[TABLE_6].astype("category"), table.cluster.to_numpy() - 1)
    assert [round(actual[name], 2) for name in TABLE_6] == [1, 0.73, 0.67, 0.73, 0.49]


def cluster_table_6(seed, **choices):
    table, options = sibiu.build_table_6(seed), Options("poor control", **choices)
    sample, _ = prepare_sample(table.drop(columns="cluster"), options)
    return *find_clusters(sample, TABLE_6, options), table.cluster[sample.variables.index]


@pytest.mark.parametrize("criterion", ["aic", "bic"])
def test_four_clusters_are_recovered(criterion):
    clustering, labels, expected_labels = cluster_table_6(0, criterion=criterion)
    assert (labels + 1).tolist() == expected_labels.tolist()
    assert [(cluster.rows, cluster.risk_class) for cluster in clustering.clusters] == [
        (19, "high"), (19, "moderate"), (28, "moderate"), (13, "low"),
    ]  # fmt: skip
    assert clustering.silhouette > 0.5
    assert not clustering.dropped


def test_clusters_are_stable_across_joint_distributions():
    """Table 6 gives only marginal counts, and the cluster boundaries depend on the joint distribution."""
    assert np.median([adjusted_rand_score(*cluster_table_6(seed)[1:]) for seed in range(15)]) > 0.8


def test_published_cluster_rule_classifies_table_6():
    for _, row in sibiu.build_table_6().iterrows():
        traits = {
            "maternal_education": "higher" if row["maternal education"] == "Yes" else "not_higher",
            "home_setting": row.home.lower(),
            "income": row.income.lower(),
            "dka": row.DKA == "Yes",
            "triglycerides": row["high triglycerides"] == "Yes",
        }
        assert find_cluster(traits).number == row.cluster
