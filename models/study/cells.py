"""Parse text cells as numbers or categories. An ambiguous value raises ModelError with its row number."""

import re
from collections import Counter

import numpy as np
import pandas as pd

from fhir_mapping.tables.reader import THOUSANDS_OR_DECIMALS
from models.errors import ModelError
from models.study.table_reader import fold_text

# "None" is not among them: it is a real answer to "type of onset" or "HbA1c taken".
_MISSING = frozenset({
    "", "na", "n/a", "n.a", "nan", "null", "?", "-", "–", "—", "unknown", "missing",
    "#n/a", "#null!", "#div/0!", "#value!", "#ref!", "#num!", "#name?",
})  # fmt: skip
_YES_OR_NO = {"yes": "Yes", "y": "Yes", "true": "Yes", "no": "No", "n": "No", "false": "No"}

_NUMBER = re.compile(r"[-+−]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d{1,2})?", re.IGNORECASE | re.ASCII)
_CODE = re.compile(r"[A-Z]\d+(\.\d+)?")  # such as ICD-9's V58, among codes that look like numbers
_DATE = re.compile(r"\d{1,4}([-/. ])(\d{1,2}|[A-Za-z]{3,9})\1\d{1,4}([ T]\d.*)?")
_STARTS_AS_NUMBER = re.compile(r"[-+−(<>~$€£]{0,2} ?\d.*")


def drop_missing(column: pd.Series) -> pd.Series:
    return column[~column.map(fold_text).isin(_MISSING)]


def are_numbers(cells: pd.Series) -> bool:
    """Return whether most cells are numbers, so that a typo is reported instead of making a column categorical."""
    is_numeric = _match_cells(cells, _NUMBER)
    is_code = _match_cells(cells[~is_numeric], _CODE)
    return bool(is_numeric.mean() > 0.5 and not (len(is_code) > 1 and is_code.all()))


def are_dates(cells: pd.Series) -> bool:
    return bool(_match_cells(cells, _DATE).mean() > 0.5)


def are_formatted_numbers(cells: pd.Series) -> bool:
    """Return whether the cells are numbers with units, brackets or thousands separators."""
    return bool(_match_cells(cells, _STARTS_AS_NUMBER).mean() > 0.9 and not _match_cells(cells, _CODE).any())


def find_decimal_marks(cells: pd.Series) -> set[str]:
    """Return the characters that some cell uses unambiguously as a decimal separator."""
    unambiguous = [
        cell for cell in cells.unique() if _NUMBER.fullmatch(cell) and not THOUSANDS_OR_DECIMALS.fullmatch(cell)
    ]
    return {mark for mark in ".," if any(mark in cell for cell in unambiguous)}


def parse_numbers(cells: pd.Series, table_marks: set[str]) -> pd.Series:
    """Parse floats. The comma of "1,234" must be the only decimal mark of the column, or else of `table_marks`."""
    marks = find_decimal_marks(cells) or table_marks or {"."}
    for row, cell in cells.items():
        location = f"row {row}, column {cells.name!r}: {cell[:40]!r}"
        if not _NUMBER.fullmatch(cell):
            raise ModelError(f"{location} is not a plain number; correct it, or use --ignore or --categorical")
        if THOUSANDS_OR_DECIMALS.fullmatch(cell) and marks != {cell[-4]}:
            raise ModelError(f"{location} could have decimals or thousands; save numbers without thousands marks")
    values = cells.map(lambda cell: float(cell.replace(",", ".").replace("−", "-"))).astype(float)
    if (overflow_rows := values.index[~(np.abs(values) < 1e30)]).size:
        raise ModelError(f"row {overflow_rows[0]}, column {cells.name!r}: expected a magnitude under 1e30")
    return values


def parse_categories(cells: pd.Series) -> pd.Series:
    """Map values that differ only in case or a final full stop to their most frequent spelling."""
    keys = cells.map(fold_text)
    if keys.isin(_YES_OR_NO).all():
        return keys.map(_YES_OR_NO)
    spellings = sorted(Counter(cells).items(), key=lambda item: (item[1], item[0].istitle(), item[0]))
    return keys.map({fold_text(spelling): spelling for spelling, _ in spellings})


def _match_cells(cells: pd.Series, pattern: re.Pattern[str]) -> pd.Series:
    return cells.map(pattern.fullmatch).notna()
