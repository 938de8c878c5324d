"""Suggest `[mapping]` settings for unmapped codes. Uncertain suggestions are commented out."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator

from cds_service.workflows.safe_output import escape_control_characters
from fhir_mapping.mapping.unmapped import UnmappedCode, UnmappedKind
from fhir_mapping.terminology.tables import DIAGNOSES, SYSTEM_URIS, SYSTEMS, normalize_code, normalize_name

MAX_SUGGESTION_COUNT = 8
_CODE_PATTERNS = {"icd10cm": re.compile(r"[A-Z]\d[\dA-Z]\w{0,4}"), "icd9": re.compile(r"(\d{3}|V\d\d|E\d{3})\d{0,2}")}
_MIN_MATCH_FRACTION = 0.95


def list_most_common(unmapped_codes: Counter[UnmappedCode], kind: UnmappedKind) -> list[tuple[UnmappedCode, int]]:
    """Return the codes of `kind` with their counts: those with a guessed concept first, then by frequency."""
    entries = [entry for entry in unmapped_codes if entry.kind == kind]
    mixed_keys = {_format_key(entry) for entry in entries if entry.is_mixed}
    counts: Counter[UnmappedCode] = Counter()
    for entry in entries:
        is_mixed = bool(mixed_keys) and _format_key(entry) in mixed_keys
        # A type mapping overrides the class, so it would turn the stays of that type into visits.
        if not (is_mixed and kind == "encounter_type"):
            counts[entry._replace(is_mixed=is_mixed)] += unmapped_codes[entry]
    return sorted(counts.items(), key=lambda pair: (pair[0].guess is None, -pair[1], pair[0][:4]))


def build_mapping_lines(unmapped_codes: Counter[UnmappedCode]) -> list[str]:
    """Each key appears once in its table, so that any selection of the lines is valid TOML."""
    systems = dict(_detect_icd_systems(unmapped_codes))
    concepts = [
        (entry, concept) for entry, concept in _suggest_concepts(unmapped_codes, systems) if entry.code or entry.name
    ]
    units = {
        entry.code: entry for entry, _ in reversed(list_most_common(unmapped_codes, "unit")[:MAX_SUGGESTION_COUNT])
    }
    tables = {
        "systems": [f"{_quote_toml(local)} = {_quote_toml(standard)}" for local, standard in systems.items()],
        "encounter_classes": _format_encounter_lines(unmapped_codes, "class"),
        "encounter_types": _format_encounter_lines(unmapped_codes, "encounter_type"),
        "units": [
            f"# {_quote_toml(unit)} = {_quote_toml(entry.guess or '')}  # only if it is the same unit of {entry.system}"
            for unit, entry in reversed(units.items())
        ],
        "codes": _format_concept_lines((entry, concept) for entry, concept in concepts if entry.code),
        "names": _format_concept_lines((entry, concept) for entry, concept in concepts if not entry.code),
    }
    return [line for name, lines in tables.items() if lines for line in ("", f"[mapping.{name}]", *lines)][1:]


def _format_encounter_lines(unmapped_codes: Counter[UnmappedCode], kind: UnmappedKind) -> list[str]:
    entries_by_key = defaultdict(list)
    for entry, _ in list_most_common(unmapped_codes, kind):
        if entry.code or (entry.name and kind == "encounter_type"):
            entries_by_key[_format_key(entry)].append(entry)
    lines = []
    for key, entries in list(entries_by_key.items())[: 4 * MAX_SUGGESTION_COUNT]:
        comment = _format_name_comment(entries[:1])
        if entries[0].is_mixed:
            lines.append(f"# {key} includes calls, refills or no-shows: map its types instead.{comment}")
        elif (guess := entries[0].guess) and all(entry.guess == guess for entry in entries):
            lines.append(f"{key} = {_quote_toml(guess)}{comment}")
        else:
            lines.append(f'# {key} = "KIND"{comment}')
    return lines


def _format_concept_lines(suggestions: Iterable[tuple[UnmappedCode, str]]) -> list[str]:
    """Return one line per concept. A code or name is offered for only the first concept suggested for it."""
    first_suggestions: dict[str, tuple[UnmappedCode, str]] = {}
    for entry, concept in suggestions:
        first_suggestions.setdefault(_format_key(entry), (entry, concept))
    entries_by_concept = defaultdict(list)
    for entry, concept in first_suggestions.values():
        entries_by_concept[concept].append(entry)
    return [
        f"# {concept} = [{', '.join(map(_format_key, entries))}]{_format_name_comment(entries)}"
        for concept, entries in entries_by_concept.items()
    ]


def _suggest_concepts(
    unmapped_codes: Counter[UnmappedCode], mapped_systems: Collection[str]
) -> Iterator[tuple[UnmappedCode, str]]:
    diagnoses = [
        entry
        for entry, _ in list_most_common(unmapped_codes, "diagnosis")
        if entry.guess and entry.system not in mapped_systems
    ]
    results = [
        entry for entry, _ in list_most_common(unmapped_codes, "result") if entry.guess or entry.system not in SYSTEMS
    ]
    yield from ((entry, f"{entry.guess}_OR_ignore") for entry in diagnoses[:MAX_SUGGESTION_COUNT])
    yield from (
        (entry, "insurance_public_OR_private")
        for entry, _ in list_most_common(unmapped_codes, "cover")[:MAX_SUGGESTION_COUNT]
    )
    yield from ((entry, entry.guess or "CONCEPT") for entry in results[:MAX_SUGGESTION_COUNT])


def _detect_icd_systems(unmapped_codes: Counter[UnmappedCode]) -> Iterator[tuple[str, str]]:
    """Yield (local system, ICD URI) where the codes match the ICD pattern and diabetes codes have diabetes names."""
    by_system = defaultdict(list)
    for entry in unmapped_codes:
        if entry.kind == "diagnosis" and entry.system and entry.code:
            by_system[entry.system].append(entry)
    for local, entries in sorted(by_system.items()):
        for standard, pattern in _CODE_PATTERNS.items():
            codes = [normalize_code(standard, entry.code) for entry in entries]
            diabetes_names = [
                entry.name
                for entry, code in zip(entries, codes, strict=True)
                if not {"t1d", "type2", "dka"}.isdisjoint(DIAGNOSES.find_by_code(standard, code))
            ]
            names_match = all(
                not name or re.search(r"diab|dm|dka|keto", name, re.IGNORECASE) for name in diabetes_names
            )
            if (
                diabetes_names
                and names_match
                and sum(bool(pattern.fullmatch(code)) for code in codes) >= _MIN_MATCH_FRACTION * len(codes)
            ):
                yield local, SYSTEM_URIS[standard][0]


def _quote_toml(text: str) -> str:
    return json.dumps(escape_control_characters(text), ensure_ascii=False)  # a JSON string is a TOML string


def _format_key(entry: UnmappedCode) -> str:
    return _quote_toml(f"{entry.system}|{entry.code}" if entry.code else normalize_name(entry.name))


def _format_name_comment(entries: Iterable[UnmappedCode]) -> str:
    names = "; ".join(escape_control_characters(entry.name[:60]) for entry in entries if entry.code and entry.name)
    return f"  # {names}" if names else ""
