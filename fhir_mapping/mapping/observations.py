"""Read Observations, including those contained in a DiagnosticReport, as measurements, findings and coded events."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date, tzinfo

import msgspec

from fhir_mapping.caching import cache_by_size
from fhir_mapping.clinical.facts import (
    ANTIBODIES,
    CGM_CONCEPTS,
    UNDATED,
    CgmResult,
    CodedEvent,
    ExcludedRecord,
    ExclusionReason,
    Fact,
    Finding,
    InsurancePeriod,
    Measurement,
    Treatment,
)
from fhir_mapping.clinical.onset import UNREAD_C_PEPTIDE
from fhir_mapping.inputs import OBSERVATION_CATEGORIES
from fhir_mapping.mapping import antibodies, hba1c
from fhir_mapping.mapping.coverage import ANSWERED_ORDER, classify_insurance
from fhir_mapping.mapping.dates import localize_time, parse_date, parse_event_date
from fhir_mapping.mapping.local_inputs import LocalDefinition, build_local_facts, find_local_definitions
from fhir_mapping.mapping.patients import decode_list
from fhir_mapping.mapping.quantities import UnusableValueError, parse_result_value, quote_text
from fhir_mapping.mapping.status import IGNORED_STATUSES, MODIFIER_EXTENSION_REASON, RESULT_STATUSES
from fhir_mapping.parsing.resources import NULL, CodeableConcept, DiagnosticReport, Element, Observation
from fhir_mapping.terminology.lookup import Terminology, decode_concept
from fhir_mapping.terminology.tables import OBSERVATIONS, TREATMENTS, normalize_name, normalize_unit

_categories_decoder: msgspec.json.Decoder[list[CodeableConcept] | None] = msgspec.json.Decoder(
    list[CodeableConcept] | None
)


@dataclass(slots=True)
class ObservationType:
    """The classification of an `Observation.code`."""

    concept: str | None
    token: str | None
    is_fetched: bool  # False where the site narrows Observations to other codes
    treatment: str | None = None  # a CGM summary shows that a CGM is worn
    scale: str | None = None  # of an HbA1c
    has_coded_event: bool = True  # False for a concept without `keep_coded_event`
    units: tuple[str, ...] = ()
    min_value: float = 0
    max_value: float = 0
    answers: dict[str, str] = field(default_factory=dict)
    local_definitions: tuple[LocalDefinition, ...] = ()  # the site's features and subgroups that read this code
    last_fetched_category: msgspec.Raw | None = None  # the last category that passed `is_fetched_category`


@cache_by_size
def is_fetched_category(raw: bytes) -> bool:
    codes = (concept.get_codes() for concept in _categories_decoder.decode(raw) or ())
    return not set().union(*codes).isdisjoint(OBSERVATION_CATEGORIES.values())


class ObservationReader:
    def __init__(self, terms: Terminology) -> None:
        self._terms = terms
        self._selected_codes = {terms.parse_token(token) for token in terms.site.observation_codes}
        self._has_local_definitions = bool(terms.site.features or terms.site.subgroups)
        self.get_type = cache_by_size(self._classify_raw_code)
        self._get_units = cache_by_size(self._normalize_units)
        self._get_factor = cache_by_size(self._find_factor)
        self._get_token = cache_by_size(self._build_token)

    def __call__(self, resource: Observation, source: str) -> list[Fact]:
        result_type = self.get_type(bytes(resource.code))
        if resource.status not in RESULT_STATUSES or not result_type.is_fetched:
            if not result_type.is_fetched or resource.status in IGNORED_STATUSES["Observation"]:
                return self._read_local_values(resource, source) if result_type.local_definitions else []
            return self._exclude_result(
                resource,
                source,
                f'status "{quote_text(resource.status)}" is not a FHIR status',
                ExclusionReason.INVALID_STATUS,
            )
        if resource.modifier_extension:
            return self._exclude_result(resource, source, MODIFIER_EXTENSION_REASON, ExclusionReason.MODIFIER_EXTENSION)
        event_date, available_date = _parse_dates(resource, self._terms.time_zone)
        if event_date is UNDATED:
            return self._exclude_result(resource, source, "it has no usable date", ExclusionReason.INVALID_DATE)
        facts = (
            self.build_facts(result_type, resource, event_date, available_date, source) if result_type.concept else []
        )
        if result_type.has_coded_event:
            facts += self._build_coded_event(
                result_type, resource, event_date, available_date, source, resource.category
            )
        if result_type.treatment:
            facts.append(Treatment(event_date, available_date, source, result_type.treatment))
        is_cgm_summary = result_type.treatment == "cgm" or result_type.concept in CGM_CONCEPTS
        if resource.component:
            for component in resource.component:
                if (result_type := self.get_type(bytes(component.code))).concept:
                    facts += self.build_facts(result_type, component, event_date, available_date, source)
                    is_cgm_summary |= result_type.concept in CGM_CONCEPTS
                if result_type.has_coded_event:
                    facts += self._build_coded_event(
                        result_type, component, event_date, available_date, source, resource.category
                    )
        if is_cgm_summary:
            facts += self._build_cgm_results(resource, facts)
            if resource.contained is not NULL:
                facts += self._read_contained_members(resource, source)
        if self._has_local_definitions:
            facts += self._read_local_values(resource, source)
        return facts

    def _build_cgm_results(self, summary: Observation, facts: list[Fact]) -> list[Fact]:
        """Return the CGM measurements among `facts`, dated at the end of the period of `summary`."""
        period, zone = summary.effective_period, self._terms.time_zone
        end_date = parse_event_date(localize_time(period.end, zone)) if period else None
        results: list[Fact] = []
        for fact in facts:
            if type(fact) is Measurement and fact.concept in CGM_CONCEPTS:
                event_date, period_days = fact.event_date, None
                if period and period.start and end_date and end_date >= event_date:
                    # A date includes its whole day, and a time does not.
                    event_date, period_days = end_date, (end_date - event_date).days + ("T" not in (period.end or ""))
                available_date = max(fact.available_date, event_date)
                results.append(
                    CgmResult(event_date, available_date, fact.source, fact.concept, fact.value, period_days)
                )
        return results

    def _read_contained_members(self, panel: Observation, source: str) -> list[Fact]:
        """They give no Measurement, Treatment or CodedEvent, because stored packs were fitted without them."""
        members = decode_list(panel.contained, Observation)
        for member in members:
            _inherit_dates(member, panel)
            member.contained = NULL
        return [fact for member in members for fact in self(member, source) if type(fact) is CgmResult]

    def _read_local_values(self, resource: Observation, source: str) -> list[Fact]:
        event_date, available_date = _parse_dates(resource, self._terms.time_zone)
        if resource.status not in RESULT_STATUSES or resource.modifier_extension or event_date is UNDATED:
            return []
        return [
            fact
            for result in (resource, *(resource.component or ()))
            if (definitions := self.get_type(bytes(result.code)).local_definitions)
            for fact in build_local_facts(self._terms, definitions, result, event_date, available_date, source)
        ]

    def build_facts(
        self, result_type: ObservationType, result: Observation, event_date: date, available_date: date, source: str
    ) -> list[Fact]:
        """Return the facts of `result`. `result_type.concept` must be set."""
        concept = result_type.concept
        assert concept
        try:
            if not (result_type.units or result_type.scale):
                return self._build_finding(result_type, concept, result, event_date, available_date, source)
            if (number := parse_result_value(result)) is None:
                if result_type.scale and not result.component:
                    raise UnusableValueError("the HbA1c result has no value")
                return []
            value, bound, unit_code, unit_display = number
            if result_type.scale:
                percent = hba1c.convert_to_percent(
                    value, self._get_units(unit_code, unit_display), unit_code or unit_display, result_type.scale
                )
                mmol_per_mol = hba1c.get_reported_mmol_per_mol(value, percent)
                return [Measurement(event_date, available_date, source, concept, percent, bound, mmol_per_mol)]
            factor = self._get_factor(concept, unit_code, unit_display)
            if factor and result_type.min_value <= value * factor <= result_type.max_value:
                return [Measurement(event_date, available_date, source, concept, value * factor, bound)]
            raise UnusableValueError(_describe_invalid_value(result_type, value, unit_code or unit_display, factor))
        except UnusableValueError as reason:
            findings = (
                [Finding(event_date, available_date, source, UNREAD_C_PEPTIDE, "done")]
                if concept == "c_peptide"
                else []
            )
            return [
                ExcludedRecord(
                    event_date, available_date, source, str(reason), ExclusionReason.UNUSABLE_VALUE, concept
                ),
                *findings,
            ]

    def classify_code(self, code: CodeableConcept) -> ObservationType:
        terms = self._terms
        concepts = terms.find_concepts(OBSERVATIONS, code)
        is_fetched = not self._selected_codes or not self._selected_codes.isdisjoint(terms.get_keys(code))
        result_type = ObservationType(
            None, terms.get_token(code), is_fetched, next(iter(terms.find_concepts(TREATMENTS, code)), None)
        )
        result_type.local_definitions = find_local_definitions(terms, code)
        result_type.scale = hba1c.get_hba1c_scale(
            concepts, code.get_names(), is_other_test=bool(concepts) or terms.is_ignored(code)
        )
        result_type.concept = (
            "hba1c" if result_type.scale else next((name for name in concepts if "hba1c" not in name), None)
        )
        if result_type.concept:
            row = OBSERVATIONS.rows[result_type.concept]
            result_type.has_coded_event = row.get("keep_coded_event", False)
            result_type.units = tuple(map(normalize_unit, row.get("units", ())))
            result_type.min_value, result_type.max_value = row.get("plausible", (0, 0))
            standard = {word: value for value, words in row.get("answers", {}).items() for word in words}
            answers = standard | terms.site.answers.get(result_type.concept, {})
            result_type.answers = {normalize_name(word): value for word, value in answers.items()}
        return result_type

    def _classify_raw_code(self, raw: bytes) -> ObservationType:
        return self.classify_code(decode_concept(raw))

    def _normalize_units(self, unit_code: str | None, unit_display: str | None) -> list[str]:
        return [unit for unit in map(self._terms.normalize_unit, (unit_code, unit_display)) if unit]

    def _build_token(self, token: str, unit_code: str | None, unit_display: str | None) -> str:
        return f"{token}|{next(iter(self._get_units(unit_code, unit_display)), '')}"

    def _find_factor(self, concept: str, unit_code: str | None, unit_display: str | None) -> float | None:
        factors = {normalize_unit(unit): factor for unit, factor in OBSERVATIONS.rows[concept]["units"].items()}
        return next(filter(None, map(factors.get, self._get_units(unit_code, unit_display) or [""])), None)

    def _build_finding(
        self,
        result_type: ObservationType,
        concept: str,
        result: Observation,
        event_date: date,
        available_date: date,
        source: str,
    ) -> list[Fact]:
        answer = result.value_codeable_concept or CodeableConcept(text=result.value_string)
        words = [*sorted(answer.get_codes()), *answer.get_names()]
        # As in "Positive (qualifier value)" or "POSITIVE, 45 IU/mL".
        normalized_words = [normalize_name(form) for word in words for form in (word, re.split("[,(;:]", word)[0])]
        value = next(filter(None, map(result_type.answers.get, normalized_words)), None)
        if concept in ANTIBODIES:
            value = antibodies.classify_antibody(result, result_type.answers, value)
        elif concept == "insurance" and (kind := classify_insurance(self._terms, answer)):
            return [InsurancePeriod(event_date, available_date, source, kind, order=ANSWERED_ORDER)]
        if value:
            return [Finding(event_date, available_date, source, concept, value)]
        if words and "no_answer" not in self._terms.find_concepts(OBSERVATIONS, answer):
            raise UnusableValueError(
                f'answer "{quote_text(words[-1])}" is not a known value of {_format_concept(result_type)}'
            )
        return []

    def _build_coded_event(
        self,
        result_type: ObservationType,
        result: Observation,
        event_date: date,
        available_date: date,
        source: str,
        category: msgspec.Raw,
    ) -> list[Fact]:
        # Training must not learn a code that the hook's searches do not fetch.
        if category != result_type.last_fetched_category:
            if not (self._selected_codes or is_fetched_category(bytes(category))):
                return []
            result_type.last_fetched_category = category.copy()
        if not result_type.token:
            return []
        quantity = result.value_quantity
        if quantity is not None and type(value := quantity.value) is float and -1e15 < value < 1e15:
            return [
                CodedEvent(
                    event_date,
                    available_date,
                    source,
                    "result",
                    self._get_token(result_type.token, quantity.code, quantity.unit),
                    value,
                )
            ]
        return [CodedEvent(event_date, available_date, source, "result", f"{result_type.token}|")]

    def _exclude_result(self, resource: Observation, source: str, reason: str, category: ExclusionReason) -> list[Fact]:
        parts = [resource, *(resource.component or ())]
        if concept := next(filter(None, (self.get_type(bytes(component.code)).concept for component in parts)), None):
            return [ExcludedRecord(*_parse_dates(resource, self._terms.time_zone), source, reason, category, concept)]
        return []


def _describe_invalid_value(result_type: ObservationType, value: float, unit: str | None, factor: float | None) -> str:
    if factor:
        return f"{_format_concept(result_type)} {value:g} {quote_text(unit or '')} is not plausible"
    return (
        f"unit {quote_text(unit)} is not a unit of {_format_concept(result_type)}"
        if unit
        else f"{_format_concept(result_type)} {value:g} has no unit"
    )


def _format_concept(result_type: ObservationType) -> str:
    return str(result_type.concept).replace("_", " ")


def _parse_dates(resource: Observation, zone: tzinfo | None) -> tuple[date, date]:
    """Return the event date and the available date."""
    effective_time = resource.effective_date_time or resource.effective_instant
    available_time = resource.issued
    if not effective_time:
        timing = resource.effective_timing
        period = resource.effective_period or (timing and timing.repeat and timing.repeat.bounds_period)
        if timing and timing.event:
            effective_time = min(timing.event)
        elif period:
            # A summary, such as 14 days of CGM, is not available before its period ends.
            effective_time, available_time = period.start or period.end, available_time or period.end
        effective_time = effective_time or available_time or ""
    if zone:
        effective_time, available_time = localize_time(effective_time, zone) or "", localize_time(available_time, zone)
    event_date = parse_date(effective_time[:10])
    if event_date is None:
        return UNDATED, parse_event_date(available_time) or UNDATED
    if available_time and (available_date := parse_date(available_time[:10])) and available_date > event_date:
        return event_date, available_date
    return event_date, event_date


class _ContainedHead(Element):
    resource_type: str | None = None


_decode_head = msgspec.json.Decoder(_ContainedHead).decode
_decode_observation = msgspec.json.Decoder(Observation).decode


def read_report(observations: ObservationReader, report: DiagnosticReport, source: str) -> list[Fact]:
    """The report is the source of its results, so a later version or a deletion replaces all of them."""
    if report.status in IGNORED_STATUSES["Observation"]:
        return []
    return [fact for result in iter_contained_results(report) for fact in observations(result, source)]


def iter_contained_results(report: DiagnosticReport) -> Iterator[Observation]:
    """Yield each contained Observation, with the report's dates where it has none."""
    for raw in report.contained or ():
        if _decode_head(raw).resource_type != "Observation":
            continue
        result = _decode_observation(raw)
        _inherit_dates(result, report)
        yield result


def _inherit_dates(result: Observation, container: Observation | DiagnosticReport) -> None:
    if not (
        result.effective_date_time or result.effective_instant or result.effective_period or result.effective_timing
    ):
        result.effective_date_time, result.effective_period = container.effective_date_time, container.effective_period
    result.issued = result.issued or container.issued
