"""Read a study's table as strings. The header is the row that contains the outcome's name."""

import gzip
import zipfile
from collections import Counter
from functools import lru_cache
from pathlib import Path

import pandas as pd

from fhir_mapping.errors import SourceError
from fhir_mapping.tables.reader import (
    PARQUET_SUFFIX,
    WORKBOOK_SUFFIXES,
    Table,
    find_table,
    list_sources,
    normalize_cell,
    translate_read_errors,
)
from models.errors import ModelError
from models.study.options import MAX_COLUMNS, MAX_ROWS, format_names

_MAX_TABLE_BYTES = 256 << 20
_MAX_LINE_BYTES = 1 << 20
_MAX_LINE_COUNT = 2_000_000


@lru_cache(maxsize=4096)
def fold_text(text: str) -> str:
    """Return the case-insensitive key by which column names and values are compared."""
    return normalize_cell(text).casefold().removesuffix(".")


def read_table(path: Path, outcome: str) -> pd.DataFrame:
    """Return the cells as strings, indexed by spreadsheet row number. Raises ModelError for an unreadable file."""
    try:
        with translate_read_errors(path):
            _check_size(path)
        return _read_cells(_find_outcome_table(path, outcome))
    except SourceError as error:
        raise ModelError(str(error)) from None
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None


def _check_size(path: Path) -> None:
    """Raise ModelError if the decompressed table exceeds a limit."""
    byte_count = 0
    if path.name.lower().endswith(WORKBOOK_SUFFIXES):
        with zipfile.ZipFile(path) as archive:
            byte_count = sum(member.file_size for member in archive.infolist())
    elif path.suffix.lower() == PARQUET_SUFFIX:
        byte_count = path.stat().st_size
    else:
        opener = gzip.open if path.suffix.lower() == ".gz" else open
        with opener(path, "rt", encoding="latin-1", newline="") as file:
            for line_count, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES + 1), ""), 1):
                if len(line) > _MAX_LINE_BYTES or line_count > _MAX_LINE_COUNT:
                    raise ModelError(f"the table exceeds the limit of {_MAX_LINE_COUNT:,} lines or 1 MB per line")
                if (byte_count := byte_count + len(line)) > _MAX_TABLE_BYTES:
                    break
    if byte_count > _MAX_TABLE_BYTES:
        raise ModelError(f"the table is larger than the limit of {_MAX_TABLE_BYTES >> 20} MB, decompressed")


def _find_outcome_table(path: Path, outcome: str) -> Table:
    def has_outcome(names: list[str]) -> bool:
        return fold_text(outcome) in map(fold_text, names)

    widest: list[str] = []
    for source in list_sources(path):
        if table := find_table(source, has_outcome):
            if has_outcome(names := list(filter(None, table.names))):
                return table
            widest = max(widest, names, key=len)
    if not widest:
        raise ModelError("found no table of two or more columns")
    raise ModelError(f"no column is named {outcome!r}; --outcome may be one of {format_names(widest)}")


def _read_cells(table: Table) -> pd.DataFrame:
    names = table.names
    if (column_count := sum(map(bool, names))) > MAX_COLUMNS:
        raise ModelError(f"the table has {column_count:,} columns, and the limit is {MAX_COLUMNS}")
    if duplicates := [name for name, count in Counter(map(fold_text, names)).items() if name and count > 1]:
        raise ModelError(f"more than one column is named {duplicates[0]!r}; rename one")
    # A chunk holds more than MAX_ROWS rows, so the first is either the whole table or over the limit.
    if (cells := next(table.iter_chunks(), None)) is None:
        raise ModelError("the table has a header and no rows")
    if len(cells) > MAX_ROWS:
        raise ModelError(f"the table has over {MAX_ROWS:,} rows, the limit of this analysis for small cohorts")
    cells = cells.map(normalize_cell)
    cells.columns = pd.Index([name or f"(column {number})" for number, name in enumerate(names, start=1)])
    is_filled = cells != ""
    return cells.loc[is_filled.any(axis=1), is_filled.any().to_numpy() | list(map(bool, names))]
