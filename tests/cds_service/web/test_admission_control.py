"""Limits on the memory and threads that one EHR's calls may hold."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from werkzeug import Response

from cds_service.web import admission_control
from cds_service.web.admission_control import BYTE_BUDGET, EXEMPT_BYTES, ByteBudget, ServiceBusyError, WaitingCalls
from cds_service.web.components import get_components
from fhir_mapping.client.http import Deadline
from models.inference.pack import load_pack
from tests.cds_service.web.hooks.ehr import (
    DKA_PATH,
    MockCdsClient,
    build_high_risk_chart,
    build_hook_call,
    get_diagnostics,
)

CHART = build_high_risk_chart()
EXPIRED = Deadline.after(0)
PADDING = "a" * 2 * EXEMPT_BYTES


def exhaust_budget(stack, open_reservation):
    for _ in range(2):
        stack.enter_context(open_reservation()).add_bytes(BYTE_BUDGET, EXPIRED)


def exhaust_first_ehr_budget(stack, client):
    components = get_components(client.application)
    exhaust_budget(stack, lambda: components.gateway.open_reservation(components.settings.ehr[0]))


def test_oldest_reservation_grows_past_a_full_budget():
    budget = ByteBudget()
    with budget.open_reservation() as oldest, budget.open_reservation() as newer:
        oldest.add_bytes(BYTE_BUDGET, EXPIRED)
        newer.add_bytes(BYTE_BUDGET, EXPIRED)
        with pytest.raises(ServiceBusyError):
            newer.add_bytes(1, EXPIRED)
        oldest.add_bytes(3 * BYTE_BUDGET, EXPIRED)


def test_waiting_reservations_proceed_when_bytes_are_released():
    budget = ByteBudget()

    def reserve_bytes():
        with budget.open_reservation() as reservation:
            for _ in range(4):
                reservation.add_bytes(BYTE_BUDGET // 2, Deadline.after(60))
            return reservation.size

    with ThreadPoolExecutor(6) as executor:
        with ExitStack() as stack:
            exhaust_budget(stack, budget.open_reservation)
            futures = [executor.submit(reserve_bytes) for _ in range(6)]
        assert [future.result() for future in futures] == [2 * BYTE_BUDGET] * 6


def test_reservation_count_is_limited(monkeypatch):
    monkeypatch.setattr(admission_control, "MAX_RESERVATION_COUNT", 2)
    budget = ByteBudget()
    with ExitStack() as stack, budget.open_reservation() as reservation:
        exhaust_budget(stack, budget.open_reservation)
        with pytest.raises(ServiceBusyError, match="running or queued"):
            reservation.add_bytes(BYTE_BUDGET, EXPIRED)


def test_closed_reservation_takes_no_more_bytes():
    budget = ByteBudget()
    with budget.open_reservation() as reservation:
        pass
    with pytest.raises(ServiceBusyError):
        reservation.add_bytes(BYTE_BUDGET, EXPIRED)
    with ExitStack() as stack:
        exhaust_budget(stack, budget.open_reservation)


@pytest.mark.parametrize("is_chunked", [False, True])
def test_full_budget_rejects_only_large_calls_of_that_ehr(start_app, ehr, tmp_path, monkeypatch, is_chunked):
    monkeypatch.setattr("cds_service.web.hooks.limits.QUEUE_TIMEOUT_SECONDS", 0)
    other_ehr = MockCdsClient(tmp_path, "south")
    client = start_app(ehr=[ehr.build_table(), other_ehr.build_table()])
    environ = {"wsgi.input_terminated": True, "HTTP_TRANSFER_ENCODING": "chunked"} if is_chunked else {}

    def post_large_call(caller):
        stream = io.BytesIO(json.dumps(build_hook_call(CHART, extension=PADDING)).encode())
        response = client.post(
            DKA_PATH, input_stream=stream, environ_overrides=environ, headers=caller.build_headers(DKA_PATH)
        )
        assert stream.read() == b""
        return response

    with ExitStack() as stack:
        exhaust_first_ehr_budget(stack, client)
        assert get_diagnostics(post_large_call(ehr), 503)
        assert ehr.fetch_card(client, CHART)
        assert post_large_call(other_ehr).json["cards"]
    assert post_large_call(ehr).json["cards"]


def test_fetched_pages_count_against_the_budget(start_app, tmp_path, httpserver):
    ehr = MockCdsClient(tmp_path, fhir_server=httpserver.url_for("/fhir"))
    httpserver.expect_request("/fhir/Device").respond_with_json({"resourceType": "Bundle", "id": PADDING})
    httpserver.expect_request("/fhir/Patient").respond_with_json({"resourceType": "Bundle"})
    client = start_app(ehr=[ehr.build_table()], deadline_seconds=1)
    body = build_hook_call(CHART, without=["devices"], fhirServer=ehr.fhir_server)
    with ExitStack() as stack:
        exhaust_first_ehr_budget(stack, client)
        assert get_diagnostics(ehr.post(client, DKA_PATH, body), 503)
    assert ehr.post(start_app(ehr=[ehr.build_table()]), DKA_PATH, body).json["cards"]


def test_hanging_servers_leave_slots_for_another():
    waiting_calls = WaitingCalls()
    with ExitStack() as stack:
        admitted_counts = [
            sum(stack.enter_context(waiting_calls.try_admit(f"server-{index}")) for _ in range(300))
            for index in range(5)
        ]
        assert admitted_counts[0] == admission_control.MAX_WAITING_PER_SERVER
        assert sum(admitted_counts) < admission_control.MAX_WAITING_TOTAL
        assert stack.enter_context(waiting_calls.try_admit("healthy"))


def test_sockets_fit_in_the_open_file_limit(monkeypatch):
    monkeypatch.setattr("resource.getrlimit", lambda resource: (1024, 1024))
    for ehr_count in (1, 4, 30):
        fhir_socket_count = ehr_count * admission_control.get_max_fhir_connections(ehr_count)
        assert (
            admission_control.WORKER_THREAD_COUNT
            < admission_control.get_max_client_connections()
            < 1000 - fhir_socket_count
        )


def test_metrics_report_fhir_requests_waiting_calls_and_the_model(start_app, tmp_path, httpserver):
    ehr = MockCdsClient(tmp_path, fhir_server=httpserver.url_for("/fhir"))
    client = start_app(ehr=[ehr.build_table()], model="starter")
    metrics_during_fetch = []

    def deny_access(request):
        metrics_during_fetch.append(client.application.test_client().get("/metrics").text)
        return Response(status=403)

    httpserver.expect_request("/fhir/Device").respond_with_handler(deny_access)
    httpserver.expect_request("/fhir/Patient").respond_with_json({"resourceType": "Bundle"})
    assert get_diagnostics(
        ehr.post(client, DKA_PATH, build_hook_call(CHART, without=["devices"], fhirServer=ehr.fhir_server)), 412
    )
    label, metrics = f'ehr="{ehr.fhir_server}"', client.get("/metrics").text
    assert f"t1d_cds_waiting_calls{{{label}}} 1.0" in metrics_during_fetch[0]
    assert f"t1d_cds_waiting_calls{{{label}}} 0.0" in metrics
    assert f't1d_cds_fhir_errors_total{{{label},error="403"}} 1.0' in metrics
    assert f"t1d_cds_fhir_request_seconds_count{{{label}}} {len(httpserver.log)}.0" in metrics
    assert f't1d_cds_model_info{{id="{load_pack("starter").id}",trained_on="simulated"}} 1.0' in metrics
