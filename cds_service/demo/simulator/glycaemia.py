"""HbA1c over time: onset, partial remission, then a patient-specific level with autocorrelated drift."""

from itertools import pairwise
from math import exp, log, sqrt
from random import Random

from cds_service.demo.simulator.trajectory import DAYS_PER_YEAR, Hba1cPattern, Hba1cReading

#: Upper limit of point-of-care analysers, in percent.
ANALYSER_LIMIT = 14.0

# Years since onset: median HbA1c, and the scale factor of each patient's deviation from it.
_REMISSION = ((0.0, 11.2, 0.8), (0.2, 7.2, 0.8), (0.5, 7.3, 1.0), (1.0, 7.85, 1.06), (2.0, 8.65, 1.0))
# Log ratio of a patient's level to the median.
_LEVELS = {"low": -0.125, "middling": -0.01, "high": 0.2, "rising": -0.04}
_RISE, _RISE_YEARS = 0.28, 5.0
_DRIFT, _DRIFT_YEARS, _NOISE = 0.112, 1.0, 0.07


def convert_to_ifcc(percent: float) -> int:
    return round((percent - 2.152) / 0.09148)


def build_reading(
    ordinal: int, available_ordinal: int, percent: float, *, ifcc: bool, point_of_care: bool = False
) -> Hba1cReading:
    percent = min(max(percent, 4.6), 18.5)
    if ifcc:
        return Hba1cReading(ordinal, available_ordinal, round(0.09148 * convert_to_ifcc(percent) + 2.152, 1))
    if point_of_care and percent > ANALYSER_LIMIT:
        return Hba1cReading(ordinal, available_ordinal, ANALYSER_LIMIT, above=True)
    return Hba1cReading(ordinal, available_ordinal, round(percent, 1))


class Hba1cProcess:
    """One patient's HbA1c as a stochastic process. Call `sample` with ascending date ordinals."""

    def __init__(self, rng: Random, onset: int, pattern: Hba1cPattern) -> None:
        self._rng = rng
        self._onset = self._last_ordinal = onset
        self._level = _LEVELS[pattern] + rng.gauss(0, 0.04)
        self._rise = _RISE if pattern == "rising" else 0.0
        self._drift = rng.gauss(0, _DRIFT)

    def sample(self, ordinal: int) -> float:
        autocorrelation = exp((self._last_ordinal - ordinal) / DAYS_PER_YEAR / _DRIFT_YEARS)
        self._drift = autocorrelation * self._drift + self._rng.gauss(
            0, _DRIFT * sqrt(1 - autocorrelation * autocorrelation)
        )
        self._last_ordinal = ordinal
        years = (ordinal - self._onset) / DAYS_PER_YEAR
        median, spread = _interpolate_remission(years)
        deviation = self._level + self._rise * min(max(years - 1, 0) / _RISE_YEARS, 1) + self._drift
        return exp(log(median) + spread * (deviation + self._rng.gauss(0, _NOISE)))


def _interpolate_remission(years: float) -> tuple[float, float]:
    for (start, median, spread), (stop, next_median, next_spread) in pairwise(_REMISSION):
        if years < stop:
            fraction = (years - start) / (stop - start)
            return median + fraction * (next_median - median), spread + fraction * (next_spread - spread)
    return _REMISSION[-1][1:]
