"""Assign a tree leaf or a cluster, enumerating all values of the unknown predictors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from models.published.groups import RISK_CLASSES, PredictorValues, PublishedGroup, RiskClass
from models.published.measured import MeasuredControl

#: The values that each predictor could have: one, where it is known.
CandidateValues = Mapping[str, Sequence[bool | str | float]]


@dataclass(frozen=True, slots=True)
class GroupAssignment:
    groups: tuple[PublishedGroup, ...]  # every group that the child could be in, lowest class first
    may_fit_none: bool
    open_predictors: tuple[str, ...]  # the unknown ones on which the class depends
    settled_by: tuple[str, ...]  # those of them that would each settle it alone
    withheld: bool  # the class is settled, and the measured values contradict it

    @property
    def risk_class(self) -> RiskClass | None:
        """The class, or None if it is undetermined or contradicted by the measurements."""
        return None if self.open_predictors or self.withheld or not self.groups else self.groups[0].risk_class


def assign_group(
    find_group: Callable[[PredictorValues], PublishedGroup | None],
    names: Sequence[str],
    candidates: CandidateValues,
    measured: MeasuredControl,
) -> GroupAssignment:
    cases = {
        values: find_group(dict(zip(names, values, strict=True))) for values in product(*(candidates[n] for n in names))
    }
    classes = {values: group.risk_class if group else None for values, group in cases.items()}

    indices = range(len(names))
    open_indices = [i for i in indices if not _determines_class(classes, [other for other in indices if other != i])]
    groups = sorted({group for group in cases.values() if group}, key=lambda g: (RISK_CLASSES.index(g.risk_class), g))
    return GroupAssignment(
        groups=tuple(groups),
        may_fit_none=None in cases.values(),
        open_predictors=tuple(names[i] for i in open_indices),
        settled_by=tuple(names[i] for i in open_indices if _determines_class(classes, [i])),
        withheld=bool(groups) and not open_indices and contradicts_measurements(measured, groups[0].risk_class),
    )


def _determines_class(
    classes: Mapping[tuple[bool | str | float, ...], RiskClass | None], indices: Sequence[int]
) -> bool:
    """Return whether the predictors at `indices` determine the class."""
    first_classes: dict[tuple[object, ...], RiskClass | None] = {}
    return all(
        first_classes.setdefault(tuple(case[i] for i in indices), risk_class) == risk_class
        for case, risk_class in classes.items()
    )


def contradicts_measurements(measured: MeasuredControl, expected: RiskClass) -> bool:
    """Return whether `expected` is low despite a poor mean or latest HbA1c, or high although neither is poor."""
    if measured.poor_control or measured.latest_is_poor:
        return expected == "low"
    return expected == "high" and measured.poor_control is not None
