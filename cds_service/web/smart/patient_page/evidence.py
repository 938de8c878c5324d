"""Format facts as dated lines that a clinician can verify against the chart."""

from collections.abc import Sequence
from datetime import date
from operator import attrgetter
from typing import NamedTuple

from fhir_mapping.clinical.facts import (
    UNDATED,
    Diagnosis,
    EncounterEvent,
    Episode,
    ExcludedRecord,
    ExclusionReason,
    Fact,
    Finding,
    InsurancePeriod,
    Measurement,
)
from fhir_mapping.clinical.hba1c_units import Hba1cUnit
from fhir_mapping.clinical.timeline import PatientSnapshot
from models import formatting
from models.assessment import display
from models.features.cgm import get_cgm_series

#: A device feed can contribute thousands of records to one table.
MAX_EVIDENCE_LINES = 200

_MEASUREMENT_FORMATS = {
    "c_peptide": "C-peptide {} ng/mL",
    "time_in_range": "Time in range {}%",
    "time_very_high": "Time very high {}%",
    "time_high": "Time high {}%",
    "time_low": "Time low {}%",
    "time_very_low": "Time very low {}%",
    "cgm_time_active": "CGM wear {}%",
    "wear": "Wear {}%",
    "cgm_variation": "CGM variation {}%",
    "cgm_glucose": "CGM mean glucose {} mg/dL",
    "gmi": "GMI {}%",
    "heart_rate": "Heart rate {}/min",
    "bmi": "BMI {} kg/m²",
    "iga": "IgA {} mg/dL",
}


class EvidenceLine(NamedTuple):
    event_date: date | None
    description: str
    sources: tuple[str, ...]


def build_evidence_lines(facts: Sequence[Fact | Episode], unit: Hba1cUnit) -> list[EvidenceLine]:
    """Return up to MAX_EVIDENCE_LINES lines, newest first."""
    return [
        EvidenceLine(
            None if fact.event_date == UNDATED else fact.event_date,
            _describe_fact(fact, unit),
            fact.sources if isinstance(fact, Episode) else (fact.source,),
        )
        for fact in sorted(facts, key=attrgetter("event_date"), reverse=True)[:MAX_EVIDENCE_LINES]
    ]


def get_plotted_facts(snapshot: PatientSnapshot) -> list[Fact | Episode]:
    """Return the facts shown in the HbA1c plot."""
    possible_dka = [record for record in snapshot.excluded_records if record.category is ExclusionReason.DKA_POSSIBLE]
    episodes = [*filter(None, [snapshot.onset_episode]), *snapshot.dka_episodes]
    return [*snapshot.hba1c, *snapshot.visits, *episodes, *possible_dka]


def get_plotted_cgm_results(snapshot: PatientSnapshot) -> list[Measurement]:
    return [
        Measurement(result.event_date, result.event_date, result.source, series, round(result.value))
        for series in display.CGM_TRENDS
        for result in get_cgm_series(snapshot, series)
    ]


def _describe_fact(fact: Fact | Episode, unit: Hba1cUnit) -> str:
    match fact:
        case Episode():
            return "DKA admission"
        case Measurement(concept="hba1c"):
            return f"HbA1c {formatting.format_hba1c(fact, unit)}"
        case Measurement():
            template = _MEASUREMENT_FORMATS.get(fact.concept, f"{_get_label(fact.concept)} {{}}")
            return template.format(f"{fact.bound or ''}{round(fact.value, 2):,g}")
        case Finding():
            return f"{_get_label(fact.concept)}: {fact.value.replace('_', ' ')}"
        case Diagnosis():
            return fact.name or _get_label(fact.concept)
        case EncounterEvent():
            return _get_label(fact.kind)
        case InsurancePeriod():
            return f"Insurance: {fact.kind.replace('_', '-')}"
        case ExcludedRecord():
            is_named = fact.concept and not fact.concerns_dka
            return (
                f"{_get_label(fact.concept or '')}: {fact.reason}"
                if is_named
                else formatting.capitalize_first(fact.reason)
            )
        case _:
            return _get_label(getattr(fact, "concept", "onset of diabetes"))


def _get_label(concept: str) -> str:
    return formatting.capitalize_first(display.get_concept_label(concept))
