"""A merged child's records are fetched under every linked Patient id."""

from datetime import date

import pytest

from fhir_mapping.client import search
from tests import fhir_builders
from tests.fhir_mapping.client.server import MAPPER, QUERIES, build_outcome, build_response, build_searchset
from tests.fhir_mapping.client.test_search import CHART, build_prefetch, fetch_chart, fetch_error, fetch_timeline

OLD_STAY = fhir_builders.build_dka_stay("old-stay", "2025-02-01", "2025-02-03", patient="old")


def build_patient(patient_id, *links, **fields):
    others = [
        (kind, fhir_builders.build_reference(other) if isinstance(other, str) else other) for kind, other in links
    ]
    return fhir_builders.build_patient(
        patient_id, link=[{"type": kind, "other": other} for kind, other in others] or None, **fields
    )


def assert_merged(result):
    assert (result.demographics.id, len(result.get_snapshot(date(2027, 1, 1)).dka_episodes)) == ("p1", 2)


@pytest.mark.parametrize("requested_id", ["p1", "middle", "old"])
def test_chain_is_followed_in_both_directions(server, client, requested_id):
    server.resources = [
        build_patient("p1", ("replaces", f"{server.base}/Patient/middle")),
        build_patient("middle", ("replaced-by", "Patient/p1"), ("replaces", "Patient/old")),
        build_patient("old", ("replaced-by", "Patient/middle")),
        *CHART[1:],
        *OLD_STAY,
    ]
    assert_merged(fetch_timeline(client, patient=requested_id))
    assert len(server.find_requests("Encounter")) == 3


def test_link_on_retired_patient_only_is_found_by_search(server, client):
    retired = build_patient("old", ("replaced-by", "Patient/p1"))
    server.resources += [retired, *OLD_STAY]
    server.add_responses(r"Patient\?link=", build_searchset([retired, build_patient("unrelated")]))
    assert fetch_chart(client).patient_ids == ("p1", "old")
    assert_merged(fetch_timeline(client))


@pytest.mark.parametrize("status", [400, 403, 500])
def test_link_search_is_optional(server, client, status):
    server.add_responses(r"Patient\?link=", build_response(build_outcome(), status))
    assert fetch_timeline(client) == fhir_builders.build_timeline(CHART)


def test_link_search_outage_leaves_chart_incomplete(server, client):
    server.add_responses(r"Patient\?link=", build_response(None, 503))
    assert list(fetch_error(client).missing) == ["Patient.link"]


def test_prefetched_link_needs_server(server, client):
    values = build_prefetch(patient=build_patient("p1", ("replaces", "Patient/old")))
    server.resources += [build_patient("old"), *OLD_STAY]
    assert_merged(fetch_timeline(client, values))
    assert list(fetch_error(None, values).missing) == ["Patient.link"]
    server.add_responses("Encounter.*old", build_response(None, 403))
    assert list(fetch_error(client, values).missing) == ["linked encounters"]


def test_absent_linked_patient_needs_records_or_410(server, client):
    values = build_prefetch(patient=build_patient("p1", ("replaces", "Patient/old")))
    assert list(fetch_error(client, values).missing) == ["linked patient"]
    server.resources += OLD_STAY
    assert_merged(fetch_timeline(client, values))
    server.resources = CHART
    server.add_responses("Patient/old", build_response(None, 410))
    assert fetch_chart(client, values).patient_ids == ("p1", "old")


def test_retired_id_may_be_answered_with_survivor(server, client):
    survivor = build_patient("p1", ("replaces", "Patient/old"))
    server.resources = [survivor, *CHART[1:], *OLD_STAY]
    server.add_responses("GET /fhir/Patient/old", survivor)
    assert_merged(fetch_timeline(client, patient="old"))


def test_logical_link_is_resolved_by_identifier(server, client):
    identifier = {"system": "urn:mrn", "value": "7"}
    survivor = build_patient("p1", ("replaces", {"identifier": identifier}))
    server.resources = [survivor, *CHART[1:], *OLD_STAY]
    # The server ignores `identifier` and returns every Patient.
    assert list(fetch_error(client).missing) == ["Patient.link"]
    server.resources.append(build_patient("old", identifier=[identifier]))
    assert_merged(fetch_timeline(client))


def test_link_to_another_server_is_never_requested(other_server, client):
    url = f"{other_server.base}/Patient/old"
    assert list(fetch_error(client, build_prefetch(patient=build_patient("p1", ("replaces", url)))).missing) == [
        "Patient.link"
    ]
    assert fetch_chart(client, build_prefetch(patient=build_patient("p1", ("seealso", url)))).patient_ids == ("p1",)
    assert not other_server.requests


def test_linked_patient_count_is_limited(server, client, monkeypatch):
    monkeypatch.setattr(search, "MAX_LINKED_PATIENTS", 1)
    server.resources[0] = build_patient("p1", ("replaces", "Patient/a"), ("replaces", "Patient/b"))
    assert "more than 1 Patients" in str(fetch_error(client))


def test_queries_need_not_include_the_patient(client):
    chart = search.fetch_complete_chart("p1", QUERIES[1:2], MAPPER, deadline=search.Deadline.after(60), client=client)
    assert {resource.resource_type for resource in chart.resources} == {"Observation"}
