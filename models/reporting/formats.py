"""Number formats for reports. Each function is also a template filter of the same name."""

from collections.abc import Callable, Sequence
from math import floor, isnan, log10

MISSING = "–"
_MAX_EXTRA_DIGITS = 3
_MAX_ODDS_RATIO = 1000


def format_number(value: float | None, digits: int = 2) -> str:
    if value is None or isnan(value):
        return MISSING
    return f"{value:z,.{digits}f}".replace("-", "−").replace("inf", "∞")


def format_integer(value: float | None) -> str:
    return format_number(value, 0)


def format_percent(share: float | None, digits: int = 0) -> str:
    return MISSING if share is None or isnan(share) else f"{format_number(100 * share, digits)}%"


def format_p_value(p: float | None) -> str:
    return "<0.001" if p is not None and p < 0.001 else format_number(p, 3)


def format_interval(limits: Sequence[float | None] | None, digits: int = 2) -> str:
    return MISSING if limits is None else _join_limits(limits, digits, format_number)


def format_percent_interval(limits: Sequence[float | None], digits: int = 0) -> str:
    return _join_limits(limits, digits, format_percent)


def _join_limits(limits: Sequence[float | None], digits: int, format_limit: Callable[[float | None, int], str]) -> str:
    """Add decimals where rounding would make different limits look equal."""
    for limit_digits in range(digits, digits + _MAX_EXTRA_DIGITS + 1):
        texts = [format_limit(limit, limit_digits) for limit in limits]
        if len(set(texts)) == len(set(limits)):
            break
    return " to ".join(texts)


def format_odds_ratio(value: float, digits: int = 2) -> str:
    """A ratio beyond the bounds comes from separation or from a tiny unit, and its digits mean nothing."""
    if value > _MAX_ODDS_RATIO:
        return f"over {_MAX_ODDS_RATIO:,}"
    return f"under {1 / _MAX_ODDS_RATIO}" if value < 1 / _MAX_ODDS_RATIO else format_number(value, digits)


def choose_decimals(value: float) -> int:
    """Return the number of decimals that keeps two significant figures of a small value."""
    return max(2, 1 - floor(log10(abs(value)))) if 0 < abs(value) < 1 else 2


FILTERS = {
    format_.__name__: format_
    for format_ in (
        format_number,
        format_integer,
        format_percent,
        format_p_value,
        format_interval,
        format_percent_interval,
        format_odds_ratio,
        choose_decimals,
    )
}
