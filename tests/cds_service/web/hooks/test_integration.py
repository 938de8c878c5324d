"""What an integrator configures or registers: suggestions, keys, code systems, scopes and sandbox settings."""

import json
from datetime import date
from urllib.parse import urlsplit

import pytest
from fhir.resources.R4B.codesystem import CodeSystem
from joserfc import jwt
from joserfc.jwk import ECKey, KeySet, RSAKey

from cds_service.config.settings import Settings, load_sandbox_settings, load_settings
from cds_service.config.site import load_site_config
from cds_service.errors import ServiceError
from cds_service.web.hooks.registration import build_registration
from fhir_mapping.client.authorization import load_signing_key
from tests.cds_service.web.hooks.ehr import MockCdsClient, build_high_risk_chart

CHART = build_high_risk_chart()
EPIC_ORDER = {"system": "urn:com.epic.cdshooks.action.code.system.preference-list-item", "code": "17"}
SERVER = "https://ehr.example.org/fhir"
ADDRESS = "http://127.0.0.1:8000"


def get_suggested_resources(ehr, client):
    return [suggestion["actions"][0]["resource"] for suggestion in ehr.fetch_card(client, CHART).get("suggestions", [])]


def test_suggestions_follow_each_ehr_table(start_app, ehr, tmp_path):
    epic, disabled = MockCdsClient(tmp_path, "epic"), MockCdsClient(tmp_path, "disabled")
    outreach_order = {"resource_type": "ServiceRequest", "codes": [EPIC_ORDER | {"code": "9"}], "owner": "CareTeam/t"}
    client = start_app(
        ehr=[
            ehr.build_table(suggestions={"outreach": {"owner": "PractitionerRole/nurse"}}),
            epic.build_table(suggestions={"outreach": outreach_order, "hba1c": {"codes": [EPIC_ORDER]}}),
            disabled.build_table(suggestions={"outreach": {"enabled": False}, "hba1c": {"enabled": False}}),
        ]
    )
    task, order = get_suggested_resources(ehr, client)
    assert (task["resourceType"], task["owner"]) == ("Task", {"reference": "PractitionerRole/nurse"})
    assert task["code"] == {"text": "Diabetes team outreach"}
    assert order["code"]["coding"][0]["code"] == "4548-4"
    assert "performer" not in order

    referral, order = get_suggested_resources(epic, client)
    assert (referral["resourceType"], referral["subject"]) == ("ServiceRequest", {"reference": "Patient/p1"})
    assert (referral["performer"], referral["authoredOn"]) == ([{"reference": "CareTeam/t"}], date.today().isoformat())
    assert (referral["code"]["coding"], order["code"]["coding"]) == (outreach_order["codes"], [EPIC_ORDER])

    assert not {"suggestions", "selectionBehavior"} & disabled.fetch_card(client, CHART).keys()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('outreach.resource_type = "ServiceRequest"', "needs codes"),
        ('outreach.owner = "the nurses"', "expected TYPE/ID"),
        ('hba1c.codes = "4548-4"', "codes: expected a list"),
        ('hba1c.codes = [{ code = "17" }]', "system is missing"),
        ('hba1c.resource_type = "Task"', "unknown key"),
    ],
)
def test_invalid_suggestion_settings_are_rejected(tmp_path, line, expected):
    path = tmp_path / "settings.toml"
    path.write_text(f'[[ehr]]\nfhir_server = "{SERVER}"\n[ehr.suggestions]\n{line}')
    with pytest.raises(ServiceError, match=expected):
        load_settings(path)


def test_key_set_verifies_client_assertions_and_holds_no_private_member(start_app, tmp_path):
    rsa_path, ec_path = tmp_path / "rsa.pem", tmp_path / "ec.json"
    rsa_path.write_bytes(RSAKey.generate_key(2048).as_pem(private=True))
    ec_path.write_text(json.dumps(ECKey.generate_key("P-384").as_dict(private=True) | {"key_ops": ["sign"]}))
    keys = [(rsa_path, "registered"), (ec_path, None), (ec_path, None)]
    tables = [
        {"fhir_server": f"{SERVER}{index}", "private_key": str(path), "key_id": key_id}
        for index, (path, key_id) in enumerate(keys)
    ]
    key_set = start_app(ehr=tables).get("/.well-known/jwks.json").json
    assert [key.keys() - {"kty", "kid", "use", "alg"} for key in key_set["keys"]] == [{"n", "e"}, {"crv", "x", "y"}]
    for path, key_id in keys:
        assertion = load_signing_key(path, key_id).build_assertion_fields("client", "token-url")["client_assertion"]
        assert jwt.decode(assertion, KeySet.import_key_set(key_set), ["RS384", "ES384"]).claims["iss"] == "client"
    with pytest.raises(ServiceError, match="key_id 'registered'"):
        start_app(ehr=[table | {"key_id": "registered"} for table in tables])


def test_code_systems_are_served_at_the_urls_that_cards_name(start_app, ehr):
    client = start_app()
    card = ehr.fetch_card(client, CHART)
    for coding in (card["source"]["topic"], *card["overrideReasons"]):
        code_system = CodeSystem.model_validate(client.get(urlsplit(coding["system"]).path).json)
        assert code_system.url == coding["system"]
    assert [concept.code for concept in code_system.concept] == [reason["code"] for reason in card["overrideReasons"]]
    assert client.get("/CodeSystem/other").status_code == 404


def test_backend_scopes_leave_out_unavailable_types():
    settings = Settings.model_validate({"ehr": [{"fhir_server": SERVER, "unavailable_types": ["Coverage"]}]})
    (ehr,) = settings.ehr
    scopes = build_registration(settings, load_site_config(settings, ehr=ehr), ehr)["backend_scopes"]["v2"].split()
    assert {"system/Patient.rs", "system/Medication.rs", "system/QuestionnaireResponse.rs"} <= set(scopes)
    assert "system/Coverage.rs" not in scopes


def test_sandbox_settings_file_overrides_only_its_own_keys(tmp_path):
    path, temp_directory = tmp_path / "sandbox.toml", tmp_path / "temp"
    path.write_text(f'deadline_seconds = 30\n[[ehr]]\nfhir_server = "{SERVER}"\noutreach_users = ["Practitioner/7"]')
    settings = load_sandbox_settings(path, ADDRESS, [SERVER, f"{SERVER}2"], temp_directory)
    assert (settings.sandbox, settings.model, settings.deadline_seconds) == (True, "starter", 30)
    assert [(ehr.outreach_users, ehr.write_back) for ehr in settings.ehr] == [(["Practitioner/7"], True), ([], True)]
    assert settings.database_url == f"sqlite:///{temp_directory}/t1d-cds.db"

    path.write_text('database = "sqlite:///kept.db"')
    assert load_sandbox_settings(path, ADDRESS, [], temp_directory).database_url == f"sqlite:///{tmp_path}/kept.db"


def test_sandbox_rejects_production_settings(tmp_path):
    path = tmp_path / "production.toml"
    path.write_text('public_url = "https://cds.example.org"')
    with pytest.raises(ServiceError, match="must be on loopback"):
        load_sandbox_settings(path, ADDRESS, [], tmp_path)
