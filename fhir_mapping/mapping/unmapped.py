"""Count the codes, units and payers in a site's records that the mapping does not recognize."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec

from fhir_mapping.clinical.facts import STAY_KINDS, UNATTENDED_KINDS, VISIT_KINDS
from fhir_mapping.mapping import hba1c
from fhir_mapping.mapping.coverage import classify_insurance, get_payer_names
from fhir_mapping.mapping.encounters import decode_class
from fhir_mapping.mapping.mapper import Mapper
from fhir_mapping.mapping.observations import is_fetched_category, iter_contained_results
from fhir_mapping.mapping.status import IGNORED_STATUSES
from fhir_mapping.parsing import resources as fhir
from fhir_mapping.terminology.lookup import decode_concept
from fhir_mapping.terminology.tables import DIAGNOSES, HBA1C_UNITS

UnmappedKind = Literal["result", "diagnosis", "unit", "class", "encounter_type", "cover", "uncategorised"]


class UnmappedCode(NamedTuple):
    kind: UnmappedKind
    system: str  # for a unit or an uncategorised result, the concept
    code: str
    name: str = ""
    guess: str | None = None  # the suggested concept
    # One mapping would be wrong for some encounters: a class includes unattended ones, or a type includes stays.
    is_mixed: bool = False


#: The arguments of `UnmappedCodeCounter._find_unmapped_codes`.
_RawKey = tuple[str, bytes, bytes, tuple[str | None, ...]]

_decode_types = msgspec.json.Decoder(list[fhir.CodeableConcept] | None).decode


@dataclass
class UnmappedCodeCounter:
    mapper: Mapper
    _raw_counts: Counter[_RawKey] = field(default_factory=Counter)

    def add(self, resources: Iterable[fhir.Resource]) -> None:
        """Count the raw field values, so that `count_codes` classifies each distinct value once."""
        keys: list[_RawKey] = []
        for resource in resources:
            if type(resource) is fhir.Observation:
                if not resource.component and resource.status not in IGNORED_STATUSES["Observation"]:
                    quantity = resource.value_quantity or fhir.Quantity()
                    units = quantity.code, quantity.unit
                    keys.append(("Observation", bytes(resource.code), bytes(resource.category), units))
            elif type(resource) is fhir.Condition and resource.status not in IGNORED_STATUSES["Condition"]:
                keys.append(("Condition", bytes(resource.code), b"", ()))
            elif type(resource) is fhir.Encounter and resource.status not in IGNORED_STATUSES["Encounter"]:
                keys.append(("Encounter", bytes(resource.class_), bytes(resource.type), ()))
            elif type(resource) is fhir.Coverage and resource.status not in IGNORED_STATUSES["Coverage"]:
                keys.append(("Coverage", bytes(resource.type), b"", tuple(get_payer_names(resource))))
            elif type(resource) is fhir.DiagnosticReport and resource.status not in IGNORED_STATUSES["Observation"]:
                with suppress(ValueError, RecursionError, msgspec.DecodeError):  # listed as an invalid resource
                    for result in iter_contained_results(resource):
                        self.add([result])
        self._raw_counts.update(keys)

    def count_codes(self) -> Counter[UnmappedCode]:
        counts: Counter[UnmappedCode] = Counter()
        for key, count in self._raw_counts.items():
            if key[0] not in self.mapper.types:
                continue
            try:
                counts.update(dict.fromkeys(self._find_unmapped_codes(*key), count))
            except (ValueError, RecursionError, msgspec.DecodeError):
                continue  # it is listed among the invalid resources
        return counts

    def _find_unmapped_codes(
        self, name: str, code: bytes, detail: bytes, names: tuple[str | None, ...]
    ) -> list[UnmappedCode]:
        """`detail` is an Observation's category or an Encounter's type; `names` are units or payers."""
        terms = self.mapper.terms
        if name == "Observation":
            return self._find_unmapped_result_codes(code, detail, names)
        if name == "Encounter":
            return self._find_unmapped_encounter_codes(code, detail)
        concept = decode_concept(code)
        if terms.is_ignored(concept):
            return []
        if name == "Coverage":
            payer_concept = fhir.CodeableConcept(concept.coding, concept.text or next(iter(names), None))
            return [] if classify_insurance(terms, concept, names) else [_build_unmapped_code("cover", payer_concept)]
        classification = self.mapper.conditions.classify_code(code)
        if classification.exclusion_reason or "undetermined_dka" in classification.diagnoses:
            return [_build_unmapped_code("diagnosis", concept, "t1d" if classification.exclusion_reason else "dka")]
        # A diagnosis recognised only by its name or shape is listed if it has a code, so that its system can be mapped.
        is_mapped = terms.find_concepts(DIAGNOSES, concept) or classification.treatment or terms.is_standard(concept)
        return (
            []
            if is_mapped or (classification.diagnoses and not concept.get_codes())
            else [_build_unmapped_code("diagnosis", concept)]
        )

    def _find_unmapped_encounter_codes(self, raw_class: bytes, raw_type: bytes) -> list[UnmappedCode]:
        reader, types = self.mapper.encounters, _decode_types(raw_type) or []
        if any(map(self.mapper.terms.get_encounter_type_kind, types)):
            return []
        coding, class_kind, type_kind = (
            decode_class(raw_class),
            reader.classify_class(raw_class),
            reader.classify_type(raw_type),
        )
        is_class_mapped, is_stay = reader.classify_coding(coding) is not None, class_kind in STAY_KINDS
        entries = []
        if not is_class_mapped:
            entry = _build_unmapped_code("class", fhir.CodeableConcept([coding]), class_kind)
            entries.append(entry._replace(is_mixed=type_kind in UNATTENDED_KINDS and not is_stay))
        if types and (is_stay or not is_class_mapped or (class_kind in VISIT_KINDS and type_kind is None)):
            guess = type_kind if type_kind == reader.classify_encounter(raw_class, raw_type) else None
            entries.append(_build_unmapped_code("encounter_type", types[0], guess)._replace(is_mixed=is_stay))
        return entries

    def _find_unmapped_result_codes(
        self, code: bytes, category: bytes, unit_names: Iterable[str | None]
    ) -> list[UnmappedCode]:
        terms, result_type, concept = self.mapper.terms, self.mapper.observations.get_type(code), decode_concept(code)
        if not result_type.is_fetched or terms.is_ignored(concept):
            return []
        if result_type.concept is None and result_type.treatment:  # a CGM panel has no value, and shows device use
            return []
        if result_type.concept is None or result_type.scale == hba1c.AMBIGUOUS_SCALE:
            return [_build_unmapped_code("result", concept, result_type.concept)]
        entries = []
        units = [unit for unit in unit_names if unit and terms.normalize_unit(unit)]
        known_units = [*HBA1C_UNITS, "1"] if result_type.scale else list(result_type.units)
        if known_units and units and all(terms.normalize_unit(unit) not in known_units for unit in units):
            entries.append(UnmappedCode("unit", result_type.concept, units[0], guess=known_units[0]))
        is_fetched_by_code = terms.site.observation_codes or (result_type.scale and terms.is_standard(concept))
        if not is_fetched_by_code and not is_fetched_category(category):
            entries.append(UnmappedCode("uncategorised", result_type.concept, ""))
        return entries


def _build_unmapped_code(kind: UnmappedKind, concept: fhir.CodeableConcept, guess: str | None = None) -> UnmappedCode:
    coding = next((coding for coding in concept.coding or () if coding.code), fhir.Coding())
    return UnmappedCode(kind, coding.system or "", coding.code or "", next(iter(concept.get_names()), ""), guess)
