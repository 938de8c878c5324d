import json
import threading
from urllib.parse import quote

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from werkzeug import Response

from fhir_mapping.client import paging
from fhir_mapping.client.search import Deadline, IncompleteChartError, fetch_complete_chart
from fhir_mapping.errors import SourceError
from tests import fhir_builders
from tests.fhir_mapping.client.server import (
    GLARGINE,
    MAPPER,
    QUERIES,
    build_outcome,
    build_patient_resources,
    build_prescription,
    build_response,
    build_searchset,
)

PATIENT, T1D, STAY, DKA, *RESULTS = CHART = build_patient_resources()
ABSENT = object()
LABS = "category=laboratory"


def build_prefetch(**changes):
    is_complete = {"patient": PATIENT, "labs": build_searchset(RESULTS), "conditions": build_searchset([T1D, DKA])}
    values = (
        dict.fromkeys(query.key for query in QUERIES) | is_complete | {"encounters": build_searchset([STAY])} | changes
    )
    return {key: msgspec.Raw(json.dumps(value)) for key, value in values.items() if value is not ABSENT}


def fetch_chart(client=None, prefetch=None, patient="p1"):
    return fetch_complete_chart(patient, QUERIES, MAPPER, deadline=Deadline.after(60), client=client, prefetch=prefetch)


def fetch_timeline(*arguments, patient="p1"):
    return MAPPER.build_timeline(fetch_chart(*arguments, patient=patient).resources, patient)


def fetch_error(*arguments):
    with pytest.raises(IncompleteChartError) as raised:
        fetch_chart(*arguments)
    return raised.value


def test_complete_prefetch_sends_no_request(server, client):
    assert fetch_timeline(client, build_prefetch()) == fhir_builders.build_timeline(CHART)
    assert not server.requests


def test_searches_run_concurrently(server, client):
    request_count = len(QUERIES) + 1  # with the search for Patients that link to this one
    barrier = threading.Barrier(request_count, timeout=30)
    server.add_responses("GET", lambda request: server.respond(request) if barrier.wait() >= 0 else None)
    assert fetch_timeline(client) == fhir_builders.build_timeline(CHART)
    assert [request.headers["Authorization"] for request in server.requests] == ["Bearer secret-token"] * request_count


@pytest.mark.parametrize(
    "empty",
    [
        None,
        {"resourceType": "Bundle", "type": "searchset"},
        build_searchset([], total=0),
        build_searchset(
            [build_outcome("warning", "processing", "Resource request returns no results.")], total=0
        ),  # Epic
    ],
)
def test_empty_prefetch_is_not_refetched(server, client, empty):
    assert fetch_timeline(client, build_prefetch(conditions=empty)) == fhir_builders.build_timeline(
        [PATIENT, STAY, *RESULTS]
    )
    assert not server.requests


UNUSABLE = {
    "absent": ("conditions", ABSENT),
    "an outcome": ("conditions", build_outcome()),
    "a mild outcome": ("conditions", build_outcome("information")),
    "an error entry": ("conditions", build_searchset([T1D, build_outcome()])),
    "a warning of truncation": ("conditions", build_searchset([T1D, build_outcome("warning", "too-costly")])),
    "short of its total": ("conditions", build_searchset([T1D], total=2)),
    "a total made up by a repeat": ("conditions", build_searchset([T1D, T1D], total=2)),
    "only a count": ("conditions", build_searchset([], total=2)),
    "a lone resource": ("conditions", T1D),
    "another type": ("conditions", build_searchset(RESULTS)),
    "a dead next link": ("conditions", build_searchset([T1D], next="expired/7")),
    "not FHIR": ("conditions", {}),
    "text": ("conditions", "ab"),
    "a list": ("conditions", []),
    "no Patient": ("patient", None),
    "another Patient": ("patient", fhir_builders.build_patient("p2")),
    "an empty search for the Patient": ("patient", build_searchset([])),
}


@pytest.mark.parametrize(("key", "value"), UNUSABLE.values(), ids=UNUSABLE)
def test_unusable_prefetch_is_refetched_or_reported(server, client, key, value):
    assert fetch_timeline(client, build_prefetch(**{key: value})) == fhir_builders.build_timeline(CHART)
    assert not server.find_requests("Observation|Encounter")
    assert list(fetch_error(None, build_prefetch(**{key: value})).missing) == [key]


def test_harmless_warning_is_kept():
    chart = fetch_chart(
        None,
        build_prefetch(conditions=build_searchset([T1D, DKA, build_outcome("warning", "suppressed", "No dental")])),
    )
    assert [issue.text for issue in chart.warnings] == ["No dental"]


def test_paged_prefetch_follows_next_link(server, client):
    first = build_searchset(RESULTS[:2], f"{server.base}/Observation?patient=p1&offset=2")
    assert fetch_timeline(client, build_prefetch(labs=first)) == fhir_builders.build_timeline(CHART)
    assert len(server.find_requests("Observation")) == 1
    assert "more pages" in str(fetch_error(None, build_prefetch(labs=first)))


def test_prefetch_with_external_next_link_is_refetched(server, other_server, client):
    first = build_searchset(RESULTS[:2], f"{other_server.base}/Observation?session=7")
    assert fetch_timeline(client, build_prefetch(labs=first)) == fhir_builders.build_timeline(CHART)
    assert server.find_requests(LABS) == server.find_requests("Observation")
    assert not other_server.requests


def test_every_page_is_read(server, client):
    server.page_size = 1
    assert fetch_timeline(client) == fhir_builders.build_timeline(CHART)


def test_pages_may_overlap_or_be_empty(server, client):
    server.add_responses(LABS, build_searchset(RESULTS[:3], "page/2", total=5))
    server.add_responses("page/2", build_searchset([], "page/3"))
    server.add_responses("page/3", build_searchset(RESULTS[1:]))
    assert fetch_timeline(client, build_prefetch(labs=ABSENT)) == fhir_builders.build_timeline(CHART)


@pytest.mark.parametrize("endless", [False, True])
@pytest.mark.parametrize(("total", "is_complete"), [(5, True), (6, False), (None, False)])
def test_looping_pages_count_only_if_the_total_is_reached(server, client, endless, total, is_complete):
    server.add_responses(
        f"{LABS}|again",
        lambda _: build_searchset(RESULTS, f"again/{len(server.find_requests('again')) * endless}", total),
    )
    if is_complete:
        assert fetch_timeline(client, build_prefetch(labs=ABSENT)) == fhir_builders.build_timeline(CHART)
    else:
        assert list(fetch_error(client, build_prefetch(labs=ABSENT)).missing) == ["labs"]
    assert len(server.find_requests(f"{LABS}|again")) <= paging.MAX_IDLE_PAGES + 1


@pytest.mark.parametrize("limit", ["MAX_PAGES", "MAX_SEARCH_BYTES"])
def test_search_over_limit_fails(server, client, monkeypatch, limit):
    monkeypatch.setattr(paging, limit, 3)
    server.page_size = 1
    assert "limit" in str(fetch_error(client, build_prefetch(labs=ABSENT)))


@pytest.mark.parametrize(
    ("link", "expected_request"),
    [
        ("{home}?_getpages=abc", r"/fhir\?_getpages=abc"),
        ("{other}/internal?_getpages=abc", r"/fhir\?_getpages=abc"),
        ("{other}/r4/Observation?session=abc", r"/fhir/Observation\?session=abc"),
    ],
)
def test_internal_next_link_is_rebased(server, other_server, client, link, expected_request):
    server.add_responses(LABS, build_searchset(RESULTS[:2], link.format(home=server.base, other=other_server.origin)))
    server.add_responses(expected_request, build_searchset(RESULTS[2:]))
    assert fetch_timeline(client, build_prefetch(labs=ABSENT)) == fhir_builders.build_timeline(CHART)
    assert not other_server.requests


def test_external_next_link_is_not_followed(server, other_server, client):
    server.add_responses(LABS, build_searchset(RESULTS[:2], f"{other_server.base}/page/2"))
    assert "leads away" in str(fetch_error(client))
    assert not other_server.requests


@pytest.mark.parametrize(
    "failure",
    [
        build_response(build_outcome(), 500),
        build_response(None, 403),
        build_response(None, 404),
        Response("<html>Sign in"),
        build_response(build_outcome()),
    ],
)
def test_failed_later_page_leaves_chart_incomplete(server, client, failure):
    server.page_size = 1
    server.add_responses("Condition.*offset", failure)
    assert list(fetch_error(client).missing) == ["conditions"]


def test_error_lists_failed_queries_without_patient_data(server, client):
    server.add_responses("Condition|Encounter", build_response(build_outcome(text="secret-token may not read p1"), 403))
    server.add_responses("Device", build_response(None, 401))
    error = fetch_error(client)
    assert str(error) == (
        "the chart is incomplete; missing: encounters, conditions (the server answered 403);"
        " devices (the server answered 401)"
    )
    assert error.statuses == {401, 403}


def test_patient_id_is_escaped(server, client):
    patient_id = "e9.x&_id=2#?é" + "a" * 70
    server.resources = build_patient_resources(patient_id)
    assert fetch_timeline(client, patient=patient_id) == fhir_builders.build_timeline(server.resources, patient_id)


def test_patient_id_cannot_traverse_path(server, client):
    with pytest.raises(SourceError):
        fetch_chart(client, patient="..")
    assert not server.requests
    with pytest.raises(IncompleteChartError):
        fetch_chart(client, patient="../Group/1")
    assert not [request for request in server.requests if "Patient/../" in request.environ["RAW_URI"]]


@pytest.mark.parametrize("reference", ["Medication/m1", "{base}/Medication/m1/_history/3"])
def test_medication_is_read_once(server, client, reference):
    first = build_prescription(reference.format(base=server.base))
    server.resources += [first, build_prescription() | {"id": "again"}, GLARGINE]
    assert fetch_timeline(client) == fhir_builders.build_timeline(server.resources)
    assert len(server.find_requests("Medication/")) == 1


def test_included_medication_is_not_refetched(server, client):
    fetch_chart(client, build_prefetch(medications=build_searchset([build_prescription(), GLARGINE], total=1)))
    assert not server.requests


@pytest.mark.parametrize("failure", [build_response(None, 403), build_response(None, 503), PATIENT])
def test_failed_medication_read_leaves_chart_incomplete(server, client, failure):
    server.add_responses("Medication/", failure)
    assert list(fetch_error(client, build_prefetch(medications=build_searchset([build_prescription()]))).missing) == [
        "Medication"
    ]


@pytest.mark.parametrize(("reference", "has_server"), [("", True), ("{other}/", True), ("", False)])
def test_unavailable_medication_excludes_prescription(other_server, client, reference, has_server):
    other_server.resources = [GLARGINE]
    request = build_prescription(reference.format(other=other_server.base) + "Medication/m1")
    timeline = fetch_timeline(client if has_server else None, build_prefetch(medications=build_searchset([request])))
    assert [item.source for item in timeline.excluded_records] == ["MedicationRequest/p1-rx"]
    assert not other_server.requests


def test_epic(server, client):
    """Epic rejects an Observation search with no category or code, and adds a warning to an empty search."""

    def respond_as_epic(request):
        if request.path.endswith("Observation") and not {"category", "code"} & set(request.args):
            return build_response(build_outcome("fatal", "required"), 400)
        if server.respond(request).json.get("entry") == []:
            return build_searchset(
                [build_outcome("warning", "processing", "Resource request returns no results.")], total=0
            )
        return None

    server.add_responses("GET", respond_as_epic)
    assert fetch_timeline(client) == fhir_builders.build_timeline(CHART)


def test_oracle_health(server, client):
    """Oracle Health has no _sort or _include, limits pages to 200 results, and may send short pages."""

    def respond_as_oracle(request):
        unknown = {"_sort", "_include"} & set(request.args) or int(request.args.get("_count", 50)) > 200
        return build_response(build_outcome(code="invalid"), 400) if unknown else None

    context = f"{server.base}/Observation?patient=p1&-pageContext={quote('10=1&2')}&-pageDirection=NEXT"
    server.add_responses(LABS, build_searchset(RESULTS[:1], context))
    server.add_responses(
        "pageContext", lambda request: build_searchset(RESULTS[1:] * (request.args["-pageContext"] == "10=1&2"))
    )
    server.add_responses("GET", respond_as_oracle)
    assert fetch_timeline(client, build_prefetch(labs=ABSENT, encounters=ABSENT)) == fhir_builders.build_timeline(CHART)


WORDS = st.sampled_from(
    ["resourceType", "Bundle", "Condition", "entry", "resource", "link", "next", "url", "total", "id"]
)
JSON = st.recursive(st.none() | st.integers() | WORDS, lambda inner: st.lists(inner) | st.dictionaries(WORDS, inner))


def test_minimal_prefetched_bundle_is_accepted():
    chart = fetch_chart(None, build_prefetch(conditions={"resourceType": "Bundle"}))
    assert len(chart.resources) == len([PATIENT, STAY, *RESULTS])


@given(st.dictionaries(WORDS, JSON, max_size=3))
def test_arbitrary_prefetch_gives_chart_or_incomplete_error(fields):
    try:
        chart = fetch_chart(None, build_prefetch(conditions={"resourceType": "Bundle"} | fields))
    except IncompleteChartError as error:
        assert list(error.missing) == ["conditions"]
    else:
        assert (
            MAPPER.build_timeline(chart.resources, "p1").measurements
            == fhir_builders.build_timeline(CHART).measurements
        )
