"""Look up concepts in the standard code tables, extended by the site's mapping."""

from collections import defaultdict
from collections.abc import Iterable
from zoneinfo import ZoneInfo

import msgspec

from fhir_mapping.parsing.resources import CodeableConcept, Coding
from fhir_mapping.terminology.site import IGNORE, MappedKind, SiteMapping
from fhir_mapping.terminology.tables import (
    SYSTEM_URIS,
    SYSTEMS,
    CodeTable,
    normalize_code,
    normalize_name,
    normalize_unit,
)

_concept_decoder: msgspec.json.Decoder[CodeableConcept | None] = msgspec.json.Decoder(CodeableConcept | None)


def decode_concept(raw: bytes) -> CodeableConcept:
    return _concept_decoder.decode(raw) or CodeableConcept()


class Terminology:
    def __init__(self, site: SiteMapping) -> None:
        self.site = site
        self._systems = SYSTEMS | {local: SYSTEMS[standard] for local, standard in site.systems.items()}
        self._units = {normalize_unit(local): normalize_unit(standard) for local, standard in site.units.items()}
        self._codes: dict[tuple[str, str], set[str]] = defaultdict(set)
        self._names: dict[str, set[str]] = defaultdict(set)
        for concept, tokens in site.codes.items():
            for token in tokens:
                self._codes[self.parse_token(token)].add(concept)
        for token, kind in site.encounter_classes.items():
            self._codes[self.parse_token(token)].add(kind)
        self._encounter_types = {
            self.parse_token(key) if "|" in key else normalize_name(key): kind
            for key, kind in site.encounter_types.items()
        }
        self.time_zone = ZoneInfo(site.time_zone) if site.time_zone else None
        for concept, names in site.names.items():
            for name in names:
                self._names[normalize_name(name)].add(concept)

    def get_key(self, coding: Coding) -> tuple[str, str]:
        """Return the system (its short name if it is a standard one) and the normalized code."""
        uri = (coding.system or "").strip()
        system = self._systems.get(uri, uri)
        return system, normalize_code(system, coding.code or "")

    def parse_token(self, token: str) -> tuple[str, str]:
        system, _, code = token.partition("|")
        return self.get_key(Coding(system, code))

    def get_keys(self, concept: CodeableConcept) -> list[tuple[str, str]]:
        return [self.get_key(coding) for coding in concept.coding or () if coding.code]

    def get_encounter_type_kind(self, concept: CodeableConcept) -> MappedKind | None:
        keys: list[tuple[str, str] | str] = [*self.get_keys(concept), *map(normalize_name, concept.get_names())]
        return next(filter(None, map(self._encounter_types.get, keys)), None)

    def is_standard(self, concept: CodeableConcept) -> bool:
        return any(system in SYSTEM_URIS for system, _ in self.get_keys(concept))

    def is_ignored(self, concept: CodeableConcept) -> bool:
        return IGNORE in self._find_local_concepts(concept)

    def find_concepts(self, table: CodeTable, concept: CodeableConcept) -> list[str]:
        """Return the concepts of `table` that match a coding or a site-mapped name, in table order."""
        matches = self._find_local_concepts(concept)
        if IGNORE in matches:
            return []
        for key in self.get_keys(concept):
            matches.update(table.find_by_code(*key))
        return [name for name in table.rows if name in matches] if matches else []

    def find_concept(
        self, table: CodeTable, concept: CodeableConcept, other_names: Iterable[str | None] = ()
    ) -> str | None:
        """Return the first concept that matches by code, else by the table's name patterns."""
        concept = CodeableConcept(
            [*(concept.coding or ()), *(Coding(display=name) for name in other_names)], concept.text
        )
        matches = self.find_concepts(table, concept)
        if not matches and not self.is_ignored(concept):
            matches = [name for text in concept.get_names() for name in table.find_by_name(text)]
        return matches[0] if matches else None

    def get_token(self, concept: CodeableConcept) -> str | None:
        """Return one "system|code" that does not depend on coding order or spelling, preferring standard systems."""
        keys = self.get_keys(concept)
        if not keys or self.is_ignored(concept):
            return None
        order = list(SYSTEM_URIS)
        system, code = min(keys, key=lambda key: (order.index(key[0]) if key[0] in order else len(order), key))
        return f"{SYSTEM_URIS[system][0] if system in SYSTEM_URIS else system}|{code}"

    def normalize_unit(self, unit_text: str | None) -> str:
        unit = normalize_unit(unit_text or "")
        return self._units.get(unit, unit)

    def _find_local_concepts(self, concept: CodeableConcept) -> set[str]:
        if not (self._codes or self._names):
            return set()
        by_code = (self._codes.get(key, ()) for key in self.get_keys(concept))
        by_name = (self._names.get(normalize_name(name), ()) for name in concept.get_names())
        return set().union(*by_code, *by_name)
