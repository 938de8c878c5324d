import json
import shutil
from datetime import date, timedelta
from pathlib import Path

import pytest

from cds_service.api import Assessor, ModelError
from fhir_mapping.cohort import reader
from fhir_mapping.errors import SourceError
from fhir_mapping.mapping.mapper import Mapper
from fhir_mapping.mapping.patients import get_linked_patient_ids, get_linked_patient_references
from fhir_mapping.parsing.documents import MAX_DOCUMENT_VALUES, read_document
from models.inference.pack import STARTER_DIRECTORY
from tests.fhir_builders import (
    RXNORM,
    build_concept,
    build_condition,
    build_dka_stay,
    build_encounter,
    build_hba1c,
    build_patient,
    build_reference,
    build_snapshot,
    build_t1d_condition,
    build_timeline,
)

MRN_SYSTEM = "https://hospital.example/mrn"
TODAY = date(2027, 1, 6)
NORTH, SOUTH = "https://north.example/fhir", "https://south.example/fhir"


def build_identifier(value):
    return {"system": MRN_SYSTEM, "value": value}


def build_link(link_type, patient_id):
    return {"type": link_type, "other": build_reference(f"Patient/{patient_id}")}


def build_stay(patient_id, month, stay_id=None):
    return build_dka_stay(stay_id or f"stay-{month}", f"2026-{month:02}-03", f"2026-{month:02}-05", patient=patient_id)


def build_server_bundle(base_url, resources):
    entries = [{"fullUrl": f"{base_url}/{item['resourceType']}/{item['id']}", "resource": item} for item in resources]
    return {"resourceType": "Bundle", "entry": entries}


def add_meta(resources, **meta):
    return [resource | {"meta": meta} for resource in resources]


def write_ndjson(path, resources):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(resource) + "\n" for resource in resources))
    return path


def get_dka_months(patient_timeline):
    return [episode.event_date.month for episode in patient_timeline.get_outcome_episodes()]


def read_timelines(path):
    with reader.read_cohort([path], Mapper()) as file_cohort:
        timelines = {item.demographics.id: item for batch in file_cohort.map(list) for item in batch}
        assert len(timelines) == file_cohort.size
        return timelines


def read_dka_months(path):
    return {patient_id: get_dka_months(item) for patient_id, item in read_timelines(path).items()}


@pytest.mark.parametrize(
    ("links", "expected_id"),
    [
        ({"a": [("replaced-by", "b")], "b": [("replaced-by", "c")]}, "c"),
        ({"c": [("replaces", "b")], "b": [("replaces", "a")]}, "c"),
        ({"a": [("replaced-by", "b")], "b": [("replaces", "a"), ("replaces", "c")]}, "b"),
        ({"a": [("replaced-by", "b")], "b": [("replaced-by", "c")], "c": [("replaced-by", "a")]}, "a"),
        ({"a": [("refer", "c")], "b": [("refer", "c")]}, "c"),
        ({"b": [("seealso", "a"), ("seealso", "c"), ("replaced-by", "b")]}, "a"),
    ],
)
@pytest.mark.parametrize("step", [1, -1])
def test_linked_patients_are_one_patient(tmp_path, links, expected_id, step):
    resources = [build_t1d_condition(patient="a")]
    for patient_id, month in zip("abc", (2, 5, 8), strict=True):
        patient_links = [build_link(*link) for link in links.get(patient_id, ())]
        resources += [build_patient(patient_id, link=patient_links or None), *build_stay(patient_id, month)]
    resources = resources[::step]
    timelines = read_timelines(write_ndjson(tmp_path / "a.ndjson", resources))
    assert list(timelines) == [expected_id]
    assert get_dka_months(timelines[expected_id]) == [2, 5, 8]
    assert timelines[expected_id].demographics.merged_ids == tuple(sorted(set("abc") - {expected_id}))
    assert all(build_timeline(resources, patient_id) == timelines[expected_id] for patient_id in "abc")


def test_linked_ids_skip_related_persons_and_malformed_links():
    links = [
        build_link("replaces", "old"),
        {"type": "seealso", "other": build_reference("RelatedPerson/mother")},
        {"other": "Patient/malformed"},
        {"type": "replaces", "other": {"identifier": build_identifier("7 8")}},
    ]
    [resource] = read_document(json.dumps(build_patient(link=links)).encode()).resources
    assert get_linked_patient_ids(resource) == ["old"]
    assert get_linked_patient_references(resource) == ["Patient/old", f"Patient?identifier={MRN_SYSTEM}|7%208"]


def test_seealso_does_not_merge_different_birth_dates(tmp_path):
    resources = [
        build_patient(link=[build_link("seealso", "p2")]),
        build_patient("p2", "1985-01-01"),
        *build_stay("p2", 2),
    ]
    assert read_dka_months(write_ndjson(tmp_path / "a.ndjson", resources)) == {"p1": [], "p2": [2]}


def test_survivor_demographics_take_precedence():
    retired = build_patient("old", "2001-01-01", gender="male", link=[build_link("replaced-by", "p1")])
    demographics = build_timeline([retired, build_patient(gender=None)], "old").demographics
    assert (demographics.id, demographics.birth_date, demographics.sex) == ("p1", date(2013, 5, 20), "male")


def test_retired_patient_without_survivor_is_not_assessed(tmp_path):
    resources = [
        build_patient("old", link=[build_link("replaced-by", "new")]),
        build_t1d_condition(patient="old"),
        build_patient(),
    ]
    with reader.read_cohort([write_ndjson(tmp_path / "a.ndjson", resources)], Mapper()) as file_cohort:
        assert (file_cohort.size, file_cohort.missing_survivors) == (2, {"old": "new"})
        timelines = {item.demographics.id: item for batch in file_cohort.map(list) for item in batch}
    assert sorted(timelines) == ["new", "p1"]
    assert "merged into new" in timelines["new"].get_snapshot(date(2027, 1, 2)).dka_unknown_reason
    with pytest.raises(SourceError, match="merged into another"):
        build_timeline(resources, "old")


@pytest.mark.parametrize(
    "subject",
    [
        {"identifier": build_identifier("7")},
        {"type": "Patient", "identifier": {"value": "7"}},
        build_reference(f"Patient?identifier={MRN_SYSTEM}|7"),
        build_reference("Patient?identifier=https%3A%2F%2Fhospital.example%2Fmrn%7C7"),
        build_reference(f"{NORTH}/Patient?active=true&identifier=7"),
        build_reference("Patient?_id=p1"),
        build_reference("Patient/absent") | {"identifier": build_identifier("7")},
    ],
)
def test_subject_resolves_through_identifier(subject):
    stay = [resource | {"subject": subject} for resource in build_stay("p1", 2)]
    resources = [
        build_patient(identifier=[build_identifier("7")]),
        build_patient("p2", identifier=[build_identifier("8")]),
        *stay,
    ]
    assert (get_dka_months(build_timeline(resources)), get_dka_months(build_timeline(resources, "p2"))) == ([2], [])


@pytest.mark.parametrize(
    "subject",
    [
        None,
        build_reference("urn:uuid:absent"),
        {"display": "A. Child"},
        {"identifier": build_identifier("unknown")},
        {"identifier": build_identifier("7")},
    ],
)
@pytest.mark.parametrize("record_index", [0, 1])
def test_unowned_stay_or_diagnosis_is_an_error(tmp_path, subject, record_index):
    record = build_stay("p1", 2)[record_index] | {"subject": subject}
    patients = [build_patient(patient_id, identifier=[build_identifier("7")]) for patient_id in ("p1", "p2")]
    with pytest.raises(SourceError, match=f"belong to no patient .{record['resourceType']}/{record['id']}"):
        read_timelines(write_ndjson(tmp_path / "a.ndjson", [*patients, record]))


def test_unowned_stay_is_an_error_in_a_spilled_cohort(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "IN_MEMORY_BYTES", 0)
    stay = build_encounter("e1", "2026-02-03", kind="IMP", subject=None)
    with pytest.raises(SourceError, match="belong to no patient"):
        read_timelines(write_ndjson(tmp_path / "a.ndjson", [build_patient(), stay]))


def test_unowned_visit_or_corrected_stay_is_not_an_error():
    stay = build_stay("p1", 2)
    outdated = add_meta([stay[0] | {"subject": None}], versionId="1")
    visit = build_encounter("visit", "2026-03-01", subject=None)
    assert get_dka_months(build_timeline([build_patient(), *outdated, *add_meta(stay, versionId="2"), visit])) == [2]


@pytest.mark.parametrize("is_conditional", [False, True])
def test_encounter_and_condition_references_resolve_through_identifier(is_conditional):
    def build_logical_reference(resource_type, value):
        conditional = build_reference(f"{resource_type}?identifier={MRN_SYSTEM}|{value}")
        return conditional if is_conditional else {"identifier": build_identifier(value)}

    diagnosis = [{"condition": build_logical_reference("Condition", "2")}]
    snapshot = build_snapshot(
        build_t1d_condition(),
        build_encounter("e1", "2026-02-03", "2026-02-05", "IMP", identifier=[build_identifier("1")]),
        build_condition("c1", "E10.10", encounter=build_logical_reference("Encounter", "1")),
        build_encounter("e2", "2026-05-03", "2026-05-05", "IMP", diagnosis=diagnosis),
        build_condition("c2", "E10.10", identifier=[build_identifier("2")]),
    )
    assert [episode.sources for episode in snapshot.dka_episodes] == [("Encounter/e1",), ("Encounter/e2",)]
    assert not snapshot.dka_unknown_reason


def build_server_chart(patient_id, month, version, born="2013-05-20"):
    """Every server uses the same record ids."""
    resources = [
        build_patient(patient_id, born),
        build_t1d_condition(patient=patient_id),
        *build_stay(patient_id, month, "501"),
    ]
    return add_meta(resources, versionId=version, lastUpdated=f"2026-12-{month:02}T00:00:00Z")


@pytest.mark.parametrize("south_version", ["1", "2"])
def test_equal_record_ids_without_a_stated_server_stay_apart(tmp_path, south_version):
    resources = [*build_server_chart("n", 2, "1"), *build_server_chart("s", 5, south_version)]
    # The diagnoses are equal, so only the stays show that these are different servers.
    timelines = read_timelines(write_ndjson(tmp_path / "a.ndjson", resources))
    assert {patient_id: get_dka_months(item) for patient_id, item in timelines.items()} == {"n": [2], "s": [5]}
    assert all(item.diagnoses["t1d"] for item in timelines.values())


def test_later_version_with_another_code_does_not_erase_a_stay(tmp_path):
    visit = [
        build_encounter("501", "2026-02-03", patient="s"),
        build_condition("501-dka", "E10.9", encounter_id="501", patient="s"),
    ]
    resources = [*build_server_chart("n", 2, "1"), build_patient("s"), *add_meta(visit, versionId="2")]
    assert read_dka_months(write_ndjson(tmp_path / "a.ndjson", resources)) == {"n": [2], "s": []}


def test_equal_patient_ids_in_two_export_directories_stay_apart(tmp_path):
    write_ndjson(tmp_path / "north/a.ndjson", build_server_chart("7", 2, "1"))
    write_ndjson(tmp_path / "south/a.ndjson", build_server_chart("7", 5, "2"))
    (tmp_path / "north/manifest.json").write_text(json.dumps({"request": f"{NORTH}/Group/1/$export?_type=Patient"}))
    write_ndjson(tmp_path / "south/.export/state", [{"request": {"server": SOUTH}}])
    assert read_dka_months(tmp_path) == {"north.example/fhir/Patient/7": [2], "south.example/fhir/Patient/7": [5]}


def test_different_patients_with_one_id_are_separated_by_directory(tmp_path):
    north, south = build_server_chart("7", 2, "1"), build_server_chart("7", 5, "1", born="2015-01-01")
    write_ndjson(tmp_path / "north/a.ndjson", north)
    write_ndjson(tmp_path / "south/a.ndjson", south)
    assert sorted(read_dka_months(tmp_path).values()) == [[2], [5]]
    with pytest.raises(SourceError, match="Patient/7 is the id of two different patients"):
        read_timelines(write_ndjson(tmp_path / "joined.ndjson", [*north, *south]))


def test_one_patient_under_two_base_urls_is_one_patient(tmp_path):
    resources = [build_patient(identifier=[build_identifier("7")]), *build_stay("p1", 2)]
    bundles = [build_server_bundle(NORTH, resources), build_server_bundle("https://proxy.example/r4", resources)]
    [result] = read_timelines(write_ndjson(tmp_path / "a.ndjson", bundles)).values()
    assert (result.demographics.id, len(result.encounters)) == ("p1", 1)


def build_prescription(patient_id, rxnorm_code):
    request = {"status": "active", "authoredOn": "2026-06-01", "medicationReference": build_reference("Medication/1")}
    return [
        {
            "resourceType": "MedicationRequest",
            "id": "1",
            "subject": build_reference(f"Patient/{patient_id}"),
            **request,
        },
        {"resourceType": "Medication", "id": "1", "code": build_concept(RXNORM, rxnorm_code)},
    ]


def test_spilled_cohort_resolves_identity_like_in_memory(tmp_path, monkeypatch):
    cross_server_link = {"type": "replaced-by", "other": build_reference(f"{NORTH}/Patient/n")}
    north = [*build_server_chart("7", 2, "1"), *build_prescription("7", "111")]
    south = [*build_server_chart("7", 5, "2"), *build_prescription("7", "222")]
    north += [build_patient("n"), *build_stay("n", 3, "502")]
    south += [build_patient("s", link=[cross_server_link]), *build_stay("s", 6, "502")]
    resources = [build_server_bundle(NORTH, north), build_server_bundle(SOUTH, south)]
    expected = {"north.example/fhir/Patient/7": [2], "south.example/fhir/Patient/7": [5], "n": [3, 6]}
    for number in range(20):
        survivor_id, retired_id = f"new-{number}", f"old-{number}"
        logical_subject = {"subject": {"identifier": build_identifier(survivor_id)}}
        resources += [
            build_patient(
                survivor_id, identifier=[build_identifier(survivor_id)], link=[build_link("replaces", retired_id)]
            ),
            *build_stay(retired_id, 4, f"a-{number}"),
            *(resource | logical_subject for resource in build_stay(survivor_id, 9, f"b-{number}")),
        ]
        expected[survivor_id] = [4, 9]
    path = write_ndjson(tmp_path / "a.ndjson", resources)
    in_memory = read_timelines(path)
    assert {patient_id: get_dka_months(item) for patient_id, item in in_memory.items()} == expected
    for server, rxnorm_code in (("north", "111"), ("south", "222")):
        entries = in_memory[f"{server}.example/fhir/Patient/7"].coded_events
        assert [entry.code[-3:] for entry in entries if entry.kind == "medication"] == [rxnorm_code]
    monkeypatch.setattr(reader, "IN_MEMORY_BYTES", 0)
    assert read_timelines(path) == in_memory


def build_report(**fields):
    contained = [{"resourceType": "Specimen", "id": "s"}, build_hba1c("a", None, 11.5, subject=None)]
    report = {
        "resourceType": "DiagnosticReport",
        "id": "r",
        "status": "final",
        "subject": build_reference("Patient/p1"),
    }
    return report | {"effectiveDateTime": "2026-11-02", "issued": "2026-11-04", "contained": contained} | fields


def test_contained_result_takes_the_reports_subject_and_dates(tmp_path):
    timelines = read_timelines(write_ndjson(tmp_path / "a.ndjson", [build_patient(), build_report()]))
    [result] = timelines["p1"].measurements["hba1c"]
    assert (result.value, result.event_date, result.available_date) == (11.5, date(2026, 11, 2), date(2026, 11, 4))
    assert result.source == "DiagnosticReport/r"


def test_withdrawn_report_withdraws_its_results():
    withdrawn = build_report(status="entered-in-error", meta={"versionId": "2"})
    assert not build_snapshot(build_report(meta={"versionId": "1"}), withdrawn).hba1c


@pytest.mark.parametrize(
    ("patient_count", "extra_date", "expected"),
    [
        (3, "2052-01-01", date(2026, 3, 1)),
        (30, "2026-12-01", date(2026, 3, 1)),
        (3, "2026-12-01", date(2026, 12, 1)),
        (30, "2026-03-20", date(2026, 3, 20)),
        (3, "2027-01-07", TODAY),
    ],
)
def test_outlying_date_does_not_move_the_data_end(tmp_path, patient_count, extra_date, expected):
    resources = [build_hba1c("extra", extra_date, 8)]
    for number in range(patient_count):
        visit_date = str(date(2026, 3, 1) - timedelta(days=number))
        resources += [build_patient(f"p{number}"), build_encounter(f"e{number}", visit_date, patient=f"p{number}")]
    with reader.read_cohort([write_ndjson(tmp_path / "a.ndjson", resources)], Mapper()) as file_cohort:
        assert file_cohort.get_data_end(TODAY) == expected


def test_data_end_includes_a_dka_diagnosis_after_the_last_encounter(tmp_path):
    resources = [
        build_patient(),
        build_encounter("e1", "2026-03-01"),
        build_condition("c1", "E10.10", recorded="2026-04-01"),
    ]
    with reader.read_cohort([write_ndjson(tmp_path / "a.ndjson", resources)], Mapper()) as file_cohort:
        assert file_cohort.get_data_end(TODAY) == date(2026, 4, 1)


@pytest.mark.parametrize("entry_count", [200_000, MAX_DOCUMENT_VALUES // 2])
@pytest.mark.parametrize("first_entry", [b"{}", b'{"resource":{"resourceType":"Claim"}}'])
def test_bundle_of_empty_entries_is_refused(entry_count, first_entry):
    with pytest.raises(SourceError, match="more than the limit"):
        read_document(b'{"resourceType":"Bundle","entry":[' + first_entry + b",{}" * entry_count + b"]}")


def test_assessor_loads_a_directory_named_starter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModelError, match="starter is not a model pack"):
        Assessor(Path("starter"))
    shutil.copytree(STARTER_DIRECTORY, "starter")
    Assessor(Path("starter"))
