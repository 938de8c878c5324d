"""The demo EHR as a CDS Hooks client, against a mock service."""

import re

import pytest
from joserfc import jwt
from joserfc.jwk import KeySet

from cds_service.demo.ehr import DEMO_USERS, EhrUser
from tests.cds_service.demo.ehr.conftest import LAUNCH

SERVICE = {
    "id": "risk",
    "hook": "patient-view",
    "title": "Risk",
    "prefetch": {
        "patient": "Patient/{{context.patientId}}",
        "labs": "Observation?patient={{context.patientId}}&category=laboratory",
        "dated": "Observation?patient={{context.patientId}}&date=2026",
    },
}
TASK = {"resourceType": "Task", "status": "draft", "intent": "proposal", "for": {"reference": "Patient/a"}}
CARD = {
    "uuid": "c1",
    "summary": "<b>Summary</b>",
    "detail": "**Bold** <em>tag</em> [link](javascript:void(0)) ![picture](/picture.png)",
    "indicator": "warning",
    "source": {"label": "Stand-in"},
    "suggestions": [{"label": "Call", "uuid": "s1", "actions": [{"type": "create", "resource": TASK}]}],
    "overrideReasons": [{"code": "done", "display": "Already done"}],
}


@pytest.fixture
def service(ehr, httpserver):
    ehr.cds_url = httpserver.url_for("").rstrip("/")
    httpserver.expect_request("/cds-services").respond_with_json({"services": [SERVICE, {"hook": "order-sign"}]})
    httpserver.expect_request("/cds-services/risk").respond_with_json({"cards": [CARD]})
    httpserver.expect_request("/cds-services/risk/feedback").respond_with_json({})
    return httpserver


def open_chart_session(ehr_client):
    return re.search(r'name="chart_session" value="([^"]+)"', ehr_client.get("/ehr/chart/a").text)[1]


def list_feedback(service):
    return [
        item for request, _ in service.log if request.path.endswith("feedback") for item in request.json["feedback"]
    ]


def find_action_url(page, name):
    return re.search(f'action="(/ehr/actions/[^"]+/{name})"', page)[1]


def accept_suggestion(ehr_client):
    form = {"chart_session": open_chart_session(ehr_client), "suggestion": "s1"}
    return ehr_client.post("/ehr/cards/c1/accept", data=form, follow_redirects=True)


def dismiss_card(ehr_client, **form):
    form["chart_session"] = open_chart_session(ehr_client)
    return ehr_client.post("/ehr/cards/c1/override", data=form, follow_redirects=True)


def test_chart_view_sends_signed_call_with_prefetch(ehr_client, ehr, service):
    ehr_client.get("/ehr/chart/a")
    discovery, call = (request for request, _ in service.log)
    keys = KeySet.import_key_set(ehr_client.get(ehr.jwks_url).json)
    prefetch = call.json["prefetch"]

    for request in (discovery, call):
        claims = jwt.decode(request.authorization.token, keys, ["ES384"]).claims
        assert (claims["iss"], claims["aud"]) == (ehr.issuer, request.url)
    assert call.json["context"] == {"userId": "Practitioner/demo", "patientId": "a"}
    assert (prefetch["patient"]["id"], len(prefetch["labs"]["entry"])) == ("a", 5)
    assert prefetch["dated"]["resourceType"] == "OperationOutcome"
    assert ehr.access_tokens.get(call.json["fhirAuthorization"]["access_token"]) is None


def test_card_html_is_escaped(ehr_client, service):
    card = re.search("<article.*</article>", ehr_client.get("/ehr/chart/a").text, re.DOTALL)[0]
    assert "<strong>Bold</strong> &lt;em&gt;tag&lt;/em&gt;" in card
    assert "&lt;b&gt;Summary" in card
    assert not re.search('<img|href="javascript', card)


@pytest.mark.parametrize("path", ["/cds-services", "/cds-services/risk"])
def test_service_failure_is_displayed(ehr_client, service, path):
    service.expect_oneshot_request(path).respond_with_data("Observation search timed out", status=412)
    page, integrator_details = ehr_client.get("/ehr/chart/a").text.split('<details class="wire">')
    assert "the service could not read the whole chart" in page
    assert "HTTP 412" not in page
    assert "HTTP 412\nObservation search timed out" in integrator_details
    assert "No card" not in page


def test_accepted_suggestion_creates_one_resource_and_sends_feedback(ehr_client, ehr, service):
    form = {"chart_session": open_chart_session(ehr_client), "suggestion": "s1"}
    for _ in range(2):
        page = ehr_client.post("/ehr/cards/c1/accept", data=form, follow_redirects=True).text
    [item] = list_feedback(service)

    assert len(ehr.records.search("Task", {"patient": "a"})) == 1
    assert (item["card"], item["outcome"], item["acceptedSuggestions"]) == ("c1", "accepted", [{"id": "s1"}])
    assert "Accepted: Call" in page


def test_reload_after_accept_requests_new_cards(ehr_client, service):
    url = accept_suggestion(ehr_client).request.url
    service.expect_oneshot_request("/cds-services/risk").respond_with_json({"cards": [CARD | {"summary": "Newer"}]})
    assert "Newer" in ehr_client.get(url).text


def test_failed_feedback_keeps_task_and_can_be_resent(ehr_client, ehr, service):
    service.expect_oneshot_request("/cds-services/risk/feedback").respond_with_data("", status=503)
    response = accept_suggestion(ehr_client)
    assert response.status_code == 200
    assert "The request is in the chart, but decision support was not told" in response.text

    page = ehr_client.post(find_action_url(response.text, "feedback"), follow_redirects=True).text
    first, second = list_feedback(service)
    assert "was not told" not in page
    assert first == second
    assert len(ehr.records.search("Task")) == 1


def test_cancelled_request_can_be_accepted_again(ehr_client, ehr, service):
    ehr_client.post(find_action_url(accept_suggestion(ehr_client).text, "undo"))
    accept_suggestion(ehr_client)
    assert [task["status"] for task in ehr.records.search("Task")] == ["cancelled", "draft"]


def test_dismissal_persists_until_undone_and_stays_in_log(ehr_client, service):
    dismiss_card(ehr_client, reason="done", comment="Rang <b>today</b>")
    page = ehr_client.get("/ehr/chart/a").text
    [item] = list_feedback(service)
    assert item["overrideReason"] == {"reason": CARD["overrideReasons"][0], "userComment": "Rang <b>today</b>"}
    assert "<strong>Bold" not in page
    assert "<strong>Bold" in ehr_client.get("/ehr/chart/b").text

    page = ehr_client.post(find_action_url(page, "undo"), follow_redirects=True).text
    for expected in ("<strong>Bold", "Dismissed: Already done", "Rang &lt;b&gt;today", "Demo clinician", "undone"):
        assert expected in page


def test_dismissed_card_returns_when_summary_changes(ehr_client, service):
    dismiss_card(ehr_client, reason="done")
    service.expect_oneshot_request("/cds-services/risk").respond_with_json({"cards": [CARD | {"summary": "Newer"}]})
    assert "<strong>Bold" in ehr_client.get("/ehr/chart/a").text


def test_dismissal_requires_reason(ehr_client, service):
    assert "Choose a reason" in dismiss_card(ehr_client, reason="").text
    assert list_feedback(service) == []


def test_actions_belong_to_their_user(ehr_client, ehr, service):
    ehr.users = DEMO_USERS
    form = {"chart_session": open_chart_session(ehr_client), "suggestion": "s1"}
    undo_url = find_action_url(dismiss_card(ehr_client, reason="done").text, "undo")
    switch_form = {"user": DEMO_USERS[1].reference, "return_path": "/ehr/chart/a"}
    page = ehr_client.post("/ehr/user", data=switch_form, follow_redirects=True).text

    assert "<strong>Bold" in page
    assert ehr_client.post(undo_url).status_code == 403
    assert ehr_client.post("/ehr/cards/c1/accept", data=form).status_code == 410
    assert ehr_client.post("/ehr/user", data=switch_form | {"return_path": "//localhost/other"}).location == "/"


def test_launch_requires_registered_app_and_readable_patient(ehr_client, ehr):
    def request_launch(url, patient):
        return ehr_client.get("/ehr/launch", query_string={"url": url, "patient": patient})

    ehr.user = EhrUser(patients={"a", "gone"})
    assert request_launch(LAUNCH, "a").location.startswith(f"{LAUNCH}?iss=")
    assert request_launch(f"{LAUNCH}/other", "a").status_code == 400
    assert [request_launch(LAUNCH, patient).status_code for patient in ("b", "gone")] == [403, 404]


def test_other_host_redirects_to_origin(ehr_client):
    assert ehr_client.get("http://127.0.0.1/ehr/chart/a").location == "http://localhost/ehr/chart/a"


def test_programme_report_is_linked_only_if_available(ehr_client, ehr):
    assert ("/ehr/report" in ehr_client.get("/").text, ehr_client.get("/ehr/report").status_code) == (False, 404)
    ehr.render_report = lambda: "<style>h1 { color: teal }</style><h1>Report</h1>"
    response = ehr_client.get("/ehr/report")
    assert "/ehr/report" in ehr_client.get("/").text
    assert "<h1>Report" in response.text
    assert "style-src 'unsafe-inline'" in response.headers["Content-Security-Policy"]
