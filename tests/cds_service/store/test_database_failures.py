import os
import signal
import sqlite3
import subprocess
import sys
import traceback
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from cds_service.store import StoreError, open_store
from tests.cds_service.store.postgres import PASSWORD
from tests.cds_service.store.samples import EHR, NOW, SERVICE, USER, add_feedback, add_shown_card, list_audit_records

ROOT = Path(__file__).parents[3]
PATIENT_ID = "child-" + "4711"  # in two pieces, because a traceback quotes source lines

WRITER = """
import sys
from cds_service.store import open_store
from tests.cds_service.store.samples import add_feedback, add_shown_card
store = open_store(sys.argv[1])
while True:
    card = add_shown_card(store)
    add_feedback(store, card)
    print(card, flush=True)
"""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "clinic #2 %20?.db"


@pytest.fixture
def sqlite(file):
    with closing(open_store(f"sqlite:///{file}")) as store:
        yield store


@pytest.fixture
def short_lock_timeout(monkeypatch):
    monkeypatch.setattr("cds_service.store.database.LOCK_TIMEOUT_SECONDS", 1)


def assert_store_error(operation, match):
    """Assert a one-line StoreError whose traceback holds no patient id or password."""
    with pytest.raises(StoreError, match=match) as error_info:
        operation()
    logged = "".join(traceback.format_exception(error_info.value))
    assert "\n" not in str(error_info.value)
    assert PATIENT_ID not in logged
    assert PASSWORD not in logged


def test_acknowledged_feedback_survives_process_kill(url):
    with subprocess.Popen([sys.executable, "-c", WRITER, url], cwd=ROOT, stdout=subprocess.PIPE, text=True) as writer:
        acknowledged = [writer.stdout.readline() for _ in range(20)]
        writer.kill()
        acknowledged += writer.stdout.readlines()
    with closing(open_store(url)) as store:
        stored = {item.card for actual in list_audit_records(store) for item in actual.feedback}
        assert stored >= {card.strip() for card in acknowledged}
        assert all(list_audit_records(store, card=actual.cards[0]["uuid"]) for actual in list_audit_records(store)[-2:])


def test_feedback_commit_is_synchronous(sqlite):
    with sqlite.database.begin_transaction() as connection:
        assert connection.exec_driver_sql("PRAGMA synchronous").scalar() == 2  # FULL
        assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"


def test_database_and_journals_have_owner_only_mode(sqlite, file):
    add_shown_card(sqlite)
    modes = {path.name.removeprefix(file.name): path.stat().st_mode & 0o777 for path in file.parent.iterdir()}
    assert modes == {"": 0o600, "-wal": 0o600, "-shm": 0o600}


def test_lock_timeout_raises_and_recovers(short_lock_timeout, store, replica):
    lock = "BEGIN IMMEDIATE" if store.database.is_sqlite else "LOCK assessments IN EXCLUSIVE MODE"
    with replica.database.begin_transaction() as connection:
        connection.exec_driver_sql(lock)
        assert_store_error(lambda: add_shown_card(store, patient=PATIENT_ID), "locked|LockNotAvailable")
        assert store.feedback.list_overrides(EHR, SERVICE, PATIENT_ID, USER, since=NOW) == []
    add_shown_card(store)
    assert len(list_audit_records(store)) == 1


def test_error_omits_rejected_value(store):
    add_shown_card(store, card=PATIENT_ID)
    assert_store_error(lambda: add_shown_card(store, card=PATIENT_ID), "(?i)unique")
    assert_store_error(lambda: add_shown_card(store, patient=PATIENT_ID, status=None), "(?i)not ?null")


def test_feedback_fails_after_file_removal(sqlite, file):
    card = add_shown_card(sqlite)
    add_feedback(sqlite, card)
    file.unlink()
    assert_store_error(lambda: add_feedback(sqlite, card, reason="disagree"), "removed or replaced")
    assert_store_error(sqlite.check_health, "removed or replaced")
    sqlite.close()
    assert_store_error(lambda: add_shown_card(sqlite), "unable to open")
    assert not file.exists()


def test_full_disk_raises_without_data_loss(sqlite, file):
    resource = pytest.importorskip("resource")
    add_feedback(sqlite, add_shown_card(sqlite))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000_000, before[1]))
    try:
        assert_store_error(lambda: add_shown_card(sqlite, patient=PATIENT_ID, inputs="x" * 11_000_000), "disk")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    add_shown_card(sqlite)
    assert [len(actual.feedback) for actual in list_audit_records(sqlite)] == [1, 0]
    with closing(sqlite3.connect(file)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_postgresql_reconnects_after_crash(cluster):
    with closing(open_store(cluster.reset_database())) as store:
        add_feedback(store, add_shown_card(store))
        cluster.crash()
        try:
            assert_store_error(lambda: add_shown_card(store, patient=PATIENT_ID), "refused")
            assert_store_error(store.check_health, "refused")
        finally:
            cluster.start()
        add_shown_card(store)
        assert [len(actual.feedback) for actual in list_audit_records(store)] == [1, 0]


@contextmanager
def suspend_process(backend):
    os.kill(backend, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(backend, signal.SIGCONT)


def test_suspended_postgresql_times_out_and_connection_is_discarded(cluster):
    def backend(connection):
        return connection.exec_driver_sql("SELECT pg_backend_pid()").scalar()

    def suspend_mid_statement():
        with store.database.begin_transaction() as connection, suspend_process(backend(connection)):
            connection.exec_driver_sql("DELETE FROM feedback")

    with closing(open_store(cluster.reset_database(), statement_timeout=1)) as store:
        add_feedback(store, add_shown_card(store))
        assert_store_error(suspend_mid_statement, "stopped answering")
        with store.database.open_read_connection() as connection:
            pooled = backend(connection)
        with suspend_process(pooled):
            add_shown_card(store)
        assert [len(actual.feedback) for actual in list_audit_records(store)] == [1, 0]


def test_login_error_omits_password(cluster):
    assert_store_error(
        lambda: open_store(cluster.url("postgres").replace(PASSWORD, PASSWORD + "x")), "authentication failed"
    )
    assert_store_error(lambda: open_store(cluster.url("absent")), 'database "absent" does not exist')


@pytest.mark.parametrize(
    "url",
    [
        "t1d-cds.db",
        "sqlite://",
        "sqlite:///:memory:",
        f"mysql://cds:{PASSWORD}@127.0.0.1/cds",
        f"postgresql://cds:a@{PASSWORD}@127.0.0.1/cds",
        f"postgresql://cds:{PASSWORD}/cds",
    ],
)
def test_invalid_url_is_rejected(url):
    assert_store_error(lambda: open_store(url), "database must be sqlite:///FILE or postgresql")


def test_non_database_file_is_unchanged(tmp_path):
    (tmp_path / "notes.txt").write_text("minutes of the meeting\n" * 50)
    assert_store_error(lambda: open_store(f"sqlite:///{tmp_path}/notes.txt"), "not a database")
    assert_store_error(lambda: open_store(f"sqlite:///{tmp_path}/absent/store.db"), "No such file or directory")
    assert (tmp_path / "notes.txt").read_text() == "minutes of the meeting\n" * 50
