"""Select the clustering variables as the published study did, and describe the clusters."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.metrics import silhouette_samples

from models.arrays import Integers
from models.published.groups import RiskClass, get_risk_class
from models.study.bivariate import build_contingency_table, run_contingency_test
from models.study.options import Options
from models.study.sample import StudySample, is_number
from models.study.twostep import ClusterFeatures, ClusterSolution, run_two_step

GOOD_SILHOUETTE = 0.5
MIN_IMPORTANCE = 0.49  # the study's "0.5 (±0.01)"
_MAX_SILHOUETTE_ROWS = 400
# Unlike the older classes, these integrate a tail in logarithms once it underflows.
_BETA, _CHI_SQUARE = stats.make_distribution(stats.beta), stats.make_distribution(stats.chi2)


@dataclass(frozen=True)
class ClusterSummary:
    number: int
    rows: int
    events: int
    risk_class: RiskClass
    shares: dict[str, dict[str, float]]  # of each level of each category
    means: dict[str, float]


@dataclass(frozen=True)
class Clustering:
    criterion: str
    clusters: list[ClusterSummary]  # highest rate of the outcome first
    importance: dict[str, float]  # of the variables used, greatest first
    dropped: list[str]
    silhouette: float
    p: float  # of the outcome across clusters
    solutions: list[ClusterSolution]


def find_clusters(sample: StudySample, names: Sequence[str], options: Options) -> tuple[Clustering, Integers] | None:
    """Return the clustering and each row's index in its `clusters`, or None if there is only one cluster.

    The least important variable is dropped until the importance and silhouette thresholds are met or two variables
    remain.
    """
    selected, dropped = list(names), list[str]()
    while len(selected) > 1:
        variables = sample.variables[selected]
        features = ClusterFeatures(variables)
        labels, solutions = run_two_step(
            features, criterion=options.criterion, clusters=options.clusters, seed=options.seed
        )
        if labels.max() == 0:
            return None
        weights = compute_importance(variables, labels)
        important = min(weights.values()) >= MIN_IMPORTANCE
        if important or len(selected) == 2:
            silhouette = compute_silhouette(features, labels, options.seed)
            if silhouette > GOOD_SILHOUETTE or len(selected) == 2:
                labels = _relabel_by_event_rate(labels, sample)
                clusters = [
                    _describe_cluster(sample.select_rows(labels == i), selected, i + 1) for i in range(labels.max() + 1)
                ]
                _, p = run_contingency_test(np.array([[c.rows - c.events, c.events] for c in clusters]))
                return Clustering(
                    options.criterion.upper(), clusters, weights, dropped, silhouette, p, solutions
                ), labels
        dropped.append(next(reversed(weights)))
        selected.remove(dropped[-1])
    return None


def compute_importance(variables: pd.DataFrame, labels: Integers) -> dict[str, float]:
    """Return each variable's -log(p) across clusters, divided by the maximum, in descending order."""
    strength = {name: -_compute_log_p(variables[name], labels) for name in variables.columns}
    max_strength = max(*strength.values(), 1e-12)
    return {
        name: strength[name] / max_strength for name in sorted(strength, key=lambda name: -round(strength[name], 8))
    }


@np.errstate(divide="ignore")
def _compute_log_p(column: pd.Series, labels: Integers) -> float:
    """Return the log p-value of `column` across clusters. The p-value itself often underflows."""
    if is_number(column):
        between, within = labels.max(), len(labels) - labels.max() - 1
        # The F test, as the share of variance that is left within clusters.
        within_fraction = np.clip((column - column.groupby(labels).transform("mean")).var() / column.var(), 1e-12, 1)
        return float(_BETA(a=within / 2, b=between / 2).logcdf(within_fraction))
    counts = build_contingency_table(column, labels)
    result = stats.chi2_contingency(counts[counts.any(axis=1)], correction=False)
    return float(_CHI_SQUARE(df=result.dof).logccdf(result.statistic))


def compute_silhouette(features: ClusterFeatures, labels: Integers, seed: int) -> float:
    """Return the mean silhouette width by log-likelihood distance, on a subsample if the table is large."""
    rows = np.random.default_rng(seed).permutation(len(labels))[:_MAX_SILHOUETTE_ROWS]
    if not 1 < len(set(labels[rows])) < len(rows):
        return 0.0
    distances = features.compute_distances(features.rows[rows], features.rows[rows]).round(9)
    return float(silhouette_samples(distances, labels[rows], metric="precomputed").mean())


def _relabel_by_event_rate(labels: Integers, sample: StudySample) -> Integers:
    rates = np.bincount(labels, sample.event) / np.bincount(labels)
    return np.argsort(np.argsort(-rates, kind="stable"))[labels]


def _describe_cluster(members: StudySample, names: Sequence[str], number: int) -> ClusterSummary:
    rows, events = len(members.event), int(members.event.sum())
    columns = {name: members.variables[name] for name in names}
    return ClusterSummary(
        number=number,
        rows=rows,
        events=events,
        risk_class=get_risk_class(events, rows),
        shares={
            name: {str(level): share for level, share in column.value_counts(normalize=True, sort=False).items()}
            for name, column in columns.items()
            if not is_number(column)
        },
        means={name: float(column.mean()) for name, column in columns.items() if is_number(column)},
    )
