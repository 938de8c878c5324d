"""Select the complete cases and predictor columns of a table, and record what was excluded."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from models.arrays import Integers, Mask
from models.errors import ModelError
from models.statistics import assign_grouped_folds
from models.study import cells
from models.study.options import MAX_LEVELS, MIN_CLASS_SIZE, SIMULATED, Options, format_names
from models.study.table_reader import fold_text

_IDENTIFIER = re.compile(r"(.*[ _.-])?(id|nbr|mrn)|(patient|child|subject|case|record|row)[ _]?(id|no|number)?|name|#")
_DATE_NAME = re.compile(r"(?<![a-z])(date|dob)(?![a-z])")  # a spreadsheet may save its dates as numbers
_EVENT_VALUES = {"yes", "1", "poor", "positive", "bad"}


@dataclass(frozen=True)
class StudySample:
    """Complete cases. Each column of `variables` is float or categorical."""

    variables: pd.DataFrame
    event: Mask
    patient_index: Integers  # equal for all rows of one patient

    def select_rows(self, rows: Mask | Integers) -> "StudySample":
        return StudySample(self.variables.iloc[rows], self.event[rows], self.patient_index[rows])

    def split_folds(self, fold_count: int, seed: int) -> Iterator[tuple[Mask, Mask]]:
        """Yield the training and test masks of each fold, grouped by patient."""
        folds = assign_grouped_folds(self.patient_index, self.event, fold_count, seed)
        for fold in np.unique(folds):
            yield folds != fold, folds == fold

    @property
    def has_enough_patients(self) -> bool:
        return (
            min(len(set(self.patient_index[self.event])), len(set(self.patient_index[~self.event]))) >= MIN_CLASS_SIZE
        )


@dataclass(frozen=True)
class MissingValueCount:
    variable: str
    missing: int
    only_gap: int  # rows that would be kept if this variable were left out


@dataclass(frozen=True)
class DataSummary:
    event: str  # description of the event, such as "HbA1c ≥ 7.5"
    simulated: bool
    rows_read: int
    rows_without_outcome: list[int]  # row numbers
    rows_with_gaps: int
    events_in_rows_with_gaps: int
    rows: int
    events: int
    children: int | None  # None without `Options.group`
    repeating: str | None  # without `Options.group`: an identifier column with repeated values
    giveaways: list[str]  # variables that separate the outcome completely
    gaps: list[MissingValueCount]
    left_out: dict[str, str]  # each column, with the reason


def is_number(column: pd.Series) -> bool:
    return pd.api.types.is_float_dtype(column)


def prepare_sample(table: pd.DataFrame, options: Options) -> tuple[StudySample, DataSummary]:
    """Return the complete cases of a table of strings, and a summary of the exclusions.

    Raises ModelError if the outcome is ambiguous, no predictor is usable or too few patients remain.
    """
    outcome = _find_column(table, options.outcome)
    group = _find_column(table, options.group) if options.group else None
    marks = set().union(*(cells.find_decimal_marks(table[name]) for name in table))
    event, event_label = _parse_outcome(cells.drop_missing(table[outcome]), options, marks)
    variables, excluded_columns = _parse_predictors(table.loc[event.index], {outcome, group, SIMULATED}, options, marks)
    patient_ids = _parse_patient_ids(table.loc[event.index, group]) if group else None

    is_missing = variables.isna()
    complete = ~is_missing.any(axis=1)
    # A fixed order makes the result the same however the rows were sorted.
    keys = pd.concat([variables, event, patient_ids], axis=1)[complete]
    kept_rows = keys.sort_values(list(keys.columns)).index
    patient_index = np.arange(len(kept_rows)) if patient_ids is None else pd.factorize(patient_ids[kept_rows])[0]
    sample = StudySample(variables.loc[kept_rows], event[kept_rows].to_numpy(bool), patient_index)
    summary = DataSummary(
        event=event_label,
        simulated=SIMULATED in table and bool((table[SIMULATED].map(fold_text) == "yes").any()),
        rows_read=len(table),
        rows_without_outcome=table.index.difference(event.index).tolist(),
        rows_with_gaps=int((~complete).sum()),
        events_in_rows_with_gaps=int(event[~complete].sum()),
        rows=len(kept_rows),
        events=int(sample.event.sum()),
        children=len(set(patient_index)) if group else None,
        repeating=None if group else _find_repeated_id_column(table.loc[kept_rows]),
        giveaways=[name for name in variables.columns if _separates_outcome(sample.variables[name], sample.event)],
        gaps=_count_missing(is_missing),
        left_out=excluded_columns,
    )
    if not sample.has_enough_patients:
        missing_hint = (
            f"; {format_names((gap.variable for gap in summary.gaps), 3)} have the most missing values"
            if summary.gaps
            else ""
        )
        raise ModelError(
            f"the analysis needs {MIN_CLASS_SIZE} children with the outcome and {MIN_CLASS_SIZE} without; "
            f"{summary.rows} of {summary.rows_read} rows are complete, {summary.events} of them with it{missing_hint}"
            "; add rows, or --ignore columns with missing values"
        )
    return sample, summary


def _find_column(table: pd.DataFrame, name: str) -> str:
    for column in table.columns:
        if fold_text(column) == fold_text(name):
            return column
    raise ModelError(f"no column is named {name!r}; found {format_names(table.columns)}")


def _parse_outcome(outcome: pd.Series, options: Options, marks: set[str]) -> tuple[pd.Series, str]:
    if outcome.empty:
        raise ModelError(f"column {outcome.name!r} has no values; name another with --outcome")
    if options.cut_off is not None:
        if options.positive:
            raise ModelError("give --positive or --cut-off, not both")
        return cells.parse_numbers(outcome, marks) >= options.cut_off, f"{outcome.name} ≥ {options.cut_off:g}"

    values = (
        _format_levels(cells.parse_numbers(outcome, marks))
        if cells.are_numbers(outcome)
        else cells.parse_categories(outcome)
    )
    counts = values.value_counts()
    requested = cells.parse_categories(pd.Series(options.positive, dtype=str)).map(fold_text)
    positive = [value for value in counts.index if fold_text(value) in (set(requested) or _EVENT_VALUES)]
    observed_text = f"column {outcome.name!r} holds {format_names(counts.index, 6)}"
    if len(positive) < len(set(requested)):
        raise ModelError(f"--positive names an absent value: {observed_text}")
    if requested.empty and len(counts) > 2:
        raise ModelError(
            f"{observed_text} ({counts.index[-1]!r} in row {values.index[values == counts.index[-1]][0]}), "
            "expected two values; correct it, or name the events with --positive VALUE or --cut-off NUMBER"
        )
    if requested.empty and len(positive) != 1 and len(counts) == 2:
        raise ModelError(f"{observed_text}; say which is the outcome with --positive VALUE")
    if set(counts.index) == {"1", "2"} and requested.empty:
        raise ModelError(f"{observed_text}, and either could mean yes; say which is the outcome with --positive VALUE")
    return values.isin(positive), f"{outcome.name} = {' or '.join(positive)}"


def _parse_predictors(
    table: pd.DataFrame, reserved: set[str | None], options: Options, marks: set[str]
) -> tuple[pd.DataFrame, dict[str, str]]:
    ignored = {_find_column(table, name) for name in options.ignore}
    coded = {_find_column(table, name) for name in options.categorical}
    variables, excluded_columns = {}, {}
    for name in sorted(set(table.columns) - reserved, key=fold_text):
        present_cells = cells.drop_missing(table[name])
        if name in ignored:
            excluded_columns[name] = "ignored on request"
        elif present_cells.empty or 1 - len(present_cells) / len(table) > options.most_missing + 1e-9:
            excluded_columns[name] = f"missing in {len(table) - len(present_cells):,} of {len(table):,} rows"
        elif name not in coded and _IDENTIFIER.fullmatch(fold_text(name)):
            excluded_columns[name] = "named like an identifier; --categorical keeps it"
        elif cells.are_dates(present_cells) or (
            name not in coded and _DATE_NAME.search(fold_text(name)) and cells.are_numbers(present_cells)
        ):
            excluded_columns[name] = "holds dates"
        elif reason := _get_exclusion_reason(values := _parse_column(present_cells, name in coded, marks)):
            excluded_columns[name] = reason
        else:
            variables[name] = values
    if not variables:
        reasons = "; ".join(f"{name!r}: {reason}" for name, reason in list(excluded_columns.items())[:4])
        raise ModelError(
            f"no column can be a predictor of the outcome in {len(table):,} rows ({reasons}); add a predictor"
        )
    return pd.DataFrame(variables, index=table.index), excluded_columns


def _parse_column(present_cells: pd.Series, coded: bool, marks: set[str]) -> pd.Series:
    if not coded and (
        cells.are_numbers(present_cells)
        or (present_cells.nunique() > MAX_LEVELS and cells.are_formatted_numbers(present_cells))
    ):
        values = cells.parse_numbers(present_cells, marks)
        return values if values.nunique() > 2 else _format_levels(values).astype("category")
    return cells.parse_categories(present_cells).astype("category")


def _format_levels(numbers: pd.Series) -> pd.Series:
    return numbers.map("{:.12g}".format)


def _get_exclusion_reason(values: pd.Series) -> str | None:
    distinct = values.nunique()
    if distinct == 1:
        return "has one value throughout"
    if not is_number(values) and distinct > MAX_LEVELS:
        return f"has {distinct:,} different values, and the limit for categories is {MAX_LEVELS}"
    if is_number(values) and distinct == len(values) > 2 * MIN_CLASS_SIZE and (np.diff(np.sort(values)) == 1).all():
        return "numbers the rows"
    return None


def _separates_outcome(values: pd.Series, event: Mask) -> bool:
    event_values, nonevent_values = values[event], values[~event]
    if is_number(values):
        return bool(event_values.min() > nonevent_values.max() or event_values.max() < nonevent_values.min())
    return set(event_values).isdisjoint(nonevent_values)


def _parse_patient_ids(column: pd.Series) -> pd.Series:
    identifiers = cells.drop_missing(column)
    if len(identifiers) < len(column):
        row = column.index.difference(identifiers.index)[0]
        raise ModelError(f"row {row}, column {column.name!r}: expected a patient id, found a missing value; fill it in")
    return identifiers.map(fold_text)


def _find_repeated_id_column(table: pd.DataFrame) -> str | None:
    identifiers = {
        name: cells.drop_missing(table[name]) for name in table.columns if _IDENTIFIER.fullmatch(fold_text(name))
    }
    return next((name for name, ids in identifiers.items() if len(ids) / 10 < ids.nunique() < len(ids)), None)


def _count_missing(is_missing: pd.DataFrame) -> list[MissingValueCount]:
    single_missing = is_missing[is_missing.sum(axis=1) == 1]
    counts = [
        MissingValueCount(name, int(is_missing[name].sum()), int(single_missing[name].sum()))
        for name in is_missing.columns
        if is_missing[name].any()
    ]
    return sorted(counts, key=lambda gap: -gap.missing)
