import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from werkzeug import Response

from cds_service.demo.ehr import EhrUser
from cds_service.web.smart.context import get_site_key
from tests.cds_service.web.smart.deployment import get_field_value, get_visible_text, submit_form


@pytest.fixture
def site(deployment):
    return deployment.start(model=None, sandbox=False)


def test_concurrent_launches_keep_separate_patients(site, browser):
    first, second = site.get_callback_url(browser, "high"), site.get_callback_url(browser, "low")
    low, high = browser.get(second), browser.get(first)
    for page, own, other in ((high, "Alpha", "Bravo"), (low, "Bravo", "Alpha")):
        again = get_visible_text(browser.get(page.url))
        assert own in again
        assert other not in again


def test_session_is_scoped_to_one_patient(deployment, browser):
    other = {"fhir_server": f"{deployment.ehr.origin}/second"}
    page = deployment.start(model=None, others=[other]).launch(browser)
    cookies = {cookie.name: cookie.value for cookie in browser.cookies}
    assert requests.get(page.url, cookies=cookies).ok
    for url in (
        page.url.replace("/high", "/low"),
        page.url.replace("/children/high", "/clinic"),
        page.url.replace("/children/", "/clinic/children/"),
        page.url.replace(
            get_site_key(deployment.components.settings.ehr[0]), get_site_key(deployment.components.settings.ehr[1])
        ),
    ):
        assert requests.get(url, cookies=cookies).status_code == 401


def test_session_expires(site, browser):
    page = site.launch(browser)
    site.advance_clock(minutes=61)
    ended = browser.get(page.url)
    assert ended.status_code == 401
    assert "Launch again" in get_visible_text(ended)


def test_sign_out_ends_all_tabs(site, browser):
    high, low = site.launch(browser, "high"), site.launch(browser, "low")
    kept = browser.cookies.copy()
    assert "Signed out" in get_visible_text(browser.post(f"{high.url}/leave", {"csrf": get_field_value(high, "csrf")}))
    assert browser.get(low.url).status_code == 401
    assert requests.get(high.url, cookies=kept).status_code == 401


@pytest.mark.parametrize("status", [200, 503])
def test_sign_out_revokes_tokens_if_supported(site, browser, status):
    offer = {"revocation_endpoint": f"{site.ehr.origin}/ehr/auth/revoke"}
    site.interceptors["GET /ehr/fhir/.well-known/smart-configuration"] = lambda _, own: Response(
        json.dumps(own().json | offer)
    )
    site.interceptors["POST /ehr/auth/revoke"] = lambda *_: Response(status=status)
    issued = {}
    site.intercept_tokens(lambda tokens: issued.update(tokens) or tokens)
    page = site.launch(browser)
    assert "Signed out" in get_visible_text(browser.post(f"{page.url}/leave", {"csrf": get_field_value(page, "csrf")}))
    refresh, access = (request.form for request in site.find_requests("POST /ehr/auth/revoke"))
    assert (refresh["token"], access["token"]) == (issued["refresh_token"], issued["access_token"])
    assert (refresh["token_type_hint"], refresh["client_id"]) == ("refresh_token", "t1d-cds")


def test_new_user_launch_ends_previous_user_sessions(site, browser):
    first = site.launch(browser, "high")
    site.ehr.user = EhrUser("Practitioner/next")
    assert site.launch(browser, "low").ok
    assert browser.get(first.url).status_code == 401


def test_concurrent_requests_refresh_token_once(site, browser):
    site.ehr.token_seconds = 300
    page = site.launch(browser)
    site.advance_clock(seconds=290)
    with ThreadPoolExecutor(4) as pool:
        pages = list(pool.map(lambda _: requests.get(page.url, cookies=browser.cookies), range(4)))
    assert [item.status_code for item in pages] == [200] * 4
    assert len(site.find_requests("POST /ehr/auth/token")) == 2


def test_token_without_expiry_is_refreshed_on_401(site, browser):
    site.intercept_tokens(lambda tokens: tokens | {"expires_in": None})
    page = site.launch(browser)
    for _ in range(2):
        site.ehr.access_tokens.clear()
        assert browser.get(page.url).ok
    assert len(site.find_requests("POST /ehr/auth/token")) == 3


def test_refresh_token_is_kept_if_not_rotated(site, browser):
    page = site.launch(browser)
    site.intercept_tokens(lambda tokens: tokens | {"refresh_token": None})
    for _ in range(2):
        site.ehr.access_tokens.clear()
        browser.get(page.url)
    _, first, second = site.find_requests("POST /ehr/auth/token")
    assert first.form["refresh_token"] == second.form["refresh_token"]


def test_revoked_tokens_end_session(site, browser):
    page = site.launch(browser)
    site.ehr.access_tokens.clear()
    site.ehr.refresh_tokens.clear()
    ended = browser.get(page.url)
    assert ended.status_code == 401
    assert "Alpha" not in ended.text


def test_refresh_outage_keeps_session(site, browser):
    page = site.launch(browser)
    site.ehr.access_tokens.clear()
    site.interceptors["POST /ehr/auth/token"] = lambda *_: Response(status=503)
    assert browser.get(page.url).status_code == 502
    site.interceptors.clear()
    assert browser.get(page.url).ok


def test_worklist_session_requires_listed_user_and_chart_access(site, browser):
    site.ehr.user = EhrUser(patients={"low"})
    clinic = site.launch(browser, None, "/smart/launch/clinic").url
    assert "Bravo" in get_visible_text(browser.get(f"{clinic}/children/low"))
    assert browser.get(f"{clinic}/children/high").status_code == 403
    site.ehr.user = EhrUser("Practitioner/unnamed")
    site.launch(browser, None, "/smart/launch/clinic")
    assert browser.get(f"{clinic}/children/low").status_code == 403


@pytest.mark.parametrize("origins", [[], ["https://desk.example.org"]])
def test_csp_restricts_frame_ancestors_and_inline_content(deployment, browser, origins):
    deployment.start(model=None, ehr={"frame_origins": origins}, others=[{"fhir_server": "https://other.example.org"}])
    headers = deployment.launch(browser).headers
    policy = dict(part.split(" ", 1) for part in headers["Content-Security-Policy"].split("; "))
    assert policy["frame-ancestors"].split() == (origins or [deployment.ehr.origin])
    assert (policy["default-src"], policy["style-src"]) == ("'none'", "'self'")
    assert "script-src" not in policy
    assert headers["Cache-Control"] == "no-store"


def test_silent_mode_forbids_pages(deployment, browser):
    page = deployment.start().launch(browser)
    vars(deployment.components.settings)["silent"] = True  # the settings are frozen
    for refused in (browser.get(page.url), deployment.launch(browser)):
        assert refused.status_code == 403
        assert "silent mode" in get_visible_text(refused)


def sign_out(browser, page):
    return browser.post(f"{page.url}/leave", {"csrf": get_field_value(page, "csrf")})


def test_later_launch_does_not_restore_signed_out_session(site, browser):
    high, low = site.launch(browser, "high"), site.launch(browser, "low")
    clinic = site.launch(browser, None, "/smart/launch/clinic")
    old_cookies = browser.cookies.copy()
    with requests.Session() as other_browser:
        other_page = site.launch(other_browser, "low")
        assert sign_out(browser, high).ok
        assert other_browser.get(other_page.url).ok
    assert site.launch(browser, "high").ok
    for url in (low.url, clinic.url):
        assert browser.get(url).status_code == 401
        assert requests.get(url, cookies=old_cookies).status_code == 401
    assert submit_form(browser, low).status_code == 401


def test_sign_out_revokes_tokens_of_all_sessions(site, browser):
    site.interceptors["GET /ehr/fhir/.well-known/smart-configuration"] = lambda _, respond: Response(
        json.dumps(respond().json | {"revocation_endpoint": f"{site.ehr.origin}/ehr/auth/revoke"})
    )
    site.interceptors["POST /ehr/auth/revoke"] = lambda *_: Response()
    issued = []
    site.intercept_tokens(lambda tokens: issued.extend([tokens["access_token"], tokens["refresh_token"]]) or tokens)
    pages = [site.launch(browser, patient) for patient in ("high", "high", "low")]
    assert sign_out(browser, pages[0]).ok
    assert sorted(request.form["token"] for request in site.find_requests("POST /ehr/auth/revoke")) == sorted(issued)


def test_expired_page_signs_out_newer_sessions(site, browser):
    expired = site.launch(browser, "high")
    site.advance_clock(minutes=40)
    active = site.launch(browser, "low")
    site.advance_clock(minutes=30)
    assert browser.get(expired.url).status_code == 401
    assert "Signed out" in get_visible_text(sign_out(browser, expired))
    assert browser.get(active.url).status_code == 401


def test_concurrent_first_launches_are_all_signed_out(site, browser):
    callbacks = [site.get_callback_url(browser, patient) for patient in ("high", "low")]
    responses = [requests.get(url, cookies=browser.cookies, allow_redirects=False) for url in callbacks]
    for response in responses:
        browser.cookies.update(response.cookies)
    high, low = (browser.get(site.url + response.headers["Location"]) for response in responses)
    assert (high.status_code, low.status_code) == (200, 200)
    old_cookies = browser.cookies.copy()
    sign_out(browser, high)
    assert requests.get(low.url, cookies=old_cookies).status_code == 401


def test_two_views_of_one_patient_accept_forms(site, browser):
    first, second, other = (site.launch(browser, patient) for patient in ("high", "high", "low"))
    assert [submit_form(browser, page).status_code for page in (first, second)] == [200, 200]
    assert browser.post(first.url, {"csrf": get_field_value(other, "csrf")}).status_code == 403
    assert browser.post(f"{first.url}/leave", {"csrf": "forged"}).status_code == 403
    assert browser.get(other.url).ok


def test_returning_user_does_not_restore_earlier_sessions(site, browser):
    first_user, first = site.ehr.user, site.launch(browser, "high")
    for site.ehr.user in (EhrUser("Practitioner/next"), first_user):
        assert site.launch(browser, "low").ok
    assert browser.get(first.url).status_code == 401
