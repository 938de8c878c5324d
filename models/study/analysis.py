"""Run every analysis on one table. The result dataclasses define the keys of report.json."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fhir_mapping.progress import Progress, ignore_progress
from models.arrays import Mask
from models.study import bivariate, cart, regression
from models.study.clusters import Clustering, find_clusters
from models.study.options import Options
from models.study.performance import (
    ClassAgreement,
    ClassifierMetrics,
    CrossValidationResult,
    compute_agreement,
    compute_performance,
    cross_validate,
)
from models.study.sample import DataSummary, StudySample, is_number, prepare_sample


@dataclass(frozen=True)
class RegressionResult:
    firth: bool
    coefficients: list[regression.TermEstimate]  # empty if no term was kept; the constant comes last
    steps: list[regression.SelectionStep]
    hosmer_lemeshow: regression.HosmerLemeshow | None
    apparent: ClassifierMetrics


@dataclass(frozen=True)
class TreeResult:
    root: cart.CartNode
    leaves_before_pruning: int
    apparent: ClassifierMetrics


@dataclass(frozen=True)
class FittedModels:
    rows: int
    candidates: list[str]  # the variables with p < 0.05
    regression: RegressionResult
    tree: TreeResult
    clustering: Clustering | None
    agreement: ClassAgreement | None


@dataclass(frozen=True)
class OutlierFence:
    variable: str
    limits: tuple[float, float]
    rows: int  # outside the limits


@dataclass(frozen=True)
class OutlierAnalysis:
    rows: int
    fences: list[OutlierFence]
    rerun: FittedModels | None  # None if there are no outliers, or too few rows without them


@dataclass(frozen=True)
class Study:
    options: Options
    data: DataSummary
    bivariate: list[bivariate.BivariateComparison]
    models: FittedModels
    cross_validation: CrossValidationResult
    outliers: OutlierAnalysis


def run_study(table: pd.DataFrame, options: Options, progress: Progress = ignore_progress) -> Study:
    """Analyse `table`, whose cells are strings. Raises ModelError if it cannot be analysed."""
    sample, data_summary = prepare_sample(table, options)
    progress("Fitting the models", 0, 1)
    models = _fit_models(sample, options)
    progress("Fitting the models", 1, 1)
    validation = cross_validate(sample, options, lambda done, total: progress("Cross-validating", done, total))
    progress("Refitting without outliers", 0, None)
    is_outlier, fences = find_outliers(sample, models.candidates)
    inliers = sample.select_rows(~is_outlier)
    rerun = _fit_models(inliers, options) if is_outlier.any() and inliers.has_enough_patients else None
    return Study(
        options,
        data_summary,
        bivariate.compare_variables(sample),
        models,
        validation,
        OutlierAnalysis(int(is_outlier.sum()), fences, rerun),
    )


def _fit_models(sample: StudySample, options: Options) -> FittedModels:
    names = bivariate.screen_variables(sample)
    logistic, steps = regression.select_model(sample, names, resamples=options.resamples, seed=options.seed)
    risk = logistic.predict(sample)
    tree = cart.fit_tree(sample, names, seed=options.seed)
    root = tree.build_node()
    clustering, class_agreement = None, None
    if cluster_result := find_clusters(sample, names, options):
        clustering, labels = cluster_result
        classes = {leaf.number: leaf.risk_class for leaf, _ in root.iter_leaves()}
        class_agreement = compute_agreement(
            [clustering.clusters[i].risk_class for i in labels],
            [classes[leaf] for leaf in tree.get_leaf_numbers(sample)],
        )
    return FittedModels(
        rows=len(sample.event),
        candidates=names,
        regression=RegressionResult(
            logistic.firth,
            regression.build_coefficients(logistic),
            steps,
            regression.run_hosmer_lemeshow(sample.event, risk, len(logistic.beta)),
            compute_performance(sample.event, risk),
        ),
        tree=TreeResult(root, tree.leaves_before_pruning, compute_performance(sample.event, tree.predict(sample))),
        clustering=clustering,
        agreement=class_agreement,
    )


def find_outliers(sample: StudySample, names: Sequence[str]) -> tuple[Mask, list[OutlierFence]]:
    """Return the mask of rows outside Tukey's fences in any numeric variable of `names`, and the fences."""
    is_outlier, fences = np.zeros(len(sample.event), dtype=bool), []
    for name in names:
        column = sample.variables[name]
        if not is_number(column):
            continue
        lower, upper = column.quantile([0.25, 0.75])
        limits = (lower - 1.5 * (upper - lower), upper + 1.5 * (upper - lower))
        is_outside = ~column.between(*limits).to_numpy()
        # With an IQR of 0, as in a mostly-zero count, the fences would remove every informative value.
        if upper > lower and is_outside.any():
            fences.append(OutlierFence(name, limits, int(is_outside.sum())))
            is_outlier |= is_outside
    return is_outlier, fences
