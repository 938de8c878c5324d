"""Fit the regression, the trees on top of it, the LSTM and the tiers, with grouped cross-validation."""

from collections.abc import Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import numpy as np

from fhir_mapping.progress import Progress, ignore_progress
from models.arrays import Floats, Integers, Mask, split_batches
from models.features.catalogue import CONCEPTS, ESTABLISHED_FEATURES, FEATURE_COLUMNS, FEATURES, LOCAL_SLOTS
from models.inference.calibration import LogisticRecalibration, logit, sigmoid
from models.inference.intervals import MISSPECIFICATION_VARIANCE, ResidualVariance, estimate_tree_variance
from models.inference.lstm import Lstm
from models.inference.manifest import ALERT_SHARE
from models.inference.model import RiskModel
from models.inference.tiers import Tiers
from models.statistics import assign_grouped_folds
from models.training.boosting import BoostingOffset, fit_boosted_trees
from models.training.calibration import fit_recalibration, fit_thresholds
from models.training.clustering import fit_tiers, sum_shap_by_concept
from models.training.predictions import SHAP_BATCH_SIZE, Predictions, explain_in_batches, predict_lstm_scores
from models.training.prior import Gaussian, build_design, build_literature_prior
from models.training.regression import ROWS_PER_EVENT, compute_prior_share, fit_linear_model, fit_posterior
from models.training.rows import TrainingRows
from models.training.sample_size import require_sufficient_outcomes
from models.training.threads import start_threads
from models.training.vocabulary import MIN_PATIENT_COUNT

#: The LSTM has no prior. With fewer admitted patients it could rarely pass validation, so it is not fitted.
MIN_LSTM_EVENT_PATIENT_COUNT = 40
_INNER_FOLD_COUNT = 3
#: Each end of a pack's age range needs this many patients at or beyond it.
_MIN_AGE_PATIENT_COUNT = 5


@dataclass(frozen=True)
class FitResult:
    model: RiskModel
    held_out: Predictions  # out-of-fold predictions
    fold: Integers
    linkage: Floats  # Ward linkage of the sample that defined the tiers
    prior: Gaussian
    posterior: Gaussian
    prior_share: float  # see `compute_prior_share`


def fit_model(
    rows: TrainingRows,
    *,
    seed: int,
    prior: Gaussian | None = None,
    use_race: bool = False,
    fold_count: int = 5,
    min_lstm_event_patient_count: int = MIN_LSTM_EVENT_PATIENT_COUNT,
    alert_share: float = ALERT_SHARE,
    progress: Progress = ignore_progress,
) -> FitResult:
    """Fit a model from `prior` (default: the literature), and predict each row out of fold.

    Coefficients, vocabulary, scaling, imputation, selection and early stopping are refitted in each fold.
    """
    require_sufficient_outcomes(rows)
    prior = prior or build_literature_prior()
    fold = assign_folds(rows, fold_count, seed)
    tier, risk = np.empty(len(rows), np.int8), np.empty(len(rows))
    shap = np.zeros(rows.current.shape, order="F")  # the columns that no fold writes take no physical memory

    def predict_fold(is_held_out: Mask) -> None:
        model, *_ = _fit_tiered_model(rows.take(~is_held_out & rows.labelled), prior, seed, use_race)
        risk[is_held_out], fold_shap = explain_in_batches(model, rows.current[is_held_out])
        shap[np.flatnonzero(is_held_out)[:, None], model.used_columns] = fold_shap[:, model.used_columns]
        tier[is_held_out] = model.tiers.assign_tiers(model.trees.impute_missing(rows.current[is_held_out]))

    has_lstm = rows.population.children_with_event >= min_lstm_event_patient_count
    if has_lstm:
        # Before any thread starts, because SciPy fails while torch is partly imported.
        import_module("models.training.recurrent")
    with start_threads(len(rows)) as executor:
        # The LSTM comes first: it needs the most memory, and the allocator keeps some of what the trees free.
        lstm_fit = CrossValidatedLstm(executor, rows, fold, seed=seed, use_race=use_race) if has_lstm else None
        final_fit = executor.submit(lambda: _fit_tiered_model(rows.take(rows.labelled), prior, seed, use_race))
        fold_fits = [executor.submit(predict_fold, fold == index) for index in range(fold_count)]
        if lstm_fit:
            _wait_for_all(lstm_fit.futures, "Fitting the LSTM", progress)
        _wait_for_all([final_fit, *fold_fits], "Fitting the models", progress)
        model, posterior, linkage = final_fit.result()
        model, lstm_risk = fit_thresholds(model, rows.latest, alert_share), None
        if lstm_fit:
            model, lstm_risk = lstm_fit.add_to(model)
        prior_share = compute_prior_share(prior, posterior, np.cov(build_design(rows.current[rows.labelled]).T))
    return FitResult(model, Predictions(risk, lstm_risk, tier, shap), fold, linkage, prior, posterior, prior_share)


def assign_folds(rows: TrainingRows, fold_count: int, seed: int) -> Integers:
    return assign_grouped_folds(rows.patient_index, rows.label & rows.labelled, fold_count, seed)


def _wait_for_all(futures: Sequence[Future[Any]], step: str, progress: Progress) -> None:
    for done_count, future in enumerate(futures):
        progress(step, done_count, len(futures))
        future.result()
    progress(step, len(futures), len(futures))


class CrossValidatedLstm:
    """The fits of an LSTM to all `rows` and without each `fold`, which start at once on `executor`."""

    def __init__(self, executor: Executor, rows: TrainingRows, fold: Integers, *, seed: int, use_race: bool) -> None:
        self._rows, self._fold, self._scores = rows, fold, np.empty(len(rows))

        def predict_fold(is_held_out: Mask) -> None:
            lstm = fit_usable_lstm(rows.take(~is_held_out), seed=seed, use_race=use_race)
            self._scores[is_held_out] = predict_lstm_scores(lstm, rows.take(is_held_out))

        self._final_fit = executor.submit(fit_usable_lstm, rows, seed=seed, use_race=use_race)
        self.futures: list[Future[Any]] = [self._final_fit]
        self.futures += [executor.submit(predict_fold, fold == index) for index in range(fold.max() + 1)]

    def add_to(self, model: RiskModel) -> tuple[RiskModel, Floats]:
        """Return `model` with the LSTM, calibrated on out-of-fold predictions, and each row's out-of-fold risk."""
        for future in self.futures:
            future.result()
        scores, labelled, label = self._scores, self._rows.labelled, self._rows.label
        calibration = fit_recalibration(scores[labelled], label[labelled])
        slope, intercept = _cross_fit_calibration(scores, label, labelled, self._fold)
        model = replace(model, optional_lstm=self._final_fit.result(), lstm_calibration=calibration)
        return model, sigmoid(slope * scores + intercept)


def fit_usable_lstm(rows: TrainingRows, *, seed: int, use_race: bool, learned: bool = True) -> Lstm:
    """Fit an LSTM on every usable feature. `learned` adds the site's codes, answers and words."""
    from models.training.recurrent import fit_lstm  # imported on use: torch takes seconds and 400 MB

    return fit_lstm(rows, _select_usable_columns(rows, use_race), seed=seed, learned=learned)


def fit_served_model(
    rows: TrainingRows, prior: Gaussian, *, seed: int, use_race: bool = False
) -> tuple[RiskModel, Gaussian]:
    """Return a model that gives risks, with no LSTM, tiers or thresholds yet, and the regression's posterior.

    The posterior and the early-stopped trees are already shrunk, and a calibration slope would only add noise.
    """
    rows = rows if rows.labelled.all() else rows.take(rows.labelled)
    posterior, offset = _fit_regression(rows, prior, seed)
    trees, weight = fit_boosted_trees(
        rows.current,
        rows.label,
        offset,
        seed=seed,
        allowed=_select_usable_columns(rows, use_race),
        likely=[FEATURE_COLUMNS[name] for name in (*ESTABLISHED_FEATURES, *LOCAL_SLOTS)],
        directions=[feature.direction for feature in FEATURES],
        rows_per_event=ROWS_PER_EVENT,
    )
    # The covariance is not shrunk, because the trees now estimate the same effects from the same rows.
    parameters = weight * posterior.mean
    parameters[0] += (1 - weight) * offset.centre
    tree_variance = estimate_tree_variance(len(trees.used_columns), rows.population.children_with_event)
    model = RiskModel(
        trees=trees,
        linear=fit_linear_model(replace(posterior, mean=parameters), rows.current),
        calibration=LogisticRecalibration(),
        optional_lstm=None,
        lstm_calibration=LogisticRecalibration(),
        tiers=Tiers((), {}),
        alert_threshold=1.0,
        clinic_average=float(rows.label.mean()),
        ages=compute_age_range(rows),
        residual_variance=ResidualVariance(MISSPECIFICATION_VARIANCE + tree_variance),
    )
    return model, posterior


def _fit_regression(rows: TrainingRows, prior: Gaussian, seed: int) -> tuple[Gaussian, BoostingOffset]:
    design, label = build_design(rows.current), rows.label
    posterior = fit_posterior(prior, design, label)
    fold, held_out = assign_grouped_folds(rows.patient_index, label, _INNER_FOLD_COUNT, seed), np.empty(len(rows))
    for mask in (fold == index for index in range(_INNER_FOLD_COUNT)):
        held_out[mask] = design[mask] @ fit_posterior(prior, design[~mask], label[~mask], start=posterior.mean).mean
    return posterior, BoostingOffset(design @ posterior.mean, held_out, fold, float(logit(label.mean())))


def _select_usable_columns(rows: TrainingRows, use_race: bool) -> list[int]:
    """Return the non-constant features that are observed in enough patients."""
    usable = []
    for column, feature in enumerate(FEATURES):
        observed = ~np.isnan(rows.current[:, column])
        is_common = np.count_nonzero(np.bincount(rows.patient_index[observed])) >= MIN_PATIENT_COUNT
        if is_common and np.ptp(rows.current[observed, column]) > 0 and (use_race or feature.concept != "race"):
            usable.append(column)
    return usable


def _fit_tiered_model(
    rows: TrainingRows, prior: Gaussian, seed: int, use_race: bool
) -> tuple[RiskModel, Gaussian, Floats]:
    """Return the served model of the labelled `rows` with its tiers, the posterior, and the tiers' Ward linkage."""
    model, posterior = fit_served_model(rows, prior, seed=seed, use_race=use_race)
    # Rules may use only the risk's features, so that drivers and missing inputs also explain the tier. A local
    # feature is left out, because the catalogue has no label for its rule.
    columns = [column for column in model.used_columns if FEATURES[column].name not in LOCAL_SLOTS]
    matrix = np.zeros((len(rows), len(FEATURES)), np.float32)
    risk, shap = np.empty(len(rows)), np.empty((len(rows), len(CONCEPTS)))
    for batch in split_batches(len(rows), SHAP_BATCH_SIZE):
        risk[batch], feature_shap = model.explain(rows.current[batch])
        shap[batch] = sum_shap_by_concept(feature_shap)
        matrix[batch, columns] = model.trees.impute_missing(rows.current[batch])[:, columns]
    tiers, linkage = fit_tiers(
        matrix, shap, rows.label, FEATURES, patient_index=rows.patient_index, risk=risk, seed=seed
    )
    return replace(model, tiers=tiers), posterior, linkage


def _cross_fit_calibration(score: Floats, label: Mask, labelled: Mask, fold: Integers) -> tuple[Floats, Floats]:
    """Return each row's calibration slope and intercept, fitted without its fold to avoid optimism."""
    training_masks = (labelled & (fold != fold_index) for fold_index in range(fold.max() + 1))
    calibrations = [fit_recalibration(score[rows], label[rows]) for rows in training_masks]
    return np.array([calibration.slope for calibration in calibrations])[fold], np.array(
        [calibration.intercept for calibration in calibrations]
    )[fold]


def compute_age_range(rows: TrainingRows) -> tuple[int, int]:
    """Return the supported age range in years, ignoring ages that only a few patients reach."""
    age, starts = rows.get_column("age"), np.unique(rows.patient_index, return_index=True)[1]
    youngest, oldest = np.sort(np.minimum.reduceat(age, starts)), np.sort(np.maximum.reduceat(age, starts))
    return int(youngest[_MIN_AGE_PATIENT_COUNT - 1]), int(oldest[-_MIN_AGE_PATIENT_COUNT])
