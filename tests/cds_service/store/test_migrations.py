import shutil
import subprocess
import sys
from contextlib import closing
from datetime import date
from pathlib import Path

import msgspec
import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from msgspec import structs
from sqlalchemy import column, inspect, table

from cds_service.store import Feedback, StoreError, open_store
from cds_service.store.database import Database
from cds_service.store.tables import UtcDateTime, metadata, runs
from cds_service.store.upgrade import FORMATS, MIGRATIONS_DIRECTORY, VERSION_TABLE
from cds_service.web.smart.sessions import SessionData
from cds_service.workflows.rank.rows import OutreachRow, RunMetadata
from tests.cds_service.store.samples import (
    DAY,
    EHR,
    HOUR,
    NOW,
    OTHER_EHR,
    SERVICE,
    USER,
    add_shown_card,
    build_event,
    build_record,
    list_audit_records,
)

WORKER = """
import sys
import alembic.command
from cds_service.store import open_store
from tests.cds_service.store.samples import add_shown_card
print("ready", flush=True)
sys.stdin.read()
add_shown_card(open_store(sys.argv[1]))
"""
ROOT = Path(__file__).parents[3]


def test_migrations_match_table_metadata(store):
    with store.database.begin_transaction() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, metadata) == []
    assert tuple(script.revision for script in ScriptDirectory(MIGRATIONS_DIRECTORY).walk_revisions())[::-1] == FORMATS


def test_concurrent_workers_migrate_once(url):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, url], cwd=ROOT, **pipes) for _ in range(3)]
    for worker in workers:
        with worker.stdout:
            worker.stdout.readline()
    for worker in workers:
        worker.stdin.close()
    assert [worker.wait(120) for worker in workers] == [0, 0, 0]
    with closing(open_store(url)) as store:
        assert len(list_audit_records(store)) == 3


def test_newer_format_fails_startup_and_readiness(store, url):
    add_shown_card(store)
    store.check_health()
    with store.database.begin_transaction() as connection:
        connection.exec_driver_sql(f"UPDATE {VERSION_TABLE} SET version_num = '99'")
    for attempt in (lambda: open_store(url), store.check_health):
        with pytest.raises(StoreError, match=r"has format 99.*install a newer"):
            attempt()
    assert len(list_audit_records(store)) == 1


def test_failed_migration_rolls_back(url):
    with closing(Database(url, create=True)) as database:
        with database.begin_transaction() as connection:
            connection.exec_driver_sql("CREATE TABLE contacts (of_another_program TEXT)")
        with pytest.raises(StoreError, match=r"already exists|DuplicateTable"):
            open_store(url)
        with database.begin_transaction() as connection:
            assert inspect(connection).get_table_names() == ["contacts"]


def test_current_database_does_not_import_alembic(tmp_path):
    url = f"sqlite:///{tmp_path}/store.db"
    open_store(url)
    script = f"import sys, cds_service.store as s; s.open_store({url!r}); sys.exit('alembic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_format_1_database_keeps_all_values(tmp_path):
    """Never regenerate format-1.sqlite: it represents the databases that sites already have."""
    shutil.copy(Path(__file__).with_name("format-1.sqlite"), tmp_path / "old.db")
    with closing(open_store(f"sqlite:///{tmp_path}/old.db")) as store:
        shown, silent = list_audit_records(store)
        feedback = Feedback(card="c1", outcome="overridden", at=NOW + HOUR, reason="disagree", comment="seen yesterday")
        assert structs.asdict(shown) == structs.asdict(build_record(card="c1")) | {"feedback": [feedback]}
        assert (silent.patient, silent.shown) == ("p2", False)
        store.feedback.add_items(EHR, SERVICE, [feedback], NOW + DAY)
        assert [actual.at for actual in store.feedback.list_overrides(EHR, SERVICE, "p1", USER, since=NOW)] == [
            NOW + HOUR
        ]
        assert not store.claims.record_token_use(EHR, "j1", now=NOW, until=NOW + HOUR)
        assert store.claims.get_result(("write-back", EHR, "p1"), now=NOW) == "RiskAssessment/9"
        assert store.sessions.get("yI7fUUK6Jitd8O2mdW4ETK2WWml-9us1FJ9SDIVbiqc", dict, now=NOW) == {"user": USER}
        assert store.outreach.list_attempts(EHR) == [build_event(id=1, result="reached")]
        run_metadata, (ranked, ineligible) = store.runs.get_latest_run(EHR, RunMetadata, OutreachRow)
    assert run_metadata == RunMetadata(
        as_of=NOW.date(), created_at=NOW, model="m1", simulated=True, compared_with=date(2026, 10, 1)
    )
    assert ranked == OutreachRow(
        "p1", "ranked", "Child 1", date(2013, 5, 20), None, 1, 0.21, 0.18, "high", True,
        ("DKA admission 141 days ago",), ("no HbA1c for 9 months",), 14.0, ">", date(2026, 4, 2),
        1, date(2026, 8, 14), date(2026, 8, 14), 0.11,
    )  # fmt: skip
    assert ineligible == OutreachRow("p2", "not_eligible", reason="22 or older")


def test_format_1_contact_marks_and_run_rows_migrate_whole(url):
    marks = [
        (EHR, "p1", USER, NOW, True),
        (EHR, "p1", "Practitioner/2", NOW + DAY, True),
        (OTHER_EHR, "p1", USER, NOW + DAY, True),
        (EHR, "p1", USER, NOW + 2 * DAY, False),
        (EHR, "p2", USER, NOW + 3 * DAY, False),
    ]
    contacts = table(
        "contacts", *map(column, ("ehr", "patient", "user_id")), column("at", UtcDateTime), column("contacted")
    )
    row = OutreachRow("p1", "ranked", "NUL \0 and \\u0000")
    with closing(Database(url, create=True)) as database, database.begin_transaction() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(MIGRATIONS_DIRECTORY))
        command.upgrade(config, "1")
        connection.execute(contacts.insert().values(marks))
        connection.execute(runs.insert().values([("r1", EHR, NOW, NOW.date(), True, "1")]))
        run_rows = table("run_rows", *map(column, ("run", "position", "detail")))
        connection.execute(run_rows.insert().values([("r1", 0, msgspec.json.encode(row).decode())]))
    with closing(open_store(url)) as store:
        events = store.outreach.list_events()
        assert [(item.ehr, item.patient, item.user, item.at, item.is_reached) for item in events] == marks
        assert [item.corrects for item in events] == [None, None, None, 2, None]
        store.outreach.add_events([build_event(at=NOW + 4 * DAY)])
        assert [item.id for item in store.outreach.list_attempts(EHR)] == [1, 6]
        assert store.runs.get_latest_row(EHR, "p1", int, OutreachRow) == (1, row)


def test_format_1_session_keeps_its_field_names():
    stored = {
        "fhir_server": EHR,
        "user": USER,
        "patient": "p1",
        "scope": "patient/Patient.rs",
        "csrf": "csrf-token",
        "ends": "2027-01-02T10:30:00Z",
        "token_endpoint": "https://ehr.example.org/token",
        "access_token": "access",
        "refresh_token": "refresh",
        "renew_at": "2027-01-02T09:30:00Z",
        "renewals": 2,
    }
    session = msgspec.convert(stored, SessionData)
    assert (session.expires_at, session.refresh_at, session.refresh_count) == (NOW + HOUR, NOW, 2)
    assert msgspec.to_builtins(session).items() >= stored.items()
