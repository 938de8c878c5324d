"""A Gini classification tree with the study's limits, pruned by cost-complexity."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from models.arrays import Floats, Integers, Mask
from models.published.groups import RiskClass, get_risk_class
from models.study.sample import StudySample
from models.study.terms import ModelTerm, build_matrix, build_terms

LIMITS = {"max_depth": 5, "min_samples_split": 5, "min_samples_leaf": 3, "min_impurity_decrease": 0.0001}
_PRUNING_FOLDS = 10


@dataclass(frozen=True)
class CartNode:
    number: int
    variable: str  # the parent's split variable
    side: str  # such as "> 63" or "is rural"
    rows: int
    events: int
    risk_class: RiskClass
    branches: list["CartNode"]

    @property
    def condition(self) -> str:
        return f"{self.variable} {self.side}"

    def iter_leaves(self, path: tuple[str, ...] = ()) -> Iterator[tuple["CartNode", tuple[str, ...]]]:
        """Yield each leaf with the conditions on its path."""
        if not self.branches:
            yield self, path
        for branch in self.branches:
            yield from branch.iter_leaves((*path, branch.condition))


@dataclass(frozen=True)
class CartModel:
    terms: list[ModelTerm]
    estimator: DecisionTreeClassifier
    leaves_before_pruning: int

    def predict(self, sample: StudySample) -> Floats:
        return np.asarray(self.estimator.predict_proba(_build_inputs(sample, self.terms))[:, 1])

    def get_leaf_numbers(self, sample: StudySample) -> Integers:
        return np.asarray(self.estimator.apply(_build_inputs(sample, self.terms)))

    def build_node(self, number: int = 0, variable: str = "All rows", side: str = "") -> CartNode:
        structure = self.estimator.tree_
        rows = int(structure.n_node_samples[number])
        events = round(rows * float(structure.value[number, 0, 1]))
        branches = []
        if structure.children_left[number] >= 0:
            term, child_arrays = (
                self.terms[structure.feature[number]],
                (structure.children_left, structure.children_right),
            )
            sides = zip(child_arrays, _format_split(term, structure.threshold[number]), strict=True)
            branches = [
                self.build_node(children[number], term.variable, description) for children, description in sides
            ]
        return CartNode(int(number), variable, side, rows, events, get_risk_class(events, rows), branches)


def fit_tree(sample: StudySample, names: Sequence[str], *, seed: int) -> CartModel:
    """Fit a tree and prune it to the lowest cross-validated error. Ties go to the smallest tree."""
    terms = build_terms(sample, names)
    x, y = _build_inputs(sample, terms), sample.event
    path = _create_estimator(0).cost_complexity_pruning_path(x, y).ccp_alphas
    # Each tree is best over a range of alpha. Breiman represents the range by its geometric mean.
    path = np.unique(path.clip(0))
    alphas = np.append(np.sqrt(path[:-1] * path[1:]), 1.0)
    errors = np.zeros(len(alphas))
    for train, test in sample.split_folds(_PRUNING_FOLDS, seed):
        errors += _compute_pruning_errors(_create_estimator(0).fit(x[train], y[train]), alphas, x[test], y[test])
    best = alphas[np.flatnonzero(errors <= errors.min() + 1e-9)[-1]]
    return CartModel(terms, _create_estimator(best).fit(x, y), int(_create_estimator(0).fit(x, y).get_n_leaves()))


def _compute_pruning_errors(estimator: DecisionTreeClassifier, alphas: Floats, x: Floats, y: Mask) -> Floats:
    """Return the weighted misclassification error at each of `alphas`, without the refit per alpha of scikit-learn.

    Both classes have the same total weight; otherwise a rare outcome would never be predicted and every split would be
    pruned.
    """
    structure = estimator.tree_
    reached = estimator.decision_path(x).toarray()
    rates = structure.value[:, 0, -1]
    weights = 1 / np.where(y, rates[0], 1 - rates[0])
    leaf_errors = weights @ (reached * (y[:, None] != (rates >= rates[0])))
    impurity = structure.impurity * structure.n_node_samples / structure.n_node_samples[0]

    def prune_subtree(node: int) -> tuple[Floats, Floats]:
        cost, error = impurity[node] + alphas, np.full(len(alphas), leaf_errors[node])
        if structure.children_left[node] < 0:
            return cost, error
        split_cost, split_error = np.add(
            prune_subtree(structure.children_left[node]), prune_subtree(structure.children_right[node])
        )
        return np.minimum(cost, split_cost), np.where(cost <= split_cost, error, split_error)

    return prune_subtree(0)[1]


def _create_estimator(alpha: float) -> DecisionTreeClassifier:
    return DecisionTreeClassifier(criterion="gini", ccp_alpha=alpha, random_state=0, **LIMITS)


def _build_inputs(sample: StudySample, terms: list[ModelTerm]) -> Floats:
    """Return the input matrix. Without terms it is one constant column, which gives a root-only tree."""
    return build_matrix(sample, terms) if terms else np.zeros((len(sample.event), 1))


def _format_split(term: ModelTerm, threshold: float) -> tuple[str, str]:
    if term.level is None:
        cut = f"{float(f'{threshold:.6g}'):.12g}"  # scikit-learn splits in single precision
        return f"≤ {cut}", f"> {cut}"
    return f"is {term.reference_label}", f"is {term.level}"
