import io
import json
import re
import tracemalloc
from pathlib import Path

import pytest

from cds_service.web.hooks import limits
from tests import fhir_builders
from tests.cds_service.web.hooks.ehr import (
    DKA_PATH,
    GLYCAEMIC_PATH,
    build_high_risk_chart,
    build_hook_call,
    build_low_risk_chart,
    format_days_ago,
    get_diagnostics,
)


def find_empty_values(value):
    if value in (None, "", [], {}):
        return [value]
    elements = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return [empty for element in elements for empty in find_empty_values(element)]


def test_discovery_uses_only_simple_prefetch_templates(sandbox):
    services = sandbox.get("/cds-services").json["services"]
    assert [service["id"] for service in services] == ["dka-risk", "glycaemic-control"]
    assert not find_empty_values(services)
    for service in services:
        assert service["hook"] == "patient-view"
        for template in service["prefetch"].values():
            match = re.fullmatch(
                r"Patient/ID|\w+\?patient=ID(&(category|code|date)=[^&{]+)?",
                template.replace("{{context.patientId}}", "ID"),
            )
            assert match, template
            assert "&" in template or not template.startswith("Observation")


@pytest.mark.parametrize("path", [DKA_PATH, GLYCAEMIC_PATH])
@pytest.mark.parametrize(
    "chart",
    [build_high_risk_chart(), build_low_risk_chart(), build_low_risk_chart()[:2]],
    ids=["risk", "steady", "bare"],
)
def test_cards_conform_to_cds_hooks(sandbox, path, chart):
    (card,) = sandbox.post(path, json=build_hook_call(chart)).json["cards"]
    assert not find_empty_values(card)
    assert len(card["summary"]) < 140
    assert not card["summary"].endswith("…")
    assert card["indicator"] in ("info", "warning")
    assert re.fullmatch(r"[A-Za-z0-9]{1,100}", card["source"]["topic"]["code"])
    assert all(reason["display"] for reason in card["overrideReasons"])
    assert card.get("selectionBehavior") == ("any" if "suggestions" in card else None)
    assert [(link["type"], link["url"]) for link in card["links"]] == [("smart", "http://127.0.0.1:8000/smart/launch")]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hook": "order-sign"}, "hook"),
        ({"hookInstance": None}, "hookInstance"),
        ({"context": {"userId": "Practitioner/7"}}, "patientId"),
        ({"context": {"patientId": "p1"}}, "userId"),
        ({"context": {"patientId": "p1", "userId": "7"}}, "userId must name"),
        ({"context": {"patientId": "..", "userId": "Practitioner/7"}}, "patientId must be"),
        ({"context": {"patientId": "p1\n", "userId": "Practitioner/7"}}, "patientId"),
        ({"prefetch": []}, "prefetch"),
        ({"fhirAuthorization": {"access_token": "abc"}}, "needs fhirServer"),
        ({"fhirServer": "https://a.example.org", "fhirAuthorization": {"access_token": "a\r\nb"}}, "access_token"),
    ],
)
def test_invalid_field_returns_400(sandbox, change, message):
    assert message in get_diagnostics(
        sandbox.post(DKA_PATH, json=build_hook_call(build_low_risk_chart()) | change), 400
    )


@pytest.mark.parametrize("body", [b"", b"[]", b'{"hook": "patient-view"', b'{"hook": "\xff"}', "{}".encode("utf-16")])
def test_malformed_body_returns_400(sandbox, body):
    assert get_diagnostics(sandbox.post(DKA_PATH, data=body), 400)


def test_bom_unknown_fields_and_absolute_user_are_accepted(sandbox):
    body = build_hook_call(
        build_high_risk_chart(), user="https://ehr.example.org/fhir/PractitionerRole/7", extension={"vendor": 60}
    )
    (card,) = sandbox.post(DKA_PATH, data=json.dumps(body).encode("utf-8-sig")).json["cards"]
    assert card["suggestions"][0]["actions"][0]["resource"]["requester"] == {"reference": "PractitionerRole/7"}


def test_documented_call_returns_a_risk(sandbox):
    manual = (Path(__file__).parents[4] / "docs/connect.md").read_text()
    (card,) = sandbox.post(DKA_PATH, data=re.search(r"--data '(.+?)'", manual, re.DOTALL)[1]).json["cards"]
    assert card["summary"].startswith("DKA admission risk")


def test_deep_nesting_returns_400(sandbox):
    body = b'{"prefetch": {"labs": ' + b"[" * 200_000 + b"]" * 200_000 + b"}}"
    assert "nested too deeply" in get_diagnostics(sandbox.post(DKA_PATH, data=body), 400)


def test_oversized_body_returns_413_with_or_without_content_length(sandbox):
    too_long = {"CONTENT_LENGTH": str(limits.MAX_CALL_BYTES + 1)}
    assert "128 MB" in get_diagnostics(sandbox.post(DKA_PATH, data=b"{}", environ_overrides=too_long), 413)
    chunked = {"wsgi.input_terminated": True, "HTTP_TRANSFER_ENCODING": "chunked"}
    body = io.BytesIO(b'{"feedback": []}' + b" " * limits.MAX_FEEDBACK_BYTES * 2)
    assert "1 MB" in get_diagnostics(
        sandbox.post(f"{DKA_PATH}/feedback", input_stream=body, environ_overrides=chunked), 413
    )


@pytest.mark.parametrize(
    ("entry", "count", "limit"),
    [
        ("{}", limits.MAX_MESSAGE_VALUES // 2, "2,500,000 JSON values"),
        ('{"resource":{"resourceType":"Observation"}}', limits.MAX_RESOURCE_COUNT, "100,000 resources"),
    ],
    ids=["values", "resources"],
)
def test_excessive_value_count_returns_413_before_decoding(sandbox, entry, count, limit):
    message = build_hook_call(build_low_risk_chart())
    message["prefetch"]["vitals"]["entry"] = "HERE"
    body = json.dumps(message).replace('"HERE"', f"[{','.join([entry] * count)}]").encode()
    tracemalloc.start()
    try:
        response = sandbox.post(DKA_PATH, data=body)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert limit in get_diagnostics(response, 413)
    assert peak < 4 * len(body)


def test_large_body_with_few_values_is_accepted(sandbox):
    assert sandbox.post(
        DKA_PATH, json=build_hook_call(build_low_risk_chart(), extension="a" * 2 * limits.MAX_MESSAGE_VALUES)
    ).json["cards"]


def test_unknown_path_or_method_returns_operation_outcome(sandbox):
    assert "dka-risk" in get_diagnostics(sandbox.post("/cds-services/other", json={}), 404)
    assert get_diagnostics(response := sandbox.get(DKA_PATH), 405)
    assert "POST" in response.headers["Allow"]


@pytest.mark.parametrize("path", [DKA_PATH, GLYCAEMIC_PATH])
@pytest.mark.parametrize("user", ["Patient/p1", "RelatedPerson/mother"])
def test_non_practitioner_gets_no_card(sandbox, path, user):
    assert sandbox.post(path, json=build_hook_call(build_high_risk_chart(), user=user)).json == {"cards": []}


@pytest.mark.parametrize("path", [DKA_PATH, GLYCAEMIC_PATH])
def test_ineligible_patient_gets_no_card(sandbox, path):
    chart = [
        fhir_builders.build_patient(birth_date=format_days_ago(5000)),
        fhir_builders.build_condition("c", "E11.9", onset=format_days_ago(300)),
    ]
    assert sandbox.post(path, json=build_hook_call(chart)).json == {"cards": []}


def test_unexpected_error_returns_500(sandbox, monkeypatch):
    monkeypatch.setattr("cds_service.web.hooks.handlers.assess_patient", lambda *args, **keys: 1 / 0)
    assert "failed" in get_diagnostics(sandbox.post(DKA_PATH, json=build_hook_call(build_low_risk_chart())), 500)


@pytest.mark.parametrize("path", ["/cds-services", DKA_PATH, f"{DKA_PATH}/feedback"])
@pytest.mark.parametrize("origin", ["https://sandbox.cds-hooks.org", "http://localhost:8080", "http://[::1]:3000"])
def test_sandbox_allows_known_origins(sandbox, path, origin):
    headers = sandbox.options(path, headers={"Origin": origin, "Access-Control-Request-Method": "POST"}).headers
    assert headers["Access-Control-Allow-Origin"] == origin
    assert headers["Access-Control-Allow-Headers"] == "Authorization, Content-Type"


@pytest.mark.parametrize("origin", ["https://example.org", "http://localhost.example.org", "null"])
def test_sandbox_rejects_other_origins(sandbox, origin):
    response = sandbox.post(DKA_PATH, json=build_hook_call(build_low_risk_chart()), headers={"Origin": origin})
    assert get_diagnostics(response, 403)
    assert "Access-Control-Allow-Origin" not in response.headers


def test_production_allows_only_browser_origins(start_app):
    client = start_app(browser_origins=["https://ehr.example.org"])
    named, local = ({"Origin": origin} for origin in ("https://ehr.example.org", "http://localhost:8080"))
    assert client.options(DKA_PATH, headers=named).status_code == 200
    assert client.post(DKA_PATH, headers=named).headers["Access-Control-Allow-Origin"] == "https://ehr.example.org"
    assert "Access-Control-Allow-Origin" not in client.options(DKA_PATH, headers=local).headers
