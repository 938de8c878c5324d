"""Parse the numeric value of a result from a Quantity, an integer or text."""

import math
import re

from fhir_mapping.clinical.facts import Bound
from fhir_mapping.parsing.resources import Observation

#: A value, its bound, and its unit as coded and as displayed.
Number = tuple[float, Bound, str | None, str | None]

_BOUNDS: dict[str | None, Bound] = {
    **dict.fromkeys((None, "", "="), None),
    **dict.fromkeys(("<", "<=", "≤"), "<"),
    **dict.fromkeys((">", ">=", "≥"), ">"),
}
_NUMBER_TEXT = re.compile(r"([<>=≤≥]*) ?\$?(\d+(?:[.,]\d+)?|\.\d+) ?([^\d.,:-].*|10[*^].*)?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")


class UnusableValueError(Exception):
    """A result's value cannot be used. The message is the exclusion reason shown to users."""


def quote_text(text: object) -> str:
    """Return `text` with whitespace collapsed, truncated to 60 characters for display in an exclusion reason."""
    words = " ".join(str(text)[:200].split())
    return words if len(words) <= 60 else f"{words[:59]}…"


def parse_result_value(result: Observation) -> Number | None:
    """Return None if `result` has no value. Raise UnusableValueError if the value is not a number."""
    quantity = result.value_quantity
    if quantity is not None:
        if type(quantity.value) is float:
            return (
                quantity.value,
                _parse_comparator(quantity.comparator) if quantity.comparator else None,
                quantity.code,
                quantity.unit,
            )
        if isinstance(quantity.value, str):
            value, bound, _, unit = parse_number(quantity.value)
            return value, bound or _parse_comparator(quantity.comparator), quantity.code, quantity.unit or unit
    if result.value_integer is not None:
        return parse_number(str(result.value_integer))
    names = result.value_codeable_concept.get_names() if result.value_codeable_concept else []
    text = result.value_string or next(iter(names), None)
    return parse_number(text) if text else None


def parse_number(text: str) -> Number:
    match = _NUMBER_TEXT.fullmatch(" ".join(text.split())) if len(text) < 80 else None
    if not match or not math.isfinite(value := float(match[2].replace(",", "."))):
        raise UnusableValueError(f'"{quote_text(text)}" is not a number')
    if _THOUSANDS.fullmatch(match[2]):
        raise UnusableValueError(f'the comma in "{quote_text(text)}" may mark decimals or thousands')
    return value, _parse_comparator(match[1]), None, match[3]


def _parse_comparator(comparator: str | None) -> Bound:
    try:
        return _BOUNDS[comparator]
    except KeyError:
        raise UnusableValueError(f'comparator "{quote_text(comparator)}" gives no usable value') from None
