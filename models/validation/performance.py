"""Each model's performance on one validation set, with bootstrap confidence intervals."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from msgspec import Struct

from models.arrays import Floats, Mask
from models.validation import metrics
from models.validation.resampling import (
    Estimate,
    Resamples,
    compute_estimate,
    compute_share_estimate,
    round_significant,
)
from models.validation.suppression import MIN_CELL_SIZE

#: The model whose risk is served, and with which the others are compared.
SERVED_MODEL = "xgboost"
MODEL_NAMES = {
    SERVED_MODEL: "XGBoost",
    "lstm": "LSTM",
    "logistic": "Three-factor logistic",
    "hba1c_alone": "Last HbA1c alone",
}

#: The score column of the LSTM fitted without the learned vocabulary.
PLAIN_LSTM = "plain_lstm"

TOP_SHARE = 0.05
LIST_SHARES = np.array([0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5])
THRESHOLDS = np.array([0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25, 0.3])
_FALSE_POSITIVE_RATES = np.array(
    [0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]
)
# Risk quantiles, denser at the top where the events are.
_CALIBRATION_CUTS = (0.25, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98)


class PrecisionAtK(Struct, frozen=True):
    """Precision and recall in a top share of the ranked list."""

    share: float
    precision: Estimate | None
    recall: Estimate | None
    number_needed_to_contact: Estimate | None


class RiskBand(Struct, frozen=True):
    predicted: float
    observed: Estimate | None


class ModelPerformance(Struct, frozen=True, rename={"precision_at_k": "down_the_list"}):
    auroc: Estimate | None
    auroc_behind_served: Estimate | None  # XGBoost's AUROC less this model's, in the same resamples
    auprc: Estimate | None
    brier: Estimate | None
    calibration_slope: Estimate | None
    observed_over_expected: Estimate | None
    roc: list[
        tuple[float, float]
    ]  # false positive rate and sensitivity, on a fixed grid so that no step is one patient
    calibration: list[RiskBand]
    precision_at_k: list[PrecisionAtK]
    net_benefit: list[Estimate | None]  # at each of the split's thresholds

    def get_precision_at(self, share: float) -> PrecisionAtK:
        return next(depth for depth in self.precision_at_k if depth.share == share)


class SampleCounts(Struct, frozen=True):
    children: int
    children_with_event: int
    rows: int
    rows_with_event: int


class ValidationSplit(Struct, frozen=True, omit_defaults=True):
    """The results on one validation set, or the reason why they are `withheld`."""

    title: str
    description: str
    withheld: str | None = None
    counts: SampleCounts | None = None
    event_rate: Estimate | None = None
    thresholds: list[float] = []
    net_benefit_of_contacting_all: list[Estimate | None] = []
    models: dict[str, ModelPerformance] = {}
    vocabulary_gain: Estimate | None = None  # the LSTM's AUROC less that of one without the learned vocabulary


def count_sample(rows: pd.DataFrame) -> SampleCounts:
    events = rows[rows["label"]]
    return SampleCounts(rows["patient"].nunique(), events["patient"].nunique(), len(rows), len(events))


def is_reportable(rows: pd.DataFrame, min_count: int = MIN_CELL_SIZE) -> bool:
    counts = count_sample(rows)
    return min(counts.children_with_event, counts.children - counts.children_with_event) >= min_count


def measure_performance(
    title: str, description: str, rows: pd.DataFrame, seed: int, min_count: int = MIN_CELL_SIZE
) -> ValidationSplit:
    """Measure each model.

    `rows` has `patient`, `label`, and a risk column for each model of MODEL_NAMES that was run.
    """
    if not is_reportable(rows, min_count):
        return ValidationSplit(title, description, f"Fewer than {min_count} children had an admission, or had none.")
    label, resamples = rows["label"].to_numpy(), Resamples(rows["patient"].to_numpy(), seed)
    risks = {model: rows[model].to_numpy(float) for model in MODEL_NAMES if model in rows}
    contact_all = metrics.compute_net_benefit(np.ones(len(rows)), label, THRESHOLDS, resamples)
    return ValidationSplit(
        title,
        description,
        counts=count_sample(rows),
        event_rate=resamples.estimate_share(label),
        thresholds=THRESHOLDS.tolist(),
        net_benefit_of_contacting_all=[compute_estimate(draws) for draws in contact_all],
        models=_compare_models(risks, label, resamples),
        vocabulary_gain=_measure_vocabulary_gain(rows, label, resamples) if PLAIN_LSTM in rows else None,
    )


def _measure_vocabulary_gain(rows: pd.DataFrame, label: Mask, resamples: Resamples) -> Estimate | None:
    full, plain = (metrics.RankedList(rows[name].to_numpy(float), label, resamples) for name in ("lstm", PLAIN_LSTM))
    return compute_estimate(full.compute_auroc() - plain.compute_auroc())


def _compare_models(risks: Mapping[str, Floats], label: Mask, resamples: Resamples) -> dict[str, ModelPerformance]:
    aurocs, results = {}, {}
    for model, risk in risks.items():
        ranked = metrics.RankedList(risk, label, resamples)
        aurocs[model] = ranked.compute_auroc()
        results[model] = ModelPerformance(
            auroc=compute_share_estimate(aurocs[model], resamples.count_patients(label)),
            auroc_behind_served=None
            if model == SERVED_MODEL
            else compute_estimate(aurocs[SERVED_MODEL] - aurocs[model]),
            auprc=compute_estimate(ranked.compute_auprc()),
            brier=compute_estimate(metrics.compute_brier(risk, label, resamples)),
            calibration_slope=compute_estimate(metrics.compute_calibration_slope(risk, label, resamples)),
            observed_over_expected=compute_estimate(metrics.compute_observed_over_expected(risk, label, resamples)),
            roc=list(
                zip(
                    _FALSE_POSITIVE_RATES.tolist(),
                    map(round_significant, ranked.compute_roc(_FALSE_POSITIVE_RATES)),
                    strict=True,
                )
            ),
            calibration=_measure_risk_bands(risk, label, resamples),
            precision_at_k=_measure_precision_at_k(ranked, risk, label, resamples),
            net_benefit=[
                compute_estimate(draws) for draws in metrics.compute_net_benefit(risk, label, THRESHOLDS, resamples)
            ],
        )
    return results


def _measure_precision_at_k(
    ranked: metrics.RankedList, risk: Floats, label: Mask, resamples: Resamples
) -> list[PrecisionAtK]:
    depths = []
    for share, precisions, recalls in zip(LIST_SHARES, *ranked.compute_precision_recall(LIST_SHARES), strict=True):
        precision = compute_share_estimate(precisions, resamples.count_patients(risk >= np.quantile(risk, 1 - share)))
        recall = compute_share_estimate(recalls, resamples.count_patients(label))
        depths.append(PrecisionAtK(float(share), precision, recall, _invert_share(precision)))
    return depths


def _invert_share(share: Estimate | None) -> Estimate | None:
    if not (share and share.value):
        return None
    low, high = (round_significant(1 / limit) if limit else None for limit in (share.high, share.low))
    return Estimate(round_significant(1 / share.value), low, high)


def _measure_risk_bands(risk: Floats, label: Mask, resamples: Resamples) -> list[RiskBand]:
    band = np.searchsorted(np.quantile(risk, _CALIBRATION_CUTS), risk)
    members = [band == index for index in np.unique(band)]
    while len(members) > 1 and resamples.count_patients(members[-1]) < MIN_CELL_SIZE:
        members[-2:] = [members[-2] | members[-1]]
    return [
        RiskBand(round_significant(risk[rows].mean()), resamples.estimate_share(label, rows))
        for rows in members
        if resamples.count_patients(rows) >= MIN_CELL_SIZE
    ]
