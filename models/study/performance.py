"""Apparent and cross-validated performance of the models, and agreement between the tree and the clusters."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import sqrt

import numpy as np
from sklearn.metrics import roc_auc_score, roc_curve
from statsmodels.stats.inter_rater import cohens_kappa

from models.arrays import Floats, Mask
from models.published.groups import RISK_CLASSES, RiskClass
from models.study import bivariate, cart, regression
from models.study.options import Options
from models.study.sample import DataSummary, StudySample

FOLD_COUNT = 5
#: For the BCa rule of selection inside a fold, where only the interval's side of zero matters.
FOLD_RESAMPLES = 500
# Folds share training rows, so a cross-validated AUROC varies more under the null than its usual standard error says.
_MIN_STANDARD_ERRORS = 2.5
_MIN_AUROC = 0.55
# Landis and Koch's labels, by the upper limit of each band.
_STRENGTHS = ((0.2, "slight"), (0.4, "fair"), (0.6, "moderate"), (0.8, "substantial"), (1.0, "almost perfect"))


@dataclass(frozen=True)
class ClassifierMetrics:
    """Discrimination, and classification metrics at a threshold of 0.5."""

    auroc: float
    accuracy: float
    sensitivity: float
    specificity: float
    roc: list[tuple[float, float]]  # false and true positive rates


@dataclass(frozen=True)
class CrossValidatedMetrics:
    auroc: float  # the mean over folds: pooled predictions are biased by differing base rates
    sd: float
    roc: list[tuple[float, float]]


@dataclass(frozen=True)
class CrossValidationResult:
    folds: int
    repeats: int
    regression: CrossValidatedMetrics
    tree: CrossValidatedMetrics
    selected: dict[str, float]  # the share of folds in which the regression kept each term


@dataclass(frozen=True)
class ClassAgreement:
    counts: list[list[int]]  # rows are cluster classes and columns tree classes, from low to high
    kappa: float | None  # None where either method gives one class to all
    p: float | None
    strength: str | None


def compute_chance_limit(data: DataSummary) -> float:
    """Return the cross-validated AUROC up to which a model is taken to be no better than chance."""
    patient_count, event_share = data.children or data.rows, data.events / data.rows
    null_variance = (patient_count + 1) / (12 * patient_count**2 * event_share * (1 - event_share))
    return max(_MIN_AUROC, 0.5 + _MIN_STANDARD_ERRORS * sqrt(null_variance))


def compute_performance(event: Mask, risk: Floats) -> ClassifierMetrics:
    risk = risk.round(12)
    is_correct = (risk >= 0.5) == event
    false_rate, true_rate, _ = roc_curve(event, risk)
    curve = list(zip(false_rate, true_rate, strict=True))
    return ClassifierMetrics(
        roc_auc_score(event, risk), is_correct.mean(), is_correct[event].mean(), is_correct[~event].mean(), curve
    )


def cross_validate(
    sample: StudySample, options: Options, on_progress: Callable[[int, int], None]
) -> CrossValidationResult:
    """Run repeated grouped cross-validation, redoing screening, selection and pruning within each fold."""
    repeats = 5 if len(sample.event) <= 300 else 2 if len(sample.event) <= 1_000 else 1
    splits = [split for repeat in range(repeats) for split in sample.split_folds(FOLD_COUNT, options.seed + repeat)]
    scores: list[tuple[ClassifierMetrics, ClassifierMetrics]] = []
    selection_counts: Counter[str] = Counter()
    for index, (train_rows, test_rows) in enumerate(splits):
        on_progress(index, len(splits))
        train, test = sample.select_rows(train_rows), sample.select_rows(test_rows)
        names = bivariate.screen_variables(train)
        logistic, _ = regression.select_model(train, names, resamples=FOLD_RESAMPLES, seed=options.seed)
        tree = cart.fit_tree(train, names, seed=options.seed)
        selection_counts.update(term.label for term in logistic.terms)
        if 0 < test.event.mean() < 1:
            scores.append(
                (
                    compute_performance(test.event, logistic.predict(test)),
                    compute_performance(test.event, tree.predict(test)),
                )
            )
    regression_scores, tree_scores = zip(*scores, strict=True)
    selected = {term: count / len(splits) for term, count in selection_counts.most_common()}
    return CrossValidationResult(
        FOLD_COUNT, repeats, _average_folds(regression_scores), _average_folds(tree_scores), selected
    )


def _average_folds(scores: Sequence[ClassifierMetrics]) -> CrossValidatedMetrics:
    aurocs = np.array([score.auroc for score in scores])
    grid = np.linspace(0, 1, 101)
    mean_curve = np.mean([np.interp(grid, *np.transpose(score.roc)) for score in scores], axis=0)
    return CrossValidatedMetrics(aurocs.mean(), aurocs.std(ddof=1), [(0, 0), *zip(grid, mean_curve, strict=True)])


def compute_agreement(by_cluster: Sequence[RiskClass], by_tree: Sequence[RiskClass]) -> ClassAgreement:
    pairs = Counter(zip(by_cluster, by_tree, strict=True))
    counts = [[pairs[cluster_class, tree_class] for tree_class in RISK_CLASSES] for cluster_class in RISK_CLASSES]
    if min(len(set(by_cluster)), len(set(by_tree))) < 2:
        return ClassAgreement(counts, None, None, None)
    with np.errstate(invalid="ignore", divide="ignore"):  # perfect agreement has no variance
        result = cohens_kappa(counts)
    strength = (
        "poor"
        if result.kappa < 0
        else next(label for upper_limit, label in _STRENGTHS if round(result.kappa, 2) <= upper_limit)
    )
    return ClassAgreement(counts, result.kappa, result.pvalue_two_sided, strength)
