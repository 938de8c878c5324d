"""Main-effect curves: the log-odds as a function of one input, and the range where they change most."""

from itertools import combinations

import numpy as np
import pandas as pd
from msgspec import Struct

from models.arrays import Floats, Integers
from models.validation.resampling import round_significant
from models.validation.suppression import MIN_CELL_SIZE

_BIN_COUNT = 20
_MIN_POINT_COUNT = 4
# A range is steep if it holds this much of the whole change, in no more than this much of the input's range.
_STEEP_CHANGE, _STEEP_WIDTH = 0.7, 0.6
_MIN_CHANGE = 0.2  # in log-odds: about a fifth more risk


class MainEffect(Struct, frozen=True):
    name: str
    values: list[float]  # bin means
    log_odds: list[float]
    steep: tuple[float, float] | None


def compute_main_effect(name: str, values: Floats, effect: Floats, patient_index: Integers) -> MainEffect | None:
    """Return the binned curve, or None if the input has too few distinct values."""
    rows = pd.DataFrame({"value": values, "effect": effect, "patient": patient_index}).dropna()
    if rows.empty:
        return None
    cuts = np.unique(np.quantile(rows["value"], np.linspace(0, 1, _BIN_COUNT + 1)[1:-1]))
    points = rows.groupby(np.searchsorted(cuts, rows["value"])).agg(
        value=("value", "mean"), effect=("effect", "mean"), patient_count=("patient", "nunique")
    )
    points = points[points["patient_count"] >= MIN_CELL_SIZE]
    if len(points) < _MIN_POINT_COUNT:
        return None
    # Round to about 1% of the range, the resolution of the bins.
    digits = 1 - int(np.floor(np.log10(np.ptp(points["value"].to_numpy()) / 2)))
    x, y = (
        [round(float(value), digits) for value in points["value"]],
        [round_significant(value) for value in points["effect"]],
    )
    return MainEffect(name, x, y, find_steep_range(x, y))


def find_steep_range(x: list[float], y: list[float]) -> tuple[float, float] | None:
    """Return the narrowest range that holds most of the change, or None if the change is uniform or small."""
    if max(y) - min(y) < _MIN_CHANGE:
        return None
    min_change = _STEEP_CHANGE * (max(y) - min(y))
    ranges = [(x[i], x[j]) for i, j in combinations(range(len(x)), 2) if abs(y[j] - y[i]) >= min_change]
    narrow = [(low, high) for low, high in ranges if high - low <= _STEEP_WIDTH * (x[-1] - x[0])]
    return min(narrow, key=lambda ends: ends[1] - ends[0], default=None)
