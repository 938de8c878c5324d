"""Compare a clinic's inputs with a pack's training data and with its own previous year. No outcome is needed."""

from collections.abc import Collection, Iterable, Mapping
from datetime import date

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from models.arrays import Floats, Integers
from models.features.catalogue import FEATURE_COLUMNS, LONG_AGO_DAYS, FeatureSpec
from models.features.periods import PERIOD_DAYS
from models.inference.model import RiskModel
from models.inference.pack import Pack
from models.training.rows import TrainingRows
from models.training.vocabulary import MIN_PATIENT_COUNT
from models.validation.codes import CodeComparison, compare_codes
from models.validation.context import ReportContext
from models.validation.drift import InputDistribution, InputShift, compare_samples, measure_shift
from models.validation.reference import TrainingReference
from models.validation.suppression import MIN_CELL_SIZE
from models.validation.tables import format_feature_title

_YEAR_DAYS = 4 * PERIOD_DAYS


class InputComparison(Struct, frozen=True, kw_only=True):
    drift: list[InputShift] | None = None  # from the training data; None in training, and for a pooled pack
    recent_drift: list[InputShift] = []  # of the list on the data end date, from that on `recent_drift_since`
    recent_drift_since: date | None = None
    codes: CodeComparison | None = None
    absent_types: list[str] = []  # the pack reads these FHIR resource types, and the records hold none
    missing_inputs: list[str] = []  # the risk uses these inputs, and no patient has a value


def compare_with_previous_year(model: RiskModel, data: TrainingRows, context: ReportContext) -> InputComparison:
    """Compare the list on the data end date with that of a year before, or of the earliest date after that."""
    dates, counts = np.unique(data.as_of, return_counts=True)
    dates = dates[(dates >= np.datetime64(data.end) - _YEAR_DAYS) & (counts >= MIN_PATIENT_COUNT)]
    if not len(dates) or len(data.latest) < MIN_CELL_SIZE:
        return InputComparison()
    earlier = data.current[data.as_of == dates[0]]
    shifts = (
        replace(
            compare_samples(_format_input_label(context.features[column]), earlier[:, column], data.latest[:, column]),
            drives_risk=column in model.used_columns,
            dates="latest",
        )
        for column in model.columns
    )
    return InputComparison(recent_drift=_sort_shifts(shifts), recent_drift_since=dates[0].item())


def compare_with_training(
    pack: Pack, reference: TrainingReference, data: TrainingRows, since: date | None, context: ReportContext
) -> InputComparison:
    """`data` includes the rows whose outcome is not known yet. Those before `since` are not compared with training."""
    model, comparison = pack.model, compare_with_previous_year(pack.model, data, context)
    is_selected = data.as_of >= np.datetime64(since or date.min)
    data = data.take(is_selected) if len(np.unique(data.patient_index[is_selected])) >= MIN_CELL_SIZE else data
    training_count, shifts = sum(reference.fingerprints[-1].buckets), None
    if distributions := reference.distributions:
        shifts = _measure_shifts(model, distributions, training_count, data.current, data.patient_index, context)
        latest_index = np.arange(len(data.latest))
        latest = _measure_shifts(model, distributions, training_count, data.latest, latest_index, context)
        # Years of older rows dilute a recent change. Without one, today's list differs by its longer histories alone.
        changed = {shift.name for shift in comparison.recent_drift if shift.size != "small"}
        shifts |= {
            name: replace(shift, dates="latest")
            for name, shift in latest.items()
            if shift.name in changed and shift.stability_index > shifts[name].stability_index
        }
    code_shares = reference.code_shares

    def find_names(tokens: Collection[str]) -> dict[str, str]:
        # The search for an absent code reads every file, so the stored names are used first.
        return reference.code_names | context.find_code_names(set(tokens).difference(reference.code_names))

    return replace(
        comparison,
        drift=_sort_shifts(shifts.values()) if shifts else None,
        codes=compare_codes(data, code_shares, training_count, find_names) if code_shares else None,
        absent_types=[name for name in pack.inputs if name not in data.inputs],
        missing_inputs=[
            context.features[column].label for column in model.used_columns if np.isnan(data.current[:, column]).all()
        ],
    )


def _measure_shifts(
    model: RiskModel,
    distributions: Mapping[str, InputDistribution],
    reference_count: int,
    matrix: Floats,
    patient_index: Integers,
    context: ReportContext,
) -> dict[str, InputShift]:
    shifts = {}
    for name, distribution in distributions.items():
        column = FEATURE_COLUMNS[name]
        label = _format_input_label(context.features[column])
        shift = measure_shift(label, distribution, reference_count, matrix[:, column], patient_index)
        shifts[name] = replace(shift, drives_risk=column in model.used_columns)
    return shifts


def _format_input_label(feature: FeatureSpec) -> str:
    if feature.encodes_never:
        return f"{feature.label} (days; never counts as {LONG_AGO_DAYS:,})"
    return format_feature_title(feature)


def _sort_shifts(shifts: Iterable[InputShift]) -> list[InputShift]:
    return sorted(shifts, key=lambda shift: (not shift.drives_risk, -shift.stability_index))
