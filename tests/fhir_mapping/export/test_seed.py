import pytest

from fhir_mapping.mapping.patients import SIMULATED_TAG
from tests import fhir_builders
from tests.fhir_mapping.client.server import (
    GLARGINE,
    build_outcome,
    build_patient_resources,
    build_prescription,
    build_response,
    to_ndjson,
)

TAG = dict(zip(("system", "code"), SIMULATED_TAG, strict=True))
CLINIC = [
    item | {"meta": {"tag": [TAG]}}
    for item in (
        *build_patient_resources("s1"),
        build_prescription(patient="s1"),
        *build_patient_resources("s2"),
        GLARGINE,
    )
]


@pytest.fixture
def seed(run_cli, server, tmp_path):
    def handle_transaction(request):
        written = {entry["request"]["url"]: entry["resource"] for entry in request.json["entry"]}
        assert {entry["request"]["method"] for entry in request.json["entry"]} == {"PUT"}
        server.resources = list(({f"{r['resourceType']}/{r['id']}": r for r in server.resources} | written).values())
        return {"resourceType": "Bundle", "entry": [{"response": {"status": "200 OK"}} for _ in written]}

    def seed(resources, **options):
        (tmp_path / "clinic.ndjson").write_text(to_ndjson(resources))
        return run_cli("seed", tmp_path / "clinic.ndjson", "--fhir", server.base, **options)

    server.resources = []
    server.add_responses(r"POST /fhir\?", handle_transaction)
    return seed


def test_shared_resources_precede_patient_transactions(server, seed):
    assert "Loaded 2 simulated children (20 records)" in seed(CLINIC)
    sent = [[entry["resource"] for entry in request.json["entry"]] for request in server.find_requests("POST")]
    assert sent == [CLINIC[-1:], CLINIC[:10], CLINIC[10:-1]]


def test_seed_is_idempotent(server, seed):
    seed(CLINIC)
    before = server.resources
    seed([fhir_builders.build_bundle(CLINIC)])
    assert server.resources == before


@pytest.mark.parametrize("meta", [{}, {"tag": [TAG | {"system": "urn:other"}]}, {"tag": [TAG | {"code": "TREAT"}]}, 3])
def test_untagged_resource_prevents_all_writes(server, seed, meta):
    assert "line 21" in seed([*CLINIC, fhir_builders.build_hba1c("real", "2026-01-01", 9, meta=meta)], fails=True)
    assert not server.requests


def test_bundle_tag_does_not_apply_to_entries(server, seed):
    assert "not tagged as simulated" in seed(
        [fhir_builders.build_bundle(build_patient_resources()) | {"meta": {"tag": [TAG]}}], fails=True
    )
    assert not server.requests


@pytest.mark.parametrize("resources", [CLINIC, CLINIC[11:]])
def test_real_patient_is_not_modified(server, seed, resources):
    server.resources = [fhir_builders.build_patient("s2")]
    assert "Patient/s2 that is not simulated" in seed(resources, fails=True)
    assert not server.find_requests("POST")


@pytest.mark.parametrize(
    ("response", "expected"),
    [(build_response(build_outcome(text="No numeric ids"), 400), "No numeric ids"), ({}, "confirmed 0 of 1")],
)
def test_unconfirmed_write_fails(server, seed, response, expected):
    server.add_responses("POST", response)
    assert expected in seed(CLINIC, fails=True)
