import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs, urlsplit

import pytest
import requests
from joserfc import jws, jwt
from joserfc.jwk import ECKey, OctKey, RSAKey
from werkzeug import Response

from cds_service.demo.ehr import EhrUser
from cds_service.demo.ehr.state import get_id_token_key
from cds_service.web.smart import id_token, scopes
from fhir_mapping.errors import SourceError
from tests.cds_service.web.smart.deployment import get_visible_text


@pytest.fixture
def site(deployment):
    return deployment.start(model=None, sandbox=False)


def get_requested_scopes(deployment):
    return set(deployment.find_requests("GET /ehr/auth/authorize")[-1].args["scope"].split())


def test_ehr_launch_opens_patient_page_without_exposing_tokens(site, browser):
    issued = {}
    site.intercept_tokens(lambda tokens: issued.update(tokens) or tokens)
    page = site.launch(browser)

    assert "Alpha Testchild" in get_visible_text(page)
    assert re.fullmatch(rf"{site.url}/smart/\w{{12}}/children/high", page.url)
    seen = "".join(f"{item.headers}{item.text}" for item in [*page.history, page]).encode()
    stored = b"".join(path.read_bytes() for path in site.directory.iterdir())
    for name in ("access_token", "refresh_token", "id_token"):
        assert issued[name].encode() not in seen + stored
    assert requests.get(page.url).status_code == 401


@pytest.mark.parametrize(("version", "access", "writing"), [("v2", "rs", ["cs"]), ("v1", "read", ["read", "write"])])
def test_scope_syntax_matches_ehr_version(deployment, browser, version, access, writing):
    deployment.ehr.scope_versions = [version]
    assert deployment.start().launch(browser).ok
    expected = {"launch", "openid", "fhirUser", f"patient/Observation.{access}", f"patient/Medication.{access}"}
    assert expected | {f"patient/RiskAssessment.{item}" for item in writing} <= get_requested_scopes(deployment)


def test_standalone_launch_selects_patient(site, browser):
    chooser = browser.get(f"{site.url}/smart/launch")
    assert "launch/patient" in get_requested_scopes(site)
    assert "Bravo Testchild" in get_visible_text(browser.post(chooser.url, {"patient": "low"}))


def test_standalone_launch_prompts_for_ehr(deployment, browser):
    deployment.start(model=None, others=[{"fhir_server": f"{deployment.ehr.origin}/second"}])
    page = browser.get(f"{deployment.url}/smart/launch")
    assert "Choose an EHR" in get_visible_text(page)
    assert page.text.count("/smart/launch?iss=") == 2
    assert not deployment.requests_received


@pytest.mark.parametrize("kind", ["secret", "RSA", "EC"])
def test_confidential_client_authenticates_at_launch_and_refresh(deployment, browser, tmp_path, kind):
    if kind == "secret":
        deployment.register_client(secret="s3c+r/e%t=")
        deployment.start(model=None, ehr={"client_secret": "s3c+r/e%t="})
    else:
        key = RSAKey.generate_key(2048, auto_kid=True) if kind == "RSA" else ECKey.generate_key("P-384", auto_kid=True)
        (tmp_path / "key.pem").write_bytes(key.as_pem(private=True))
        deployment.register_client(public_key=key)
        deployment.start(model=None, ehr={"private_key": "key.pem"})
    page = deployment.launch(browser)
    deployment.ehr.access_tokens.clear()
    assert "Alpha" in get_visible_text(browser.get(page.url))
    assert len(deployment.find_requests("POST /ehr/auth/token")) == 2


def test_unreadable_private_key_fails_startup(deployment, tmp_path):
    (tmp_path / "key.pem").write_text("not a key")
    with pytest.raises(SourceError, match="private key"):
        deployment.start(model=None, ehr={"private_key": "key.pem"})


def test_wrong_client_secret_is_reported(site, browser):
    site.register_client(secret="another")
    page = site.launch(browser)
    assert page.status_code == 400
    assert "invalid_client" in get_visible_text(page)


@pytest.mark.parametrize("path", ["/other/fhir", "/ehr/fhir/../other", "/ehr/fhir?x=", "/ehr/sim/abc/fhir"])
def test_unconfigured_issuer_is_not_contacted(site, browser, path):
    page = browser.get(f"{site.url}/smart/launch", params={"iss": site.ehr.origin + path, "launch": "x"})
    assert page.status_code == 403
    assert not site.requests_received


def test_sandbox_accepts_launcher_options_in_base_url(deployment, browser):
    iss = f"{deployment.ehr.origin}/ehr/sim/WzIsIiJd/fhir"
    configuration = requests.get(f"{deployment.ehr.fhir_url}/.well-known/smart-configuration").text
    deployment.interceptors["GET /ehr/sim/WzIsIiJd/fhir/.well-known/smart-configuration"] = lambda *_: Response(
        configuration
    )
    deployment.start(model=None)
    sent = browser.get(f"{deployment.url}/smart/launch", params={"iss": iss}, allow_redirects=False)
    assert parse_qs(urlsplit(sent.headers["Location"]).query)["aud"] == [iss]


def test_localhost_launch_redirects_to_callback_host(site, browser):
    url = f"{site.url.replace('127.0.0.1', 'localhost')}/smart/launch"
    assert "Alpha" in get_visible_text(browser.get(url, params=site.ehr.create_launch_parameters("high")))


def test_links_and_cookies_include_proxy_prefix(deployment):
    client = deployment.start(model=None, public_url="https://cds.example.org/t1d").app.test_client()
    sent = client.get("/smart/launch", query_string=deployment.ehr.create_launch_parameters("high"))
    assert parse_qs(urlsplit(sent.location).query)["redirect_uri"] == ["https://cds.example.org/t1d/smart/callback"]
    (cookie,) = sent.headers.getlist("Set-Cookie")
    assert {"Path=/t1d/smart/callback", "Secure", "HttpOnly", "SameSite=None", "Partitioned"} <= set(cookie.split("; "))
    assert 'href="/t1d/smart/static/app.css"' in client.get("/smart/callback").text


@pytest.mark.parametrize("query", ["", "?state=unknown&code=x", "?state=%00%ff&code="])
def test_unknown_state_prompts_relaunch(site, browser, query):
    page = browser.get(f"{site.url}/smart/callback{query}")
    assert page.status_code == 400
    assert "Launch again" in get_visible_text(page)


def test_state_is_single_use(site, browser):
    callback = site.get_callback_url(browser)
    cookies = browser.cookies.copy()
    assert browser.get(callback).ok
    assert requests.get(callback, cookies=cookies).status_code == 400
    assert len(site.find_requests("POST /ehr/auth/token")) == 1


def test_state_expires(site, browser):
    callback = site.get_callback_url(browser)
    site.advance_clock(minutes=11)
    assert browser.get(callback).status_code == 400


def test_callback_without_cookie_offers_new_tab_and_skips_exchange(site, browser):
    page = requests.get(site.get_callback_url(browser))
    assert page.status_code == 400
    assert re.search(r'href="/smart/launch\?iss=[^"]+launch=[^"]+" target="_blank"', page.text)
    assert not site.find_requests("POST /ehr/auth/token")


@pytest.mark.parametrize(
    ("added", "shown"),
    [("error=access_denied", "access_denied"), ("error=Ring+555", "no reason given"), ("iss=x", "another auth")],
)
def test_denied_or_wrong_issuer_response_is_not_exchanged(site, browser, added, shown):
    page = browser.get(f"{site.get_callback_url(browser)}&{added}")
    assert shown in get_visible_text(page)
    assert not site.find_requests("POST /ehr/auth/token")


def resign_id_token(tokens, claims=None, key=None, algorithm="RS256"):
    old = jws.extract_compact(tokens["id_token"].encode())
    claims = jwt.decode(tokens["id_token"], get_id_token_key()).claims | (claims or {})
    claims = {name: value for name, value in claims.items() if value is not None}
    return tokens | {"id_token": jwt.encode(old.protected | {"alg": algorithm}, claims, key or get_id_token_key())}


@pytest.mark.parametrize(
    ("change", "status"),
    [
        (resign_id_token, 200),
        (lambda tokens: resign_id_token(tokens, {"fhirUser": "PractitionerRole/7"}), 200),
        (lambda tokens: resign_id_token(tokens, {"iss": "https://other.example.org"}), 400),
        (lambda tokens: resign_id_token(tokens, {"aud": "another-app"}), 400),
        (lambda tokens: resign_id_token(tokens, {"nonce": "old"}), 400),
        (lambda tokens: resign_id_token(tokens, {"nonce": None}), 400),
        (lambda tokens: resign_id_token(tokens, {"exp": int(time.time()) - 600}), 400),
        (lambda tokens: resign_id_token(tokens, {"fhirUser": None}), 400),
        (lambda tokens: resign_id_token(tokens, key=RSAKey.generate_key(2048)), 400),
        (lambda tokens: resign_id_token(tokens, key=OctKey.generate_key(256), algorithm="HS256"), 400),
        (lambda tokens: tokens | {"id_token": "abc"}, 400),
        (lambda tokens: tokens | {"id_token": None}, 400),
        (lambda tokens: tokens | {"patient": None}, 400),
        (lambda tokens: tokens | {"access_token": None}, 400),
        (lambda tokens: tokens | {"expires_in": "3600", "scope": None, "refresh_token": None}, 200),
    ],
)
def test_token_response_is_validated(site, browser, change, status):
    site.intercept_tokens(change)
    assert site.launch(browser).status_code == status
    assert bool(site.find_requests("GET /ehr/fhir/Patient/high")) == (status == 200)


@pytest.mark.parametrize("user", ["Patient/high", "RelatedPerson/mother"])
def test_non_practitioner_is_forbidden(site, browser, user):
    site.ehr.user = EhrUser(user)
    page = site.launch(browser)
    assert page.status_code == 403
    assert "For clinicians only" in get_visible_text(page)
    assert not browser.cookies


@pytest.mark.parametrize(
    "call", ["GET /ehr/fhir/.well-known/smart-configuration", "POST /ehr/auth/token", "GET /ehr/auth/keys"]
)
def test_ehr_failure_during_launch_returns_error_page(site, browser, call):
    site.interceptors[call] = lambda *_: Response("<h1>down</h1>", 503)
    page = site.launch(browser)
    assert page.status_code == 502
    assert "launch failed" in get_visible_text(page)


def test_token_request_does_not_follow_redirect(site, browser):
    site.interceptors["POST /ehr/auth/token"] = lambda *_: Response(status=307, headers={"Location": "/elsewhere"})
    assert "launch failed" in get_visible_text(site.launch(browser))
    assert not site.find_requests("POST /elsewhere")


@pytest.mark.parametrize(
    ("fhir_user", "expected"),
    [
        ("Practitioner/7", "Practitioner/7"),
        ("https://ehr.example.org/fhir/Practitioner/7/_history/2", "Practitioner/7"),
        ("https://other.example.org/Practitioner/7", "https://other.example.org/Practitioner/7"),
        ("https://ehr.example.org/Practitioner/fhir/Patient/7", None),
        ("Person/7", None),
    ],
)
def test_practitioner_reference_parsing(fhir_user, expected):
    assert id_token.get_practitioner_reference(fhir_user, "https://ehr.example.org/fhir") == expected


@pytest.mark.parametrize(
    ("granted", "withheld"),
    [
        ("patient/*.read", []),
        ("patient/Patient.r user/Condition.cruds", []),
        ("patient/Patient.r patient/Condition.r", ["Condition"]),
        ("patient/Patient.r patient/Condition.rs?category=x|problem-list-item", ["Condition"]),
        ("user/Patient.r user/Condition.rs?category=x|problem-list-item user/*.s?category=encounter-diagnosis", []),
        ("Patient.Read Condition.Search", []),
    ],
)
def test_find_ungranted_types(granted, withheld):
    assert scopes.find_ungranted_types(granted, ["Patient", "Condition"]) == withheld


ORACLE_ISSUER = "https://authorization.example.org/tenants/t1/oidc/idsps/t1/"


@pytest.mark.parametrize("discovery_issuer", [None, "https://authorization.example.org/tenants/t1"])
@pytest.mark.parametrize(
    ("configured", "expected_status"),
    [([ORACLE_ISSUER], 200), ([], 400), ([ORACLE_ISSUER.replace("t1", "t2"), ORACLE_ISSUER[:-4]], 400)],
)
def test_id_token_issuer_outside_discovery_must_be_configured(
    deployment, browser, discovery_issuer, configured, expected_status
):
    def replace_issuer(_, respond):
        configuration = respond().json | {"issuer": discovery_issuer}
        return Response(json.dumps({name: value for name, value in configuration.items() if value}))

    deployment.interceptors["GET /ehr/fhir/.well-known/smart-configuration"] = replace_issuer
    deployment.intercept_tokens(lambda tokens: resign_id_token(tokens, {"iss": ORACLE_ISSUER}))
    page = deployment.start(model=None, ehr={"id_token_issuers": configured}).launch(browser)
    assert page.status_code == expected_status
    assert (ORACLE_ISSUER in get_visible_text(page) and "id_token_issuers" in get_visible_text(page)) == (
        expected_status == 400
    )


def test_token_error_keeps_reason_without_credentials(deployment, browser, caplog):
    def reject(request, _):
        description = f"Unknown redirect_uri for code {request.form['code']}"
        return Response(json.dumps({"error": "invalid_grant", "error_description": description}), 400)

    deployment.interceptors["POST /ehr/auth/token"] = reject
    page = deployment.start(model=None).launch(browser)
    (token_request,) = deployment.find_requests("POST /ehr/auth/token")
    for output in (get_visible_text(page), caplog.text):
        assert "Unknown redirect_uri" in output
        assert token_request.form["code"] not in output


def test_redirect_error_description_is_logged_not_shown(site, browser, caplog):
    page = browser.get(f"{site.get_callback_url(browser)}&error=access_denied&error_description=App+not+enabled")
    assert "App not enabled" in caplog.text
    assert "App not enabled" not in page.text


@pytest.mark.parametrize("call", ["GET /ehr/fhir/.well-known/smart-configuration", "POST /ehr/auth/token"])
def test_concurrent_launches_are_bounded(deployment, browser, monkeypatch, call):
    monkeypatch.setattr("cds_service.web.smart.launch.MAX_CONCURRENT_LAUNCHES", 2)
    arrived, released = threading.Semaphore(0), threading.Event()

    def block_until_released(_, respond):
        arrived.release()
        released.wait(30)
        return respond()

    def launch_in_new_browser():
        with requests.Session() as session:
            return deployment.launch(session).status_code

    deployment.start(model=None).interceptors[call] = block_until_released
    with ThreadPoolExecutor(2) as executor:
        futures = [executor.submit(launch_in_new_browser) for _ in range(2)]
        assert all(arrived.acquire(timeout=30) for _ in futures)
        status = launch_in_new_browser()
        released.set()
    assert [status, *(future.result() for future in futures)] == [503, 200, 200]
    assert deployment.launch(browser).ok
