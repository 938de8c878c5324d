"""Results from a real HAPI server equal those from the files that seeded it."""

import json
from urllib.parse import parse_qsl

import pytest
import requests

from fhir_mapping.client import rest
from fhir_mapping.client.search import Deadline, FhirClient
from tests import fhir_builders
from tests.fhir_mapping.client.server import QUERIES, is_match

pytestmark = pytest.mark.hapi


@pytest.fixture(scope="module")
def run_assess(run_hapi_command):
    def run_assess(*arguments):
        lines = run_hapi_command("assess", "--model", "starter", "--json", *arguments).splitlines()
        # A sum's last digit depends on how many children are assessed together.
        return [json.loads(line, parse_float=lambda number: round(float(number), 9)) for line in lines]

    return run_assess


@pytest.fixture(scope="module")
def file_assessments(run_assess, seeded):
    assessed = run_assess(seeded.directory)
    assert any(assessment["timeline"]["dka_episodes"] and assessment.get("dka") for assessment in assessed)
    return assessed


def build_prefetch(chart):
    def build_searchset(query):
        parameters = dict(parse_qsl(query.filter))
        types = [query.resource_type, *(["Medication"] if query.resource_type == "MedicationRequest" else [])]
        return fhir_builders.build_bundle(
            [resource for name in types for resource in chart if is_match(resource, name, parameters)], "searchset"
        )

    return {query.key: build_searchset(query) for query in QUERIES} | {"patient": chart[0]}


def remove_uuids(card_lists):
    return json.loads(json.dumps(card_lists), object_hook=lambda fields: fields | {"uuid": None})


def test_repeated_seed_writes_no_new_version(run_hapi_command, hapi, seeded):
    run_hapi_command("seed", seeded.directory, "--fhir", hapi)
    for patient, chart in seeded.charts.items():
        encounters = rest.search_resources(FhirClient(hapi), "Encounter", {"patient": patient}, Deadline.after(120))
        assert len(encounters) == sum(resource["resourceType"] == "Encounter" for resource in chart)
        assert {resource["meta"]["versionId"] for resource in encounters} == {"1"}


def test_assess_from_server_matches_files(run_assess, hapi, seeded, file_assessments):
    assert [
        run_assess("--fhir", hapi, "--patient", patient_id)[0] for patient_id in sorted(seeded.charts)
    ] == file_assessments


@pytest.mark.parametrize("hook", ["dka-risk", "glycaemic-control"])
def test_hook_without_prefetch_matches_prefetched_cards(get_cards, hapi, seeded, hook):
    fetched = [get_cards(patient_id, hook, fhirServer=hapi) for patient_id in seeded.charts]
    assert any(fetched)
    expected = [
        get_cards(patient_id, hook, prefetch=build_prefetch(chart)) for patient_id, chart in seeded.charts.items()
    ]
    assert remove_uuids(fetched) == remove_uuids(expected)


def test_hook_follows_next_links_of_paged_prefetch(get_cards, hapi, seeded, file_assessments):
    assessed = next(assessment for assessment in file_assessments if assessment.get("dka"))
    patient_id = assessed["patient"]
    prefetch = {
        query.key: requests.get(f"{hapi}/{query.build_url(patient_id)}", {"_count": 5}, timeout=60).json()
        for query in QUERIES[1:]
    }
    assert any("_getpages" in link["url"] for link in prefetch["labs"]["link"])
    (card,) = get_cards(patient_id, fhirServer=hapi, prefetch=prefetch)
    assert card["extension"]["t1d-cds"]["risk"] == pytest.approx(assessed["dka"]["risk"], abs=1e-4)


@pytest.mark.parametrize("method", ["bulk", "crawl"])
def test_export_matches_files(run_hapi_command, run_assess, hapi, seeded, file_assessments, tmp_path, method):
    run_hapi_command(
        "export", "--fhir", hapi, "--group", seeded.group, "--method", method, "--poll", 1, "--out", tmp_path
    )
    assert run_assess(tmp_path) == file_assessments


@pytest.mark.parametrize("method", ["bulk", "crawl"])
def test_deleted_resource_is_absent_from_next_export(run_hapi_command, hapi, seeded, tmp_path, method):
    patient_id, (patient, *_) = next(iter(seeded.charts.items()))
    erroneous_condition = fhir_builders.build_condition(
        f"{patient_id}-mistake-{method}", "E10.10", patient=patient_id, meta=patient["meta"]
    )
    url = f"{hapi}/Condition/{erroneous_condition['id']}"

    def is_exported():
        run_hapi_command(
            "export", "--fhir", hapi, "--group", seeded.group, "--method", method, "--poll", 1, "--out", tmp_path
        )
        return any(erroneous_condition["id"] in file.read_text() for file in tmp_path.glob("*.ndjson"))

    requests.put(url, json=erroneous_condition, timeout=60).raise_for_status()
    try:
        assert is_exported()
    finally:
        requests.delete(url, timeout=60).raise_for_status()
    assert not is_exported()
