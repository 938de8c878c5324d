"""Read a Coverage. It applies during its period, whatever its current status; with no period, on every date."""

import re
from collections.abc import Iterable
from typing import cast

from fhir_mapping.clinical.facts import UNDATED, ExcludedRecord, ExclusionReason, Fact, Insurance, InsurancePeriod
from fhir_mapping.mapping.dates import parse_date_range, parse_end_date, parse_start_date
from fhir_mapping.mapping.status import IGNORED_STATUSES
from fhir_mapping.parsing.resources import CodeableConcept, Coverage, Period
from fhir_mapping.terminology.lookup import Terminology, decode_concept
from fhir_mapping.terminology.tables import INSURANCE, normalize_name

#: A family's answer to the insurance question ranks below any Coverage record.
ANSWERED_ORDER = 99

_COMMERCIAL_PAYER, _PAYER_QUALIFIER = (
    re.compile(rf"\b({INSURANCE.rows['insurance_private'][key]})\b", re.VERBOSE) for key in ("payers", "qualifiers")
)


def classify_insurance(
    terms: Terminology, concept: CodeableConcept, payers: Iterable[str | None] = ()
) -> Insurance | None:
    """Classify by code, then by wording, and only then by the name of a commercial payer."""
    payer_names = list(filter(None, payers))
    if concept_name := terms.find_concept(INSURANCE, concept, payer_names):
        return cast(Insurance, concept_name.removeprefix("insurance_"))
    # The most specific name decides: "Aetna" with the plan "Aetna Kids First" remains unknown.
    commercial_names = [
        name for name in map(normalize_name, [*concept.get_names(), *payer_names]) if _COMMERCIAL_PAYER.search(name)
    ]
    is_commercial = (
        commercial_names and not any(map(_has_unknown_words, commercial_names)) and not terms.is_ignored(concept)
    )
    return "private" if is_commercial else None


def get_payer_names(resource: Coverage) -> list[str]:
    """Return the names of the payers, then those of the plan and group."""
    names = [*(payer.display for payer in resource.payor or ()), *(entry.name for entry in resource.class_ or ())]
    return list(filter(None, names))


def _has_unknown_words(payer_name: str) -> bool:
    return any(map(str.isalpha, _PAYER_QUALIFIER.sub("", _COMMERCIAL_PAYER.sub("", payer_name))))


def read_coverage(terms: Terminology, resource: Coverage, source: str) -> list[Fact]:
    if resource.status in IGNORED_STATUSES["Coverage"]:
        return []
    period = resource.period or Period()
    start, end = parse_start_date(period.start) or UNDATED, parse_end_date(period.end)

    def exclude_coverage(reason: str, category: ExclusionReason) -> list[Fact]:
        return [ExcludedRecord(start, start, source, reason, category, "insurance")]

    # A placeholder such as 9999-12-31 leaves the period open, but a date in another form may have closed it.
    if any(text and not parse_date_range(text) and not text[:4].isdigit() for text in (period.start, period.end)):
        return exclude_coverage("the insurance period cannot be read as dates", ExclusionReason.UNDATED_COVERAGE)
    if resource.status == "cancelled" and end is None:
        return exclude_coverage("the insurance was cancelled, with no end date", ExclusionReason.UNKNOWN_END_DATE)
    kind = classify_insurance(terms, decode_concept(bytes(resource.type)), get_payer_names(resource))
    if kind is None:
        reason = "the insurance type does not say whether it is public or private"
        return exclude_coverage(reason, ExclusionReason.UNKNOWN_COVERAGE_TYPE)
    return [InsurancePeriod(start, start, source, kind, end, min(max(resource.order or 1, 1), ANSWERED_ORDER - 1))]
