"""Has it drifted? The inputs on the data end date against the baseline date, and on the latest list."""

from collections.abc import Mapping, Sequence
from datetime import date

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from models.features.catalogue import FEATURES
from models.monitoring.programme import JoinedProgramme
from models.validation.drift import InputShift, compare_samples
from models.validation.suppression import MIN_CELL_SIZE

# A resource type has gone missing if the share of patients who have it falls to this fraction.
_MAX_COVERAGE_RATIO = 0.8
_MIN_COVERAGE_DROP = 0.05


class TypeCoverage(Struct, frozen=True):
    resource_type: str
    shares: tuple[float, float]  # of patients with a record, on the first and on the latest list
    has_fallen: bool


class InputDrift(Struct, frozen=True):
    baseline_date: date
    shifts: list[InputShift]  # largest first; empty if too few children were on the clinic's list
    coverage: list[TypeCoverage]


def measure_input_drift(programme: JoinedProgramme, baseline_date: date, input_labels: Mapping[int, str]) -> InputDrift:
    """`input_labels` gives the label of each catalogue column to compare."""
    before, now = (
        np.array([values for history in programme.histories if (values := history.features[side]) is not None])
        for side in (0, 1)
    )
    shifts = []
    if min(len(before), len(now)) >= MIN_CELL_SIZE:
        for column, label in input_labels.items():
            if not (np.isnan(before[:, column]).all() and np.isnan(now[:, column]).all()):
                shift = compare_samples(label, before[:, column], now[:, column])
                # A mean that includes the code for "never" is not a number of days.
                shifts.append(replace(shift, mean=(None, None)) if FEATURES[column].encodes_never else shift)
    shifts.sort(key=lambda shift: (shift.size == "small", -shift.stability_index))
    summaries = [served.input_shares for served in programme.record.lists if served.input_shares]
    return InputDrift(baseline_date, shifts, _compare_coverage(summaries))


def _compare_coverage(summaries: Sequence[Mapping[str, float]]) -> list[TypeCoverage]:
    if len(summaries) < 2:
        return []
    pairs = {name: (share, summaries[-1].get(name, 0)) for name, share in sorted(summaries[0].items())}
    return [
        TypeCoverage(
            name, (round(old, 2), round(new, 2)), new < _MAX_COVERAGE_RATIO * old and old - new >= _MIN_COVERAGE_DROP
        )
        for name, (old, new) in pairs.items()
    ]
