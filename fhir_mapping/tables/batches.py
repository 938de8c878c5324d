"""Dictionary-encoded batches of rows, so that work is done once for each distinct combination of cells."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from operator import attrgetter
from typing import Any, Generic, Self, TypeVar

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute

from fhir_mapping.errors import SourceError
from fhir_mapping.tables.layout import BoundTable

#: The size at which a cache of cells or of results is cleared.
MAX_CACHE_SIZE = 100_000
_READ_ROW_COUNT = 500  # the text cells of this many rows fit in the CPU cache
_READS_PER_BATCH = 50

Indices = NDArray[np.int_]
T = TypeVar("T")


class RowError(ValueError):
    """A row's cells contradict each other."""

    def __init__(self, column: str, message: str) -> None:
        super().__init__(message)
        self.column = column


@dataclass(frozen=True)
class EncodedColumn(Generic[T]):
    dictionary: Sequence[T]
    indices: Indices  # into `dictionary`, for each row

    def to_list(self) -> list[T]:
        return list(map(self.dictionary.__getitem__, self.indices.tolist()))

    def take_rows(self, rows: Indices) -> Self:
        return replace(self, indices=self.indices[rows])

    def find_first_row(self, index: int) -> int:
        return int(np.argmax(self.indices == index))


#: Row numbers, and the cells by standard column.
TextBatch = tuple[Indices, dict[str, EncodedColumn[str]]]


def iter_text_columns(table: BoundTable) -> Iterator[TextBatch]:
    """Each dictionary lists its texts in order of first occurrence."""
    reads = table.table.iter_batches(_READ_ROW_COUNT)
    while True:
        row_numbers: list[int] = []
        text_indices = {name: defaultdict[str, int](count().__next__) for name in table.positions}
        indices = {name: array("L") for name in table.positions}
        for numbers, rows in islice(reads, _READS_PER_BATCH):
            row_numbers += numbers
            texts = list(zip(*rows, strict=True))
            for name, position in table.positions.items():
                indices[name].fromlist(list(map(text_indices[name].__getitem__, texts[position])))
        if not row_numbers:
            return
        columns = {name: EncodedColumn(list(text_indices[name]), np.array(indices[name], int)) for name in indices}
        yield np.array(row_numbers), columns


def join_columns(parts: Iterable[EncodedColumn[bytes] | bytes]) -> Any:
    """Return an Arrow array of each row's concatenated parts. At least one part must be a column."""
    arrays: list[Any] = []
    constant = b""
    for part in parts:
        if isinstance(part, bytes):
            constant += part
        elif arrays and len(part.dictionary) == 1:
            constant += part.dictionary[0]
        else:
            # The constant text joins the dictionary, because Arrow's cost is per row and part.
            arrays.append(pa.array([constant + item for item in part.dictionary], pa.binary()).take(part.indices))
            constant = b""
    return compute.binary_join_element_wise(*arrays, constant, b"")


class ParsedCell(msgspec.Struct, eq=False, gc=False):
    """Cells with the same text share one instance, which is hashed by identity."""

    value: Any  # None for an empty cell
    json: bytes


def build_cell(value: object) -> ParsedCell:
    return ParsedCell(value, msgspec.json.encode(value))


_EMPTY_CELL = build_cell(None)
_get_value = attrgetter("value")


class _ResultCache(dict[tuple[ParsedCell, ...], Any]):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __missing__(self, cells: tuple[ParsedCell, ...]) -> Any:
        self[cells] = result = self._function(*map(_get_value, cells))
        return result


ResultCaches = dict[object, _ResultCache]


@dataclass(frozen=True)
class ParsedBatch:
    table: BoundTable
    row_numbers: Indices
    columns: dict[str, EncodedColumn[ParsedCell]]  # only those that the table has
    caches: ResultCaches  # shared by the batches of a table

    def get_column(self, name: str) -> EncodedColumn[ParsedCell]:
        return self.columns.get(name) or EncodedColumn([_EMPTY_CELL], np.zeros_like(self.row_numbers))

    def get_json(self, name: str) -> EncodedColumn[bytes]:
        column = self.get_column(name)
        return EncodedColumn([cell.json for cell in column.dictionary], column.indices)

    def get_values(self, name: str) -> EncodedColumn[Any]:
        column = self.get_column(name)
        return EncodedColumn([cell.value for cell in column.dictionary], column.indices)

    def describe_cell(self, row: int, column: str) -> str:
        return self.table.describe_cell(int(self.row_numbers[row]), column)

    def take_rows(self, rows: Indices) -> Self:
        columns = {name: column.take_rows(rows) for name, column in self.columns.items()}
        return replace(self, row_numbers=self.row_numbers[rows], columns=columns)

    def map_rows(self, function: Callable[..., T], *names: str) -> EncodedColumn[T]:
        """Call the pure `function` with each row's values of the named columns. A RowError becomes a SourceError."""
        cache = self.caches.setdefault((function, names), _ResultCache(function))
        if len(cache) > MAX_CACHE_SIZE:
            cache.clear()
        columns = list(map(self.get_column, names))
        indices = np.zeros_like(self.row_numbers)
        for column in columns:
            if len(column.dictionary) > 1:
                combinations = pa.array(indices * len(column.dictionary) + column.indices)
                indices = combinations.dictionary_encode().indices.to_numpy().astype(int)
        # Arrow numbers the combinations in order of first occurrence.
        first_rows = np.flatnonzero(np.diff(np.maximum.accumulate(indices), prepend=-1))
        arguments = zip(*(column.take_rows(first_rows).to_list() for column in columns), strict=True)
        results: list[T] = []
        try:
            results.extend(map(cache.__getitem__, arguments))
        except RowError as error:
            raise SourceError(f"{self.describe_cell(first_rows[len(results)], error.column)}: {error}") from None
        return EncodedColumn(results, indices)
