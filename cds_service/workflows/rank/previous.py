"""Read the CSV given as `--previous`, which a spreadsheet may have rewritten."""

import csv
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

from cds_service.errors import ServiceError
from cds_service.workflows.rank.csv_file import RISK_DECIMALS, parse_comparison_key
from cds_service.workflows.rank.ranking import PreviousRun
from cds_service.workflows.rank.rows import PUBLISHED_MODEL_ID

#: Cells by column name, by line number.
CsvRows = dict[int, dict[str, str]]

_KEY_RANK = "comparison_key.rank"
_DELIMITERS = ",;\t"
_MAX_HEADER_LINE = 10
_DATE_COLUMNS = ("as_of", "birth_date", "hba1c_date", "last_dka", "last_seen", "compared_with")
# Each pattern is tried with four-digit and two-digit years. No locale writes the month first with dots.
_DATE_PATTERNS = (
    "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y", "%d-%b-%Y", "%d %b %Y", "%d %B %Y", "%b %d, %Y",
    "%B %d, %Y",
)  # fmt: skip
_DATE_FORMATS = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", *_DATE_PATTERNS, *(p.replace("Y", "y") for p in _DATE_PATTERNS))
_EXCEL_EPOCH = date(1899, 12, 30)
# A digit is zero by chance once in ten, so this many missing digits in all show rounding.
_MIN_MISSING_DIGITS = 3


def read_previous_run(path: Path, model_id: str) -> PreviousRun:
    """Raise `ServiceError` unless every risk and the as-of date can be recovered exactly.

    Risks are read only if `model_id` made the run, because no other run is compared.
    """
    try:
        # Excel saves in the system code page by default. The columns that are read are ASCII in all of them.
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            return _parse_run(_read_rows(file.readlines()), model_id)
    except (ValueError, csv.Error) as error:
        raise ServiceError(f"cannot compare with {path}: {error}; give the CSV file as `rank` wrote it") from None


def _read_rows(lines: Sequence[str]) -> CsvRows:
    header_index, delimiter, columns = _find_header(lines)
    reader = csv.reader(lines[header_index + 1 :], delimiter=delimiter)
    rows: CsvRows = {}
    for cells in reader:
        line_number = header_index + 1 + reader.line_num
        if not "".join(cells).strip():
            continue
        if len(cells) != len(columns):
            raise ValueError(f"line {line_number} has {len(cells)} cells, and the header has {len(columns)}")
        row = dict(zip(columns, map(str.strip, cells), strict=True))
        if row["reference"]:
            rows[line_number] = row
    return rows


def _find_header(lines: Sequence[str]) -> tuple[int, str, list[str]]:
    """Return the header's line index, delimiter and column names."""
    for index, line in enumerate(lines[:_MAX_HEADER_LINE]):
        for delimiter in _DELIMITERS:
            columns = [name.strip().lower() for name in next(csv.reader([line], delimiter=delimiter), [])]
            if "model" not in columns:
                continue
            required = [
                "reference",
                "model",
                *(["comparison_key"] if "comparison_key" in columns else ["risk", "as_of"]),
            ]
            for name in required:
                if columns.count(name) != 1:
                    raise ValueError(f"the header has {columns.count(name)} columns named {name!r}, expected 1")
            return index, delimiter, columns
    raise ValueError("it has no header with separate columns 'reference' and 'model', or is not saved as CSV UTF-8")


def _parse_run(rows: CsvRows, model_id: str) -> PreviousRun:
    has_keys = any("comparison_key" in row for row in rows.values())
    if has_keys:
        for line_number, row in rows.items():
            row["as_of"], row["risk"], row[_KEY_RANK] = parse_comparison_key(row["comparison_key"], line_number)
    runs = {(row["as_of"], row["model"]) for row in rows.values()}
    if len(runs) != 1:
        raise ValueError(f"it holds {len(runs)} runs, by its columns as_of and model")
    ((as_of_text, model),) = runs
    as_of = _parse_as_of(as_of_text, (row.get(column, "") for row in rows.values() for column in _DATE_COLUMNS))
    if model != model_id:
        return PreviousRun(as_of, model, {})

    risks: dict[str, Decimal] = {}
    ranks: dict[str, int] = {}
    for line_number, row in rows.items():
        if "\ufffd" in row["reference"]:
            raise ValueError(f"the reference on line {line_number} is not UTF-8 text")
        patient = row["reference"].removeprefix("Patient/")
        # A user may renumber the `rank` column, so only the rank in the key is read.
        if (rank := row.get(_KEY_RANK)) and ranks.setdefault(patient, int(rank)) != int(rank):
            raise ValueError(f"line {line_number} gives a child a second rank")
        if row["risk"]:
            risk = _parse_risk(row["risk"], line_number)
            if risks.setdefault(patient, risk) != risk:
                raise ValueError(f"line {line_number} gives a child a second risk")
    if not has_keys and model == PUBLISHED_MODEL_ID:
        raise ValueError("it has no risks and no column 'comparison_key', which holds the ranks")
    if not has_keys:
        _reject_rounded_risks(set(risks.values()))
    return PreviousRun(as_of, model, {patient: float(risk) for patient, risk in risks.items()}, ranks)


def _parse_risk(text: str, line_number: int) -> Decimal:
    if match := re.fullmatch(r"(\d*[.,]?\d+(?:[eE][+-]?\d{1,2})?)\s*(%?)", text, re.ASCII):
        risk = Decimal(match[1].replace(",", ".")).scaleb(-2 if match[2] else 0)
        if match[2] and _count_decimals(risk) < RISK_DECIMALS:
            raise ValueError(f"the risk on line {line_number} is rounded to {text!r}, which would show a false change")
        if risk <= 1:
            return risk
    raise ValueError(f"the risk on line {line_number} is {text!r}, not a number from 0 to 1 such as 0.213456")


def _count_decimals(number: Decimal) -> int:
    return -int(number.as_tuple().exponent)


def _reject_rounded_risks(risks: set[Decimal]) -> None:
    decimal_count = max((_count_decimals(risk.normalize()) for risk in risks), default=RISK_DECIMALS)
    if (RISK_DECIMALS - decimal_count) * len(risks) >= _MIN_MISSING_DIGITS:
        raise ValueError(
            f"its risks are rounded to {decimal_count} decimals, from {RISK_DECIMALS}, which would show false changes"
        )


def _parse_as_of(text: str, other_dates: Iterable[str]) -> date:
    """Where `text` fits several formats, keep those that fit the file's `other_dates` too."""
    if re.fullmatch(r"\d{5}", text, re.ASCII):
        return _EXCEL_EPOCH + timedelta(days=int(text))
    candidates = _parse_date_candidates(text)
    if not candidates:
        raise ValueError(f"as_of is {text!r}, not a date such as 2027-01-31")
    formats = set(candidates)
    if len(set(candidates.values())) > 1:
        for other in set(other_dates):
            # A date that fits none of the candidate formats is in a column with its own format.
            formats &= candidates.keys() & _parse_date_candidates(other).keys() or formats
    dates = {candidates[date_format] for date_format in formats}
    if len(dates) != 1:
        alternatives = " or ".join(map(str, sorted(set(candidates.values()))))
        raise ValueError(f"as_of is {text!r}, which is ambiguous: it may be {alternatives}")
    return dates.pop()


def _parse_date_candidates(text: str) -> dict[str, date]:
    """Return the date under each format that fits."""
    date_text = re.sub(r"[ T]\d\d?:\d\d.*", "", text)
    candidates = {}
    for date_format in _DATE_FORMATS:
        with suppress(ValueError):
            candidates[date_format] = datetime.strptime(date_text, date_format).date()
    return candidates
