"""Read CSV, Excel and Parquet tables as batches of text cells. `import` and `study` share this reader."""

import csv
import gzip
import io
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import dropwhile, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from xml.etree.ElementTree import ParseError

from fhir_mapping.errors import SourceError

if TYPE_CHECKING:
    import pandas as pd

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
PARQUET_SUFFIX = ".parquet"
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz")
_UNSUPPORTED_SUFFIXES = (".xls", ".ods", ".numbers", ".sav", ".dta")
_SUFFIXES = (*_TEXT_SUFFIXES, *WORKBOOK_SUFFIXES, PARQUET_SUFFIX, *_UNSUPPORTED_SUFFIXES)
_SEPARATORS = ",;\t|"
_MAX_HEADER_ROW = 30
_CHUNK_ROW_COUNT = 20_000
_MAX_EXACT_FLOAT = 2**53
_SPACES_AND_CONTROLS = re.compile(r"[\s\x00-\x1f\x7f-\x9f\u200b\ufeff]+")
_FOOTER = re.compile(r"(grand )?(totals?|sum):?|\(?\d+ rows?( affected| selected)?\)?\.?", re.IGNORECASE)
_HEADER_RULE = re.compile(r"-{3,}")
#: A number whose mark could separate decimals or thousands.
THOUSANDS_OR_DECIMALS = re.compile(r"[-+−]?[1-9]\d{0,2}[.,]\d{3}")

#: A row's number, as a spreadsheet shows it, and its cells.
_NumberedRow = tuple[int, list[str]]


class RowBatch(NamedTuple):
    numbers: Sequence[int]
    rows: Sequence[list[str]]


class _CsvQuotingError(SourceError):
    """Invalid quoting, which a valid file also shows when it is parsed with the wrong separator."""


@dataclass(frozen=True)
class TableSource:
    """A file, or one sheet of a workbook."""

    path: Path
    sheet: str | None = None
    #: Whether Excel's number formats apply, so that 7 formatted as 000 is "007" and 0.65 as a percentage is "65%".
    applies_formats: bool = False
    worksheet: Any = field(default=None, compare=False, repr=False)  # kept, because loading a workbook is slow

    def __str__(self) -> str:
        return str(self.path) if self.sheet is None else f"{self.path}, sheet {self.sheet!r}"

    @property
    def file_stem(self) -> str:
        return self.path.name[: -len(_get_suffix(self.path))]


@dataclass(frozen=True)
class Table:
    source: TableSource
    separator: str | None  # None unless the source is delimited text
    header_row: int
    names: tuple[str, ...]  # of the columns; "" where the header cell is empty

    def iter_chunks(self) -> Iterator["pd.DataFrame"]:
        """Yield the rows of `iter_batches` indexed by row number, with column positions as labels."""
        import pandas as pd

        for numbers, rows in self.iter_batches(_CHUNK_ROW_COUNT):
            yield pd.DataFrame(list(rows), index=pd.Index(numbers), dtype=object)

    def iter_batches(self, row_count: int) -> Iterator[RowBatch]:
        """Yield the non-empty rows below the header, `row_count` at a time, each as wide as the header."""
        widths: set[int] = set()
        with closing(_iter_rows(self.source, self.separator)) as rows:
            batch = list(islice(dropwhile(lambda row: row[0] <= self.header_row, rows), 1))
            if batch and all(_HEADER_RULE.fullmatch(cell.strip()) for cell in batch[0][1]):
                batch = list(islice(rows, 1))
            while batch:
                batch += islice(rows, row_count)
                next_batch = [batch.pop()] if len(batch) > row_count else []
                if not next_batch and _FOOTER.fullmatch(next(filter(None, map(normalize_cell, batch[-1][1])), "")):
                    batch.pop()
                if batch:
                    yield self._pad_rows(batch, widths)
                batch = next_batch

    def _pad_rows(self, batch: list[_NumberedRow], widths: set[int]) -> RowBatch:
        """`widths` holds the cell counts of the earlier rows, and gains those of `batch`."""
        width = len(self.names)
        numbers, rows = zip(*batch, strict=True)
        widths.update(batch_widths := set(map(len, rows)))
        if batch_widths == {width}:
            return RowBatch(numbers, rows)
        # An unquoted separator shifts the later cells, even if the cell that it pushes out is empty.
        allows_empty_extras = self.separator is None or len(widths) == 1
        for number, cells in batch:
            if len(cells) > width and (not allows_empty_extras or "".join(cells[width:]).strip()):
                raise SourceError(
                    f"{self.source}: row {number} has more cells than the header;"
                    " quote any value that holds the separator"
                )
        return RowBatch(numbers, [(cells + [""] * width)[:width] for cells in rows])


def is_table(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES)


def normalize_cell(cell: str) -> str:
    return _SPACES_AND_CONTROLS.sub(" ", unicodedata.normalize("NFKC", cell)).strip()


def list_sources(path: Path, *, applies_formats: bool = False) -> list[TableSource]:
    """Return the file as one source, or a workbook's sheets."""
    suffix = _get_suffix(path)
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise SourceError(f"{path}: {path.suffix} files are not read; save it as .xlsx or CSV UTF-8")
    if suffix not in WORKBOOK_SUFFIXES:
        return [TableSource(path)]
    import openpyxl

    with translate_read_errors(path):
        # The sheets are parsed on demand from the compressed bytes, so no file stays open.
        workbook = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
        return [TableSource(path, sheet.title, applies_formats, sheet) for sheet in workbook.worksheets]


def find_table(source: TableSource, score_header: Callable[[list[str]], int]) -> Table | None:
    """Return the table whose header is the leading row with the highest score, and then the most cells.

    Returns None if no leading row has two cells.
    """
    candidates: list[tuple[tuple[int, int], Table]] = []
    quoting_error = None
    for separator in _SEPARATORS if _get_suffix(source.path) in _TEXT_SUFFIXES else [None]:
        try:
            with closing(_iter_rows(source, separator)) as rows:
                for number, cells in islice(rows, 1 if _get_suffix(source.path) == PARQUET_SUFFIX else _MAX_HEADER_ROW):
                    names = list(map(normalize_cell, cells))
                    if (cell_count := sum(map(bool, names))) > 1:
                        table = Table(source, separator, number, tuple(names))
                        candidates.append(((score_header(names), cell_count), table))
        except _CsvQuotingError as error:
            quoting_error = error
    if quoting_error and not candidates:
        raise quoting_error
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise SourceError(f"{path} is not UTF-8 text; save it as CSV UTF-8 or .xlsx") from None
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile, KeyError, ParseError, ValueError) as error:
        raise SourceError(f"{path} is damaged, or not what its name says: {error}") from None
    except OSError as error:
        raise SourceError(f"cannot read {path}: {error.strerror or error}") from None


def _get_suffix(path: Path) -> str:
    return next((suffix for suffix in _SUFFIXES if path.name.lower().endswith(suffix)), path.suffix)


def _iter_rows(source: TableSource, separator: str | None) -> Generator[_NumberedRow, None, None]:
    if separator:
        rows = _read_csv_rows(source.path, separator)
    else:
        rows = _read_parquet_rows(source.path) if source.sheet is None else _read_sheet_rows(source)
    # A Parquet file has no header line, so its first record is row 1.
    first_number = int(bool(separator) or source.sheet is not None)
    with translate_read_errors(source.path), closing(rows):
        for row in enumerate(rows, first_number):
            if (cells := row[1]) and (cells[0].strip() or "".join(cells).strip()):
                yield row


def _read_csv_rows(path: Path, separator: str) -> Generator[list[str], None, None]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
        # Unless strict, a quotation mark that is never closed swallows the rest of the file. pandas' parser has no
        # strict mode, and does not report the row numbers of a file with empty or multi-line rows.
        reader, line = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True), 0
        try:
            for record in reader:
                yield record
                line = reader.line_num
        except csv.Error:
            raise _CsvQuotingError(
                f"{path}: line {line + 1} has a quotation mark that is not closed, or text after one"
            ) from None


def _read_sheet_rows(source: TableSource) -> Generator[list[str], None, None]:
    source.worksheet.reset_dimensions()  # some programs write a wrong size, which would cut the table short
    for row in source.worksheet.iter_rows():
        yield [_apply_number_format(cell) if source.applies_formats else _format_value(cell.value) for cell in row]


def _apply_number_format(cell: Any) -> str:
    if type(cell.value) in (int, float):
        if cell.number_format.endswith("0%"):
            return f"{_format_value(round(cell.value * 100, 10))}%"
        if not cell.number_format.strip("0"):
            return _format_value(cell.value).zfill(len(cell.number_format))
    return _format_value(cell.value)


def _read_parquet_rows(path: Path) -> Generator[list[str], None, None]:
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        yield file.schema_arrow.names
        for batch in file.iter_batches(_CHUNK_ROW_COUNT):
            yield from map(list, zip(*map(_format_column, batch.columns), strict=True))


def _format_column(column: Any) -> list[str]:
    """Return the cells of an Arrow array as text."""
    import pyarrow as pa

    if column.type == pa.float32():  # widening it directly would turn 8.1 into 8.100000381
        column = column.cast(pa.string()).cast(pa.float64())
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type) or column.type == pa.float64():
        column = column.dictionary_encode()  # so that each distinct value is formatted once
    if pa.types.is_dictionary(column.type):
        column = pa.array(_format_column_values(column.dictionary), pa.string()).take(column.indices)
    return _format_column_values(column)


def _format_column_values(column: Any) -> list[str]:
    return [value if type(value) is str else _format_value(value) for value in column.to_pylist()]


def _format_value(value: object) -> str:
    """Return a typed cell as text. A whole number has no decimals, since it may be an id."""
    if isinstance(value, float | Decimal):
        if value != value:
            return ""
        if abs(float(value)) < _MAX_EXACT_FLOAT and value == int(value):
            return str(int(value))
        # The trailing zero tells the number parser that the point separates decimals.
        return f"{value}0" if THOUSANDS_OR_DECIMALS.fullmatch(str(value)) else str(value)
    return "" if value is None else str(value)
