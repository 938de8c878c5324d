import re
import sys
import time

import pytest
from joserfc.jwk import ECKey, KeySet
from pytest_httpserver import HTTPServer

from cds_service.cli.main import main
from cds_service.demo.ehr import DemoEhr, ResourceStore, create_ehr_app
from cds_service.demo.ehr.accounts import AccessContext
from cds_service.demo.loopback_server import get_listener_origin, open_listener, serve_on_listener
from cds_service.workflows.fhir_connection import TOKEN_VARIABLE
from tests.fhir_mapping.client.server import (
    FhirServer,
    build_outcome,
    build_patient_resources,
    build_response,
    build_searchset,
)

KEY = ECKey.generate_key("P-384", {"kid": "key-1"})
BACKEND_CLIENT = 'private_key = "key.pem"\nkey_id = "key-1"'


@pytest.fixture(scope="module")
def listener():
    with HTTPServer("127.0.0.1", threaded=True) as http_server:
        yield http_server


@pytest.fixture
def server(listener):
    listener.clear()
    server = FhirServer(listener)
    server.resources = build_patient_resources()
    server.configuration = {
        "issuer": server.origin,
        "jwks_uri": f"{server.origin}/keys",
        "authorization_endpoint": f"{server.origin}/authorize",
        "token_endpoint": f"{server.origin}/token",
        "capabilities": ["permission-v2"],
    }
    server.add_responses("smart-configuration", lambda _: server.configuration)
    server.add_responses("GET /keys", KeySet([KEY]).as_dict(private=False))
    server.add_responses(
        "POST /token", lambda request: {"access_token": "secret-token", "scope": request.form["scope"]}
    )
    return server


@pytest.fixture
def run_doctor(tmp_path, monkeypatch, capsys):
    """Return whether the command succeeded, and its output with whitespace collapsed."""
    (tmp_path / "key.pem").write_bytes(KEY.as_pem(private=True))
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)

    def run_doctor(fhir_server, *options, ehr=BACKEND_CLIENT, settings=""):
        config = tmp_path / "site.toml"
        config.write_text(f'{settings}\n[[ehr]]\nfhir_server = "{fhir_server}"\n{ehr}\n')
        monkeypatch.setattr(sys, "argv", ["t1d-cds", "doctor", "--config", str(config), *options])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return not exit_info.value.code, " ".join(f"{capsys.readouterr().out} {exit_info.value.code or ''}".split())

    return run_doctor


def test_working_backend_client_passes_every_check(server, run_doctor):
    succeeded, output = run_doctor(server.base, "--patient", "p1", settings='model = "starter"')
    assert succeeded, output
    for name in ("Private key", "SMART discovery", "SMART launch", "Token", "Query encounters", "Whole chart"):
        assert re.search(rf"ok {name} [\d,]+ ms", output)
    assert re.search(r"Query hba1c \d+ ms 5 Observation", output)
    assert "system/Condition.rs" in output
    assert "secret-token" not in output
    assert {request.headers["Authorization"] for request in server.find_requests("patient=")} == {"Bearer secret-token"}


def test_no_patient_is_read_without_the_option(server, run_doctor):
    succeeded, output = run_doctor(server.base)
    assert succeeded
    assert "skipped Queries" in output
    assert not server.find_requests("(?i)patient")


def test_demo_ehr_needs_a_token(run_doctor, monkeypatch):
    with open_listener(0) as demo_listener:
        ehr = DemoEhr(
            origin=get_listener_origin(demo_listener), records=ResourceStore(build_patient_resources()), clients=[]
        )
        table = f'issuer = "{ehr.issuer}"\njwks = "{ehr.jwks_url}"'
        with serve_on_listener(demo_listener, create_ehr_app(ehr)):
            succeeded, output = run_doctor(ehr.fhir_url, "--patient", "p1", ehr=table)
            assert not succeeded
            assert f"put a valid access token in {TOKEN_VARIABLE}" in output
            monkeypatch.setenv(TOKEN_VARIABLE, ehr.access_tokens.issue(AccessContext(ehr.user, scope="user/*.rs"), 60))
            succeeded, output = run_doctor(ehr.fhir_url, "--patient", "p1", ehr=table)
    assert succeeded, output
    assert "ok CDS Hooks keys" in output
    assert "ok Whole chart" in output


def test_rejected_client_shows_the_server_reason(server, run_doctor):
    server.add_responses(
        "POST /token", build_response({"error": "invalid_client", "error_description": "Unknown kid"}, 401)
    )
    succeeded, output = run_doctor(server.base, "--patient", "p1")
    assert not succeeded
    assert re.search("FAILED Token .*Unknown kid.*Register client_id", output)
    assert not server.find_requests("Patient/")


@pytest.mark.parametrize("rejects_request", [True, False])
@pytest.mark.parametrize(
    ("resource_type", "expected_success", "remedy"),
    [("Device", False, 'add "Device" to unavailable_types'), ("QuestionnaireResponse", True, "--no-answers")],
)
def test_denied_scope_is_named(server, run_doctor, rejects_request, resource_type, expected_success, remedy):
    denied_scope = f"system/{resource_type}.rs"

    def issue_token(request):
        if rejects_request and denied_scope in request.form["scope"]:
            return build_response({"error": "invalid_scope"}, 400)
        return {"access_token": "secret-token", "scope": request.form["scope"].replace(denied_scope, "")}

    server.add_responses("POST /token", issue_token)
    succeeded, output = run_doctor(server.base, "--patient", "p1")
    assert succeeded == expected_success
    assert re.findall(r"(\S+) is not granted", output) == [denied_scope]
    assert remedy in output
    assert "ok Query conditions" in output


@pytest.mark.parametrize(("subtype", "expected_success"), [("Encounter Diagnosis", False), ("Genomics", True)])
def test_withheld_subtype_is_named(server, run_doctor, subtype, expected_success):
    warning = build_outcome("warning", "suppressed", f"Client not authorized for Condition - {subtype}.")
    server.add_responses(r"Condition\?", build_searchset([server.resources[1], warning]))
    succeeded, output = run_doctor(server.base, "--patient", "p1")
    assert succeeded == expected_success
    assert f"Condition - {subtype}" in output


def test_discovery_without_issuer_needs_the_setting(server, run_doctor):
    del server.configuration["issuer"]
    succeeded, output = run_doctor(server.base)
    assert not succeeded
    assert "id_token_issuers" in output
    assert run_doctor(server.base, ehr='id_token_issuers = ["https://issuer.example"]')[0]


@pytest.mark.parametrize(
    ("pattern", "status", "expected"),
    [
        ("smart-configuration", 404, "FAILED SMART discovery"),
        ("GET /keys", 404, "FAILED SMART launch"),
        ("Patient/p1", 404, "not an MRN"),
        (r"Coverage\?", 403, 'add "Coverage" to unavailable_types'),
        (r"Encounter\?", 403, "access to Encounter."),
        ("category=survey", 400, "mapping.observation_codes"),
    ],
)
def test_error_status_fails_with_a_remedy(server, run_doctor, pattern, status, expected):
    server.add_responses(pattern, build_response(build_outcome(), status))
    succeeded, output = run_doctor(server.base, "--patient", "p1")
    assert not succeeded
    assert expected in output


def test_missing_private_key_fails(server, run_doctor):
    succeeded, output = run_doctor(server.base, ehr='private_key = "absent.pem"')
    assert not succeeded
    assert "FAILED Private key" in output


def test_chart_slower_than_the_deadline_fails(server, run_doctor):
    server.add_responses(r"Device\?", lambda _: time.sleep(0.02))
    succeeded, output = run_doctor(server.base, "--patient", "p1", settings="deadline_seconds = 0.01")
    assert not succeeded
    assert "Raise deadline_seconds" in output


def test_environment_token_goes_to_one_ehr_only(server, run_doctor, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "secret-token")
    second_ehr = f'[[ehr]]\nfhir_server = "{server.origin}/other"'
    succeeded, output = run_doctor(server.base, "--patient", "p1", ehr=second_ehr)
    assert not succeeded
    assert "--fhir" in output
    assert not server.requests
    assert run_doctor(server.base, "--patient", "p1", "--fhir", server.base, ehr=second_ehr)[0]
    assert not server.find_requests("/other")
