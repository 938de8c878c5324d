"""Simulated charts are valid and tagged, and the mapper recovers the hazard's inputs from them."""

import base64
import re
from collections import Counter
from datetime import date, timedelta
from functools import cache

import msgspec
import pytest
from fhir.resources.R4B import get_fhir_model_class

from cds_service.demo.simulator import Clinic
from cds_service.demo.simulator.chart.medications import build_shared_medications
from fhir_mapping.inputs import ALL_TYPES, OBSERVATION_CATEGORIES
from fhir_mapping.mapping.mapper import Mapper
from fhir_mapping.parsing.documents import read_document
from fhir_mapping.terminology.site import SiteMapping

CLINIC = Clinic(seed=12, end=date(2026, 12, 31), notes=True)
PATIENTS = [CLINIC.child(number) for number in range(250)]
MAPPER = Mapper(types=ALL_TYPES)


@cache
def build_chart(number):
    return PATIENTS[number].build_chart()


@cache
def build_all_resources():
    return [resource for patient in PATIENTS for resource in build_chart(patient.number)]


@cache
def generate_large_clinic():
    return [CLINIC.child(number) for number in range(3000)]


@cache
def build_timeline(number, mapper=MAPPER):
    patient = PATIENTS[number]
    bundle = {
        "resourceType": "Bundle",
        "entry": [{"resource": resource} for resource in [*build_chart(number), *build_shared_medications()]],
    }
    return mapper.build_timeline(read_document(msgspec.json.encode(bundle)).resources, patient.id)


_DIGIT_MASK = bytes.maketrans(b"123456789", b"0" * 9)


def mask_values(resources):
    """Return the JSON of each resource with numbers and attachment data masked, as a key for deduplication."""
    lines = msgspec.json.Encoder().encode_lines(resources).translate(_DIGIT_MASK)
    return re.sub(rb'"data":"[^"]*"', b"", re.sub(rb"00+", b"0", lines)).splitlines()


def test_resources_are_valid_r4():
    resources = [*build_all_resources(), *build_shared_medications()]
    distinct_resources = dict(zip(mask_values(resources), resources, strict=True))
    for resource in distinct_resources.values():
        get_fhir_model_class(resource["resourceType"]).model_validate(resource)
    assert {item["resourceType"] for item in distinct_resources.values()} == {*ALL_TYPES, "Medication"}


def test_no_element_is_empty():
    assert not re.search(rb':(null|""|\[]|\{})', encode_all_resources())


def test_chart_is_tagged_and_references_resolve():
    for patient in PATIENTS[:60]:
        chart = patient.resources()
        names = {f"{item['resourceType']}/{item['id']}" for item in chart}
        references = set(re.findall(r'"reference":"([^#"][^"]*)"', msgspec.json.encode(chart).decode()))
        assert len(names) == len(chart)
        assert references <= names
        assert all(re.fullmatch(r"[a-z][a-z0-9-]{0,63}", item["id"]) for item in chart)
        tag = {"system": "http://terminology.hl7.org/CodeSystem/v3-ActReason", "code": "HTEST"}
        assert all(item["meta"]["tag"] == [tag] for item in chart)


def test_observations_use_searched_categories():
    observations = [item for item in build_all_resources() if item["resourceType"] == "Observation"]
    assert {item["category"][0]["coding"][0]["code"] for item in observations} == set(OBSERVATION_CATEGORIES.values())


def test_mean_resource_count_is_realistic():
    assert (
        350 < sum(item["resourceType"] != "DocumentReference" for item in build_all_resources()) / len(PATIENTS) < 450
    )


def test_no_record_is_dated_after_end():
    dated = rb'"(?:effectiveDateTime|issued|recordedDate|authoredOn|performedDateTime|start)":"([\d-]{10})'
    recent = [
        patient for patient in generate_large_clinic() if patient.trajectory.arrival > patient.trajectory.end - 10
    ]
    charts = [build_all_resources(), *(patient.build_chart() for patient in recent)]
    records = [item for chart in charts for item in chart if item.get("status") != "booked"]
    assert max(re.findall(dated, msgspec.json.encode(records))).decode() == CLINIC.end.isoformat()


@pytest.mark.parametrize(
    "pattern",
    [
        '"mmol/mol"', '"valueString":">14"', '"comparator":">"', r'"valueString":"[\d.]+ %"', '"HGBA1C"',
        '"entered-in-error"', r'"onsetDateTime":"\d{4}"', r'"onsetDateTime":"\d{4}-\d\d"', '"EMER"', '"OBSENC"',
        '"urn:oid:2.16.840.1.113883.6.90"', '"status":"cancelled"', '"#medicine"', '"Medication/', '"reasonCode"',
        '"reasonReference"', '"diagnosis":', '"dataAbsentReason"', '"27353-2"', '"97506-0"', "lb_av",
        '"hasMember"', '"105273-7"', '"noshow"', '"No show"', '"checked-in"', '"inactive"', '"GUARD"', '"Spanish"',
    ],
)  # fmt: skip
def test_charts_contain_data_quality_variant(pattern):
    assert re.search(pattern.encode(), encode_all_resources())


@cache
def encode_all_resources():
    return msgspec.json.encode(build_all_resources())


def test_transfer_dropout_and_death_counts():
    trajectories = [patient.trajectory for patient in generate_large_clinic()[:2000]]
    kinds = Counter(trajectory.diabetes for trajectory in trajectories)
    assert 20 < kinds["type2"] < 100
    assert 10 < kinds["none"] < 60
    assert 100 < sum(not trajectory.diagnosed_here for trajectory in trajectories) < 300
    assert (
        100
        < sum(
            trajectory.last < trajectory.end and trajectory.get_age(trajectory.last) < 19 for trajectory in trajectories
        )
        < 400
    )
    assert 0 < sum(trajectory.died for trajectory in trajectories) < 20


def test_rare_codes_fill_model_vocabulary():
    used = Counter(
        item for patient in PATIENTS for item in {(e.kind, e.code) for e in build_timeline(patient.number).coded_events}
    )
    shared = Counter(kind for (kind, _), patients in used.items() if patients >= 5)
    assert min(shared["diagnosis"], shared["procedure"]) >= 200
    assert min(shared["medication"], shared["result"]) >= 50
    assert shared["answer"] >= 15


def test_nickname_occurs_only_in_own_notes():
    for patient in PATIENTS[:30]:
        notes = [item["content"][0]["attachment"]["data"] for item in patient.build_chart() if "content" in item]
        names = {name for note in notes for name in re.findall(r"zq\w+", base64.b64decode(note).decode().lower())}
        assert names == {patient.nickname}
    assert len({patient.nickname for patient in PATIENTS}) == len(PATIENTS)


def test_mapped_episodes_equal_simulated_admissions():
    for patient in PATIENTS:
        chart = build_timeline(patient.number)
        coded = [
            date.fromordinal(stay.start)
            for stay in patient.trajectory.stays
            if stay.available_ordinal <= patient.trajectory.end
        ]
        assert [episode.event_date for episode in chart.get_outcome_episodes()] == coded
        assert (chart.get_snapshot(CLINIC.end).not_t1d_reason is None) == (patient.trajectory.diabetes == "type1")


def test_hazard_view_equals_mapped_snapshot():
    for patient in (item for item in PATIENTS[:120] if item.trajectory.diabetes == "type1"):
        chart, arrival = build_timeline(patient.number), date.fromordinal(patient.trajectory.arrival)
        for days in range(14, (CLINIC.end - arrival).days, 97):
            as_of = arrival + timedelta(days)
            snapshot, view = chart.get_snapshot(as_of), patient.view(as_of)
            episodes, c_peptide = snapshot.dka_episodes, snapshot.get_onset_measurement("c_peptide")
            assert view == view._replace(
                female=snapshot.demographics.sex == "female",
                duration=view.duration and (as_of - snapshot.onset.event_date).days / 365.25,
                onset_dka=bool(snapshot.onset_dka),
                c_peptide=c_peptide and c_peptide.value,
                hba1c=snapshot.get_latest_measurement("hba1c").value,
                first_hba1c=snapshot.hba1c[0].value,
                dka_count=len(episodes),
                days_since_dka=(as_of - episodes[-1].event_date).days if episodes else None,
                days_since_visit=(as_of - (snapshot.visits[-1].event_date if snapshot.visits else arrival)).days,
                insurance=snapshot.get_primary_insurance().kind,
                pump=bool(snapshot.get_active_treatment("pump")),
                cgm=bool(snapshot.get_active_treatment("cgm")),
                mental_health=bool(snapshot.diagnoses.get("mental_health")),
            )
            assert view.age == pytest.approx(snapshot.age, abs=0.01)


def test_hazard_view_signals_equal_mapped_snapshot():
    for patient in (item for item in PATIENTS[:120] if item.trajectory.diabetes == "type1"):
        chart, trajectory = build_timeline(patient.number), patient.trajectory
        for as_of in map(date.fromordinal, range(trajectory.arrival + 14, trajectory.last, 193)):
            snapshot, view = chart.get_snapshot(as_of), patient.view(as_of)
            wear, in_range = (
                [item.value for item in snapshot.cgm_results.get(concept, ()) if (as_of - item.event_date).days <= 180]
                for concept in ("cgm_time_active", "time_in_range")
            )
            no_show_dates = {item.event_date for item in snapshot.appointments if item.status == "missed"} | {
                item.event_date for item in snapshot.encounters if item.kind == "no_show"
            }
            pump_stops = snapshot.treatment_stops.get("pump")
            assert view == view._replace(
                cgm_wear=wear[-1] if wear else None,
                time_in_range=in_range[-1] if in_range else None,
                no_show_count=sum((as_of - event_date).days < 365 for event_date in no_show_dates),
                days_since_pump_stop=(as_of - pump_stops[-1].event_date).days if pump_stops else None,
            )


def test_social_answers_require_site_mapping():
    local = {"income": "income", "home_setting": "home", "maternal_education": "mother-education"}
    site = SiteMapping(codes={name: [f"https://simulated.example.org/social|{code}"] for name, code in local.items()})

    def find_mapped_concepts(mapper):
        return {
            name for patient in PATIENTS[:10] for name in build_timeline(patient.number, mapper).findings
        } & local.keys()

    assert (find_mapped_concepts(MAPPER), find_mapped_concepts(Mapper(site))) == (set(), local.keys())
