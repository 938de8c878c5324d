import json
from itertools import product

import pytest
from fhir.resources.R4B import get_fhir_model_class

from cds_service.workflows.check.files import scan_files
from fhir_mapping.mapping.mapper import Mapper
from fhir_mapping.parsing import files
from fhir_mapping.parsing.validation import Validator
from fhir_mapping.progress import ignore_progress
from tests.fhir_builders import (
    build_bundle,
    build_coverage,
    build_encounter,
    build_hba1c,
    build_patient,
    build_t1d_condition,
)

ABSENT = {"extension": [{"url": "http://hl7.org/fhir/StructureDefinition/data-absent-reason", "valueCode": "unknown"}]}
VALUES = [None, "", "a b", "2026-02-30", "2026-02-02", "2026-02-02T10:00:00", 7, True, {}, [], [None], [{}], ABSENT]
EXTRA_FIELDS = [
    "_status",
    "valueString",
    "effectivePeriod",
    "onsetString",
    "deceasedBoolean",
    "contained",
    "class_fhir",
    "x",
]


def generate_mutations(resource):
    """Yield the resource with each field omitted, and with each of `VALUES` in each field."""
    for base in (resource, {name: value for name, value in resource.items() if name != "status"}):
        yield from ({name: value for name, value in base.items() if name != omitted} for omitted in base)
        yield from (base | {name: value} for name, value in product([*base, *EXTRA_FIELDS], VALUES))
    yield from mutate_elements(resource)


def mutate_elements(value):
    """Yield `value` with each field at any depth omitted, and replaced by each of `VALUES`."""
    if isinstance(value, list):
        yield from ([variant, *value[1:]] for variant in mutate_elements(value[0]))
    elif isinstance(value, dict):
        for name, child in value.items():
            yield {key: item for key, item in value.items() if key != name}
            yield from (value | {name: variant} for variant in (*VALUES, [child], *mutate_elements(child)))


@pytest.mark.parametrize(
    "resource",
    [
        build_patient(),
        build_t1d_condition("t"),
        build_hba1c("a", "2026-11-02", 9),
        build_encounter("e", "2026-11-02"),
        build_coverage("v", "7"),
    ],
)
def test_cached_validation_equals_uncached(resource):
    texts = [json.dumps(variant).encode() for variant in generate_mutations(resource)]
    expected = list(map(Validator(resource["resourceType"]).find_error_uncached, texts))
    assert None in expected
    assert len(set(expected)) > 20
    for step in (1, -1):
        assert list(map(Validator(resource["resourceType"]).find_error, texts[::step])) == expected[::step]


def test_similar_resources_get_one_full_validation(monkeypatch):
    validated, model = [], get_fhir_model_class("Observation")
    validate_json = model.model_validate_json
    monkeypatch.setattr(model, "model_validate_json", lambda text: validated.append(text) or validate_json(text))
    validator = Validator("Observation")
    # Every second result has a time without a time zone, which is invalid.
    results = [build_hba1c(f"a{n}", f"{2000 + n}-01-01{'T10:00:00' * (n % 2)}", 6 + n / 10) for n in range(20)]
    texts = [json.dumps(result).encode() for result in results]
    messages = list(map(validator.find_error, texts))
    assert messages[::2] == [None] * 10
    assert all(message.startswith("Observation.effectiveDateTime: ") for message in messages[1::2])
    assert validated == texts[:2]


def test_errors_are_located_by_line_and_entry_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 700)
    valid, invalid = build_hba1c("a", "2026-11-02", 9), build_hba1c("b", "2026-11-02T10:00:00", 9)
    lines = [*[valid] * 11, invalid, valid, build_bundle([*[valid] * 8, invalid, invalid]), invalid]
    (path := tmp_path / "chart.ndjson").write_text("\n\n" + "".join(f"{json.dumps(line)}\r\n" for line in lines))
    findings = scan_files(files.find_files([path]), Mapper(), validate=True, scheduler=None, progress=ignore_progress)
    ((message, count),) = findings.errors.items()
    assert (count, findings.resources["Observation"]) == (4, 24)
    assert findings.format_locations(message) == [
        f"{path} line 14",
        f"{path} line 16 entry 9",
        f"{path} line 16 entry 10",
    ]
