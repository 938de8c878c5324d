from datetime import date

from cds_service.store.merges import read_survivors
from cds_service.workflows.rank.rows import OutreachRow
from tests.cds_service.store.samples import DAY, EHR, NOW, OTHER_EHR, USER, build_event, run_concurrently


def test_corrections_replace_attempts_and_keep_history(store):
    fields = {"method": "phone", "actions": ("supplies",), "note": "NUL \0", "known_dka_date": date.min}
    store.outreach.add_events([build_event(result="no_answer"), build_event(result="reached")])
    store.outreach.add_events([build_event(result="reached", corrects=1, at=NOW + DAY, **fields)])
    store.outreach.add_events([build_event("retraction", corrects=2, at=NOW + DAY)])
    assert store.outreach.list_attempts(EHR) == [build_event(id=1, result="reached", **fields)]
    assert len(store.outreach.get_history(EHR, "p1")) == 4
    assert store.outreach.list_events(OTHER_EHR) == []


def test_concurrent_requests_for_one_card_add_one_event(store, replica):
    run_concurrently([store, replica], lambda item: item.outreach.add_request(EHR, "p1", USER, card="c1", at=NOW))
    store.outreach.add_request(EHR, "p1", USER, card="c2", at=NOW)
    assert [event.kind for event in store.outreach.list_events()] == ["request", "request"]


def test_history_follows_chained_reversed_and_undone_merges(store):
    def save_run(day_count, patient_ids, merges):
        rows = [OutreachRow(patient, "ranked") for patient in patient_ids]
        store.runs.save_run(EHR, NOW.date(), "", rows, now=NOW + day_count * DAY, merges=merges)

    store.outreach.add_events([build_event(patient="a")])
    save_run(0, "b", {"b": ["a"]})
    save_run(1, "c", {"c": ["b"]})
    assert [attempt.patient for attempt in store.outreach.list_attempts(EHR)] == ["c"]
    assert len(store.outreach.get_history(EHR, "c")) == 1
    assert read_survivors(store.database, OTHER_EHR) == {}
    save_run(2, "", {"b": ["c"]})
    assert read_survivors(store.database, EHR) == {"a": "b", "c": "b"}
    save_run(3, "ab", {})
    assert store.outreach.get_history(EHR, "b") == []
