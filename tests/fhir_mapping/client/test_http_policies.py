"""Retry policies, error reasons, observers and per-server limits."""

import gzip
import socket
import threading
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from werkzeug import Response

from fhir_mapping.client.http import BATCH_RETRY, Deadline, FetchError, FhirClient
from fhir_mapping.client.operation_outcomes import describe_fetch_error
from fhir_mapping.client.paging import fetch_page
from fhir_mapping.client.search import IncompleteChartError, fetch_complete_chart
from fhir_mapping.parsing.documents import MAX_MESSAGE_VALUES
from tests.fhir_mapping.client.server import MAPPER, QUERIES, build_outcome, build_response


def get_error(client, method="GET", url="Patient/p1", **options):
    with pytest.raises(FetchError) as raised:
        client.request(method, url, Deadline.after(900), **options)
    return raised.value


@pytest.mark.parametrize("status", [429, 502, 503])
def test_batch_retry_outlasts_minutes_of_outage(server, client, delays, status):
    reported_delays = []
    server.add_responses("Patient", build_response(None, status), times=14)
    batch_client = client.with_retry(BATCH_RETRY, lambda error, delay: reported_delays.append(delay))
    assert batch_client.request("GET", "Patient/p1", Deadline.after(900)).status == 200
    assert sum(delays) > 400
    assert reported_delays == delays


def test_batch_retry_fails_soon_on_other_errors(server, client, delays):
    server.add_responses("Patient", build_response(None, 500))
    assert get_error(client.with_retry(BATCH_RETRY)).status == 500
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        unreachable = FhirClient(f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert get_error(unreachable.with_retry(BATCH_RETRY)).kind == "connection"
    assert sum(delays) < 30


def test_long_retry_after_is_named(server, client):
    server.add_responses("Patient", build_response(None, 429, {"Retry-After": "86400"}))
    assert str(get_error(client.with_retry(BATCH_RETRY))) == "the server answered 429 with Retry-After 86,400 s"


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (build_response({"error": "invalid_client", "error_description": "Bad kid"}, 400), "invalid_client: Bad kid"),
        (build_response({"error": "x", "error_uri": "https://e/urn%3Aexpired"}, 400), "x: https://e/urn:expired"),
        (build_response(build_outcome(text="secret-token may not read p1"), 401), "[redacted] may not read [redacted]"),
        (Response("<h1>Session\r\nexpired\x1b</h1>", 401), "Session expired"),
        (Response(f"Token eyJ{'a1' * 20}.b, MRN 12345678", 401), "Token [redacted], MRN [redacted]"),
        (
            build_response(None, 403, {"WWW-Authenticate": 'Bearer realm="a", error="insufficient_scope"'}),
            "insufficient_scope",
        ),
        (build_response(build_outcome(text="Ann Lee is restricted"), 403), ""),
    ],
)
def test_reason_is_kept_without_secrets_or_patient_data(server, client, response, expected):
    server.add_responses("Patient", response)
    error = get_error(client)
    assert str(error) == f"the server answered {response.status_code}" + (expected and f": {expected}")
    assert "secret-token" not in describe_fetch_error(error)


def test_echoed_client_credentials_are_redacted(server):
    server.add_responses("POST", build_response({"error": "bad hunter-two or grant-code"}, 400))
    credentials = b64encode(b"client:hunter-two").decode()
    headers = {"Authorization": f"Basic {credentials}", "Content-Type": "application/x-www-form-urlencoded"}
    error = get_error(FhirClient(server.base), "POST", "token", headers=headers, body=b"code=grant-code")
    assert error.reason == "bad [redacted] or [redacted]"


def test_netrc_is_ignored(server, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login user password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    FhirClient(server.base).request("GET", "Patient/p1", Deadline.after(60))
    assert "Authorization" not in server.requests[0].headers


def test_observer_receives_each_attempt(server):
    events = []
    server.add_responses("Patient", build_response(None, 503), times=1)
    FhirClient(server.base, initial_backoff_seconds=0, observer=events.append).request(
        "GET", "Patient/p1", Deadline.after(60)
    )
    assert [(event.status, event.error) for event in events] == [(503, "status"), (200, None)]
    assert all(event.seconds > 0 for event in events)


def test_byte_counter_counts_and_aborts(client):
    sizes = []
    chart = fetch_complete_chart(
        "p1", QUERIES[:2], MAPPER, deadline=Deadline.after(60), client=client.with_byte_counter(sizes.append)
    )
    assert sum(sizes) >= sum(len(page.json) for page in chart.pages) > 0

    def refuse_bytes(size):
        raise MemoryError

    with pytest.raises(MemoryError):
        fetch_complete_chart(
            "p1", QUERIES, MAPPER, deadline=Deadline.after(60), client=client.with_byte_counter(refuse_bytes)
        )


def test_page_value_count_is_limited(server, client):
    server.add_responses(
        "Condition", Response(b'{"resourceType":"Bundle","entry":[' + b"{}," * MAX_MESSAGE_VALUES + b"{}]}")
    )
    with pytest.raises(FetchError, match="limit of 2,500,000 JSON values"):
        fetch_page(client, "Condition", Deadline.after(60))


def test_hanging_server_holds_bounded_sockets_and_threads(start_socket_server, client):
    arrivals, is_released = threading.Semaphore(0), threading.Event()

    def block_until_released(output):
        arrivals.release()
        is_released.wait(60)
        output.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")

    listener = start_socket_server(block_until_released)
    hanging_client, deadline = FhirClient(listener.base, max_connections=4), Deadline.after(60)
    fetch_chart = partial(fetch_complete_chart, "p1", QUERIES, MAPPER, deadline=deadline)
    with ThreadPoolExecutor(10) as pool:
        calls = [pool.submit(fetch_chart, client=hanging_client) for _ in range(8)]
        calls += [pool.submit(hanging_client.request, "GET", "metadata", deadline) for _ in range(2)]
        assert all(arrivals.acquire(timeout=20) for _ in range(4))
        thread_count = sum("run_queue" in thread.name for thread in threading.enumerate())
        assert fetch_chart(client=client).resources
        socket_count = listener.connections
        is_released.set()
    assert (socket_count, thread_count <= 4) == (4, True)
    assert all(isinstance(call.exception(), IncompleteChartError | FetchError) for call in calls)


def test_truncated_gzip_download_is_retried(server, client):
    compressed, headers = gzip.compress(b"{}\n"), {"Content-Encoding": "gzip"}
    server.add_responses("file", Response(compressed[:-8], headers=headers), Response(compressed, headers=headers))
    assert client.download("file", Deadline.after(60), b"".join, send_token=True) == b"{}\n"
    assert len(server.requests) == 2
