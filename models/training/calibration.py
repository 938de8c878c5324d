"""Logistic recalibration, the alert threshold, and recalibration of an existing pack to another clinic."""

from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from scipy.optimize import minimize

from models.arrays import Floats, Mask
from models.errors import ModelError
from models.features.catalogue import FEATURE_COLUMNS
from models.inference.calibration import LogisticRecalibration, logit, sigmoid
from models.inference.manifest import FIRST_ADMISSION_SHARE, TIERS, PackManifest, Recalibration
from models.inference.model import RiskModel
from models.inference.pack import Pack
from models.inference.tiers import Tiers
from models.training.clustering import estimate_tier_rate
from models.training.predictions import predict_lstm_scores
from models.training.rows import TrainingRows
from models.training.sample_size import require_sufficient_outcomes
from models.training.vocabulary import MIN_PATIENT_COUNT

# A non-positive slope would invert the ranking and make a model of noise appear to discriminate.
_SLOPE_BOUNDS = (0.05, 3.0)

MIN_RECALIBRATION_EVENT_PATIENT_COUNT = 20


def fit_recalibration(log_odds: Floats, label: Mask) -> LogisticRecalibration:
    """Fit a logistic regression of `label` on a model's log-odds, with a bounded slope."""
    centre, rate = float(log_odds.mean()), float(label.mean())
    design = np.column_stack([log_odds - centre, np.ones(len(label))])

    def compute_loss(weights: Floats) -> tuple[float, Floats]:
        linear_predictor = design @ weights
        loss = (np.logaddexp(0, linear_predictor) - label * linear_predictor).sum()
        return float(loss), (sigmoid(linear_predictor) - label) @ design

    start = [1, np.log(rate / (1 - rate))]
    result = minimize(compute_loss, start, jac=True, bounds=[_SLOPE_BOUNDS, (None, None)], tol=1e-12)
    slope, centred_intercept = result.x.tolist()
    return LogisticRecalibration(slope, centred_intercept - slope * centre)


def compute_alert_threshold(risk: Floats, share: float) -> float:
    """Return the lowest threshold that at most `share` of the risks reach.

    Trees produce many tied risks, so the threshold is raised above a tie that would exceed `share`.
    """
    threshold = np.quantile(risk, 1 - share, method="higher")
    return float(threshold if (risk >= threshold).mean() <= share * 1.001 else threshold * (1 + 1e-9))


def fit_thresholds(model: RiskModel, latest: Floats, alert_share: float) -> RiskModel:
    """Return `model` with thresholds for `latest`, the features of the children who are now on the clinic's list.

    Earlier rows would give too low a threshold, because DKA history accumulates over the years of an export.
    """
    risk, has_no_dka = model.explain(latest)[0], latest[:, FEATURE_COLUMNS["dka_count"]] == 0
    first_admission_threshold = None
    if has_no_dka.any():
        first_admission_threshold = compute_alert_threshold(risk[has_no_dka], FIRST_ADMISSION_SHARE)
    return replace(
        model,
        alert_threshold=compute_alert_threshold(risk, alert_share),
        first_admission_threshold=first_admission_threshold,
    )


def recalibrate_pack(pack: Pack, rows: TrainingRows, mapping: dict[str, Any]) -> tuple[PackManifest, RiskModel]:
    """Refit the calibration, thresholds, clinic average and tier rates. Ranking and tier rules are unchanged."""
    age, model = rows.get_column("age").astype(int), pack.model
    rows = rows.take(np.array([model.supports_age(years) for years in age.tolist()], bool)).take_labelled()
    require_sufficient_outcomes(rows, "recalibrate", MIN_RECALIBRATION_EVENT_PATIENT_COUNT)
    score = logit(replace(model, calibration=LogisticRecalibration()).explain(rows.current)[0])
    calibration = fit_recalibration(score, rows.label)
    if model.optional_lstm:
        model = replace(model, lstm_calibration=fit_recalibration(predict_lstm_scores(model.lstm, rows), rows.label))
    model = replace(
        model,
        calibration=calibration,
        tiers=_update_tier_rates(model, rows, sigmoid(calibration(score))),
        clinic_average=float(rows.label.mean()),
        residual_variance=model.residual_variance.add_calibration_error(rows.population.children_with_event),
    )
    model = fit_thresholds(model, rows.latest, pack.manifest.alert_share)
    manifest = msgspec.structs.replace(
        pack.manifest,
        # A pack is labelled simulated if its training data or its recalibration data is.
        trained_on="simulated" if rows.simulated else pack.trained_on,
        held_by=rows.held_by,
        mapping=mapping,
        validation=(),
        recalibration=Recalibration(pack.id, rows.population),
    )
    return manifest, model


def _update_tier_rates(model: RiskModel, rows: TrainingRows, risk: Floats) -> Tiers:
    tiers, rates = model.tiers, {}
    tier = tiers.assign_tiers(model.trees.impute_missing(rows.current))
    for name in tiers.rates:
        in_tier = tier == TIERS.index(name)
        if (patient_count := len(np.unique(rows.patient_index[in_tier]))) < MIN_PATIENT_COUNT:
            raise ModelError(
                f"cannot recalibrate: the {name} tier has {patient_count} patients, "
                f"expected at least {MIN_PATIENT_COUNT}; use t1d-cds train --prior instead"
            )
        rates[name] = estimate_tier_rate(rows.label[in_tier], rows.patient_index[in_tier], risk[in_tier])
    return Tiers(tiers.leaves, rates)
