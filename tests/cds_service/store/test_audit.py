from datetime import UTC, date, datetime, timedelta, timezone

import pytest
from msgspec import structs

from cds_service.store import Feedback, Override, StoreError
from cds_service.store.audit_queries import AuditFilter
from cds_service.store.rates import compute_card_rates
from tests.cds_service.store.samples import (
    DAY,
    EHR,
    HOUR,
    NOW,
    OTHER_EHR,
    SERVICE,
    USER,
    add_feedback,
    add_shown_card,
    build_record,
    list_audit_records,
    run_concurrently,
)


def list_overrides(store, ehr=EHR, service=SERVICE, patient="p1", user=USER, since=NOW - DAY):
    return store.feedback.list_overrides(ehr, service, patient, user, since=since)


def test_assessment_round_trips_between_replicas(store, replica):
    expected = build_record(
        at=NOW.astimezone(timezone(timedelta(hours=-8))), patient="p'; DROP TABLE cards; --", shown=False
    )
    store.audit.add_record(expected)
    (actual,) = list_audit_records(replica)
    assert structs.asdict(actual) == structs.asdict(expected) | {"feedback": []}


def test_assessment_insert_is_atomic(store):
    card = add_shown_card(store)
    with pytest.raises(StoreError):
        add_shown_card(store, card=card, patient="p2")
    assert [actual.patient for actual in list_audit_records(store)] == ["p1"]


def test_override_is_scoped_to_user_patient_and_ehr(store, replica):
    assert add_feedback(store, add_shown_card(store)) == 0
    assert list_overrides(replica) == [Override(NOW + HOUR, "warning", date(2026, 8, 14))]
    for other in ({"ehr": OTHER_EHR}, {"patient": "p2"}, {"user": "Practitioner/2"}, {"service": "glycaemic-control"}):
        assert list_overrides(replica, **other) == []
    assert list_overrides(replica, since=NOW + 2 * HOUR) == []


def test_accepted_feedback_is_not_an_override(store):
    add_feedback(store, add_shown_card(store), outcome="accepted", suggestions=("s1",))
    assert list_overrides(store) == []
    assert list_audit_records(store)[0].feedback[0].suggestions == ("s1",)


def test_feedback_requires_card_shown_to_same_ehr(store):
    assert add_feedback(store, add_shown_card(store), ehr=OTHER_EHR) == 1
    assert add_feedback(store, add_shown_card(store, shown=False)) == 1
    assert add_feedback(store, add_shown_card(store, service="glycaemic-control")) == 1
    assert add_feedback(store, "never-made") == add_feedback(store, "nul\0") == 1
    assert [actual.feedback for actual in list_audit_records(store)] == [[], [], []]


def test_duplicate_feedback_does_not_extend_override(store, replica):
    card = add_shown_card(store)
    item = Feedback(card=card, outcome="overridden", at=NOW + HOUR, comment="nul \0 and ünï")
    run_concurrently([store, replica], lambda one: one.feedback.add_items(EHR, SERVICE, [item, item], NOW + HOUR))
    add_feedback(store, card, at=item.at.astimezone(timezone(HOUR)), comment=item.comment, now=NOW + 9 * DAY)
    assert list_audit_records(store)[0].feedback == [item]
    assert [override.at for override in list_overrides(store)] == [NOW + HOUR]


def test_feedback_timestamp_is_clamped(store):
    add_feedback(store, add_shown_card(store), at=datetime.max.replace(tzinfo=UTC))
    add_feedback(store, add_shown_card(store), at=datetime.min.replace(tzinfo=timezone(HOUR)))
    assert [override.at for override in list_overrides(store)] == [NOW + HOUR, NOW]


def test_audit_query_paginates_and_filters(store, monkeypatch):
    monkeypatch.setattr("cds_service.store.audit_queries._PAGE_SIZE", 2)
    cards = [add_shown_card(store, at=NOW + day * DAY, patient=f"p{day}") for day in range(5)]
    add_shown_card(store, ehr=OTHER_EHR, patient="p3")
    add_feedback(store, cards[4], now=NOW + 5 * DAY)
    assert [len(actual.feedback) for actual in list_audit_records(store, ehr=EHR)] == [0, 0, 0, 0, 1]
    assert [actual.patient for actual in list_audit_records(store, since=NOW + DAY, before=NOW + 3 * DAY)] == [
        "p1",
        "p2",
    ]
    assert [actual.ehr for actual in list_audit_records(store, ehr=OTHER_EHR, patient_ids=["p3"])] == [OTHER_EHR]
    assert [actual.patient for actual in list_audit_records(store, card=cards[2])] == ["p2"]


def test_rates_count_cards_once_by_ehr_and_silent_mode(store):
    duplicate = add_shown_card(store)
    add_feedback(store, duplicate, reason="disagree")
    add_feedback(store, duplicate, reason="chart-wrong", now=NOW + DAY)
    add_feedback(store, add_shown_card(store), outcome="accepted")
    add_feedback(store, add_shown_card(store, indicator="info", patient="p2"))
    add_shown_card(store, indicator="info", lowered=True)
    store.audit.add_record(build_record(patient="p3", cards=[], status="not_eligible"))
    add_shown_card(store, shown=False)
    add_shown_card(store, ehr=OTHER_EHR)

    silent, live, other = compute_card_rates(store.database, AuditFilter())

    assert (live.calls, live.children, live.cards, live.warnings, live.children_warned) == (5, 3, 4, 2, 1)
    assert (live.lowered, live.accepted, live.overridden, live.warnings_overridden) == (1, 1, 2, 1)
    assert live.override_reasons == {"chart-wrong": 1, "none given": 1}
    assert (silent.shown, silent.warnings, silent.override_reasons) == (False, 1, {})
    assert (other.ehr, other.calls, other.overridden) == (OTHER_EHR, 1, 0)
