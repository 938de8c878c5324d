import gzip
import socket
import threading
import time
from email.utils import formatdate

import pytest
from werkzeug import Response

from fhir_mapping.client import http, rest, server_urls
from fhir_mapping.client.search import Deadline, FetchError, FhirClient, IncompleteChartError, fetch_complete_chart
from fhir_mapping.errors import SourceError
from tests.fhir_mapping.client.server import MAPPER, QUERIES, build_outcome, build_response

OK = b"HTTP/1.1 200 OK\r\n"


def send_get(client, url="Patient/p1", timeout=60):
    return client.request("GET", url, Deadline.after(timeout))


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://EHR.example:443/a/fhir/Patient/1", True),
        ("https://ehr.example/a/fhir?_getpages=1", True),
        ("http://ehr.example/a/fhir/Patient", False),
        ("https://ehr.example:8443/a/fhir/Patient", False),
        ("https://ehr.example/a/fhir2/Patient", False),
        ("https://ehr.example/b/fhir/Patient", False),
        ("https://ehr.example/a/fhir/../../b/fhir", False),
        ("https://ehr.example/a/fhir/%2e%2e/other", False),
        ("https://ehr.example/a/fhir/..;/other", False),
        ("https://ehr.example@other.example/a/fhir", False),
        ("https://other.example\\@ehr.example/a/fhir", False),
        ("https://ehr.example.other.example/a/fhir", False),
        ("https://[broken/a/fhir", False),
    ],
)
def test_is_under_base(url, expected):
    assert server_urls.is_under_base("https://ehr.example/a/fhir", url) == expected


@pytest.mark.parametrize(
    "url", ["http://ehr.example/fhir", "ehr.example", "", "https://me:pw@ehr.example", "https://a/?b"]
)
def test_base_url_requires_https_or_loopback(url):
    with pytest.raises(SourceError, match="address") as raised:
        FhirClient(url)
    assert "pw" not in str(raised.value)


def test_transient_errors_honor_retry_after(server, client, delays):
    in_half_a_minute = formatdate(time.time() + 30, usegmt=True)
    busy = [
        build_response(None, 503, {"Retry-After": "7"}),
        build_response(None, 429, {"Retry-After": in_half_a_minute}),
    ]
    server.add_responses("Patient", *busy, None)
    assert send_get(client).status == 200
    assert delays[0] == 7
    assert 7 < delays[1] <= 30


def test_retry_after_past_deadline_fails_immediately(server, client, delays):
    server.add_responses("Patient", build_response(None, 429, {"Retry-After": "120"}))
    with pytest.raises(FetchError, match="429"):
        send_get(client)
    assert (len(server.requests), delays) == (1, [])


@pytest.mark.parametrize(("status", "attempt_count"), [(500, 3), (401, 1), (403, 1), (404, 1)])
def test_attempt_count_by_status(server, client, status, attempt_count):
    server.add_responses("Patient", build_response(build_outcome(), status, {"Retry-After": "soon"}))
    with pytest.raises(FetchError) as raised:
        send_get(client)
    assert (raised.value.status, len(server.requests)) == (status, attempt_count)


def test_redirect_must_stay_under_base_url(server, other_server, client):
    server.add_responses("moved", build_response(None, 302, {"Location": "/fhir/Patient/p1"}))
    server.add_responses("away", build_response(None, 307, {"Location": f"{other_server.base}/Patient/p1"}))
    server.add_responses("tenant", build_response(None, 307, {"Location": "/other/Patient/p1"}))
    server.add_responses("round", build_response(None, 302, {"Location": "round"}))
    assert send_get(client, "moved").status == 200
    for url, reason in [("away", "leads away"), ("tenant", "leads away"), ("round", "redirects")]:
        with pytest.raises(FetchError, match=reason):
            send_get(client, url)
    assert not other_server.requests
    assert not server.find_requests("/other")


def test_callers_share_no_cookie_or_token(server, client):
    server.add_responses("Patient", build_response({}, 200, {"Set-Cookie": "session=first"}))
    send_get(client)
    send_get(client.with_token(None))
    assert not {"Cookie", "Authorization"} & set(server.requests[1].headers.keys())


def test_token_with_line_break_is_rejected(server, client):
    with pytest.raises(FetchError) as raised:
        send_get(client.with_token("hidden\r\nX-Admin: yes"))
    assert "hidden" not in str(raised.value)
    assert not server.requests


def test_callers_share_connections(start_socket_server):
    listener = start_socket_server(lambda output: output.write(OK + b"Content-Length: 2\r\n\r\n{}"))
    client = FhirClient(listener.base)
    assert [send_get(client.with_token(token)).body for token in "abc"] == [b"{}"] * 3
    assert listener.connections == 1


def test_chunked_gzip_is_decoded(start_socket_server):
    compressed = gzip.compress(b"{}")
    head = OK + b"Content-Encoding: gzip\r\nTransfer-Encoding: chunked\r\n\r\n"
    listener = start_socket_server(
        lambda output: output.write(head + b"%x\r\n%s\r\n0\r\n\r\n" % (len(compressed), compressed))
    )
    assert send_get(FhirClient(listener.base)).body == b"{}"


def test_size_limit_applies_after_decompression(server, client, monkeypatch):
    monkeypatch.setattr(http, "MAX_RESPONSE_BYTES", 2**20)
    server.add_responses("Patient", Response(gzip.compress(b" " * 2**22), headers={"Content-Encoding": "gzip"}))
    with pytest.raises(FetchError, match="limit of 1 MB"):
        send_get(client)


@pytest.mark.parametrize(
    "start", [b"", OK + b"X-Slow: ", OK + b"Content-Length: 999999\r\n\r\n", OK + b"Transfer-Encoding: chunked\r\n\r\n"]
)
def test_slow_response_is_aborted_at_deadline(start_socket_server, start):
    dropped = threading.Event()

    def send_slowly(output):
        try:
            output.write(start)
            for _ in range(3000):
                output.write(b"1")
                time.sleep(0.01)
        except OSError:
            dropped.set()

    with pytest.raises(FetchError, match="in time"):
        send_get(FhirClient(start_socket_server(send_slowly).base), timeout=0.5)
    assert dropped.wait(20)


def test_timeout_leaves_chart_incomplete(start_socket_server):
    client = FhirClient(start_socket_server(lambda output: None).base)
    with pytest.raises(IncompleteChartError, match="in time") as raised:
        fetch_complete_chart("p1", QUERIES, MAPPER, deadline=Deadline.after(0.2), client=client)
    assert set(raised.value.missing) == {query.key for query in QUERIES if not query.is_best_effort}


def test_truncated_response_is_retried(start_socket_server):
    responses = [b"", OK + b"Content-Length: 9\r\n\r\n{}", OK + b"Content-Length: 2\r\n\r\n[]"]
    listener = start_socket_server(lambda output: (output.write(responses.pop(0)), "close")[1])
    assert send_get(FhirClient(listener.base, initial_backoff_seconds=0)).body == b"[]"


def test_connection_error_omits_url():
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        with pytest.raises(FetchError, match=r"^the server could not be reached$"):
            send_get(FhirClient(f"http://127.0.0.1:{closed_socket.getsockname()[1]}", initial_backoff_seconds=0))


def test_read_and_search_return_json(server, client):
    server.page_size = 1
    assert rest.read_resource(client, "Patient", "p1", Deadline.after(60)) == server.resources[0]
    matches = rest.search_resources(client, "Condition", {"patient": "p1"}, Deadline.after(60))
    assert [item["id"] for item in matches] == ["p1-t1d", "p1-stay-dka"]


@pytest.mark.parametrize(("status", "is_new"), [(201, True), (200, False)])
def test_conditional_create_reports_is_new(server, client, status, is_new):
    server.add_responses(
        "POST", build_response(None, 429), build_response(None, status, {"Location": "RiskAssessment/7"})
    )
    created = rest.create_resource(client, "RiskAssessment", b"{}", Deadline.after(60), if_none_exist="identifier=a|b")
    assert created == rest.CreateResult("RiskAssessment/7", is_new)
    assert server.requests[-1].headers["If-None-Exist"] == "identifier=a|b"


@pytest.mark.parametrize("status", [500, 302])
def test_create_with_unknown_outcome_is_not_retried(server, client, status):
    server.add_responses("POST", build_response(None, status, {"Location": "/fhir/RiskAssessment"}))
    with pytest.raises(FetchError, match=str(status)):
        rest.create_resource(client, "RiskAssessment", b"{}", Deadline.after(60))
    assert len(server.requests) == 1
