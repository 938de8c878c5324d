import base64
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
from joserfc.jwk import ECKey, OctKey, RSAKey
from werkzeug import Response

from cds_service.errors import ServiceError
from cds_service.web.hooks import keys
from tests.cds_service.web.hooks.ehr import (
    DKA_PATH,
    GLYCAEMIC_PATH,
    PUBLIC_URL,
    MockCdsClient,
    build_hook_call,
    build_low_risk_chart,
    get_diagnostics,
)

DISCOVERY = "/cds-services"


def get_status(client, headers):
    return client.get(DISCOVERY, headers=headers).status_code


def generate_key(kid):
    return ECKey.generate_key("P-384", {"kid": kid})


def test_every_endpoint_requires_its_own_audience(start_app, ehr):
    client = start_app()
    bodies = {
        DISCOVERY: None,
        DKA_PATH: build_hook_call(build_low_risk_chart()),
        GLYCAEMIC_PATH: build_hook_call(build_low_risk_chart()),
    }
    bodies[f"{DKA_PATH}/feedback"] = {"feedback": []}
    for path, body in bodies.items():
        send = client.post if body else client.get
        assert get_diagnostics(send(path, json=body), 401)
        for audience in bodies:
            assert send(path, json=body, headers=ehr.build_headers(audience)).status_code == (
                200 if audience == path else 401
            )


def test_invalid_token_returns_generic_401_and_logs_the_reason(start_app, ehr, caplog):
    client, now = start_app(), int(time.time())
    _, claims, _ = ehr.build_headers(DISCOVERY)["Authorization"].split(".")
    unsigned = base64.urlsafe_b64encode(b'{"alg":"none","kid":"first"}').decode().rstrip("=")
    public_key_as_secret = OctKey.import_key(json.dumps(ehr.jwks), {"kid": "first"})
    cases = {
        "no bearer token": {"Authorization": "Basic abc"},
        "not a signed JWT": {"Authorization": "Bearer abc"},
        "alg 'none'": {"Authorization": f"Bearer {unsigned}.{claims}."},
        "alg 'HS384'": ehr.build_headers(DISCOVERY, key=public_key_as_secret, header={"alg": "HS384"}),
        "typ 'at+jwt'": ehr.build_headers(DISCOVERY, header={"typ": "at+jwt"}),
        "signature is invalid": ehr.build_headers(DISCOVERY, key=generate_key("first")),
        "no key with the kid": ehr.build_headers(DISCOVERY, key=generate_key("other")),
        "issuer": ehr.build_headers(DISCOVERY, iss="https://south.example.org"),
        "jku": ehr.build_headers(DISCOVERY, header={"jku": "https://south.example.org/jwks.json"}),
        f"{PUBLIC_URL}{DISCOVERY}, received https://other": ehr.build_headers(
            DISCOVERY, aud="https://other.example.org"
        ),
        "expired": ehr.build_headers(DISCOVERY, exp=now - 1),
        "not valid for another": ehr.build_headers(DISCOVERY, nbf=now + 200),
        "check both clocks": ehr.build_headers(DISCOVERY, iat=now + 200),
        "86400 s in the future": ehr.build_headers(DISCOVERY, exp=1e300),
        **{f"`{name}`": ehr.build_headers(DISCOVERY, **{name: None}) for name in ("iss", "aud", "exp", "iat", "jti")},
    }
    for reason, headers in cases.items():
        assert get_diagnostics(client.get(DISCOVERY, headers=headers), 401) == "The caller could not be authenticated"
        assert reason in caplog.records[-1].fields["reason"]


def test_epic_style_token_is_accepted(start_app, ehr):
    ehr.set_key(RSAKey.generate_key(2048, {"kid": "epic"}))
    jku, now = "https://north.example.org/oauth2/keys", int(time.time())
    client = start_app(ehr=[ehr.build_table(jku=jku, audiences=["typed-in-by-staff"])])
    claims = {"sub": "client", "nbf": now - 300, "exp": now + 900, "aud": ["other", "typed-in-by-staff"]}
    assert get_status(client, ehr.build_headers(DISCOVERY, header={"jku": jku}, **claims)) == 200


def test_token_is_single_use_across_replicas(start_app, ehr):
    first, second, headers = start_app(), start_app(), ehr.build_headers(DISCOVERY)
    assert [get_status(client, headers) for client in (first, second, first)] == [200, 401, 401]


def test_invalid_signature_does_not_consume_jti(start_app, ehr):
    client = start_app()
    assert get_status(client, ehr.build_headers(DISCOVERY, key=generate_key("first"), jti="1")) == 401
    assert get_status(client, ehr.build_headers(DISCOVERY, jti="1")) == 200


def test_key_is_valid_only_for_its_issuer(start_app, ehr, tmp_path):
    south = MockCdsClient(tmp_path, "south")
    client = start_app(ehr=[ehr.build_table(), south.build_table()])
    assert get_status(client, south.build_headers(DISCOVERY, iss=ehr.issuer)) == 401
    assert [get_status(client, caller.build_headers(DISCOVERY, jti="same")) for caller in (ehr, south)] == [200, 200]


@pytest.fixture
def served_keys(start_app, ehr, httpserver):
    httpserver.expect_request("/jwks.json").respond_with_handler(lambda request: Response(json.dumps(ehr.jwks)))
    return start_app(ehr=[ehr.build_table(jwks=httpserver.url_for("/jwks.json"))])


@pytest.mark.parametrize("source", ["file", "server"])
def test_keys_rotate_without_a_restart(start_app, served_keys, ehr, source):
    client, old = served_keys if source == "server" else start_app(), ehr.key
    assert get_status(client, ehr.build_headers(DISCOVERY)) == 200
    ehr.set_key(generate_key("second"))
    assert get_status(client, ehr.build_headers(DISCOVERY)) == 200
    assert get_status(client, ehr.build_headers(DISCOVERY, key=old)) == 401


def test_revoked_key_is_rejected_after_refresh(served_keys, ehr, monkeypatch):
    old = ehr.key
    assert get_status(served_keys, ehr.build_headers(DISCOVERY)) == 200
    ehr.set_key(generate_key("second"))
    monkeypatch.setattr(keys, "REFRESH_INTERVAL_SECONDS", 0)
    assert get_status(served_keys, ehr.build_headers(DISCOVERY, key=old)) == 401


def test_keys_are_cached_and_refreshes_are_rate_limited(served_keys, ehr, httpserver):
    assert {get_status(served_keys, ehr.build_headers(DISCOVERY)) for _ in range(5)} == {200}
    assert len(httpserver.log) == 1
    assert {
        get_status(served_keys, ehr.build_headers(DISCOVERY, header={"kid": f"k{index}"})) for index in range(30)
    } == {401}
    assert len(httpserver.log) <= 10


def test_cached_keys_are_used_until_max_age(served_keys, ehr, httpserver, monkeypatch):
    assert get_status(served_keys, ehr.build_headers(DISCOVERY)) == 200
    httpserver.clear_all_handlers()
    monkeypatch.setattr(keys, "REFRESH_INTERVAL_SECONDS", 0)
    assert get_status(served_keys, ehr.build_headers(DISCOVERY)) == 200
    monkeypatch.setattr(keys, "MAX_KEY_AGE_SECONDS", 0)
    assert get_status(served_keys, ehr.build_headers(DISCOVERY)) == 503


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read the keys"),
        ("[]", "not a JWK Set"),
        ('{"keys": [{"kty": "oct", "k": "YQ"}]}', "no RSA or EC"),
    ],
)
def test_invalid_key_file_fails_startup(start_app, ehr, content, message):
    ehr.key_file.unlink()
    if content:
        ehr.key_file.write_text(content)
    with pytest.raises(ServiceError, match=message):
        start_app()


def test_startup_requires_ehr_and_public_url(start_app):
    with pytest.raises(ServiceError, match=r"no \[\[ehr\]\]"):
        start_app(ehr=[])
    with pytest.raises(ServiceError, match="need public_url"):
        start_app(public_url=None)


def test_calls_waiting_on_a_key_server_are_limited(start_app, ehr, tmp_path, httpserver, monkeypatch, caplog):
    monkeypatch.setattr(keys, "MAX_WAITING_CALLS", 2)
    request_received, may_respond = threading.Event(), threading.Event()

    def serve_keys(request):
        request_received.set()
        may_respond.wait(30)
        return Response(json.dumps(ehr.jwks))

    httpserver.expect_request("/jwks.json").respond_with_handler(serve_keys)
    south = MockCdsClient(tmp_path, "south")
    app = start_app(ehr=[ehr.build_table(jwks=httpserver.url_for("/jwks.json")), south.build_table()]).application

    def request_discovery(caller):
        return get_status(app.test_client(), caller.build_headers(DISCOVERY))

    with ThreadPoolExecutor(4) as executor:
        try:
            fetching_call = executor.submit(request_discovery, ehr)
            assert request_received.wait(30)
            queued_calls = [executor.submit(request_discovery, ehr) for _ in range(3)]
            assert next(as_completed(queued_calls, timeout=10)).result() == 503
            assert "too many calls" in caplog.records[-1].fields["reason"]
            assert request_discovery(south) == 200
        finally:
            may_respond.set()
    assert sorted(future.result() for future in (fetching_call, *queued_calls)) == [200, 200, 200, 503]
    assert len(httpserver.log) == 1
