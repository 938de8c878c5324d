"""Escape text from records, so that neither a terminal nor a spreadsheet interprets it."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

# A spreadsheet evaluates a cell that starts with one of these, also after white space.
_FORMULA_PREFIXES = ("=", "+", "-", "@", "＝", "＋", "－", "＠")
# Text that a spreadsheet may read as a number, a date or a time.
_CONVERTIBLE = re.compile(
    r"(?:[\d\s.,:/()%$€£+-]|(?<=[\d.])e(?=[\d+-])|(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*+)++", re.I
)
# Of those, an integer that is displayed in full and a North American telephone number come back unchanged.
_PRESERVED = re.compile(r"[1-9]\d{0,10}|(?:\(\d{3}\) ?|\d{3}-)\d{3}-\d{4}", re.ASCII)


def protect_identifier(text: str) -> str:
    """Prefix an apostrophe where a spreadsheet would change `text`, as it changes 00123 to 123, even if quoted."""
    return f"'{text}" if _CONVERTIBLE.fullmatch(text) and not _PRESERVED.fullmatch(text) else text


def escape_control_characters(text: str) -> str:
    """Replace each non-printable character with a space."""
    return text if text.isprintable() else "".join(char if char.isprintable() else " " for char in text)


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    # Excel reads UTF-8 only after a byte-order mark. Text is quoted, so that a semicolon in it starts no new cell.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerow(columns)
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows(map(_escape_formula, map(row.get, columns)) for row in rows)


def _escape_formula(value: object) -> object:
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_PREFIXES):
        return f"'{value}"
    return value
