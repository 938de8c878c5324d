"""A card is returned only for a complete chart. Paging and retries are tested with the FHIR client."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import unquote

import pytest
from msgspec import Raw
from pytest_httpserver import HTTPServer
from werkzeug import Response

from cds_service.config.settings import build_sandbox_settings
from cds_service.web.app import create_app
from cds_service.web.components import get_components
from cds_service.web.hooks import messages
from fhir_mapping.parsing.documents import Document
from tests import fhir_builders
from tests.cds_service.web.hooks.ehr import (
    DKA_PATH,
    GLYCAEMIC_PATH,
    QUERIES,
    MockCdsClient,
    build_high_risk_chart,
    build_hook_call,
    build_search_result,
    format_card_date,
    format_days_ago,
    get_diagnostics,
)

CHART = build_high_risk_chart()
TIMEOUT_OUTCOME = {"resourceType": "OperationOutcome", "issue": [{"severity": "error", "code": "timeout"}]}


class FhirServer(HTTPServer):
    def __init__(self):
        super().__init__(threaded=True)
        self.forbidden_keys, self.request_received, self.may_respond = set(), threading.Event(), threading.Event()
        self.may_respond.set()

    def dispatch(self, request):
        self.request_received.set()
        self.may_respond.wait(20)
        for query in QUERIES:
            if (
                unquote(request.full_path).startswith(f"/fhir/{query.build_url('p1')}")
                and query.key not in self.forbidden_keys
            ):
                return Response(json.dumps(build_search_result(query, CHART)), content_type="application/fhir+json")
        return Response(status=403)


@pytest.fixture
def fhir():
    with FhirServer() as server:
        yield server
        server.may_respond.set()


@pytest.fixture
def ehr(tmp_path, fhir):
    return MockCdsClient(tmp_path, fhir_server=fhir.url_for("/fhir"))


def build_access_fields(ehr):
    token = {"access_token": "abc", "token_type": "Bearer", "expires_in": 300, "scope": "OBSERVATION.READ"}
    return {"fhirServer": ehr.fhir_server, "fhirAuthorization": token}


@pytest.mark.parametrize("key", [query.key for query in QUERIES if not query.is_best_effort])
def test_missing_prefetch_key_without_server_returns_412(sandbox, key):
    assert f"missing: {key} " in get_diagnostics(
        sandbox.post(DKA_PATH, json=build_hook_call(CHART, without=[key])), 412
    )


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("conditions", TIMEOUT_OUTCOME),
        ("conditions", "none"),
        (
            "encounters",
            fhir_builders.build_bundle([], "searchset") | {"link": [{"relation": "next", "url": "Encounter?page=2"}]},
        ),
        ("patient", None),
        ("patient", fhir_builders.build_patient("another")),
    ],
)
def test_invalid_or_partial_prefetch_returns_412(sandbox, key, value):
    body = build_hook_call(CHART)
    body["prefetch"][key] = value
    assert key in get_diagnostics(sandbox.post(DKA_PATH, json=body), 412)


def test_null_prefetch_equals_empty_bundle(sandbox):
    body = build_hook_call(CHART)
    (empty,) = sandbox.post(DKA_PATH, json=body).json["cards"]
    body["prefetch"] |= {"coverage": None, "devices": None, "vitals": None}
    assert sandbox.post(DKA_PATH, json=body).json["cards"][0]["detail"] == empty["detail"]


@pytest.mark.parametrize("path", [DKA_PATH, GLYCAEMIC_PATH])
def test_excluded_hba1c_is_listed_on_both_cards(sandbox, path):
    (card,) = sandbox.post(
        path, json=build_hook_call([*CHART, fhir_builders.build_hba1c("newest", format_days_ago(1), 140)])
    ).json["cards"]
    assert f"HbA1c of {format_card_date(1)}" in card["detail"].partition("xcluded:")[2]


@pytest.mark.parametrize("path", [DKA_PATH, GLYCAEMIC_PATH])
def test_server_warning_is_shown_unless_it_means_no_results(sandbox, path):
    def build_warning_bundle(code, text):
        issue = {"severity": "warning", "code": "processing", "details": {"coding": [{"code": code}], "text": text}}
        return fhir_builders.build_bundle([{"resourceType": "OperationOutcome", "issue": [issue]}], "searchset")

    body = build_hook_call(CHART)
    body["prefetch"] |= {
        "devices": build_warning_bundle("4101", "No results"),
        "procedures": build_warning_bundle("1", "Some are hidden"),
    }
    assert "**The FHIR server warned:** Some are hidden" in sandbox.post(path, json=body).json["cards"][0]["detail"]


def test_unresolved_medication_is_excluded_but_failed_read_returns_412(sandbox, start_app, ehr):
    fields = {
        "status": "active",
        "authoredOn": format_days_ago(9),
        "medicationReference": fhir_builders.build_reference("Medication/m"),
    }
    chart = [
        *CHART,
        fhir_builders.build_resource(
            "MedicationRequest", "order", fields, {"subject": fhir_builders.build_reference("Patient/p1")}
        ),
    ]
    assert "excluded: prescriptions" in sandbox.post(DKA_PATH, json=build_hook_call(chart)).json["cards"][0]["detail"]
    assert "Medication" in get_diagnostics(
        ehr.post(start_app(), DKA_PATH, build_hook_call(chart, **build_access_fields(ehr))), 412
    )


def test_card_is_independent_of_prefetch(start_app, ehr, fhir):
    client = start_app(model="starter", ehr=[ehr.build_table(suggestions={"read_requests": False})])
    prefetched = ehr.fetch_card(client, CHART, **build_access_fields(ehr))
    assert not fhir.log
    partly_prefetched = ehr.fetch_card(client, CHART, without=["conditions"], **build_access_fields(ehr))
    assert [request.path for request, _ in fhir.log if "link" not in request.args] == ["/fhir/Condition"]
    fetched = ehr.fetch_card(client, CHART, prefetch={}, **build_access_fields(ehr))
    for field in ("summary", "detail", "extension"):
        assert prefetched[field] == partly_prefetched[field] == fetched[field]
    assert {request.headers["Authorization"] for request, _ in fhir.log if "link" not in request.args} == {"Bearer abc"}


def test_forbidden_search_returns_412(start_app, ehr, fhir):
    fhir.forbidden_keys = {"coverage"}
    response = ehr.post(start_app(), DKA_PATH, build_hook_call(CHART, prefetch={}, **build_access_fields(ehr)))
    assert "coverage (the server answered 403)" in get_diagnostics(response, 412)


def test_only_the_issuers_fhir_server_is_called(start_app, ehr, fhir, tmp_path, sandbox):
    south = MockCdsClient(tmp_path, "south", fhir_server=fhir.url_for("/south"))
    body = build_hook_call(CHART, prefetch={}, **build_access_fields(ehr))
    for response in (
        south.post(start_app(ehr=[ehr.build_table(), south.build_table()]), DKA_PATH, body),
        sandbox.post(DKA_PATH, json=body),
    ):
        assert "fhirServer is not one that the settings allow" in get_diagnostics(response, 412)
    assert not fhir.request_received.is_set()


def test_launcher_options_are_accepted_only_in_sandbox(start_app, ehr, fhir, tmp_path):
    body = build_hook_call(CHART, without=["labs"], fhirServer=fhir.url_for("/sim/WzJd/fhir"))
    assert "not one that the settings allow" in get_diagnostics(ehr.post(start_app(), DKA_PATH, body), 412)
    app = create_app(build_sandbox_settings("http://127.0.0.1:8000", [ehr.fhir_server], tmp_path, model=None))
    with closing(get_components(app)):
        app.test_client().post(DKA_PATH, json=body)
    assert [request.path for request, _ in fhir.log if "link" not in request.args] == ["/sim/WzJd/fhir/Observation"]


def test_fhir_timeout_returns_412(start_app, ehr, fhir):
    fhir.may_respond.clear()
    response = ehr.post(
        start_app(deadline_seconds=0.1), DKA_PATH, build_hook_call(CHART, without=["labs"], **build_access_fields(ehr))
    )
    assert "labs (the server did not answer in time)" in get_diagnostics(response, 412)


def test_calls_waiting_on_a_fhir_server_are_limited(start_app, ehr, fhir, monkeypatch):
    monkeypatch.setattr("cds_service.web.admission_control.MAX_WAITING_PER_SERVER", 1)
    client, partial_call = (
        start_app(ehr=[ehr.build_table(suggestions={"read_requests": False})]),
        build_hook_call(CHART, without=["labs"], **build_access_fields(ehr)),
    )
    fhir.may_respond.clear()
    with ThreadPoolExecutor() as executor:
        waiting = executor.submit(ehr.post, client.application.test_client(), DKA_PATH, partial_call)
        assert fhir.request_received.wait(20)
        assert get_diagnostics(ehr.post(client, DKA_PATH, partial_call), 503)
        assert ehr.fetch_card(client, CHART, **build_access_fields(ehr))
        fhir.may_respond.set()
        assert waiting.result().status_code == 200
    assert ehr.post(client, DKA_PATH, partial_call).status_code == 200


@pytest.mark.parametrize(
    "irregular_entry",
    [
        {"resource": {"resourceType": "Provenance"}},
        {
            "resource": {
                "resourceType": "Device",
                "id": "d",
                "status": 1,
                "patient": fhir_builders.build_reference("Patient/other"),
            }
        },
    ],
    ids=["unread", "invalid"],
)
def test_fast_and_fallback_decoding_give_the_same_card(sandbox, irregular_entry):
    def decode_and_post():
        prefetch = messages.parse_hook_call(json.dumps(body).encode()).prefetch
        (card,) = sandbox.post(DKA_PATH, json=body).json["cards"]
        return set(map(type, prefetch.values())), card["detail"], card["extension"]

    body = build_hook_call(CHART)
    regular = decode_and_post()
    body["prefetch"]["labs"]["entry"].append(irregular_entry)
    assert regular[0] == {Document}
    assert decode_and_post() == ({Raw}, *regular[1:])


def test_invalid_entry_fails_only_its_prefetch_key(sandbox):
    body = build_hook_call(CHART)
    body["prefetch"]["labs"]["entry"].append({"request": 1})
    assert "missing: labs (the response is not FHIR JSON" in get_diagnostics(sandbox.post(DKA_PATH, json=body), 412)
