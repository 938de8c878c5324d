"""A chart is complete without its Appointments, and then says that they were not read."""

import json
from threading import Event

import pytest

from fhir_mapping.client.search import Deadline, fetch_complete_chart
from tests import fhir_builders
from tests.cds_service.web.hooks.ehr import build_search_result
from tests.fhir_mapping.client.server import (
    MAPPER,
    QUERIES,
    build_outcome,
    build_patient_resources,
    build_response,
    build_searchset,
)
from tests.models.signal_builders import WEAR, build_appointment, build_cgm_result

NO_SHOWS = build_searchset([build_appointment(10, "noshow")])


def build_old_prefetch():
    return {
        query.key: json.dumps(build_search_result(query, build_patient_resources())).encode()
        for query in QUERIES
        if not query.is_best_effort
    }


def fetch_timeline(client, prefetch=None, **options):
    chart = fetch_complete_chart(
        "p1", QUERIES, MAPPER, deadline=Deadline.after(60), client=client, prefetch=prefetch, **options
    )
    return MAPPER.build_timeline(chart.resources, "p1", chart.searched_types)


@pytest.mark.parametrize("prefetch", [None, build_old_prefetch()], ids=["search", "old prefetch"])
@pytest.mark.parametrize(
    ("body", "status", "expected"),
    [
        (NO_SHOWS, 200, (1, ())),
        (build_searchset([]), 200, (0, ())),
        (build_outcome(code="forbidden"), 403, (0, ("Appointment",))),
        (build_outcome(), 400, (0, ("Appointment",))),
        (build_searchset([build_outcome("warning", "suppressed")]), 200, (0, ("Appointment",))),
    ],
)
def test_appointment_search(server, client, prefetch, body, status, expected):
    server.resources = build_patient_resources()
    server.add_responses("GET /fhir/Appointment", build_response(body, status))
    timeline = fetch_timeline(client, prefetch)
    assert (len(timeline.appointments), timeline.scope.unread_types) == expected
    assert len(timeline.measurements["hba1c"]) == 5


def test_old_prefetch_needs_no_working_server(server, client):
    server.add_responses("GET", build_response(build_outcome(), 401))
    assert fetch_timeline(client, build_old_prefetch()).scope.unread_types == ("Appointment",)
    assert fetch_timeline(None, build_old_prefetch()).scope.unread_types == ("Appointment",)


def test_stalled_appointment_search_is_abandoned(server, client):
    release = Event()
    server.add_responses("GET /fhir/Appointment", lambda _: (release.wait(60), NO_SHOWS)[1])
    timeline = fetch_timeline(client, build_old_prefetch(), best_effort_seconds=0.1)
    release.set()
    assert timeline.scope.unread_types == ("Appointment",)


def test_appointments_of_only_one_linked_patient_are_unread(server, client):
    link = [{"type": "replaces", "other": {"reference": "Patient/old"}}]
    server.resources = [fhir_builders.build_patient(link=link), fhir_builders.build_patient("old")]
    server.add_responses(r"Appointment\?patient=p1", NO_SHOWS)
    server.add_responses(r"Appointment\?patient=old", build_response(build_outcome(), 403))
    timeline = fetch_timeline(client)
    assert (timeline.appointments, timeline.scope.unread_types) == ([], ("Appointment",))


def test_cgm_summary_with_no_category_is_fetched(server, client):
    server.resources = [*build_patient_resources(), build_cgm_result(10, WEAR, 8, category=None)]
    assert [result.value for result in fetch_timeline(client).cgm_results["cgm_time_active"]] == [8]
