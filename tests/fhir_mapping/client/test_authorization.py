import json
import time

import pytest
from joserfc import jwt
from joserfc.jwk import ECKey, RSAKey

from fhir_mapping.client.authorization import discover_smart_configuration, load_signing_key
from fhir_mapping.client.search import Deadline
from fhir_mapping.errors import SourceError
from tests.fhir_mapping.client.server import build_response, group_by_type


@pytest.fixture(scope="module")
def keys():
    return {"RS384": RSAKey.generate_key(2048), "ES384": ECKey.generate_key("P-384")}


@pytest.fixture
def export(run_cli, server, other_server, keys, tmp_path):
    """Run an export against a server whose token endpoint is on another host."""

    def export(algorithm="ES384", capabilities=(), *arguments, **options):
        (tmp_path / "key.pem").write_bytes(keys[algorithm].as_pem(private=True))
        (settings := tmp_path / "site.toml").write_text(
            f'[[ehr]]\nfhir_server = "{server.base}"\nclient_id = "us"\nprivate_key = "key.pem"\nkey_id = "k1"\n'
        )
        server.add_responses(
            "smart-configuration", {"token_endpoint": f"{other_server.origin}/token", "capabilities": capabilities}
        )
        return run_cli(
            "export", "--fhir", server.base, "--out", tmp_path / "out", "--config", settings, *arguments, **options
        )

    server.mock_export(group_by_type(server.resources))
    other_server.add_responses(
        "POST /token", lambda _: {"access_token": f"t{len(other_server.requests)}", "expires_in": 300}
    )
    return export


@pytest.mark.parametrize(
    ("algorithm", "capabilities", "access"), [("RS384", [], "read"), ("ES384", ["permission-v2"], "rs")]
)
def test_token_request_follows_backend_services(server, other_server, keys, export, algorithm, capabilities, access):
    export(algorithm, capabilities)
    (form,) = [request.form for request in other_server.requests]
    assert form["grant_type"] == "client_credentials"
    assert form["client_assertion_type"] == "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"
    assert {f"system/Condition.{access}", f"system/Medication.{access}"} < set(form["scope"].split())
    assertion = jwt.decode(form["client_assertion"], keys[algorithm], [algorithm])
    assert assertion.header == {"alg": algorithm, "kid": "k1", "typ": "JWT"}
    assert [assertion.claims[name] for name in ("iss", "sub", "aud")] == ["us", "us", f"{other_server.origin}/token"]
    assert 0 < assertion.claims["exp"] - time.time() <= 300
    assert {request.headers["Authorization"] for request in server.requests[1:]} == {"Bearer t1"}


def test_assertions_and_expired_tokens_are_not_reused(server, other_server, export):
    other_server.add_responses(
        "/token",
        build_response(None, 503),
        lambda _: {"access_token": f"t{len(other_server.requests)}", "expires_in": "0"},
    )
    export()
    assertions = [request.form["client_assertion"] for request in other_server.requests]
    tokens = [request.headers["Authorization"] for request in server.requests[1:]]
    assert len(set(assertions)) == len(assertions) > len(set(tokens)) == len(tokens)


def test_revoked_token_is_renewed(server, export):
    server.add_responses(
        "/files", lambda request: build_response(None, 401) if request.headers["Authorization"] == "Bearer t1" else None
    )
    export()
    assert server.requests[-1].headers["Authorization"] == "Bearer t2"


def test_token_error_includes_reason(other_server, export):
    other_server.add_responses(
        "/token", build_response({"error": "invalid_client", "error_description": "Unknown kid"}, 400)
    )
    assert "invalid_client: Unknown kid" in export(fails=True)


def test_missing_scopes_fail_before_export(server, other_server, export):
    scope = "system/Patient.read system/Observation.read system/Encounter.rs"
    other_server.add_responses(
        "/token", {"access_token": "t", "scope": scope}, {"access_token": "t", "scope": "system/*.read"}
    )
    assert "not granted access to Condition, Coverage" in export(fails=True)
    assert not server.find_requests("export")
    export()


@pytest.mark.parametrize("reduces_scope", [True, False])
def test_missing_answers_scope_suggests_no_answers(other_server, export, reduces_scope):
    def grant_token(request):
        requested = request.form["scope"].split()
        allowed = [scope for scope in requested if "QuestionnaireResponse" not in scope]
        if reduces_scope or allowed == requested:
            return {"access_token": "t", "scope": " ".join(allowed)}
        return build_response({"error": "invalid_scope"}, 400)

    other_server.add_responses("/token", grant_token)
    assert "add --no-answers" in export(fails=True)
    export("ES384", (), "--no-answers")


def test_endpoints_may_be_relative_but_require_https(server, client):
    server.add_responses(
        "smart-configuration", {"token_endpoint": "/auth/token"}, {"token_endpoint": "http://auth.example/token"}
    )
    assert discover_smart_configuration(client, Deadline.after(60)).token_endpoint == f"{server.origin}/auth/token"
    with pytest.raises(SourceError, match="not an https address"):
        discover_smart_configuration(client, Deadline.after(60))


@pytest.mark.parametrize("algorithm", ["RS384", "ES384"])
def test_private_key_is_selected_from_jwk_set(keys, tmp_path, algorithm):
    jwks = [keys[algorithm].as_dict(private=private, kid="mine") for private in (False, True)]
    (path := tmp_path / "keys.json").write_text(json.dumps({"keys": jwks}), encoding="utf-8-sig")
    assertion = load_signing_key(path).build_assertion_fields("us", "there")["client_assertion"]
    assert jwt.decode(assertion, keys[algorithm], [algorithm]).header["kid"] == "mine"


def test_unusable_key_is_rejected(keys, tmp_path):
    invalid_keys = [
        keys["RS384"].as_pem(private=False),
        keys["ES384"].as_pem(private=True, password="locked"),
        ECKey.generate_key("P-256").as_pem(private=True),
        *(b"", b"\xff\xfe", b"{", b"{}", b'{"keys": 3}', b'{"keys": [3]}', b'{"kty": "oct", "k": "YWJj"}'),
    ]
    for content in invalid_keys:
        (path := tmp_path / "key").write_bytes(content)
        with pytest.raises(SourceError, match=str(path)):
            load_signing_key(path)
