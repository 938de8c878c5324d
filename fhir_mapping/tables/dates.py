"""Parse the dates and times of table cells."""

import re
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from functools import lru_cache
from typing import Literal

import msgspec

DateOrder = Literal["mdy", "dmy"]

_MONTH_NAMES = (
    "january", "february", "march", "april", "may", "june", "july", "august", "september", "october", "november",
    "december",
)  # fmt: skip
_MONTHS = {name[:length]: number for number, name in enumerate(_MONTH_NAMES, 1) for length in (3, 4, 9)}
# Each alternative starts with a literal, so that the search skips the other characters.
_TIME_START = re.compile(r"(?:T|t|, +|  *|:(?<=[A-Za-z]\d{4}:)|:(?<=[A-Za-z]\d\d:))(?=\d\d?:\d\d)", re.ASCII)
_TIME = re.compile(
    r"(\d\d?):(\d\d)(?::(\d\d)(?:[.,]\d+)?)? ?(?:([ap])\.?m\.?)? ?(?:(Z|UTC|GMT)|([-+])(\d\d):?(\d\d)?)?",
    re.ASCII | re.IGNORECASE,
)
_YEAR_FIRST = re.compile(r"(\d{4})([-/.])(\d\d?)\2(\d\d?)|((?:19|20|99)\d\d)()(\d\d)(\d\d)", re.ASCII)
# With dashes, a two-digit year could come first or last.
_YEAR_LAST = re.compile(r"(\d\d?)(?:([/.]) ?(\d\d?)\2 ?(\d{4}|\d\d)\.?|-(\d\d?)-(\d{4}))", re.ASCII)
_DAY_THEN_NAME = re.compile(r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[-/ ]?(?P<month>[a-z]+)[.,]?[-/ ]?(?P<year>\d{4}|\d\d)")
_NAME_THEN_DAY = re.compile(r"(?P<month>[a-z]+)\.?[- ]+(?P<day>\d\d?)(?:st|nd|rd|th)?,?[- ](?P<year>\d{4})")
_PARTIAL = re.compile(r"(19|20)\d\d(-(0[1-9]|1[0-2]))?", re.ASCII)
_EXCEL_SERIAL = re.compile(r"([1-6]\d{4})(?:[.,](\d+))?", re.ASCII)
_EXCEL_EPOCH = date(1899, 12, 30)
# Warehouses write dates such as 1900-01-01 and 9999-12-31 for "none". De-identified data reaches the 2200s.
_REAL_DATES = (date(1900, 1, 2), date(2499, 12, 31))
# A two-digit year is the latest that is at most this many years from now.
_MAX_YEARS_AHEAD = 10
_CACHE_SIZE = 100_000


class CellError(ValueError):
    """A cell cannot be read. The message continues a sentence that starts with the cell's text."""


class CellTime(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A parsed cell. FHIR allows a time only with its zone, so `fhir` is the date alone if the zone is unknown."""

    fhir: str
    local_time: time | None = None

    @property
    def date_text(self) -> str:
        return self.fhir[:10]

    @property
    def instant(self) -> str:
        """A FHIR instant. The mapper reads midnight UTC as a padded date."""
        return self.fhir if len(self.fhir) > 10 else f"{self.fhir}T00:00:00Z"


def find_date_order(text: str) -> DateOrder | None:
    """Return the order of day and month if `text` allows only one."""
    if match := _YEAR_LAST.fullmatch(_TIME_START.split(text, maxsplit=1)[0]):
        first, second = int(match[1]), int(match[3] or match[5])
        return "dmy" if first > 12 >= second else "mdy" if second > 12 >= first else None
    return None


class DateParser:
    """Parses one column. `get_order` is called only for a date that starts with its day or month as a number."""

    def __init__(
        self, get_order: Callable[[], DateOrder | None], zone: tzinfo | None, today: date, *, allows_partial: bool
    ) -> None:
        self._get_order, self._zone, self._allows_partial = get_order, zone, allows_partial
        self._max_year = today.year + _MAX_YEARS_AHEAD
        # Timestamps may be unique, but their dates repeat.
        self._get_date = lru_cache(_CACHE_SIZE)(self._parse_date)

    def parse_cell(self, text: str) -> CellTime | None:
        """Return None for a placeholder date. Raise CellError if `text` is not a date."""
        date_text, *time_texts = _TIME_START.split(text, maxsplit=1)
        if time_texts:
            parsed_time = _parse_time(time_texts[0])
        elif self._allows_partial and _PARTIAL.fullmatch(text):
            return CellTime(text)
        else:
            serial = _EXCEL_SERIAL.fullmatch(text)
            parsed_time = _convert_day_fraction(serial[2]) if serial and serial[2] else None
        if (parsed_date := self._get_date(date_text)) is None:
            return None
        if parsed_time is None or not (zone := parsed_time.tzinfo or self._zone):
            return CellTime(parsed_date.isoformat(), parsed_time)
        return CellTime(datetime.combine(parsed_date, parsed_time, zone).isoformat(), parsed_time)

    def _parse_date(self, text: str) -> date | None:
        if serial := _EXCEL_SERIAL.fullmatch(text):
            return _EXCEL_EPOCH + timedelta(int(serial[1]))
        order = None
        if match := _YEAR_FIRST.fullmatch(text):
            year, month, day = match[1] or match[5], int(match[3] or match[7]), int(match[4] or match[8])
        elif match := _YEAR_LAST.fullmatch(text):
            year, month, day = match[4] or match[6], int(match[1]), int(match[3] or match[5])
            if month != day and (order := self._get_order()) == "dmy":
                month, day = day, month
        elif match := _DAY_THEN_NAME.fullmatch(text.lower()) or _NAME_THEN_DAY.fullmatch(text.lower()):
            year, month, day = match["year"], _MONTHS.get(match["month"], 0), int(match["day"])
        else:
            raise CellError("is not a date such as 2026-03-31")
        if year == "0000":
            return None
        try:
            parsed = date(int(year) if len(year) == 4 else self._expand_year(int(year)), month, day)
        except ValueError:
            order_text = {"mdy": " with the month first", "dmy": " with the day first", None: ""}[order]
            raise CellError(f"is not a valid date{order_text}") from None
        if _REAL_DATES[0] <= parsed <= _REAL_DATES[1]:
            return parsed
        if (parsed.month, parsed.day) not in ((1, 1), (12, 30), (12, 31)):
            raise CellError("has an implausible year")
        return None

    def _expand_year(self, short_year: int) -> int:
        return self._max_year - (self._max_year - short_year) % 100


@lru_cache(_CACHE_SIZE)
def _parse_time(text: str) -> time | None:
    """Return None for midnight with no offset from UTC, which pads a date."""
    if not (match := _TIME.fullmatch(text)) or (match[4] and int(match[1]) > 12):
        raise CellError("has no valid time of day")
    hour = int(match[1]) % 12 + 12 * (match[4] in "pP") if match[4] else int(match[1])
    offset = timedelta(hours=int(match[7] or 0), minutes=int(match[8] or 0)) * (-1 if match[6] == "-" else 1)
    try:
        parsed = time(
            hour, int(match[2]), int(match[3] or 0), tzinfo=timezone(offset) if match[5] or match[6] else None
        )
    except ValueError:
        raise CellError("has no valid time of day") from None
    return parsed if offset or parsed.replace(tzinfo=None) != time.min else None


def _convert_day_fraction(digits: str) -> time | None:
    seconds = min(round(float(f"0.{digits}") * 86_400), 86_399)
    return time(seconds // 3600, seconds // 60 % 60, seconds % 60) if seconds else None
