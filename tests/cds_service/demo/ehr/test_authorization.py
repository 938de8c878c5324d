"""The authorization server implements SMART App Launch and rejects invalid requests."""

import time
from base64 import urlsafe_b64encode
from dataclasses import replace
from hashlib import sha256
from urllib.parse import parse_qsl, urlsplit
from uuid import uuid4

import pytest
from joserfc import jwt
from joserfc.jwk import ECKey, KeySet

from cds_service.demo.ehr import EhrUser
from tests.cds_service.demo.ehr.conftest import CALLBACK

VERIFIER = "v" * 50
CHALLENGE = urlsafe_b64encode(sha256(VERIFIER.encode()).digest()).decode().rstrip("=")
SCOPE = "launch openid fhirUser online_access patient/Patient.rs"


def build_authorize_query(ehr, **changes):
    query = {
        "response_type": "code",
        "client_id": "t1d-cds",
        "redirect_uri": CALLBACK,
        "scope": SCOPE,
        "state": "s1",
        "nonce": "n1",
        "aud": ehr.fhir_url,
        "launch": ehr.create_launch_parameters("a")["launch"],
        "code_challenge": CHALLENGE,
        "code_challenge_method": "S256",
    }
    return {name: value for name, value in (query | changes).items() if value is not None}


def parse_redirect(response):
    assert response.location.startswith(f"{CALLBACK}?")
    return dict(parse_qsl(urlsplit(response.location).query))


def request_code(ehr_client, ehr, **changes):
    return parse_redirect(ehr_client.get("/ehr/auth/authorize", query_string=build_authorize_query(ehr, **changes)))


def exchange_code(ehr_client, code, auth=None, **changes):
    form = {"grant_type": "authorization_code", "code": code, "redirect_uri": CALLBACK, "code_verifier": VERIFIER}
    form |= {"client_id": "t1d-cds"} | changes
    return ehr_client.post("/ehr/auth/token", data={name: value for name, value in form.items() if value}, auth=auth)


def get_read_status(ehr_client, token, path):
    return ehr_client.get(f"/ehr/fhir/{path}", headers={"Authorization": f"Bearer {token['access_token']}"}).status_code


def test_ehr_launch_grants_identity_and_only_context_patient(ehr_client, ehr):
    redirect_params = request_code(ehr_client, ehr)
    token = exchange_code(ehr_client, redirect_params["code"]).json
    configuration = ehr_client.get("/ehr/fhir/.well-known/smart-configuration").json
    claims = jwt.decode(token["id_token"], KeySet.import_key_set(ehr_client.get(configuration["jwks_uri"]).json)).claims

    assert (redirect_params["state"], token["patient"], token["scope"]) == ("s1", "a", SCOPE)
    assert (claims["iss"], claims["aud"], claims["nonce"]) == (configuration["issuer"], "t1d-cds", "n1")
    assert claims["fhirUser"] == f"{ehr.fhir_url}/Practitioner/demo"
    assert [get_read_status(ehr_client, token, path) for path in ("Patient/a", "Patient/b", "Observation/a0")] == [
        200,
        403,
        403,
    ]


def test_jwks_has_no_private_keys(ehr_client):
    keys = ehr_client.get("/ehr/auth/keys").json["keys"]
    assert [(key["alg"], "d" in key) for key in keys] == [("RS256", False), ("ES384", False)]


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"aud": "http://127.0.0.1/other"}, "invalid_request"),
        ({"aud": None}, "invalid_request"),
        ({"state": None}, "invalid_request"),
        ({"launch": "made-up"}, "invalid_request"),
        ({"code_challenge": None, "code_challenge_method": None}, "invalid_request"),
        ({"code_challenge_method": "plain"}, "invalid_request"),
        ({"code_challenge_method": None}, "invalid_request"),
        ({"launch": None}, "invalid_scope"),
        ({"scope": "patient/Patient.rs"}, "invalid_scope"),
        ({"scope": "launch patient/*.rs"}, "invalid_scope"),
        ({"scope": "launch patient/Patient.sr"}, "invalid_scope"),
        ({"scope": "launch patient/Patient."}, "invalid_scope"),
        ({"scope": "launch patient/Condition.write"}, "invalid_scope"),
        ({"scope": "launch system/Patient.rs"}, "invalid_scope"),
        ({"response_type": "token"}, "unsupported_response_type"),
    ],
)
def test_invalid_authorize_request_returns_error(ehr_client, ehr, change, error):
    redirect_params = request_code(ehr_client, ehr, **change)
    assert redirect_params["error"] == error
    assert "code" not in redirect_params


@pytest.mark.parametrize("change", [{"redirect_uri": f"{CALLBACK}/x"}, {"redirect_uri": None}, {"client_id": "other"}])
def test_unregistered_redirect_uri_gets_no_redirect(ehr_client, ehr, change):
    response = ehr_client.get("/ehr/auth/authorize", query_string=build_authorize_query(ehr, **change))
    assert (response.status_code, response.location) == (400, None)


def test_launch_and_code_are_single_use(ehr_client, ehr):
    launch = ehr.create_launch_parameters("a")["launch"]
    code = request_code(ehr_client, ehr, launch=launch)["code"]
    assert "code" not in request_code(ehr_client, ehr, launch=launch)
    assert [exchange_code(ehr_client, code).status_code for _ in range(2)] == [200, 400]


@pytest.mark.parametrize(
    "change", [{"code_verifier": "w" * 50}, {"code_verifier": None}, {"redirect_uri": None}, {"client_id": "second"}]
)
def test_invalid_token_request_is_rejected(ehr_client, ehr, change):
    ehr.clients = [*ehr.clients, replace(ehr.clients[0], id="second")]
    response = exchange_code(ehr_client, request_code(ehr_client, ehr)["code"], **change)
    assert response.status_code == 400
    assert "access_token" not in response.json


@pytest.mark.parametrize(
    ("versions", "accepted_suffix", "rejected_suffix"), [(["v1"], "read", "rs"), (["v2"], "rs", "read")]
)
def test_only_advertised_scope_versions_are_accepted(ehr_client, ehr, versions, accepted_suffix, rejected_suffix):
    ehr.scope_versions = versions
    assert "code" in request_code(ehr_client, ehr, scope=f"launch patient/Patient.{accepted_suffix}")
    assert request_code(ehr_client, ehr, scope=f"launch patient/Patient.{rejected_suffix}")["error"] == "invalid_scope"


def test_withheld_type_is_not_granted(ehr_client, ehr):
    ehr.clients = [replace(ehr.clients[0], withheld=["Observation"])]
    token = exchange_code(
        ehr_client, request_code(ehr_client, ehr, scope="launch patient/Patient.rs patient/Observation.rs")["code"]
    ).json
    assert token["scope"] == "launch patient/Patient.rs"
    assert get_read_status(ehr_client, token, "Observation/a0") == 403
    assert not {"refresh_token", "id_token"} & token.keys()


def test_standalone_launch_offers_only_readable_patients(ehr_client, ehr):
    ehr.user = EhrUser(patients={"b"})
    query = build_authorize_query(ehr, launch=None, scope="launch/patient patient/Patient.rs")
    page = ehr_client.get("/ehr/auth/authorize", query_string=query).text
    assert ('value="b"' in page, 'value="a"' in page) == (True, False)
    assert ehr_client.post("/ehr/auth/authorize", query_string=query, data={"patient": "a"}).location is None
    redirect_params = parse_redirect(ehr_client.post("/ehr/auth/authorize", query_string=query, data={"patient": "b"}))
    assert exchange_code(ehr_client, redirect_params["code"]).json["patient"] == "b"


def test_refresh_rotates_token_and_cannot_widen_scope(ehr_client, ehr):
    def refresh_access(token, **extra_fields):
        form = {"grant_type": "refresh_token", "refresh_token": token["refresh_token"], "client_id": "t1d-cds"}
        return ehr_client.post("/ehr/auth/token", data=form | extra_fields).json

    ehr.token_seconds = 0
    first = exchange_code(ehr_client, request_code(ehr_client, ehr)["code"]).json
    ehr.token_seconds = 60
    second = refresh_access(first)
    assert (get_read_status(ehr_client, first, "Patient/a"), get_read_status(ehr_client, second, "Patient/a")) == (
        401,
        200,
    )
    assert refresh_access(first)["error"] == "invalid_grant"
    assert refresh_access(second, scope="user/Patient.rs")["error"] == "invalid_scope"


@pytest.mark.parametrize(("auth", "status"), [(("t1d-cds", "right"), 200), (("t1d-cds", "wrong"), 401), (None, 401)])
def test_confidential_client_requires_secret(ehr_client, ehr, auth, status):
    ehr.clients = [replace(ehr.clients[0], secret="right")]
    assert exchange_code(ehr_client, request_code(ehr_client, ehr)["code"], auth=auth).status_code == status


def test_client_assertion_is_validated(ehr_client, ehr):
    key = ECKey.generate_key("P-384")
    ehr.clients = [replace(ehr.clients[0], public_key=ECKey.import_key(key.as_dict(private=False)))]

    def is_accepted(signer=key, **changes):
        claims = {"iss": "t1d-cds", "sub": "t1d-cds", "aud": ehr.token_url, "exp": int(time.time()) + 240}
        assertion = jwt.encode({"alg": "ES384"}, claims | {"jti": str(uuid4())} | changes, signer, ["ES384"])
        assertion_type = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"
        code = request_code(ehr_client, ehr)["code"]
        return (
            "access_token"
            in exchange_code(ehr_client, code, client_assertion=assertion, client_assertion_type=assertion_type).json
        )

    assert is_accepted(jti="once")
    assert not is_accepted(jti="once")
    assert not is_accepted(aud=ehr.fhir_url)
    assert not is_accepted(exp=int(time.time()) + 3600)
    assert not is_accepted(ECKey.generate_key("P-384"))
