"""Replicate the XGBoost study's design (doi:10.2196/53338) on this cohort, for comparison.

Its label is an admission at any time after diagnosis. Duration is then also time at risk, and some HbA1c results follow
the admission, so its metrics do not describe a forecast.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xgboost
from msgspec import Struct
from sklearn.metrics import precision_recall_fscore_support, roc_auc_score
from sklearn.model_selection import StratifiedKFold, train_test_split

from models.arrays import Floats, Mask
from models.published.dka_tier import DURATION_YEARS, EVER_ADMITTED, HBA1C_PERCENT, Tier
from models.validation.patient_description import HBA1C_BY_MONTH, STUDY_FEATURES
from models.validation.resampling import round_significant
from models.validation.suppression import MIN_CELL_SIZE

#: Per class. With fewer, the tuning set (10% of a training fold) would hold almost no events.
MIN_CLASS_SIZE = 30
_FOLD_COUNT = 5
_DEPTHS = (2, 3, 5)
_MAX_TREE_COUNT = 100


class ReplicationScores(Struct, frozen=True):
    """Mean and standard deviation over the folds, using HbA1c results up to `month` months after onset."""

    month: int
    auroc: tuple[float, float]
    weighted_precision: tuple[float, float]
    weighted_recall: tuple[float, float]
    weighted_f1: tuple[float, float]


class PublishedTier(Struct, frozen=True):
    name: str
    children: int
    ever_admitted: float
    in_the_study: float


class StudyReplication(Struct, frozen=True):
    children: int
    ever_admitted: int
    steps: list[ReplicationScores]
    published_tiers: list[PublishedTier]  # empty where a tier is small


def replicate_study(patients: pd.DataFrame, label: Mask, seed: int) -> StudyReplication | None:
    """Run the study's design on `patients`, one row each. Return None if either class is too small."""
    if min(label.sum(), (~label).sum()) < MIN_CLASS_SIZE:
        return None
    table = patients[list(STUDY_FEATURES)].to_numpy(float)
    scores = np.empty((len(HBA1C_BY_MONTH), _FOLD_COUNT, 4))
    for fold, (train, test) in enumerate(
        StratifiedKFold(_FOLD_COUNT, shuffle=True, random_state=seed).split(table, label)
    ):
        fit_set, tuning_set = train_test_split(train, test_size=0.1, stratify=label[train], random_state=seed)
        parameters, tree_count = _tune_parameters(table[fit_set], label[fit_set], table[tuning_set], label[tuning_set])
        for step, name in enumerate(HBA1C_BY_MONTH.values()):
            inputs = table[:, : STUDY_FEATURES.index(name) + 1]
            model = xgboost.train(parameters, xgboost.DMatrix(inputs[fit_set], label[fit_set], nthread=1), tree_count)
            scores[step, fold] = _compute_scores(model.inplace_predict(inputs[test]), label[test])
    steps = [
        ReplicationScores(
            month, *((round_significant(folds.mean()), round_significant(folds.std(ddof=1))) for folds in measures.T)
        )
        for month, measures in zip(HBA1C_BY_MONTH, scores, strict=True)
    ]
    return StudyReplication(len(label), int(label.sum()), steps, _apply_published_tiers(patients, label))


def _tune_parameters(table: Floats, label: Mask, tune_table: Floats, tune_label: Mask) -> tuple[dict[str, Any], int]:
    """Return the parameters and tree count with the lowest class-weighted loss on the tuning set."""
    weight = (~label).sum() / label.sum()
    fit_set = xgboost.DMatrix(table, label, nthread=1)
    tuning_set = xgboost.DMatrix(tune_table, tune_label, weight=np.where(tune_label, weight, 1), nthread=1)
    trials = []
    for depth in _DEPTHS:
        parameters = {
            "objective": "binary:logistic", "scale_pos_weight": weight, "base_score": 0.5, "max_depth": depth,
            "eta": 0.15, "max_bin": 64, "nthread": 1,
        }  # fmt: skip
        model = xgboost.train(
            parameters,
            fit_set,
            _MAX_TREE_COUNT,
            evals=[(tuning_set, "tune")],
            early_stopping_rounds=15,
            verbose_eval=False,
        )
        trials.append((model.best_score, parameters, model.best_iteration + 1))
    return min(trials, key=lambda trial: trial[0])[1:]


def _compute_scores(probability: Floats, label: Mask) -> Sequence[float]:
    weighted = precision_recall_fscore_support(label, probability >= 0.5, average="weighted", zero_division=0)
    return [roc_auc_score(label, probability), *weighted[:3]]


def _apply_published_tiers(patients: pd.DataFrame, label: Mask) -> list[PublishedTier]:
    recent, hba1c = patients["duration"] < DURATION_YEARS, patients[HBA1C_BY_MONTH[12]]
    tiers: dict[Tier, pd.Series[bool]] = {
        "low": recent,
        "medium": ~recent & (hba1c < HBA1C_PERCENT),
        "high": ~recent & (hba1c >= HBA1C_PERCENT),
    }
    if min(members.sum() for members in tiers.values()) < MIN_CELL_SIZE:
        return []
    return [
        PublishedTier(name, int(members.sum()), round(float(label[members].mean()), 2), EVER_ADMITTED[name] / 100)
        for name, members in tiers.items()
    ]
