"""Connections and transactions. Driver errors are translated to StoreError here."""

import logging
import os
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from threading import Lock

from sqlalchemy import URL, Connection, Engine, QueuePool, create_engine, event, exc, make_url

from cds_service.errors import ServiceError
from cds_service.store.integrity import IntegrityMonitor

log = logging.getLogger(__name__)

#: Timeout for acquiring a lock or a connection.
LOCK_TIMEOUT_SECONDS = 3
#: PostgreSQL response timeout for one statement of a command or a migration.
DEFAULT_STATEMENT_TIMEOUT_SECONDS = 600


class StoreError(ServiceError):
    """A database operation failed. The message holds no patient data or password, so it may be logged."""


class Database:
    def __init__(self, url: str, *, create: bool, statement_timeout: float = DEFAULT_STATEMENT_TIMEOUT_SECONDS) -> None:
        path = get_sqlite_path(url)
        self.is_sqlite = path is not None
        if path is not None:
            self.name = str(path)
            self._integrity = IntegrityMonitor(path)
            self._inode = _prepare_sqlite_file(self.name, create=create)
            self._default_engine = _create_sqlite_engine(self.name, synchronous="NORMAL")
            self._durable_engine = _create_sqlite_engine(self.name, synchronous="FULL")
            self._write_lock = Lock()
        else:
            parsed_url = _parse_url(url)
            self.name = f"{parsed_url.database} on {parsed_url.host or 'this machine'}"
            self._default_engine = self._durable_engine = _create_postgres_engine(parsed_url, statement_timeout)

    def open_read_connection(self) -> AbstractContextManager[Connection]:
        return self._connect(self._default_engine)

    @contextmanager
    def begin_transaction(self, *, durable: bool = True) -> Iterator[Connection]:
        """Commit on exit. Every commit survives a process crash; with `durable` it also survives a power failure."""
        # SQLite polls for its write lock without a queue, so under load a thread could starve.
        if self.is_sqlite and not self._write_lock.acquire(timeout=LOCK_TIMEOUT_SECONDS):
            raise StoreError(f"the database {self.name} failed: database is locked")
        try:
            with self._connect(self._durable_engine if durable else self._default_engine) as connection:
                yield connection
                connection.commit()
        finally:
            if self.is_sqlite:
                self._write_lock.release()

    def check_integrity(self) -> None:
        if self.is_sqlite and self._integrity.detect_corruption():
            raise StoreError(f"the database {self.name} is malformed; stop the service and run t1d-cds restore")

    def checkpoint(self) -> None:
        """Copy SQLite's write-ahead log into the main file. A failure is only logged: the log keeps the commits."""
        if not self.is_sqlite:
            return
        try:
            self._check_file()  # the log of a replaced file would corrupt its replacement
            with self._connect(self._durable_engine) as connection:
                connection.exec_driver_sql("PRAGMA wal_checkpoint(PASSIVE)")
        except StoreError as error:
            log.warning("the write-ahead log was not checkpointed: %s", error)

    def close(self) -> None:
        self._default_engine.dispose()
        self._durable_engine.dispose()

    @contextmanager
    def _connect(self, engine: Engine) -> Iterator[Connection]:
        try:
            with engine.connect() as connection:
                yield connection
        except exc.SQLAlchemyError as error:
            if self.is_sqlite:
                self._integrity.record_error(getattr(error, "orig", None))
            # The driver's error quotes parameter values, so it must not be chained.
            raise StoreError(f"the database {self.name} failed: {_describe_error(error)}") from None
        if self.is_sqlite:
            self._check_file()

    def _check_file(self) -> None:
        # SQLite keeps writing to an unlinked file without an error, and those commits would be lost.
        with suppress(OSError):
            if os.stat(self.name).st_ino == self._inode:  # noqa: PTH116
                return
        raise StoreError(f"the database {self.name} was removed or replaced while in use; restore it and restart")


def get_sqlite_path(url: str) -> Path | None:
    """Return the absolute path of the SQLite file, or None if `url` names a PostgreSQL database."""
    parsed_url = _parse_url(url)
    return Path(parsed_url.database or "").resolve() if parsed_url.get_backend_name() == "sqlite" else None


def _parse_url(url: str) -> URL:
    # The path is not URL-decoded, because a directory name may contain % or ?.
    if url.startswith("sqlite:///") and (path := url.removeprefix("sqlite:///")) not in ("", ":memory:"):
        return URL.create("sqlite", database=path)
    with suppress(exc.ArgumentError, ValueError):
        parsed_url = make_url(url)
        # With a second @, part of the password would be parsed as the host and appear in errors.
        if parsed_url.drivername in ("postgres", "postgresql", "postgresql+psycopg") and url.count("@") < 2:
            return parsed_url.set(drivername="postgresql+psycopg")
    raise StoreError(
        "database must be sqlite:///FILE or postgresql://USER:PASSWORD@HOST/NAME, with %40 for an @ in the password"
    )


def _prepare_sqlite_file(name: str, *, create: bool) -> int:
    """Return the file's inode. With `create`, a missing file gets mode 0600, which SQLite's journals inherit."""
    path = Path(name)
    try:
        if create:
            with suppress(FileExistsError):
                path.touch(mode=0o600, exist_ok=False)
        return path.stat().st_ino
    except OSError as error:
        raise StoreError(f"cannot open the database {name}: {error.strerror}") from None


def _create_sqlite_engine(name: str, *, synchronous: str) -> Engine:
    # Without `mode=rw`, a deleted file would be recreated empty and world-readable.
    connect = partial(_connect_sqlite, f"{Path(name).as_uri()}?mode=rw", synchronous)
    return create_engine("sqlite://", creator=connect, poolclass=QueuePool, pool_size=16, max_overflow=-1)


def _connect_sqlite(uri: str, synchronous: str) -> sqlite3.Connection:
    connection = sqlite3.connect(uri, uri=True, timeout=LOCK_TIMEOUT_SECONDS, check_same_thread=False)
    connection.executescript(f"PRAGMA synchronous={synchronous}; PRAGMA foreign_keys=ON; PRAGMA secure_delete=ON")
    return connection


def _create_postgres_engine(parsed_url: URL, statement_timeout: float) -> Engine:
    from cds_service.store.postgres import connect_with_timeout  # needs the `postgres` extra

    default_options = {
        "connect_timeout": str(LOCK_TIMEOUT_SECONDS),
        "tcp_user_timeout": str(LOCK_TIMEOUT_SECONDS * 1000),
        "options": f"-c lock_timeout={LOCK_TIMEOUT_SECONDS}s",
        "application_name": "t1d-cds",
    }
    parsed_url = parsed_url.set(query={**default_options, **parsed_url.query})
    engine = create_engine(parsed_url, pool_pre_ping=True, pool_timeout=LOCK_TIMEOUT_SECONDS)
    event.listen(
        engine,
        "do_connect",
        lambda dialect, record, args, parameters: connect_with_timeout(statement_timeout, **parameters),
    )
    return engine


def _describe_error(error: exc.SQLAlchemyError) -> str:
    driver_error = getattr(error, "orig", None)
    if isinstance(error, exc.TimeoutError):
        return "every connection is busy"
    if isinstance(driver_error, sqlite3.Error):
        return str(driver_error)  # SQLite's messages name tables and columns, never values
    if isinstance(error, exc.OperationalError) and error.statement is None:
        return str(driver_error).partition("\n")[0]  # from connecting, before any value was sent
    if getattr(error, "connection_invalidated", False):
        return "the connection was lost, or the server stopped answering"
    # PostgreSQL's messages quote values, but the class is named for the condition, such as DiskFull.
    return type(driver_error or error).__name__
