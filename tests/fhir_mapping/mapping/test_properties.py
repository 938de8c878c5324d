"""Property tests on generated charts, both valid and corrupted."""

import json
import math
from datetime import date, timedelta

from hypothesis import given
from hypothesis import strategies as st

from cds_service.demo.simulator import Clinic
from fhir_mapping.errors import SourceError
from fhir_mapping.inputs import ALL_TYPES
from fhir_mapping.mapping.mapper import Mapper
from fhir_mapping.parsing.documents import read_document
from models.assessment.assess import assess_patient
from models.inference.pack import load_pack
from tests.fhir_builders import (
    ICD10CM,
    build_bundle,
    build_concept,
    build_condition,
    build_coverage,
    build_encounter,
    build_hba1c,
    build_observation,
    build_patient,
    build_reference,
    build_t1d_condition,
    build_timeline,
)

AS_OF = date(2026, 6, 1)
PACK = load_pack("starter")
CODES = st.sampled_from(["E10.9", "E10.10", "E11.10", "E11.9", "F32.9", "Z96.41"])
KINDS = st.sampled_from(["AMB", "IMP", "EMER", None])
EARLY_IDS, LATE_IDS = st.sampled_from("abcd"), st.sampled_from("wxyz")


def generate_dates(first, last):
    return st.integers(first, last).map(lambda offset: str(AS_OF + timedelta(days=offset)))


def generate_records(ids, event_dates, available_dates, referenced_ids):
    """Generate records with the given event and available dates, which may reference `referenced_ids`."""
    links = st.lists(referenced_ids.map(lambda id: {"condition": build_reference(f"Condition/{id}")}), max_size=2)
    reasons = st.lists(CODES.map(lambda code: build_concept(ICD10CM, code)), max_size=1)
    growth_results = st.sampled_from([("29463-7", 45, "kg"), ("8302-2", 150, "cm"), ("39156-5", 21, "kg/m2")])
    return st.lists(
        st.builds(build_hba1c, ids, event_dates, st.sampled_from([6, 9, 9.5, 58]), issued=available_dates)
        | st.builds(
            lambda id, event_date, growth_result, issued: build_observation(
                id, event_date, *growth_result, issued=issued
            ),
            ids,
            event_dates,
            growth_results,
            available_dates,
        )
        | st.builds(
            build_condition,
            ids,
            CODES,
            onset=st.none() | event_dates,
            recorded=available_dates,
            encounter_id=st.none() | referenced_ids,
        )
        | st.builds(
            build_encounter,
            ids,
            available_dates,
            st.none() | available_dates,
            KINDS,
            diagnosis=links,
            reasonCode=reasons,
        )
        | st.builds(build_coverage, ids, st.sampled_from("25"), available_dates),
        max_size=10,
    )


BASE = [build_patient(), build_t1d_condition(), build_hba1c("base", "2026-01-05", 8)]
EARLY = generate_records(
    EARLY_IDS,
    generate_dates(-8, 0) | generate_dates(-400, 0),
    generate_dates(-8, 0) | generate_dates(-400, 0),
    EARLY_IDS,
)
LATE = generate_records(LATE_IDS, generate_dates(-8, 8), generate_dates(1, 40), EARLY_IDS | LATE_IDS)


def assess_resources(resources):
    return assess_patient(build_timeline(resources), AS_OF, PACK).to_json()


@given(EARLY, LATE)
def test_later_records_never_change_an_earlier_result(early, late):
    assert assess_resources(BASE + early + late) == assess_resources(BASE + early)


@given(EARLY, st.randoms())
def test_timeline_is_independent_of_order_and_duplicates(resources, random):
    shuffled = BASE + resources * 2
    random.shuffle(shuffled)
    assert build_timeline(shuffled) == build_timeline(BASE + resources)


def build_example_resources():
    """Return one simulated resource per distinct set of fields, each reassigned to patient p1."""
    shapes = {}
    for index in range(6):
        simulated_patient = Clinic(seed=3, end=AS_OF, notes=True).child(index)
        for resource in json.loads(
            json.dumps(simulated_patient.resources()).replace(f'"Patient/{simulated_patient.id}"', '"Patient/p1"')
        ):
            shapes[resource["resourceType"], *sorted(resource)] = resource
    # Another birth date would make the simulated Patient conflict with the one in BASE.
    base_fields = {"id": "p1", "birthDate": build_patient()["birthDate"]}
    return [resource | (base_fields if shape[0] == "Patient" else {}) for shape, resource in shapes.items()]


INVALID_TEXT = st.sampled_from(
    ["", "0001-01-01", "9999-12-31", "2499-12-31", "1850", "2026-13", "1e999", "NaN", "#", "urn:", "\0"]
)
INVALID_JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
    | INVALID_TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["value", "coding", "start"]), inner),
    max_leaves=3,
)
MAPPER = Mapper(types=ALL_TYPES)


def corrupt_value(value, data):
    if isinstance(value, dict) and value and data.draw(st.integers(0, 5)):
        key = data.draw(st.sampled_from(sorted(value)))
        return value | {key: corrupt_value(value[key], data)}
    if isinstance(value, list) and value and data.draw(st.integers(0, 5)):
        return [corrupt_value(value[0], data), *value[1:]]
    return data.draw(INVALID_TEXT | INVALID_JSON)


@given(st.lists(st.sampled_from(build_example_resources()), min_size=1, max_size=8), st.data())
def test_corrupted_records_do_not_affect_valid_records(resources, data):
    """The chart may be rejected only if a record's type, id, subject or birth date is corrupted."""
    corrupted = [corrupt_value(resource, data) for resource in resources]
    chart = json.dumps(build_bundle(BASE + corrupted)).encode()
    try:
        timelines = MAPPER.build_timelines(read_document(chart).resources)
    except SourceError:
        assert any(map(has_corrupted_identity, resources, corrupted))
        return
    [base] = [candidate for candidate in timelines if candidate.demographics.id == "p1"]
    assert "Observation/base" in {result.source for result in base.measurements["hba1c"]}
    assert "Condition/t1d" in {diagnosis.source for diagnosis in base.diagnoses["t1d"]}
    assessment = assess_patient(base, AS_OF, PACK)
    json.dumps(assessment.to_json(), allow_nan=False)
    if risk := assessment.dka:
        assert 0 < risk.risk < 1
        assert math.isfinite(risk.lstm_risk)


def has_corrupted_identity(original, corrupted):
    field_names = ["resourceType", "id"]
    if original["resourceType"] == "Patient":
        field_names.append("birthDate")
    if original["resourceType"] in ("Encounter", "Condition"):
        field_names.append("subject")
    return not isinstance(corrupted, dict) or any(original[name] != corrupted.get(name) for name in field_names)


def test_valid_base_chart_is_scored():
    assert assess_resources(BASE)["status"] == "assessed"
    assert 0 < assess_resources(BASE)["dka"]["risk"] < 1
