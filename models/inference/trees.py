"""Score and explain XGBoost trees from their JSON, without importing xgboost.

Importing xgboost loads pandas, SciPy and scikit-learn, which is too slow and large for a serving worker. A leaf depends
only on whether each of at most `depth` features lies in the leaf's interval, so its exact TreeSHAP values fit in a
lookup table of 2 ** depth rows. Training checks the result against XGBoost's `pred_contribs`.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import inf
from typing import Any

import msgspec
import numpy as np

from models.arrays import Floats
from models.features.catalogue import FEATURE_COLUMNS
from models.inference import shapley
from models.inference.calibration import logit

_BATCH_SIZE = 256

#: For each feature on a leaf's path: its interval, and the share of training rows that went this way at its splits.
_Path = dict[int, tuple[float, float, float]]


class TreeEnsemble:
    """Trees that score a matrix. `used`, `impute_missing` and `explain` all refer to the columns of that matrix."""

    def __init__(
        self, booster_json: bytes, typical: Sequence[float], feature_names: Sequence[str] | None = None
    ) -> None:
        """`typical` holds the imputation value of each booster feature.

        `feature_names` names the booster's features and binds them to the catalogue's columns. Without it, the matrix
        has the booster's own column order.
        """
        self.feature_names = feature_names
        self.booster_json = booster_json
        self.imputation_values = np.array(typical, np.float32)
        learner = msgspec.json.decode(booster_json)["learner"]
        leaves = [leaf for tree in learner["gradient_booster"]["model"]["trees"] for leaf in _iter_leaves(tree, 0, {})]
        self.split_features = sorted({feature for path, _ in leaves for feature in path})  # booster indices

        # A name that the catalogue lacks gets column -1. `load_pack` rejects the pack if a split reads it.
        columns = range(len(typical)) if feature_names is None else [FEATURE_COLUMNS.get(n, -1) for n in feature_names]
        self._columns = np.array(columns, np.intp)
        self._is_bound = self._columns >= 0
        self._fill_values = np.zeros(len(typical if feature_names is None else FEATURE_COLUMNS), np.float32)
        self._fill_values[self._columns[self._is_bound]] = self.imputation_values[self._is_bound]
        self._split_columns = self._columns[self.split_features]
        self.used_columns: list[int] = sorted(self._split_columns.tolist())
        depth = max([1, *(len(path) for path, _ in leaves)])

        # Padding is a feature that always lies in its interval, so its SHAP value is 0.
        padded = np.array([[*sorted((f, *rest) for f, rest in path.items()), *[(0, -inf, inf, 1)] * depth][:depth]
                           for path, _ in leaves])  # fmt: skip
        values, cover_fractions = np.array([value for _, value in leaves]), padded[..., 3]
        prior = float(learner["learner_model_param"]["base_score"].strip("[]"))
        self.baseline = float(logit(np.array(prior)) + values @ cover_fractions.prod(axis=1))

        # Boosting repeats splits, so the tables of leaves with equal intervals are summed.
        tables: dict[bytes, Floats] = defaultdict(lambda: np.zeros((2**depth, depth)))
        for intervals, table in zip(padded[..., :3], _build_shap_tables(values, cover_fractions), strict=True):
            tables[intervals.tobytes()] += table
        merged = np.frombuffer(b"".join(tables)).reshape(-1, depth, 3).T
        features = merged[0].astype(np.intp)
        self._features = self._columns[features]
        self._low, self._high = merged[1].astype(np.float32), merged[2].astype(np.float32)
        self._table = np.concatenate(list(tables.values()))
        self._starts = np.arange(len(tables)) * 2**depth
        # Summing runs of one feature, unlike a matrix product, gives a row the same last digit in any batch.
        cell_features = features.T.ravel()
        self._order = np.array(
            [index for feature in self.split_features for index in np.flatnonzero(cell_features == feature)], np.intp
        )
        self._runs = np.searchsorted(cell_features[self._order], self.split_features)

    def impute_missing(self, matrix: Floats) -> Floats:
        """Return `matrix` as finite float32, with each NaN replaced by the feature's imputation value."""
        return np.where(np.isnan(matrix), self._fill_values, matrix).clip(-1e30, 1e30).astype(np.float32)

    def to_booster_order(self, matrix: Floats) -> Floats:
        """Return `matrix` with one column per booster feature, as XGBoost expects for `booster_json`."""
        return np.where(self._is_bound, matrix.take(self._columns, axis=1), 0)

    def get_booster_index(self, column: int) -> int:
        return int(np.flatnonzero(self._columns == column)[0])

    def explain(self, matrix: Floats) -> Floats:
        """Return SHAP values in the shape of `matrix`. Each row's sum plus `baseline` is the booster's log-odds."""
        shap = np.zeros(matrix.shape)
        if not self.split_features:  # the regression alone fits most clinics
            return shap
        for start in range(0, len(matrix), _BATCH_SIZE):
            values = self.impute_missing(matrix[start : start + _BATCH_SIZE]).take(self._features, axis=1)
            inside = (values >= self._low) & (values < self._high)
            rows = self._starts + sum(inside[:, step] << step for step in range(inside.shape[1]))
            parts = self._table.take(rows, axis=0).reshape(len(values), -1).take(self._order, axis=1)
            shap[start : start + _BATCH_SIZE, self._split_columns] = np.add.reduceat(parts, self._runs, axis=1)
        return shap


def _iter_leaves(tree: dict[str, Any], node: int, path: _Path) -> Iterator[tuple[_Path, float]]:
    left, right, cover = tree["left_children"][node], tree["right_children"][node], tree["sum_hessian"]
    split = tree["split_conditions"][node]  # at a leaf, XGBoost keeps the leaf's value here
    if left < 0:
        yield path, split
        return
    feature = tree["split_indices"][node]
    low, high, cover_fraction = path.get(feature, (-inf, inf, 1.0))
    yield from _iter_leaves(
        tree, left, path | {feature: (low, min(high, split), cover_fraction * cover[left] / cover[node])}
    )
    yield from _iter_leaves(
        tree, right, path | {feature: (max(low, split), high, cover_fraction * cover[right] / cover[node])}
    )


def _build_shap_tables(values: Floats, cover_fractions: Floats) -> Floats:
    """Return SHAP values indexed by leaf, by bit mask of the features inside their intervals, and by feature."""
    depth = cover_fractions.shape[1]
    inside = present = shapley.build_coalitions(depth)
    # A feature in the coalition follows the row's value; any other is weighted by its training cover.
    leaf_weights = np.where(present[None, None], inside[None, :, None], cover_fractions[:, None, None]).prod(axis=-1)
    return np.asarray(values[:, None, None] * leaf_weights @ shapley.build_shapley_weights(depth))
