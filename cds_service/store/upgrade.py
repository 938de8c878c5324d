"""Migrate a database to this release's format. Safe when several workers start concurrently."""

import time
from contextlib import suppress
from pathlib import Path

from sqlalchemy import Connection, inspect, text

from cds_service.store.database import LOCK_TIMEOUT_SECONDS, Database, StoreError

#: The revisions under migrations/, oldest first. They are listed here so that a worker need not import Alembic.
FORMATS = ("1", "2")
VERSION_TABLE = "t1d_cds_format"
MIGRATIONS_DIRECTORY = Path(__file__).with_name("migrations")

_ADVISORY_LOCK = int.from_bytes(b"t1d-cds")


def upgrade_database(database: Database, *, create: bool) -> None:
    with database.open_read_connection() as connection:
        stored_format = _read_format(connection, database)
    if stored_format is None and not create:
        raise StoreError(f"the database {database.name} holds no t1d-cds records")
    if database.is_sqlite:
        _enable_write_ahead_log(database)
    if stored_format != FORMATS[-1]:
        _run_migrations(database)


def check_format(database: Database) -> None:
    with database.open_read_connection() as connection:
        if _read_format(connection, database) != FORMATS[-1]:
            raise StoreError(f"the database {database.name} has lost its tables; restore it and restart")


def _read_format(connection: Connection, database: Database) -> str | None:
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    stored_format: str | None = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
    if stored_format is not None and stored_format not in FORMATS:
        raise StoreError(
            f"the database {database.name} has format {stored_format}, but the newest supported is {FORMATS[-1]};"
            " install a newer t1d-cds"
        )
    return stored_format


def _enable_write_ahead_log(database: Database) -> None:
    def set_journal_mode() -> None:
        with database.begin_transaction() as connection:
            connection.exec_driver_sql("PRAGMA journal_mode=WAL")

    # When two processes switch at once, SQLite fails one of them without waiting.
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(StoreError):
            return set_journal_mode()
        time.sleep(0.05)
    return set_journal_mode()


def _run_migrations(database: Database) -> None:
    """Migrate in one locked transaction: a second worker finds nothing to do, and a crash leaves the old format."""
    from alembic import command
    from alembic.config import Config

    with database.begin_transaction() as connection:
        if database.is_sqlite:
            connection.exec_driver_sql("PRAGMA busy_timeout=60000")
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            connection.exec_driver_sql("SET LOCAL lock_timeout = '60s'")
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK})")
        if _read_format(connection, database) != FORMATS[-1]:
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(MIGRATIONS_DIRECTORY).replace("%", "%%"))
            command.upgrade(config, "head")
