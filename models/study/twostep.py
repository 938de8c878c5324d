"""Two-step clustering of mixed data: pre-clusters, then agglomeration by log-likelihood distance."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special, stats
from sklearn.cluster import KMeans

from models.arrays import Floats, Integers
from models.study.options import MIN_CLASS_SIZE, Criterion
from models.study.sample import is_number

MAX_CLUSTERS = 15
_MAX_PRECLUSTERS = 100
_MIN_CLUSTER_FRACTION = 0.05
# The automatic choice of SPSS, which the study used, as others report it; docs/study.md has the sources.
_MIN_GAIN_RATIO = 0.04
_DECISIVE_DISTANCE_RATIO = 1.15


@dataclass(frozen=True)
class ClusterSolution:
    clusters: int
    smallest: int  # rows in its smallest cluster
    criterion: float
    distance_ratio: float | None  # the cost of merging to one cluster fewer, over that of the merge before


class ClusterFeatures:
    """Additive sufficient statistics of each row: a count, z-scores, their squares and level indicators."""

    def __init__(self, variables: pd.DataFrame) -> None:
        numeric = [name for name in variables.columns if is_number(variables[name])]
        indicators = [pd.get_dummies(variables[name].astype(str)) for name in variables.columns.difference(numeric)]
        numbers = stats.zscore(variables[numeric].to_numpy(float))
        levels = np.column_stack([np.empty((len(variables), 0)), *indicators])
        self.numeric, self.categorical = len(numeric), len(indicators)
        self.points = np.column_stack([numbers, levels])
        self.rows = np.column_stack([np.ones(len(variables)), numbers, numbers**2, levels])
        self.parameters = 2 * self.numeric + levels.shape[1] - self.categorical

    def compute_log_likelihood(self, sums: Floats) -> Floats:
        """Evaluate the published equations 16 and 17 along the last axis. Each overall variance is 1 (z-scores)."""
        rows = sums[..., :1]
        mean, square, shares = np.split(sums[..., 1:] / rows, [self.numeric, 2 * self.numeric], axis=-1)
        spread = 0.5 * np.log1p(square - mean**2).sum(axis=-1)
        return np.asarray(-rows[..., 0] * (spread + special.entr(shares).sum(axis=-1)))

    def compute_distances(self, left: Floats, right: Floats) -> Floats:
        """Return the log-likelihood lost by merging each row of `left` with each row of `right`."""
        separate = self.compute_log_likelihood(left)[:, None] + self.compute_log_likelihood(right)
        merged = np.array([self.compute_log_likelihood(row + right) for row in left])
        return np.asarray((separate - merged).clip(0))


def run_two_step(
    features: ClusterFeatures, *, criterion: Criterion, clusters: int | None, seed: int
) -> tuple[Integers, list[ClusterSolution]]:
    """Return each row's cluster label, and the candidate solutions."""
    precluster = _assign_preclusters(features.points, seed)
    labels, likelihoods = _merge_preclusters(
        features, pd.DataFrame(features.rows).groupby(precluster).sum().to_numpy(copy=True)
    )
    penalty = 2 if criterion == "aic" else np.log(len(precluster))
    costs = np.diff(likelihoods)  # costs[k - 1] is that of merging k + 1 clusters into k
    solutions = [
        ClusterSolution(
            clusters=k,
            smallest=int(np.unique(labels[k - 1][precluster], return_counts=True)[1].min()),
            criterion=-2 * likelihoods[k - 1] + penalty * k * features.parameters,
            distance_ratio=costs[k - 2] / max(costs[k - 1], 1e-9) if 1 < k < len(labels) else None,
        )
        for k in range(1, min(len(labels), MAX_CLUSTERS) + 1)
    ]
    chosen = min(clusters, len(labels)) if clusters else choose_cluster_count(solutions)
    return np.unique(labels[chosen - 1][precluster], return_inverse=True)[1], solutions


def _assign_preclusters(points: Floats, seed: int) -> Integers:
    distinct, inverse, counts = np.unique(points, axis=0, return_inverse=True, return_counts=True)
    if len(distinct) <= _MAX_PRECLUSTERS:
        return inverse
    kmeans_labels = KMeans(_MAX_PRECLUSTERS, n_init=1, random_state=seed).fit_predict(distinct, sample_weight=counts)
    return np.unique(kmeans_labels[inverse], return_inverse=True)[1]


def _merge_preclusters(features: ClusterFeatures, sums: Floats) -> tuple[list[Integers], list[float]]:
    """Return the pre-cluster labels and the log-likelihood for 1, 2, ... clusters."""
    label: Integers = np.arange(len(sums))
    distances = features.compute_distances(sums, sums)
    np.fill_diagonal(distances, np.inf)
    labels, likelihoods = [label], [float(features.compute_log_likelihood(sums).sum())]
    for _ in range(len(sums) - 1):
        target, source = np.unravel_index(distances.round(9).argmin(), distances.shape)
        likelihoods.append(likelihoods[-1] - distances[target, source])
        sums[target] += sums[source]
        labels.append(label := np.where(label == source, target, label))
        others = np.setdiff1d(label, target)
        distances[source] = distances[:, source] = np.inf
        distances[target, others] = distances[others, target] = features.compute_distances(
            sums[[target]], sums[others]
        )[0]
    return labels[::-1], likelihoods[::-1]


def choose_cluster_count(solutions: list[ClusterSolution]) -> int:
    """Return the cluster count with the largest distance ratio, within the bound from the information criterion."""
    gains = -np.diff([solution.criterion for solution in solutions])
    if not gains.size or gains[0] <= 0:
        return 1
    small_gain_indices = np.flatnonzero(gains < _MIN_GAIN_RATIO * gains[0])
    max_count = int(small_gain_indices[0]) + 1 if small_gain_indices.size else len(solutions)
    # Late merges are mostly noise, and a very small cluster has no reliable risk class.
    min_size = max(MIN_CLASS_SIZE, _MIN_CLUSTER_FRACTION * solutions[0].smallest)
    max_count = min(max_count, max(sum(solution.smallest >= min_size for solution in solutions), 2))
    ratios = sorted(((s.distance_ratio, s.clusters) for s in solutions[:max_count] if s.distance_ratio), reverse=True)
    if len(ratios) < 2:
        return ratios[0][1] if ratios else max_count
    (largest_ratio, first), (second_ratio, second) = ratios[:2]
    return first if largest_ratio > _DECISIVE_DISTANCE_RATIO * second_ratio else max(first, second)
