import logging
import sqlite3
import time
from contextlib import closing
from datetime import UTC, date, datetime

import pytest
from sqlalchemy import func, select

from cds_service.store import open_store
from cds_service.store.retention import purge_expired, start_retention
from cds_service.store.tables import metadata
from cds_service.workflows.rank.rows import OutreachRow
from tests.cds_service.store.samples import (
    DAY,
    EHR,
    HOUR,
    NOW,
    OTHER_EHR,
    add_feedback,
    add_shown_card,
    build_event,
    build_rows,
    list_audit_records,
)

JANUARY, FEBRUARY = date(2027, 1, 1), date(2027, 2, 1)


def count_rows(store):
    with store.database.begin_transaction() as connection:
        return {name: connection.scalar(select(func.count()).select_from(t)) for name, t in metadata.tables.items()}


def populate_tables(store, at):
    add_feedback(store, add_shown_card(store, at=at), now=at)
    store.claims.record_token_use(EHR, str(at), now=at, until=at + HOUR)
    store.sessions.create({}, until=at + HOUR)
    store.runs.save_run(EHR, at.date(), "about", build_rows(1), now=at, merges={"p0": [str(at)]})
    store.outreach.add_events([build_event(at=at)])


def test_latest_run_has_latest_as_of_date_per_ehr(store):
    store.runs.save_run(EHR, FEBRUARY, "first try", build_rows(1), now=NOW)
    store.runs.save_run(EHR, FEBRUARY, "february", build_rows(2500), now=NOW + HOUR)
    store.runs.save_run(EHR, JANUARY, "january", [], now=NOW + DAY)
    assert store.runs.get_latest_run(EHR, str, OutreachRow) == ("february", build_rows(2500))
    assert store.runs.get_latest_run(EHR, str, OutreachRow, before=FEBRUARY) == ("january", [])
    assert store.runs.get_latest_run(OTHER_EHR, str, OutreachRow) is None


def test_incomplete_run_is_hidden_and_purged(store):
    store.runs.save_run(EHR, JANUARY, "whole", build_rows(1), now=NOW)
    with pytest.raises(TypeError):
        store.runs.save_run(EHR, FEBRUARY, "broken", [*build_rows(1500), OutreachRow("p", object())], now=NOW)
    assert store.runs.get_latest_run(EHR, str, OutreachRow) == ("whole", build_rows(1))
    purge_expired(store.database, NOW + HOUR, None)
    assert count_rows(store)["run_rows"] == 1001  # it might still be under way
    purge_expired(store.database, NOW + 2 * DAY, None)
    assert (count_rows(store)["runs"], count_rows(store)["run_rows"]) == (1, 1)


def test_runs_are_listed_and_rows_are_found_by_patient(store):
    store.runs.save_run(EHR, FEBRUARY, "february", build_rows(2), now=NOW)
    store.runs.save_run(EHR, JANUARY, "january", build_rows(3), now=NOW + DAY)
    store.runs.save_run(OTHER_EHR, JANUARY, "other", build_rows(3), now=NOW)
    january, february = store.runs.list_runs(EHR, str)
    assert (january.metadata, january.saved_at, february.as_of) == ("january", NOW + DAY, FEBRUARY)
    assert store.runs.get_rows(january.id, OutreachRow, ["p2"]) == build_rows(3)[2:]
    assert store.runs.get_latest_row(EHR, "p1", str, OutreachRow) == ("february", build_rows(2)[1])
    assert store.runs.get_latest_row(EHR, "p2", str, OutreachRow) is None


def test_retention_deletes_only_old_rows_in_every_table(store, monkeypatch):
    monkeypatch.setattr("cds_service.store.retention._BATCH_SIZE", 2)
    for age in (33, 32, 31, 0):
        populate_tables(store, NOW - age * DAY)
    assert purge_expired(store.database, NOW, None) == 0
    assert count_rows(store) == dict.fromkeys(metadata.tables, 4) | {"claims": 1, "tickets": 1}
    assert purge_expired(store.database, NOW, 30) == 3
    assert count_rows(store) == dict.fromkeys(metadata.tables, 1)
    assert list_audit_records(store)[0].at == NOW


def test_retention_erases_deleted_data_from_file(tmp_path):
    with closing(open_store(f"sqlite:///{tmp_path}/store.db")) as store:
        add_shown_card(store, patient="long-forgotten", at=NOW - 40 * DAY)
        store.close()
        assert b"long-forgotten" in (tmp_path / "store.db").read_bytes()
        purge_expired(store.database, NOW, 30)
    assert not any(b"long-forgotten" in file.read_bytes() for file in tmp_path.iterdir())


def test_retention_thread_continues_after_failure(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("cds_service.store.retention._INTERVAL_SECONDS", 0.02)
    monkeypatch.setattr("cds_service.store.database.LOCK_TIMEOUT_SECONDS", 0.02)
    caplog.set_level(logging.INFO, "cds_service.store.retention")
    store = open_store(f"sqlite:///{tmp_path}/store.db")
    add_shown_card(store, at=datetime.now(UTC) - 40 * DAY)
    with closing(sqlite3.connect(tmp_path / "store.db")) as blocker:
        blocker.execute("BEGIN IMMEDIATE")
        stop = start_retention(store.database, 30)
        wait_until(lambda: "will be tried again" in caplog.text)
    wait_until(lambda: "deleted 1 assessments" in caplog.text)
    stop()
    assert list_audit_records(store) == []


def wait_until(predicate):
    for _ in range(3000):
        if predicate():
            return
        time.sleep(0.02)
    pytest.fail("the condition was not met within 60 seconds")
