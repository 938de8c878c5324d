"""Parse FHIR dates. The calendar date is as written, unless the time is in UTC and the site sets `time_zone`."""

import calendar
import re
from datetime import date, datetime, timedelta, tzinfo

from fhir_mapping.caching import cache_by_size

DateRange = tuple[date, date]

# Outside these years a date is a placeholder, such as 0001-01-01 or 9999-12-31. De-identified data reaches the 2200s.
_YEARS = range(1850, 2500)
_UTC_SUFFIXES = ("Z", "+00:00", "-00:00")


@cache_by_size
def _parse_range(text: str) -> DateRange | None:
    match = re.fullmatch(r"(\d{4})(?:-(\d\d)(?:-(\d\d))?)?", text, re.ASCII)
    if not match or int(match[1]) not in _YEARS:
        return None
    year = int(match[1])
    try:
        first = date(year, int(match[2] or 1), int(match[3] or 1))
    except ValueError:
        return None
    if match[3]:
        return first, first
    month = int(match[2] or 12)
    return first, date(year, month, calendar.monthrange(year, month)[1])


def get_midpoint(date_range: DateRange) -> date:
    first, last = date_range
    return first if first == last else first + (last - first) // 2


@cache_by_size
def parse_date(text: str) -> date | None:
    """Like `parse_event_date`, for `text` that is already cut to ten characters. It saves a call per result."""
    date_range = _parse_range(text)
    return get_midpoint(date_range) if date_range and len(text) > 4 else None


def parse_date_range(text: str | None) -> DateRange | None:
    """Return the first and last date of a full or partial FHIR date, or None if it is invalid."""
    return _parse_range(text[:10]) if text else None


def parse_event_date(text: str | None) -> date | None:
    """Return the date, or the midpoint of a year-month. A year alone is too imprecise and gives None."""
    return parse_date(text[:10]) if text else None


def parse_start_date(text: str | None) -> date | None:
    date_range = parse_date_range(text)
    return date_range and date_range[0]


def parse_end_date(text: str | None) -> date | None:
    date_range = parse_date_range(text)
    return date_range and date_range[1]


def localize_time(text: str | None, zone: tzinfo | None) -> str | None:
    """Convert a UTC time to `zone`. Midnight UTC is left as written, because servers use it to pad a date."""
    if zone and text and text.endswith(_UTC_SUFFIXES) and "T00:00:00" not in text and (time := _parse_time(text)):
        return time.astimezone(zone).isoformat()
    return text


def is_utc_morning(text: str | None) -> bool:
    """Return whether `text` is a UTC time that falls on the previous date in a time zone west of Greenwich."""
    return bool(text and text.endswith(_UTC_SUFFIXES) and text[11:13] < "10")


def get_duration(start: str | None, end: str | None) -> timedelta | None:
    """Return None unless both values have a time and a zone."""
    start_time, end_time = _parse_time(start), _parse_time(end)
    return end_time - start_time if start_time and end_time else None


def _parse_time(text: str | None) -> datetime | None:
    try:
        time = datetime.fromisoformat(text or "")
    except ValueError:
        return None
    return time if time.tzinfo and time.year in _YEARS else None
