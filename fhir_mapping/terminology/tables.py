"""Load the standard code tables from the TOML files in this package."""

import fnmatch
import re
import tomllib
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from fhir_mapping.caching import cache_by_size


def _load_table(name: str) -> dict[str, Any]:
    return tomllib.loads(files("fhir_mapping.terminology").joinpath(f"{name}.toml").read_text(encoding="utf-8"))


SYSTEM_URIS: dict[str, list[str]] = _load_table("systems")
SYSTEMS = {uri: name for name, uris in SYSTEM_URIS.items() for uri in uris}
_ICD = ("icd10cm", "icd10", "icd9")


def normalize_code(system: str, code: str) -> str:
    """ICD codes arrive with and without their dot, in either case."""
    return code.strip().upper().replace(".", "") if system in _ICD else code.strip()


@cache_by_size
def normalize_unit(unit: str) -> str:
    return re.sub(r"\{[^{}]*\}|\s", "", unit).replace("µ", "u").replace("μ", "u").lower()


def normalize_name(name: str) -> str:
    return " ".join(name.casefold().split())


@dataclass(frozen=True)
class _CodeSet:
    exact: frozenset[str]
    patterns: tuple[str, ...]
    excluded_patterns: tuple[str, ...]

    @classmethod
    def parse(cls, system: str, text: str) -> "_CodeSet":
        codes = ["..".join(normalize_code(system, end) for end in code.split("..")) for code in text.split()]
        included = [code for code in codes if not code.startswith("!")]
        patterns = tuple(code for code in included if re.search(r"[*?[]|\.\.", code))
        return cls(
            frozenset(included).difference(patterns), patterns, tuple(code[1:] for code in codes if code[0] == "!")
        )

    def __contains__(self, code: str) -> bool:
        is_included = code in self.exact or any(_match_pattern(code, pattern) for pattern in self.patterns)
        return is_included and not any(_match_pattern(code, pattern) for pattern in self.excluded_patterns)


def _match_pattern(code: str, pattern: str) -> bool:
    first, is_range, last = pattern.partition("..")
    if is_range:
        return len(code) >= len(first) and first <= code[: len(first)] <= last
    return fnmatch.fnmatchcase(code, pattern)


class CodeTable:
    """Concepts, each with its codes by system and an optional name pattern."""

    def __init__(self, rows: dict[str, dict[str, Any]]) -> None:
        self.rows = rows
        self._name_patterns = {concept: re.compile(row["words"]) for concept, row in rows.items() if "words" in row}
        self._codes: dict[str, dict[str, _CodeSet]] = {}
        for concept, row in rows.items():
            for system in SYSTEM_URIS:
                shared_icd10_codes = row.get("icd10both", "") if system in ("icd10cm", "icd10") else ""
                if text := f"{row.get(system, '')} {shared_icd10_codes}".strip():
                    self._codes.setdefault(system, {})[concept] = _CodeSet.parse(system, text)

        self.find_by_code = cache_by_size(self._match_code)
        self.find_by_name = cache_by_size(self._match_name)

    def _match_code(self, system: str, code: str) -> list[str]:
        return [concept for concept, codes in self._codes.get(system, {}).items() if code in codes]

    def _match_name(self, name: str) -> list[str]:
        """Return the concepts whose pattern matches `name`, in table order: the more specific concept first."""
        name = normalize_name(name[:300])
        return [concept for concept, pattern in self._name_patterns.items() if pattern.search(name)]


def _load_observations() -> dict[str, dict[str, Any]]:
    rows = _load_table("observations")
    shared = rows.pop("shared")
    for row in rows.values():
        for key in ("units", "answers"):
            if isinstance(row.get(key), str):
                row[key] = shared[row[key]]
    return rows


DIAGNOSES = CodeTable(_load_table("diagnoses"))
TREATMENTS = CodeTable(_load_table("treatments"))
INSURANCE = CodeTable(_load_table("insurance"))
ENCOUNTERS = CodeTable(_load_table("encounters"))
DEMOGRAPHICS = CodeTable(_load_table("demographics"))
OBSERVATIONS = CodeTable(_load_observations())

HBA1C_UNITS = {
    **dict.fromkeys(("%", "percent", "%hb", "%oftotalhgb", "%oftotalhb"), "%"),
    **dict.fromkeys(("mmol/mol", "mmol/molhb"), "mmol/mol"),
}
