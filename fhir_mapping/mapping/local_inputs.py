"""Read the values of a site's declared features and subgroups from Observations and intake answers."""

from collections.abc import Sequence
from datetime import date

from fhir_mapping.clinical.facts import ExcludedRecord, ExclusionReason, Fact, LocalValue
from fhir_mapping.mapping.quantities import UnusableValueError, parse_result_value, quote_text
from fhir_mapping.parsing.resources import CodeableConcept, Observation
from fhir_mapping.terminology.local_inputs import LocalFeature, LocalSubgroup
from fhir_mapping.terminology.lookup import Terminology
from fhir_mapping.terminology.tables import normalize_name

LocalDefinition = LocalFeature | LocalSubgroup

_BOOLEAN_ANSWERS = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_MAX_MAGNITUDE = 1e15


def find_local_definitions(terms: Terminology, code: CodeableConcept) -> tuple[LocalDefinition, ...]:
    definitions: list[LocalDefinition] = [*terms.site.features, *terms.site.subgroups]
    keys, names = set(terms.get_keys(code)), set(map(normalize_name, code.get_names()))
    return tuple(
        definition
        for definition in definitions
        if keys.intersection(map(terms.parse_token, definition.codes))
        or names.intersection(map(normalize_name, definition.names))
    )


def build_local_facts(
    terms: Terminology,
    definitions: Sequence[LocalDefinition],
    result: Observation,
    event_date: date,
    available_date: date,
    source: str,
) -> list[Fact]:
    facts: list[Fact] = []
    words = _list_answer_words(result)
    for definition in definitions:
        if isinstance(definition, LocalSubgroup):
            if group := _get_group(definition, result, words):
                facts.append(LocalValue(event_date, available_date, source, definition.name, group))
            continue
        try:
            if parsed := _parse_feature_value(terms, definition, result, words):
                facts.append(LocalValue(event_date, available_date, source, definition.name, *parsed))
        except UnusableValueError as error:
            reason, category = f"{definition.label}: {error}", ExclusionReason.UNUSABLE_VALUE
            facts.append(ExcludedRecord(event_date, available_date, source, reason, category, definition.name))
    return facts


def _list_answer_words(result: Observation) -> list[str]:
    """Return the names of a non-numeric answer, then its codes."""
    if result.value_boolean is not None:
        return ["yes", "true"] if result.value_boolean else ["no", "false"]
    answer = result.value_codeable_concept or CodeableConcept(text=result.value_string)
    return [*answer.get_names(), *sorted(answer.get_codes())]


def _get_group(subgroup: LocalSubgroup, result: Observation, words: list[str]) -> str | None:
    number = result.value_quantity.value if result.value_quantity else result.value_integer
    if not words and number is not None:
        words = [number if isinstance(number, str) else f"{number:g}"]
    groups = {normalize_name(answer): group for answer, group in subgroup.answers.items()}
    mapped_group = next(filter(None, (groups.get(normalize_name(word)) for word in words)), None)
    return mapped_group or (quote_text(words[0]) if words else None)


def _parse_feature_value(
    terms: Terminology, feature: LocalFeature, result: Observation, words: list[str]
) -> tuple[str, float] | None:
    """Return the display text and the value, or None if `result` has no value."""
    values = {normalize_name(answer): value for answer, value in feature.answers.items()} or _BOOLEAN_ANSWERS
    for word in map(normalize_name, words):
        if word in values:
            return quote_text(words[0]), values[word]
    if (number := parse_result_value(result)) is None:
        if words:
            raise UnusableValueError(f'answer "{quote_text(words[0])}" is not in the answers of its [[features]] table')
        return None
    value, bound, unit_code, unit_display = number
    # "1" and an {annotation} are UCUM's forms of a unitless number.
    units = {terms.normalize_unit(unit) for unit in (unit_code or unit_display, unit_display or unit_code)}
    expected_units = {terms.normalize_unit(feature.unit)} if feature.unit else {"", "1"}
    if units.isdisjoint(expected_units) and units != {""}:
        expected = f"unit {feature.unit}" if feature.unit else "no unit, since its [[features]] table has none"
        raise UnusableValueError(f"expected {expected}, found {quote_text(unit_display or unit_code)}")
    if abs(value) >= _MAX_MAGNITUDE:
        raise UnusableValueError(f"{value:g} is not plausible")
    return f"{bound or ''}{value:g} {feature.unit or ''}".strip(), value
