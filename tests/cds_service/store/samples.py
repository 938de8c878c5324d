"""Sample records and helpers for the store tests."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta
from threading import Barrier
from uuid import uuid4

from cds_service.store import AuditRecord, Feedback
from cds_service.store.audit_queries import AuditFilter, iter_audit_records
from cds_service.store.outreach import OutreachEvent
from cds_service.workflows.rank.rows import OutreachRow

NOW = datetime(2027, 1, 2, 9, 30, tzinfo=UTC)
HOUR, DAY = timedelta(hours=1), timedelta(days=1)
EHR, OTHER_EHR = "https://ehr.example.org/fhir", "https://other.example.org/fhir"
SERVICE, USER = "dka-risk", "Practitioner/1"
RESULT = {
    "timeline": {
        "onset": "2021-03-04",
        "onset_confirmed": True,
        "hba1c": [{"date": "2026-11-02", "percent": 10.4, "source": "Observation/a9"}],
        "dka_episodes": [{"date": "2026-08-14", "sources": ["Encounter/e7"]}],
        "set_aside": [{"source": "Observation/a3", "reason": "unit g/dL is not an HbA1c unit"}],
    },
    "dka": {
        "horizon_days": 180,
        "risk": 0.21,
        "baseline_log_odds": -3.3,
        "drivers": [{"label": "Earlier DKA", "value": "1 admission, 141 days ago", "shap": 1.975}],
    },
}


def build_record(*, card=None, indicator="warning", **changes):
    fields = {
        "at": NOW,
        "ehr": EHR,
        "service": SERVICE,
        "patient": "p1",
        "user": USER,
        "status": "assessed",
        "model": "m1",
        "level": "warning",
        "risk": 0.21,
        "last_episode": date(2026, 8, 14),
        "inputs": {"hba1c": 10.4, "insurance": None},
        "result": RESULT,
        "cards": [{"uuid": card or str(uuid4()), "indicator": indicator, "summary": "Risk 21%", "detail": "Zoë"}],
    }
    return AuditRecord(**fields | changes)


def add_shown_card(store, **changes):
    """Record an assessment and return the uuid of its card."""
    record = build_record(**changes)
    store.audit.add_record(record)
    return record.cards[0]["uuid"]


def add_feedback(store, card, *, ehr=EHR, now=NOW + HOUR, **changes):
    item = Feedback(**{"card": card, "outcome": "overridden", "at": now} | changes)
    return store.feedback.add_items(ehr, SERVICE, [item], now)


def build_event(kind="attempt", **changes):
    return OutreachEvent(**{"ehr": EHR, "patient": "p1", "user": USER, "at": NOW, "kind": kind} | changes)


def build_rows(count):
    return [OutreachRow(f"p{index}", "ranked") for index in range(count)]


def list_audit_records(store, **selection):
    return list(iter_audit_records(store.database, AuditFilter(**selection)))


def run_concurrently(stores, operation):
    """Return the results of `operation(store)` from eight threads released by one barrier."""
    start = Barrier(8)

    def run(number):
        start.wait()
        return operation(stores[number % len(stores)])

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(run, range(8)))
