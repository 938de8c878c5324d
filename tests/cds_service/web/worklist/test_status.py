from datetime import date, timedelta

import pytest

from cds_service.web.worklist.search import SearchQuery
from cds_service.workflows.outreach_status import compute_status
from tests.cds_service.store.samples import DAY, NOW, build_event

TODAY = NOW.astimezone().date()


def build_past_event(days_ago, kind="attempt", **fields):
    return build_event(kind, at=NOW - days_ago * DAY, **fields)


REACHED, CLOSED = build_past_event(10, result="reached"), build_past_event(10, "closure")


@pytest.mark.parametrize(
    ("history", "dka_days_ago", "expected_state", "expected_due_days"),
    [
        ([], 5, "due", None),
        ([REACHED], None, "scheduled", 20),
        ([REACHED], 10, "scheduled", 20),
        ([REACHED], 9, "due", -9),
        ([build_past_event(30, result="reached")], None, "due", 0),
        ([build_past_event(1, result="no_answer")], None, "scheduled", 2),
        ([REACHED, build_past_event(0, result="no_answer", attempt_date=TODAY - 15 * DAY)], None, "scheduled", 20),
        ([build_past_event(3, "snooze", next_date=TODAY + DAY)], None, "snoozed", 1),
        ([build_past_event(3, "snooze", next_date=TODAY)], None, "due", 0),
        ([build_past_event(3, "snooze", next_date=TODAY + DAY)], 2, "due", -2),
        ([CLOSED], 11, "closed", None),
        ([CLOSED, build_past_event(1, "assignment", assignee="Practitioner/2")], 5, "due", -5),
        ([CLOSED, build_past_event(1, result="reached")], None, "closed", None),
        ([CLOSED, build_past_event(1, result="reached")], 5, "scheduled", 29),
        ([CLOSED, build_past_event(1, "closure")], 5, "closed", None),
        ([CLOSED, build_past_event(1, "request")], None, "due", -1),
        ([build_past_event(1, "closure", known_dka_date=date.min)], 3, "due", -3),
        ([build_past_event(1, "closure", known_dka_date=TODAY - 3 * DAY)], 3, "closed", None),
    ],
)
def test_state_and_due_date(history, dka_days_ago, expected_state, expected_due_days):
    status = compute_status(history, dka_days_ago and TODAY - timedelta(dka_days_ago))
    assert status.get_state(TODAY) == expected_state
    assert (status.due_date and (status.due_date - TODAY).days) == expected_due_days


def test_request_stays_pending_until_family_answers():
    history = [build_past_event(3, "request"), build_past_event(2, result="left_message")]
    assert compute_status(history, None).request == history[0]
    assert not compute_status([*history, build_past_event(1, result="reached")], None).is_active


@pytest.mark.parametrize(
    ("query", "value", "expected"),
    [
        ("JOSÉ", "Jose Ruiz", True),
        ("obrien", "Mia O’Brien", True),
        ("O´Brien", "Mia O'Brien", True),
        ("smith-jones", "Dev Smith Jones", True),
        ("smithjones", "Dev Smith-Jones", True),
        ("lukasz strauss", "Łukasz Strauß", True),
        ("MRN 12345", "12-345", True),
        ("王", "王小明", True),
        ("Patient/ada-12345", None, True),
        ("ada", "Bo Two", False),
        ("young ben", "Aaron Young", False),
        ("%", "Aaron Young", False),
    ],
)
def test_search_matching(query, value, expected):
    assert SearchQuery(query).matches("ada-12345", value) is expected
