"""Parse a table's cells by column kind. Each distinct text is parsed once."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from datetime import date, tzinfo
from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

from fhir_mapping.errors import SourceError
from fhir_mapping.tables.batches import (
    MAX_CACHE_SIZE,
    EncodedColumn,
    Indices,
    ParsedBatch,
    ParsedCell,
    ResultCaches,
    TextBatch,
    build_cell,
)
from fhir_mapping.tables.dates import CellError, DateOrder, DateParser, find_date_order
from fhir_mapping.tables.layout import BoundTable
from fhir_mapping.tables.reader import THOUSANDS_OR_DECIMALS
from fhir_mapping.tables.schema import TABLES, Choices, ColumnSpec
from fhir_mapping.tables.suggestions import SettingsSuggestions, quote_toml

_NULLS = frozenset(
    {"", "null", "(null)", "<null>", "[null]", "\\n", "nan", "nat", "n/a", "#n/a", "<na>", "-", "–", "."}
)
# In the name of a patient or a result these can be real: "Na" is a family name, and sodium.
_NULLS_EXCEPT_IN_NAMES = _NULLS | {"na", "none", "—", "?"}
_SPREADSHEET_ERRORS = frozenset({"#ref!", "#value!", "#div/0!", "#name?", "#num!", "#null!"})
# Drops invisible characters and narrows full-width ones. NFKC would also turn the unit 10³/µL into 103/µL.
_CHARACTER_MAP = dict.fromkeys([*range(9), *range(14, 28), 0x7F, 0x200B, 0xFEFF]) | {
    code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)
}
_ROUNDED_ID = re.compile(r"\d[.,]\d+E\+\d+", re.IGNORECASE)
# Excel turns the LOINC code 4548-4 into a date.
_CODE_AS_DATE = re.compile(r"\d{4}-\d\d-01( 00:00:00)?|[A-Z][a-z]{2}-\d\d|\d\d?([/.])\d\d?\2\d{4}")
_NUMBER = re.compile(
    r"(?P<comparator>[<>]=?|[≤≥])? ?(?P<digits>[-+−]?(\d[\d.,]*|[.,]\d+|\d{1,3}([ ']\d{3})+([.,]\d+)?))"
    r"(?P<exponent>[eE][-+]?\d\d?)? ?(?P<percent>%)?",
    re.ASCII,
)
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{other}\d{{3}})+(\{mark}\d+)?") for mark, other in (".,", ",.")}
_COMPARATORS = {"≤": "<=", "≥": ">="}
_MAX_SUGGESTED_VALUES = 200
_SCAN_ROW_COUNT = 50_000  # the rows that decide a column's date order or decimal mark together
# Time below or far above range is often under 1 %.
USUALLY_LARGE_PERCENTAGES = ("time_in_range", "time_active", "gmi", "cv")


class CellNumber(NamedTuple):
    value: float
    comparator: str | None
    is_percent: bool


class _CellCache(dict[str, ParsedCell]):
    """The parsed cells of one column, by text."""

    def __init__(self, spec: ColumnSpec, parse_text: Callable[[str], Any]) -> None:
        self._parse_text = parse_text
        self._nulls = _NULLS if spec.kind == "name" else _NULLS_EXCEPT_IN_NAMES
        self._requires_value = spec.required and not spec.allows_empty

    def __missing__(self, raw_text: str) -> ParsedCell:
        text = _clean_text(raw_text)
        if (lowered := text.lower()) in _SPREADSHEET_ERRORS:
            raise CellError("is a spreadsheet error")
        value = None if lowered in self._nulls else self._parse_text(text)
        if value is None and self._requires_value:
            raise CellError("is not a value, and the column requires one")
        self[raw_text] = cell = build_cell(value)
        return cell


class CellParser:
    """Parses the rows of one table."""

    def __init__(self, bound: BoundTable, suggestions: SettingsSuggestions, zone: tzinfo | None, today: date) -> None:
        self._bound, self._suggestions, self._settings = bound, suggestions, suggestions.settings
        self._columns = TABLES[bound.name].columns
        self._get_decimal_mark = cache(self._find_decimal_mark)
        self._scan_date_orders = cache(self._find_date_orders)
        self._cell_caches = {
            column: _CellCache(self._columns[column], self._build_parser(column, zone, today))
            for column in bound.positions
        }
        self._unrecognized: set[tuple[str, str]] = set()

    def parse_batches(self, batches: Iterable[TextBatch]) -> Iterator[ParsedBatch]:
        caches: ResultCaches = {}
        for row_numbers, texts in batches:
            columns = {name: self._parse_column(name, texts[name], row_numbers) for name in texts}
            yield ParsedBatch(self._bound, row_numbers, columns, caches)

    def _parse_column(self, column: str, texts: EncodedColumn[str], row_numbers: Indices) -> EncodedColumn[ParsedCell]:
        cell_cache = self._cell_caches[column]
        if len(cell_cache) > MAX_CACHE_SIZE:
            cell_cache.clear()
        cells: list[ParsedCell] = []
        while len(cells) < len(texts.dictionary):
            try:
                cells.extend(map(cell_cache.__getitem__, texts.dictionary[len(cells) :]))
            except CellError as error:
                text = _clean_text(raw_text := texts.dictionary[len(cells)])
                location = self._bound.describe_cell(row_numbers[texts.find_first_row(len(cells))], column)
                if not (choices := self._columns[column].choices) or text.lower() in _NULLS_EXCEPT_IN_NAMES:
                    raise SourceError(f"{location}: {text[:40]!r} {error}") from None
                self._suggest_value(column, choices, text, location)
                cell_cache[raw_text] = build_cell(None)
        return EncodedColumn(cells, texts.indices)

    def reject_fractions(self) -> None:
        """Raise SourceError if a column of percentages holds fractions of 1. Call this after the last batch."""
        for column in filter(self._cell_caches.__contains__, USUALLY_LARGE_PERCENTAGES):
            values = [cell.value for cell in self._cell_caches[column].values() if cell.value is not None]
            if values and max(values) <= 1 and any(value % 1 for value in values):
                raise SourceError(
                    f"{self._bound.table.source}: {self._bound.describe_column(column)} holds fractions of 1;"
                    " expected percentages from 0 to 100"
                )

    def _build_parser(self, column: str, zone: tzinfo | None, today: date) -> Callable[[str], Any]:
        spec = self._columns[column]
        if spec.choices:
            mapped = self._settings.values.get(self._bound.name, {}).get(column, {})
            return partial(_parse_choice, spec.choices, {_fold_value(text): value for text, value in mapped.items()})
        if spec.kind in ("date", "partial_date"):
            get_order = partial(self._get_date_order, column)
            return DateParser(get_order, zone, today, allows_partial=spec.kind == "partial_date").parse_cell
        if spec.kind in ("number", "percent", "result"):
            return partial(self._parse_number, column)
        return _parse_id if spec.kind == "id" else _parse_code if spec.kind == "code" else str

    def _suggest_value(self, column: str, choices: Choices, text: str, location: str) -> None:
        if (key := (column, _fold_value(text))) not in self._unrecognized:
            self._unrecognized.add(key)
            self._suggestions.problems.append(f"{location}: {text[:40]!r} is not a recognised value")
            comment = f"one of: {', '.join(choices.spellings)}"
            self._suggestions.add_line(("values", self._bound.name, column), quote_toml(text), None, comment)
            if len(self._unrecognized) >= _MAX_SUGGESTED_VALUES:
                self._suggestions.raise_if_any()

    def _iter_distinct_texts(self, column: str) -> Iterator[list[str]]:
        for batch in self._bound.table.iter_batches(_SCAN_ROW_COUNT):
            yield list(map(_clean_text, dict.fromkeys(map(itemgetter(self._bound.positions[column]), batch.rows))))

    def _find_date_orders(self, column: str) -> list[DateOrder]:
        """Return the orders that the first chunk with an unambiguous date shows, the most frequent first."""
        for texts in self._iter_distinct_texts(column):
            if orders := list(filter(None, map(find_date_order, texts))):
                return sorted(set(orders), key=lambda order: (-orders.count(order), orders.index(order)))
        return []

    def _get_date_order(self, column: str) -> DateOrder:
        """Use the setting, else the column's unambiguous dates, else those of the table's other date columns."""
        if order := self._settings.date_orders.get(self._bound.name, self._settings.date_order):
            return order
        if orders := self._scan_date_orders(column):
            return orders[0]  # a date in the other order is then reported as invalid
        date_columns = (name for name in self._bound.positions if self._columns[name].kind in ("date", "partial_date"))
        if len(table_orders := {order for name in date_columns for order in self._scan_date_orders(name)}) == 1:
            return table_orders.pop()
        raise CellError(
            "is ambiguous: the day or the month could come first; under [tables] in the settings,"
            ' set date_order = "mdy" or date_order = "dmy"'
        )

    def _find_decimal_mark(self, column: str) -> str | None:
        if self._settings.decimal_mark:
            return self._settings.decimal_mark
        for texts in self._iter_distinct_texts(column):
            numbers = (match["digits"] for match in map(_NUMBER.fullmatch, texts) if match)
            if marks := {_find_own_mark(digits) for digits in numbers} - {None}:
                return marks.pop() if len(marks) == 1 else None
        # Semicolons are the usual separator where the comma marks decimals.
        return None if self._bound.table.separator == ";" else ""

    def _parse_number(self, column: str, text: str) -> CellNumber | str | float:
        """A result may be text, such as "positive". Other numeric columns give a float."""
        kind = self._columns[column].kind
        match = _NUMBER.fullmatch(text)
        value = self._convert_digits(column, match["digits"], match["exponent"] or "") if match else None
        if match is None or value is None:
            if kind == "result":
                return text
            raise CellError("is not a number")
        if kind == "result":
            comparator = _COMPARATORS.get(match["comparator"], match["comparator"])
            return CellNumber(value, comparator, bool(match["percent"]))
        if match["comparator"] or value < 0 or (kind == "percent" and value > 100):
            raise CellError("is not a percentage from 0 to 100" if kind == "percent" else "is not a plain number")
        return value

    def _convert_digits(self, column: str, digits: str, exponent: str) -> float | None:
        digits = digits.replace("−", "-").replace(" ", "").replace("'", "")
        mark = _find_own_mark(digits)
        if THOUSANDS_OR_DECIMALS.fullmatch(digits):
            # With no evidence ("") a point is decimal, as SQL writes it.
            mark = self._get_decimal_mark(column)
            if mark is None or (not mark and "," in digits):
                raise CellError(
                    "is ambiguous: its mark could separate decimals or thousands; under [tables] in the settings,"
                    ' set decimal_mark = "." or decimal_mark = ","'
                )
        mark = mark or "."
        if _GROUPED[mark].fullmatch(digits):
            digits = digits.replace("," if mark == "." else ".", "")
        try:
            value = float(digits.replace(mark, ".") + exponent)
        except ValueError:
            return None
        return value if math.isfinite(value) else None


def _clean_text(text: str) -> str:
    if not (text.isascii() and text.isprintable()):
        text = unicodedata.normalize("NFC", text.translate(_CHARACTER_MAP))
    text = " ".join(text.split())
    # Exports write ="007" so that Excel keeps the zeros.
    return text[2:-1] if text.startswith('="') and text.endswith('"') else text


def _fold_value(text: str) -> str:
    """Unlike `fold_name`, keep punctuation, which distinguishes local codes such as "1" and "-1"."""
    return _clean_text(text).casefold()


def _find_own_mark(digits: str) -> str | None:
    """Return the decimal mark that `digits` implies, if it implies one."""
    if THOUSANDS_OR_DECIMALS.fullmatch(digits):
        return None
    grouped_marks = (mark for mark in ".," if _GROUPED[mark].fullmatch(digits))
    return next(grouped_marks, None) or next((mark for mark in ".," if digits.count(mark) == 1), None)


def _parse_id(text: str) -> str:
    if _ROUNDED_ID.fullmatch(text):
        raise CellError("is an id that a spreadsheet has rounded; export the column as text")
    return text


def _parse_code(text: str) -> str:
    if _CODE_AS_DATE.fullmatch(text):
        raise CellError("is a code that a spreadsheet has turned into a date; export the column as text")
    return text


def _parse_choice(choices: Choices, mapped: dict[str, str], text: str) -> str:
    if value := mapped.get(_fold_value(text)) or choices.find_value(text):
        return value
    if "local" in choices.spellings and re.fullmatch(r"(https?://|urn:)\S+", text):
        return text  # the URI of a local code system
    if (
        "multiple" in choices.spellings
        and len({choices.find_value(part) for part in re.split("[;,|]", text)} - {None}) > 1
    ):
        return "multiple"
    raise CellError("is not a recognised value")
