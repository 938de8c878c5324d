"""Generate the mapping reference: `python -m fhir_mapping.terminology.reference > docs/mapping-reference.md`."""

from collections.abc import Iterable
from typing import Any

from fhir_mapping.terminology import tables

_INTRODUCTION = """\
# Mapping reference

This page lists every concept that `[mapping]` accepts, with its standard codes. To add local codes, see
[Local codes](chart-rules.md#local-codes). The page is generated from `fhir_mapping/terminology/*.toml`. After changing
those files, run `python -m fhir_mapping.terminology.reference > docs/mapping-reference.md`.

In a code, `*` matches any ending, `?` one character and `[01]` one of the listed characters. `A..B` matches every code
that starts with A, B or a value between them, and `!` excludes codes. `icd10both` means both `icd10cm` and `icd10`. A
concept with no standard code is read only if the site maps it. The concept `ignore` stops a code or name from matching
any other concept."""

_SECTIONS = (
    ("Diagnoses", tables.DIAGNOSES, "Use these in `[mapping.codes]` and `[mapping.names]`."),
    (
        "Observations",
        tables.OBSERVATIONS,
        "Use these in `[mapping.codes]` and `[mapping.names]`. The first unit is the canonical one: other units are\n"
        "multiplied by the factor shown, and a value outside the plausible range is excluded. Answer values are the\n"
        "targets of `[mapping.answers]`. For HbA1c units, see [HbA1c](chart-rules.md#hba1c).",
    ),
    ("Treatments", tables.TREATMENTS, "Use these in `[mapping.codes]` and `[mapping.names]`."),
    ("Insurance", tables.INSURANCE, "Use these in `[mapping.codes]` and `[mapping.names]`."),
    (
        "Encounter kinds",
        tables.ENCOUNTERS,
        "Use these in `[mapping.encounter_classes]` and `[mapping.encounter_types]`.",
    ),
)


def render_reference() -> str:
    blocks = [_INTRODUCTION]
    for title, table, description in _SECTIONS:
        rows = ((f"`{concept}`", _format_codes(row), _format_details(row)) for concept, row in table.rows.items())
        blocks += [f"## {title}", description, _format_table(("Concept", "Standard codes", "Details"), rows)]
    systems = ((f"`{name}`", _format_literals(uris)) for name, uris in tables.SYSTEM_URIS.items())
    blocks += ["## Code systems", "Use these identifiers as the values of `[mapping.systems]`."]
    return "\n\n".join([*blocks, _format_table(("System", "Identifiers"), systems)])


def _format_codes(row: dict[str, Any]) -> str:
    systems = [system for system in row if system in tables.SYSTEM_URIS or system == "icd10both"]
    return "; ".join(f"{system}: {_format_literals(row[system].split())}" for system in systems) or "none"


def _format_details(row: dict[str, Any]) -> str:
    details = []
    if "units" in row:
        units = (
            (f"`{unit}`" if unit else "no unit") + (f" × {factor}" if factor != 1 else "")
            for unit, factor in row["units"].items()
        )
        details.append(f"Units: {', '.join(units)}.")
    if "plausible" in row:
        details.append("Plausible range: {:,.10g} to {:,.10g}.".format(*row["plausible"]))
    if "answers" in row:
        details.append(f"Answer values: {_format_literals(row['answers'])}.")
    if "words" in row:
        details.append("Also matched by name.")
    return " ".join(details)


def _format_literals(values: Iterable[str]) -> str:
    return ", ".join(f"`{value}`" for value in values)


def _format_table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ("---",) * len(header), *rows))


if __name__ == "__main__":
    print(render_reference())
