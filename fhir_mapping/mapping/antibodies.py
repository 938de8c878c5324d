"""Classify an islet antibody result. Assays are not comparable, so only the result's own report is used."""

import re

import msgspec

from fhir_mapping.mapping.quantities import Number, UnusableValueError, parse_number, parse_result_value
from fhir_mapping.parsing.resources import CodeableConcept, Observation, Range
from fhir_mapping.terminology.tables import normalize_unit

_FLAGS = {
    **dict.fromkeys(("POS", "DET", "RR", "H", "HH", "HU", "A", "AA"), "positive"),
    **dict.fromkeys(("NEG", "ND", "NR", "N", "L"), "negative"),
}
_interpretations_decoder: msgspec.json.Decoder[list[CodeableConcept] | None] = msgspec.json.Decoder(
    list[CodeableConcept] | None
)
_ranges_decoder: msgspec.json.Decoder[list[Range] | None] = msgspec.json.Decoder(list[Range] | None)


def classify_antibody(result: Observation, answers: dict[str, str], answer: str | None) -> str:
    """Return "positive", "negative" or "unknown" from the interpretation, else the answer, else the reference range."""
    flags = set()
    for interpretation in _interpretations_decoder.decode(result.interpretation) or ():
        flags |= {_FLAGS.get(code) for code in interpretation.get_codes()}
        flags |= {answers.get(name.lower()) for name in interpretation.get_names()}
    outcomes = flags - {None}
    if len(outcomes) == 1:
        return str(outcomes.pop())
    if result.value_boolean is not None:
        return "positive" if result.value_boolean else "negative"
    try:
        return answer or _classify_by_range(
            parse_result_value(result), _ranges_decoder.decode(result.reference_range) or []
        )
    except UnusableValueError:
        return "unknown"


def _classify_by_range(number: Number | None, ranges: list[Range]) -> str:
    if number is None or len(ranges) != 1:
        return "unknown"
    value, bound, *units = number
    high = ranges[0].high
    if high and isinstance(high.value, float):
        limit, limit_units = high.value, [high.code, high.unit]
    elif re.match(r"\s*[<≤]", ranges[0].text or ""):
        limit, _, *limit_units = parse_number(ranges[0].text or "")
    else:
        return "unknown"
    result_units, range_units = (
        {normalize_unit(unit) for unit in unit_names if unit} for unit_names in (units, limit_units)
    )
    if result_units and range_units and result_units.isdisjoint(range_units):
        return "unknown"
    if bound != "<" and (value > limit or (bound == ">" and value == limit)):
        return "positive"
    return "negative" if bound != ">" and value <= limit else "unknown"
