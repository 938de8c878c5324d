import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from cds_service.store import StoreError, open_store
from cds_service.store.backups import back_up_database, restore_database
from tests.cds_service.store.samples import HOUR, NOW, add_shown_card, list_audit_records


@pytest.fixture
def database_path(tmp_path):
    return tmp_path / "clinic #2 %20?.db"


@pytest.fixture
def sqlite_url(database_path):
    return f"sqlite:///{database_path}"


@pytest.fixture
def backup_path(sqlite_url, tmp_path):
    """A backup of 3 assessments, taken while they were only in the write-ahead log. The database then has 5."""
    with closing(open_store(sqlite_url)) as store:
        add_assessments(store, 3)
        back_up_database(sqlite_url, tmp_path / "backup.db")
        add_assessments(store, 2)
    return tmp_path / "backup.db"


def add_assessments(store, count):
    for _ in range(count):
        add_shown_card(store)


def count_assessments(path):
    with closing(open_store(f"sqlite:///{path}", create=False)) as store:
        store.check_health()
        return len(list_audit_records(store))


def corrupt_table(path, table="assessments"):
    with closing(sqlite3.connect(path)) as connection:
        (page,) = connection.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", [table]).fetchone()
        (page_size,) = connection.execute("PRAGMA page_size").fetchone()
    with path.open("r+b") as file:
        file.seek((page - 1) * page_size)
        file.write(b"\xff" * page_size)


def test_restore_returns_to_the_backup_and_keeps_the_replaced_database(sqlite_url, database_path, backup_path):
    backup_bytes = backup_path.read_bytes()
    archive_path = restore_database(sqlite_url, backup_path, NOW)
    modes = {path: path.stat().st_mode & 0o777 for path in database_path.parent.iterdir()}
    assert modes == dict.fromkeys([database_path, backup_path, archive_path], 0o600)
    assert (count_assessments(database_path), count_assessments(archive_path)) == (3, 5)
    assert backup_path.read_bytes() == backup_bytes


@pytest.mark.parametrize("main_file", ["intact", "corrupt", "missing"])
def test_restore_ignores_a_stale_write_ahead_log(sqlite_url, backup_path, database_path, tmp_path, main_file):
    crashed_path = tmp_path / "crashed.db"
    with closing(open_store(sqlite_url)) as store:
        add_assessments(store, 20)
        for suffix in ("", "-wal", "-shm"):
            shutil.copy(f"{database_path}{suffix}", f"{crashed_path}{suffix}")
    if main_file == "corrupt":
        crashed_path.write_bytes(b"x" * 8192)
    elif main_file == "missing":
        crashed_path.unlink()
    archive_path = restore_database(f"sqlite:///{crashed_path}", backup_path, NOW)
    assert count_assessments(crashed_path) == 3
    if main_file == "intact":
        assert count_assessments(archive_path) == 25


def test_restore_refuses_a_database_with_an_idle_connection(sqlite_url, database_path, backup_path):
    with closing(open_store(sqlite_url)) as store:
        list_audit_records(store)
        with pytest.raises(StoreError, match="in use"):
            restore_database(sqlite_url, backup_path, NOW)
        add_shown_card(store)
    assert count_assessments(database_path) == 6


@pytest.mark.parametrize("defect", ["corrupt", "truncated", "empty", "text", "newer", "missing"])
def test_restore_refuses_an_unusable_backup(sqlite_url, database_path, backup_path, defect):
    if defect == "corrupt":
        corrupt_table(backup_path)
    elif defect == "newer":
        with closing(sqlite3.connect(backup_path)) as connection, connection:
            connection.execute("UPDATE t1d_cds_format SET version_num = '99'")
    elif defect == "missing":
        backup_path.unlink()
    else:
        backup_path.write_bytes({"truncated": backup_path.read_bytes()[:-4096], "empty": b"", "text": b"notes"}[defect])
    with pytest.raises(StoreError, match=r"backup\.db"):
        restore_database(sqlite_url, backup_path, NOW)
    assert set(database_path.parent.iterdir()) <= {database_path, backup_path}
    assert count_assessments(database_path) == 5


def test_restore_does_not_revive_sessions(sqlite_url, backup_path):
    with closing(open_store(sqlite_url)) as store:
        session_id = store.sessions.create({}, until=NOW + HOUR)
        back_up_database(sqlite_url, backup_path)
    restore_database(sqlite_url, backup_path, NOW)
    with closing(open_store(sqlite_url)) as store:
        assert store.sessions.get(session_id, dict, now=NOW) is None


def test_restore_accepts_a_format_1_database(sqlite_url, database_path, tmp_path):
    source_path = Path(shutil.copy(Path(__file__).with_name("format-1.sqlite"), tmp_path))
    assert restore_database(sqlite_url, source_path, NOW) is None
    assert count_assessments(database_path) == count_assessments(source_path) > 0


def test_backup_of_a_corrupt_database_keeps_the_previous_backup(sqlite_url, database_path, backup_path):
    corrupt_table(database_path)
    with pytest.raises(StoreError, match="nothing was changed"):
        back_up_database(sqlite_url, backup_path)
    assert count_assessments(backup_path) == 3


def test_backup_overwrites_neither_the_database_nor_another_file(sqlite_url, database_path, backup_path, tmp_path):
    (tmp_path / "site.toml").write_text("silent = true")
    (tmp_path / "link.db").symlink_to(database_path)
    for output_path in (database_path, Path(f"{database_path}-wal"), tmp_path / "link.db", tmp_path / "site.toml"):
        with pytest.raises(StoreError, match="name another file"):
            back_up_database(sqlite_url, output_path)


def test_postgresql_is_referred_to_its_own_tools(tmp_path):
    with pytest.raises(StoreError, match="pg_dump"):
        back_up_database("postgresql://cds@127.0.0.1/cds", tmp_path / "backup")
    with pytest.raises(StoreError, match="pg_restore"):
        restore_database("postgresql://cds@127.0.0.1/cds", tmp_path / "backup", NOW)


def test_close_checkpoints_while_another_connection_is_open(sqlite_url, database_path, tmp_path):
    with closing(open_store(sqlite_url)) as other_store:
        list_audit_records(other_store)
        with closing(open_store(sqlite_url)) as store:
            add_assessments(store, 4)
        shutil.copy(database_path, tmp_path / "copy.db")
    assert count_assessments(tmp_path / "copy.db") == 4


@pytest.mark.parametrize("table", ["assessments", "outreach_events"])
def test_readiness_check_detects_corruption(sqlite_url, database_path, backup_path, table):
    corrupt_table(database_path, table)
    with closing(open_store(sqlite_url)) as store, pytest.raises(StoreError, match="malformed"):
        store.check_health()


def test_pending_launches_are_bounded_and_evict_no_session(url, monkeypatch):
    monkeypatch.setattr("cds_service.store.MAX_PENDING_LAUNCHES", 3)
    with closing(open_store(url)) as store:
        session = store.sessions.create({"user": 1}, until=NOW + HOUR)
        store.browser_sessions.append("browser", {"user": 1}, until=NOW + HOUR)
        states = [store.launches.create({"index": index}, until=NOW + HOUR * (2 + index)) for index in range(6)]
        assert [bool(store.launches.get(state, dict, now=NOW)) for state in states] == [False] * 3 + [True] * 3
        assert store.sessions.get(session, dict, now=NOW)
        assert store.browser_sessions.get_items("browser", dict, now=NOW) == [{"user": 1}]
        assert store.browser_sessions.get_items("other", dict, now=NOW) == []
