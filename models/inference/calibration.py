"""Log-odds transforms. Recalibration is linear in log-odds, so SHAP values still sum to the calibrated risk."""

import numpy as np
from msgspec import Struct

from models.arrays import Floats


class LogisticRecalibration(Struct, frozen=True):
    slope: float = 1.0
    intercept: float = 0.0

    def __call__(self, log_odds: Floats) -> Floats:
        return self.slope * log_odds + self.intercept


def sigmoid(log_odds: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -log_odds))


def logit(probability: Floats) -> Floats:
    """Return the log-odds of `probability`, which the caller must keep strictly between 0 and 1."""
    return np.log(probability / (1 - probability))


def convert_hazard_to_log_odds(log_hazard: Floats) -> Floats:
    """Return the log-odds of an event, given the log of its cumulative hazard."""
    hazard = np.exp(log_hazard.astype(np.float64))
    return np.asarray(hazard + np.log(-np.expm1(-hazard)))
