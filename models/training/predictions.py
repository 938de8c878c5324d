"""Predict training rows with the serving code."""

from dataclasses import dataclass

import numpy as np

from models.arrays import Floats, Integers, split_batches
from models.inference.calibration import convert_hazard_to_log_odds, sigmoid
from models.inference.lstm import Lstm
from models.inference.model import RiskModel
from models.training.rows import TrainingRows
from models.training.vocabulary import encode_rows

_DENSE_BATCH_SIZE = 64
SHAP_BATCH_SIZE = 512


@dataclass(frozen=True)
class Predictions:
    risk: Floats
    lstm_risk: Floats | None  # None if the model has no LSTM
    tier: Integers  # index into TIERS
    shap: Floats  # per catalogue feature, in calibrated log-odds


def predict_rows(model: RiskModel, rows: TrainingRows) -> Predictions:
    risk, shap = explain_in_batches(model, rows.current)
    return Predictions(
        risk=risk,
        lstm_risk=predict_lstm_risks(model, rows) if model.optional_lstm else None,
        tier=model.tiers.assign_tiers(model.trees.impute_missing(rows.current)),
        shap=shap,
    )


def explain_in_batches(model: RiskModel, matrix: Floats) -> tuple[Floats, Floats]:
    """Return `model.explain(matrix)`, whose intermediate arrays are several times the size of its result."""
    risk, shap = np.empty(len(matrix)), np.empty(matrix.shape)
    for batch in split_batches(len(matrix), SHAP_BATCH_SIZE):
        risk[batch], shap[batch] = model.explain(matrix[batch])
    return risk, shap


def predict_lstm_risks(model: RiskModel, rows: TrainingRows) -> Floats:
    return sigmoid(model.lstm_calibration(predict_lstm_scores(model.lstm, rows)))


def predict_lstm_scores(lstm: Lstm, rows: TrainingRows) -> Floats:
    """Return the LSTM's uncalibrated log-odds."""
    encoded, log_hazard = encode_rows(lstm.encoder, rows), np.empty(len(rows))
    for batch in split_batches(len(rows), _DENSE_BATCH_SIZE):
        log_hazard[batch] = lstm.predict_weibull(*encoded.get_dense_inputs(batch))[0]
    return convert_hazard_to_log_odds(log_hazard)


def encode_lstm_inputs(model: RiskModel, rows: TrainingRows) -> tuple[Floats, Floats]:
    """Return dense encoded inputs. They are large, so pass a sample of rows."""
    return encode_rows(model.lstm.encoder, rows).get_dense_inputs()
