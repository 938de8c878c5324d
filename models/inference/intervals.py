"""The 95% interval of a risk: a normal distribution of its log-odds."""

import numpy as np
from msgspec import Struct

from models.arrays import Floats
from models.inference.calibration import sigmoid
from models.inference.manifest import PackManifest

NORMAL_QUANTILE = 1.96
#: The error of the model's form, which more data do not reduce. The learning benchmark checks the resulting coverage.
MISSPECIFICATION_VARIANCE = 0.2**2
# Each input of a tree ensemble costs about this many parameters: a location and a height.
_PARAMETERS_PER_INPUT = 2


class ResidualVariance(Struct, frozen=True):
    """The variance of the log-odds that the regression's covariance does not cover."""

    constant: float = MISSPECIFICATION_VARIANCE
    slope: float = 0.0  # multiplies the squared distance from the model's baseline

    def add_calibration_error(self, event_patient_count: int) -> "ResidualVariance":
        """Add the error of an intercept and a slope that were fitted to `event_patient_count` admitted patients."""
        return ResidualVariance(self.constant + 1 / event_patient_count, self.slope + 1 / event_patient_count)


def estimate_tree_variance(input_count: int, event_patient_count: int) -> float:
    """Return the mean sampling variance of fitted log-odds: the parameter count over the effective event count."""
    return _PARAMETERS_PER_INPUT * input_count / event_patient_count


def derive_residual_variance(manifest: PackManifest, input_count: int) -> ResidualVariance:
    """Return the variance of a format 1 pack, which stores none, from its sample size and its trees' input count."""
    event_patient_count = max(manifest.population.children_with_event, 1)
    variance = ResidualVariance(MISSPECIFICATION_VARIANCE + estimate_tree_variance(input_count, event_patient_count))
    calibration_population = manifest.recalibration.population if manifest.recalibration else manifest.population
    return variance.add_calibration_error(max(calibration_population.children_with_event, 1))


def compute_interval(log_odds: Floats, variance: Floats) -> Floats:
    """Return one row of low and high risk per element of `log_odds`."""
    return sigmoid(log_odds[:, None] + np.outer(np.sqrt(variance), [-NORMAL_QUANTILE, NORMAL_QUANTILE]))
