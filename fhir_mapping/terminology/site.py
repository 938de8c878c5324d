"""The `[mapping]` table of a site's settings, which extends the standard codes."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import Literal
from zoneinfo import available_timezones

from pydantic import BaseModel, ConfigDict, field_validator

from fhir_mapping.terminology import tables
from fhir_mapping.terminology.local_inputs import LocalFeatures, LocalSubgroups, Token

#: The concept for codes and names that must not match any other concept.
IGNORE = "ignore"
CONCEPTS = frozenset(
    {IGNORE, *tables.DIAGNOSES.rows, *tables.TREATMENTS.rows, *tables.INSURANCE.rows, *tables.OBSERVATIONS.rows}
)
_EXCLUSIVE_CONCEPTS = (
    {"t1d", "type2", "other_diabetes"},
    *(set(table.rows) for table in (tables.OBSERVATIONS, tables.TREATMENTS, tables.INSURANCE)),
)
_UNITS = {
    *tables.HBA1C_UNITS,
    *(tables.normalize_unit(unit) for row in tables.OBSERVATIONS.rows.values() for unit in row.get("units", ())),
}


def require_allowed(names: Iterable[str], allowed: Collection[str], description: str) -> None:
    for name in names:
        if name not in allowed:
            suggestions = get_close_matches(name, allowed, n=3) or sorted(allowed)[:12]
            raise ValueError(f"{name!r} is not {description}; try {', '.join(map(repr, suggestions))}")


MappedKind = Literal[
    "inpatient", "observation", "emergency", "clinic", "video", "home", "telephone", "no_show", "other"
]


class SiteMapping(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    systems: dict[str, str] = {}  # local system -> the standard system whose codes it holds
    codes: dict[str, list[Token]] = {}  # concept -> local codes
    names: dict[str, list[str]] = {}  # concept -> whole local names
    encounter_classes: dict[Token, MappedKind] = {}
    encounter_types: dict[str, MappedKind] = {}  # "system|code" or a whole name; overrides the class
    time_zone: str | None = None  # IANA name, to which UTC times are converted
    units: dict[str, str] = {}  # local spelling -> known spelling
    answers: dict[str, dict[str, str]] = {}  # concept -> local answer (code or text) -> value
    observation_codes: list[Token] = []  # if given, only these Observations are fetched and read
    accepted_withheld: list[str] = []  # withheld sub-types that fail no fetch, such as "Condition - Outside Record"
    # The settings' top-level tables. A pack stores the mapping, and with it the definitions of its features.
    features: LocalFeatures = []
    subgroups: LocalSubgroups = []

    @field_validator("systems")
    @classmethod
    def _validate_systems(cls, systems: dict[str, str]) -> dict[str, str]:
        require_allowed(systems.values(), tables.SYSTEMS, "a code system that is read")
        return systems

    @field_validator("codes", "names")
    @classmethod
    def _validate_concepts(cls, mapped: dict[str, list[str]]) -> dict[str, list[str]]:
        require_allowed(mapped, CONCEPTS, "a concept")
        concepts_by_term: dict[str, set[str]] = {}
        for concept, terms in mapped.items():
            for term in terms:
                concepts_by_term.setdefault(tables.normalize_name(term), set()).add(concept)
        for term, concepts in concepts_by_term.items():
            if any(len(concepts & exclusive_concepts) > 1 for exclusive_concepts in _EXCLUSIVE_CONCEPTS) or (
                IGNORE in concepts and len(concepts) > 1
            ):
                raise ValueError(f"{term!r} cannot mean both {' and '.join(sorted(concepts))}")
        return mapped

    @field_validator("time_zone")
    @classmethod
    def _validate_time_zone(cls, name: str | None) -> str | None:
        if name is not None:
            require_allowed([name], available_timezones(), "an IANA time zone")
        return name

    @field_validator("units")
    @classmethod
    def _validate_units(cls, units: dict[str, str]) -> dict[str, str]:
        require_allowed(map(tables.normalize_unit, units.values()), _UNITS, "a unit that is read")
        return units

    @field_validator("answers")
    @classmethod
    def _validate_answers(cls, answers: dict[str, dict[str, str]]) -> dict[str, dict[str, str]]:
        findings = {name: row["answers"] for name, row in tables.OBSERVATIONS.rows.items() if "answers" in row}
        require_allowed(answers, findings, "a concept with answers")
        for concept, local in answers.items():
            require_allowed(local.values(), findings[concept], f"a value of {concept}")
        return answers
