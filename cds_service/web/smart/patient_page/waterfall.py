"""Lay out Shapley values as a waterfall plot, from the baseline risk to the predicted risk."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple, Protocol

import numpy as np

from cds_service.web.smart.patient_page.svg import LinearScale
from models.assessment.display import MIN_ABS_SHAP
from models.inference.calibration import sigmoid

_MAX_SEPARATE_STEPS = 5
_SMALL_SHAP, _LARGE_SHAP = math.log(1.25), math.log(2)

_TICK_RISKS = (0.001, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2, 0.3, 0.5, 0.8, 0.95)
_MIN_BAR_WIDTH = 0.6  # percent of the axis width
_MIN_TICK_SPACING = 16


class Contribution(Protocol):
    @property
    def label(self) -> str: ...

    @property
    def shap(self) -> float: ...


@dataclass(frozen=True, slots=True)
class WaterfallStep:
    """One bar. `start` and `end` are percentages of the width of a log-odds axis."""

    contributions: Sequence[Contribution]  # several in the last step, which merges the smallest
    shap: float
    start: float
    end: float
    risk: float  # after this step

    @property
    def left(self) -> float:
        return min(self.start, self.end)

    @property
    def width(self) -> float:
        return round(max(abs(self.end - self.start), _MIN_BAR_WIDTH), 1)


@dataclass(frozen=True, slots=True)
class Waterfall:
    baseline: float
    start: float
    end: float
    steps: Sequence[WaterfallStep]
    ticks: Sequence[tuple[float, str]]


def build_waterfall(baseline_log_odds: float, contributions: Sequence[Contribution]) -> Waterfall:
    """Small contributions are merged into one step, so the last step ends at the predicted risk."""
    ordered = sorted(contributions, key=lambda contribution: -abs(contribution.shap))
    separate_count = len(ordered) if len(ordered) <= _MAX_SEPARATE_STEPS + 1 else _MAX_SEPARATE_STEPS
    groups = [
        group
        for group in [*([contribution] for contribution in ordered[:separate_count]), ordered[separate_count:]]
        if group
    ]
    group_shaps = [sum(contribution.shap for contribution in group) for group in groups]
    totals = list(accumulate(group_shaps, initial=baseline_log_odds))
    # The axis spans at least 1.6 log-odds, so that a small step is not exaggerated.
    margin = max(0.2, (1.6 - (max(totals) - min(totals))) / 2)
    scale = LinearScale(min(totals) - margin, max(totals) + margin)
    positions = [scale.project(total, 0, 100) for total in totals]
    risks = sigmoid(np.array(totals)).tolist()
    steps = [
        WaterfallStep(group, group_shaps[index], positions[index], positions[index + 1], risks[index + 1])
        for index, group in enumerate(groups)
    ]
    return Waterfall(risks[0], positions[0], positions[-1], steps, _select_ticks(scale))


class Effect(NamedTuple):
    direction: Literal["raises", "lowers", "level"]
    text: str
    odds_ratio: float


def describe_effect(shap: float) -> Effect:
    """Put a contribution in words. An odds ratio would be misread as a multiple of the risk."""
    if abs(shap) < MIN_ABS_SHAP:
        return Effect("level", "little effect", math.exp(shap))
    degree = " a lot" if abs(shap) >= _LARGE_SHAP else " a little" if abs(shap) < _SMALL_SHAP else ""
    direction: Literal["raises", "lowers"] = "raises" if shap > 0 else "lowers"
    return Effect(direction, f"{direction} it{degree}", math.exp(shap))


def _select_ticks(scale: LinearScale) -> list[tuple[float, str]]:
    ticks: list[tuple[float, str]] = []
    for risk in _TICK_RISKS:
        position = scale.project(math.log(risk / (1 - risk)), 0, 100)
        if 3 <= position <= 97 and (not ticks or position - ticks[-1][0] >= _MIN_TICK_SPACING):
            ticks.append((position, f"{100 * risk:g}%"))
    return ticks
