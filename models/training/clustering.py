"""Fit tiers: Ward clusters of SHAP vectors, approximated by a shallow tree and ordered by observed event rate."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import fcluster, ward
from sklearn.tree import DecisionTreeRegressor

from models.arrays import Floats, Integers, Mask
from models.features.catalogue import CONCEPTS, FEATURES, FeatureSpec
from models.inference.manifest import TIERS, TierName
from models.inference.tiers import SplitCondition, TierRule, Tiers

_MAX_SAMPLE_SIZE = 2500  # Ward clustering is quadratic in time and memory
_MAX_DEPTH = 3
_CANDIDATE_TREE_COUNT = 40
#: The minimum share of rows behind a rule, and so behind a tier's rate.
_MIN_LEAF_SHARE = 0.015
# A leaf holds as many rows as this many patients have. Patients move between leaves, so it spans more of them.
_MIN_LEAF_PATIENT_EQUIVALENTS = 6
_MIN_TIER_PATIENT_COUNT = 11
_CONCEPT_MEMBERSHIP = np.array([[feature.concept == concept for concept in CONCEPTS] for feature in FEATURES], float)

# A model with few distinct scores yields fewer than three clusters.
_TIER_NAMES_BY_COUNT: dict[int, tuple[TierName, ...]] = {1: ("medium",), 2: ("low", "high"), 3: TIERS}


def fit_tiers(
    matrix: Floats,
    shap: Floats,
    label: Mask,
    features: Sequence[FeatureSpec | str],
    *,
    patient_index: Integers,
    risk: Floats,
    seed: int,
) -> tuple[Tiers, Floats]:
    """Return the tiers and the Ward linkage matrix. `matrix` is imputed, and `features` describes its columns."""
    specs = [FeatureSpec(spec, spec, concept=spec) if isinstance(spec, str) else spec for spec in features]
    # Rows count in proportion to their risk. Otherwise the clusters would split the many low risks and merge the rest.
    weights = risk / risk.sum()
    drawn = np.random.default_rng(seed).choice(len(shap), min(len(shap), _MAX_SAMPLE_SIZE), p=weights)
    sample, linkage = _sample_indices(shap, seed), _link_rows(shap[drawn])
    ranks = _assign_cluster_ranks(shap[sample], shap[drawn], fcluster(linkage, len(TIERS), "maxclust"))
    min_leaf_share = np.clip(_MIN_LEAF_PATIENT_EQUIVALENTS / len(np.unique(patient_index)), _MIN_LEAF_SHARE, 0.5)
    tree = _fit_rule_tree(
        matrix[sample], ranks, weights[sample], [feature.direction for feature in specs], float(min_leaf_share)
    )
    cluster = tree.predict(matrix).round()
    masks = {int(cluster_id): cluster == cluster_id for cluster_id in np.unique(cluster)}
    ordered = sorted(
        (estimate_tier_rate(label[mask], patient_index[mask], risk[mask]), cluster_id)
        for cluster_id, mask in masks.items()
    )
    tier = {cluster_id: name for (_, cluster_id), name in zip(ordered, _TIER_NAMES_BY_COUNT[len(ordered)], strict=True)}

    def build_condition(column: int, cut: float, above: bool) -> SplitCondition:
        return SplitCondition(column, cut, above, _format_condition(specs[column], matrix[:, column], cut, above))

    leaves = tuple(
        TierRule(tier[cluster_id], tuple(build_condition(*split) for split in _drop_redundant_splits(path)))
        for cluster_id, path in _iter_leaves(tree.tree_, 0)
    )
    return Tiers(leaves, {tier[cluster_id]: rate for rate, cluster_id in ordered}), linkage


def estimate_tier_rate(label: Mask, patient_index: Integers, risk: Floats) -> float:
    """Return a tier's observed event rate, or its mean `risk` if so few were admitted that the rate is a small cell."""
    return float((label if len(np.unique(patient_index[label])) >= _MIN_TIER_PATIENT_COUNT else risk).mean())


def sum_shap_by_concept(shap: Floats) -> Floats:
    """Sum SHAP values per concept, so that a concept with several features keeps its full weight."""
    return np.asarray(shap @ _CONCEPT_MEMBERSHIP)


def _fit_rule_tree(
    matrix: Floats, ranks: Integers, weights: Floats, directions: Sequence[int], min_leaf_share: float
) -> Any:
    """Return the monotone regression tree that best predicts the cluster ranks.

    Monotonicity ensures that a lower HbA1c never raises the tier. It can make the greedy first split poor, so trees on
    random feature subsets are also tried.
    """
    trees = (
        DecisionTreeRegressor(
            max_depth=_MAX_DEPTH,
            min_samples_leaf=min_leaf_share,
            min_impurity_decrease=0.003,
            monotonic_cst=directions,
            max_features=0.7 if attempt else None,
            random_state=attempt,
        ).fit(matrix, ranks, sample_weight=weights)
        for attempt in range(_CANDIDATE_TREE_COUNT)
    )
    return min(trees, key=lambda tree: np.square(tree.predict(matrix).round() - ranks) @ weights)


def _assign_cluster_ranks(shap: Floats, clustered_shap: Floats, clusters: Integers) -> Integers:
    """Return the rank, by log-odds, of the cluster centroid nearest to each row of `shap`."""
    centroids = sorted((clustered_shap[clusters == name].mean(axis=0) for name in np.unique(clusters)), key=np.sum)
    return np.asarray(np.square(shap[:, None] - np.array(centroids)).sum(axis=2).argmin(axis=1))


def _format_condition(feature: FeatureSpec, values: Floats, cut: float, above: bool) -> str:
    if not feature.unit and np.isin(values, (0, 1)).all():
        return f"{feature.label}: {'yes' if above else 'no'}"
    number = f"{np.floor(cut):,.0f}" if (values % 1 == 0).all() or abs(cut) >= 1000 else f"{cut:.4g}"
    unit = feature.unit if feature.unit in ("", "%", "/min") else f" {feature.unit}"
    suffix = " (or never)" if feature.encodes_never and above else ""
    return f"{feature.label} {'>' if above else '≤'} {number}{unit}{suffix}"


def compute_ward_linkage(shap: Floats, *, seed: int) -> Floats:
    return _link_rows(shap[_sample_indices(shap, seed)])


def _link_rows(shap: Floats) -> Floats:
    """Return the Ward linkage. Constant columns, those of unused concepts, add nothing to a distance."""
    is_kept = np.ptp(shap, axis=0) > 0
    is_kept[0] = True
    return np.asarray(ward(np.ascontiguousarray(shap[:, is_kept])))


def _sample_indices(shap: Floats, seed: int) -> Integers:
    return np.random.default_rng(seed).permutation(len(shap))[:_MAX_SAMPLE_SIZE]


_SplitPath = list[tuple[int, float, bool]]


def _iter_leaves(tree: Any, node: int) -> Iterator[tuple[int, _SplitPath]]:
    """Yield each leaf's cluster and path, omitting splits whose branches lead to the same cluster."""
    if tree.children_left[node] < 0:
        yield round(tree.value[node].item()), []
        return
    leaves = [
        (cluster, [(int(tree.feature[node]), float(tree.threshold[node]), above), *path])
        for above, child in ((False, tree.children_left[node]), (True, tree.children_right[node]))
        for cluster, path in _iter_leaves(tree, child)
    ]
    yield from leaves if len({cluster for cluster, _ in leaves}) > 1 else [(leaves[0][0], [])]


def _drop_redundant_splits(path: _SplitPath) -> _SplitPath:
    """Drop splits made redundant by a later split on the same column in the same direction."""
    return list({(column, above): (column, cut, above) for column, cut, above in path}.values())
