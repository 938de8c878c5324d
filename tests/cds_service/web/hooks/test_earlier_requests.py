"""A card never suggests what has already been requested."""

from datetime import date, timedelta

import pytest
from werkzeug import Response

from cds_service.web.components import get_components
from tests import fhir_builders
from tests.cds_service.web.hooks.ehr import (
    DKA_PATH,
    MockCdsClient,
    build_high_risk_chart,
    build_hook_call,
    build_override_feedback,
    format_card_date,
    format_days_ago,
)

OUTREACH, HBA1C = "Ask the diabetes team for outreach", "Order an HbA1c"
UNVERIFIED_HBA1C = "Order an HbA1c, unless one is already ordered"
HBA1C_CODE = {"coding": [{"system": "http://loinc.org", "code": "17856-6"}]}


def build_request(resource_type, code, days_ago=3, patient="p1", **elements):
    return {
        "resourceType": resource_type,
        "id": f"{resource_type}-{days_ago}",
        "status": "requested" if resource_type == "Task" else "active",
        "code": code,
        "for" if resource_type == "Task" else "subject": {"reference": f"Patient/{patient}"},
        "authoredOn": format_days_ago(days_ago),
        "requester": {"reference": "Practitioner/9", "display": "Dr *Okafor*"},
    } | elements


def build_task(days_ago=3, **elements):
    return build_request("Task", {"text": "Diabetes team outreach"}, days_ago, **elements)


def build_searchset(resources):
    return fhir_builders.build_bundle(resources, "searchset") | {"total": len(resources)}


def fetch_card(client, ehr, chart=None, *, tasks=None, orders=None, **fields):
    call = build_hook_call(chart or build_high_risk_chart(), **fields)
    requests = {"tasks": tasks, "orders": orders}
    call["prefetch"] |= {key: build_searchset(value) for key, value in requests.items() if value is not None}
    (card,) = ehr.post(client, DKA_PATH, call).json["cards"]
    return card


def list_labels(card):
    return [suggestion["label"] for suggestion in card.get("suggestions", ())]


def accept_suggestion(client, ehr, card, index):
    accepted = [{"id": card["suggestions"][index]["uuid"]}]
    feedback = build_override_feedback(card, outcome="accepted", acceptedSuggestions=accepted)
    assert ehr.post(client, f"{DKA_PATH}/feedback", feedback).status_code == 200


def test_accepted_suggestion_is_withheld_from_every_user(start_app, ehr):
    client = start_app()
    accept_suggestion(client, ehr, fetch_card(client, ehr), 0)
    own, colleague = (fetch_card(client, ehr, user=f"Practitioner/{number}") for number in (7, 8))
    assert list_labels(own) == list_labels(colleague) == [UNVERIFIED_HBA1C]
    assert f"outreach by you on {format_card_date(0)}" in own["detail"]
    assert f"outreach by Practitioner/7 on {format_card_date(0)}" in colleague["detail"]
    accept_suggestion(client, ehr, colleague, 0)
    assert list_labels(fetch_card(client, ehr)) == []
    assert len(list_labels(fetch_card(client, ehr, build_high_risk_chart("p2")))) == 2


def test_accepted_outreach_reaches_the_worklist_once(start_app, ehr):
    client = start_app()
    card = fetch_card(client, ehr)
    outreach = get_components(client.application).store.outreach
    accept_suggestion(client, ehr, card, 1)
    assert outreach.get_history(ehr.fhir_server, "p1") == []
    for _ in range(2):
        accept_suggestion(client, ehr, card, 0)
    (event,) = outreach.get_history(ehr.fhir_server, "p1")
    assert (event.kind, event.user) == ("request", "Practitioner/7")


@pytest.mark.parametrize(
    ("elapsed_days", "has_new_admission", "is_offered"), [(80, False, False), (100, False, True), (20, True, True)]
)
def test_acceptance_ends_with_time_or_a_new_admission(start_app, ehr, elapsed_days, has_new_admission, is_offered):
    client = start_app()
    accept_suggestion(client, ehr, fetch_card(client, ehr), 0)
    get_components(client.application).clock.today = lambda: date.today() + timedelta(elapsed_days)
    admission = fhir_builders.build_dka_stay("new", format_days_ago(-5), format_days_ago(-7))
    card = fetch_card(client, ehr, [*build_high_risk_chart(), *(admission if has_new_admission else ())])
    assert (OUTREACH in list_labels(card)) == is_offered


def test_request_cancelled_in_the_ehr_is_offered_again(start_app, ehr):
    client = start_app()
    accept_suggestion(client, ehr, fetch_card(client, ehr), 0)
    assert OUTREACH not in list_labels(fetch_card(client, ehr, tasks=[build_task(30, status="cancelled")]))
    assert OUTREACH in list_labels(fetch_card(client, ehr, tasks=[build_task(0, status="cancelled")]))


def test_open_requests_replace_suggestions_and_name_the_requester(start_app, ehr):
    orders = [build_request("ServiceRequest", {"text": "Lipids"}, 1), build_request("ServiceRequest", HBA1C_CODE, 10)]
    card = fetch_card(start_app(), ehr, tasks=[build_task()], orders=orders)
    assert list_labels(card) == []
    assert rf"outreach by Dr \*Okafor\* on {format_card_date(3)}" in card["detail"]
    assert rf"HbA1c by Dr \*Okafor\* on {format_card_date(10)}" in card["detail"]


@pytest.mark.parametrize(
    ("tasks", "orders"),
    [
        ([], []),
        ([build_task(patient="p2")], [build_request("ServiceRequest", HBA1C_CODE, patient="p2")]),
        ([build_task(status="rejected")], [build_request("ServiceRequest", HBA1C_CODE, status="revoked")]),
        ([build_task(400)], [build_request("ServiceRequest", HBA1C_CODE, 210)]),  # before the latest result
        ([build_task() | {"code": "text"}], [build_request("ServiceRequest", HBA1C_CODE, doNotPerform=True)]),
        ([build_request("Task", {"text": "Sign form"})], [build_request("ServiceRequest", {"text": "Hemoglobin"})]),
    ],
    ids=["none", "other patient", "cancelled", "superseded", "unusable", "unrelated"],
)
def test_other_requests_leave_the_suggestions(start_app, ehr, tasks, orders):
    assert list_labels(fetch_card(start_app(), ehr, tasks=tasks, orders=orders)) == [OUTREACH, HBA1C]


@pytest.fixture
def fetch_server_card(start_app, tmp_path, httpserver):
    ehr = MockCdsClient(tmp_path, "south", httpserver.url_for("/fhir"))

    def fetch_server_card(scope=None, **table):
        authorization = {"access_token": "token", "scope": scope}
        client = start_app(ehr=[ehr.build_table(**table)])
        return fetch_card(client, ehr, fhirServer=ehr.fhir_server, fhirAuthorization=authorization)

    return fetch_server_card


def test_requests_and_requester_are_read_from_the_server(fetch_server_card, httpserver):
    task = build_task(requester={"reference": "Practitioner/9"})
    httpserver.expect_request("/fhir/Task").respond_with_json(build_searchset([task, build_task(500)]))
    httpserver.expect_request("/fhir/ServiceRequest").respond_with_json(build_searchset([]))
    practitioner = {"resourceType": "Practitioner", "name": [{"given": ["Ada"], "family": "Okafor"}]}
    httpserver.expect_request("/fhir/Practitioner/9").respond_with_json(practitioner)
    card = fetch_server_card()
    assert list_labels(card) == [HBA1C]
    assert f"outreach by Ada Okafor on {format_card_date(3)}" in card["detail"]


@pytest.mark.parametrize("status", [403, 404, 500])
def test_refused_searches_still_give_a_card(fetch_server_card, httpserver, status):
    for resource_type in ("Task", "ServiceRequest"):
        httpserver.expect_request(f"/fhir/{resource_type}").respond_with_response(Response(status=status))
    assert list_labels(fetch_server_card()) == [OUTREACH, UNVERIFIED_HBA1C]


@pytest.mark.parametrize("keys", [{"scope": "patient/Patient.read"}, {"suggestions": {"read_requests": False}}])
def test_ungranted_or_disabled_searches_are_not_sent(fetch_server_card, httpserver, keys):
    assert list_labels(fetch_server_card(**keys)) == [OUTREACH, UNVERIFIED_HBA1C]
    assert httpserver.log == []
