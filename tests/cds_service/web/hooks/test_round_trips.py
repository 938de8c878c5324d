"""The searches that a prefetch lacks are sent together."""

from threading import Barrier

import pytest
from flask import Flask, request

from cds_service.demo.ehr import ResourceStore
from cds_service.demo.loopback_server import serve_app
from tests import fhir_builders
from tests.cds_service.web.hooks.ehr import DKA_PATH, MockCdsClient, build_high_risk_chart, build_hook_call

MEDICATION = {"resourceType": "Medication", "id": "m1", "code": {"text": "insulin"}}
PRESCRIPTION = {
    "resourceType": "MedicationRequest",
    "id": "r1",
    "status": "active",
    "intent": "order",
    "subject": {"reference": "Patient/p1"},
    "medicationReference": {"reference": "Medication/m1"},
}


@pytest.fixture
def call_hook(start_app, tmp_path):
    """The server responds only when `request_count` requests are waiting. Return the cards and the answered paths."""

    def call_hook(chart, request_count):
        barrier, paths, app = Barrier(request_count, timeout=30), [], Flask(__name__)

        @app.get("/fhir/<path:path>")
        def read_resource(path):
            barrier.wait()
            paths.append(path)
            if path == "Medication/m1":
                return MEDICATION
            return fhir_builders.build_bundle([], "searchset")

        with serve_app(lambda origin: app) as origin:
            ehr = MockCdsClient(tmp_path, "south", f"{origin}/fhir")
            call = build_hook_call(chart, without=("appointments", "cgm"), fhirServer=ehr.fhir_server)
            return ehr.post(start_app(ehr=[ehr.build_table()]), DKA_PATH, call).json["cards"], sorted(paths)

    return call_hook


def test_optional_searches_and_medication_reads_overlap(call_hook):
    (card,), paths = call_hook([*build_high_risk_chart(), PRESCRIPTION], request_count=5)
    assert paths == ["Appointment", "Medication/m1", "Observation", "ServiceRequest", "Task"]
    assert card["suggestions"][-1]["label"] == "Order an HbA1c"


def test_second_round_trip_does_not_wait_for_other_searches(start_app, tmp_path):
    """The server answers the laboratory search only after the Medication, Task and ServiceRequest requests."""
    chart, barrier, app = [*build_high_risk_chart(), PRESCRIPTION], Barrier(4, timeout=30), Flask(__name__)
    records = ResourceStore(chart)

    @app.get("/fhir/<path:path>")
    def read_resource(path):
        if path in ("Medication/m1", "Task", "ServiceRequest") or request.args.get("category") == "laboratory":
            barrier.wait()
        if "/" in path:
            return chart[0] if path == "Patient/p1" else MEDICATION
        parameters = {name: value for name, value in request.args.items() if name != "_count"}
        return fhir_builders.build_bundle([] if path == "Patient" else records.search(path, parameters), "searchset")

    with serve_app(lambda origin: app) as origin:
        ehr = MockCdsClient(tmp_path, "south", f"{origin}/fhir")
        call = build_hook_call(chart, fhirServer=ehr.fhir_server) | {"prefetch": {}}
        (card,) = ehr.post(start_app(ehr=[ehr.build_table()]), DKA_PATH, call).json["cards"]
    assert card["suggestions"][-1]["label"] == "Order an HbA1c"


def test_requests_of_an_ineligible_patient_are_not_read(call_hook):
    assert call_hook(build_high_risk_chart()[:1], request_count=2) == ([], ["Appointment", "Observation"])
