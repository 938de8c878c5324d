import logging
import sqlite3
from contextlib import closing

from cds_service.web.logs import JsonFormatter
from tests.cds_service.web.hooks.ehr import (
    DKA_PATH,
    build_high_risk_chart,
    build_hook_call,
    build_override_feedback,
    get_diagnostics,
)

CHART = build_high_risk_chart("child-4711")


def test_locked_database_returns_503_until_unlocked(start_app, ehr, tmp_path, read_table, monkeypatch):
    monkeypatch.setattr("cds_service.store.database.LOCK_TIMEOUT_SECONDS", 0.1)
    # On a busy machine, the first purge could hold the write lock for longer than that.
    monkeypatch.setattr("cds_service.web.components.start_retention", lambda database, days: lambda: None)
    client = start_app()
    feedback = build_override_feedback(ehr.fetch_card(client, CHART))
    with closing(sqlite3.connect(tmp_path / "t1d-cds.db")) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        assert get_diagnostics(ehr.post(client, DKA_PATH, build_hook_call(CHART)), 503)
        assert get_diagnostics(client.get("/readyz"), 503)
        assert client.get("/healthz").status_code == 200
    assert ehr.post(client, f"{DKA_PATH}/feedback", feedback).status_code == 200
    assert (len(read_table("assessments")), len(read_table("feedback"))) == (1, 1)


def test_audit_write_failure_returns_503(start_app, ehr, tmp_path):
    client = start_app()
    with closing(sqlite3.connect(tmp_path / "t1d-cds.db")) as connection:
        connection.execute("DROP TABLE cards")
    assert get_diagnostics(ehr.post(client, DKA_PATH, build_hook_call(CHART)), 503)


def test_deleted_database_fails_readiness(start_app, ehr, tmp_path):
    client = start_app()
    feedback = build_override_feedback(ehr.fetch_card(client, CHART))
    assert client.get("/readyz").status_code == 200
    for file in tmp_path.glob("t1d-cds.db*"):
        file.unlink()
    assert get_diagnostics(client.get("/readyz"), 503)
    assert get_diagnostics(ehr.post(client, f"{DKA_PATH}/feedback", feedback), 503)
    assert client.get("/healthz").status_code == 200


def test_logs_and_metrics_hold_no_token_and_no_patient_data(start_app, ehr, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "cds_service")
    client, headers = start_app(model="starter"), ehr.build_headers(DKA_PATH)
    access = {"fhirServer": ehr.fhir_server, "fhirAuthorization": {"access_token": "token-4711"}}
    body = build_hook_call(CHART, user="Practitioner/user-4711", **access)
    responses = [
        client.post(DKA_PATH, json=body, headers=headers),
        client.post(DKA_PATH, json=body, headers=headers),
        ehr.post(client, DKA_PATH, body | {"hook": "child-4711"}),
        ehr.post(client, DKA_PATH, build_hook_call(CHART, without=["labs"])),
        ehr.post(client, "/cds-services/child-4711", body),
        client.get("/child-4711?code=token-4711"),
    ]
    monkeypatch.setattr(
        "cds_service.web.hooks.handlers.assess_patient", lambda timeline, *args, **keys: {}[timeline.demographics.id]
    )
    responses.append(ehr.post(client, DKA_PATH, body))
    assert [response.status_code for response in responses] == [200, 401, 400, 412, 404, 404, 500]
    metrics = client.get("/metrics").text
    logs = "\n".join(map(JsonFormatter().format, caplog.records))
    assert '"error":"KeyError"' in logs
    assert 't1d_cds_cards_total{service="dka-risk",shown="info"} 1.0' in metrics
    for secret in ("-4711", headers["Authorization"][-40:]):
        assert secret not in logs + metrics
