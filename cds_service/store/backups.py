"""Back up and restore a SQLite database."""

import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from cds_service.output_paths import write_file_atomically
from cds_service.store.database import LOCK_TIMEOUT_SECONDS, StoreError, get_sqlite_path
from cds_service.store.integrity import is_corruption
from cds_service.store.tables import tickets
from cds_service.store.upgrade import FORMATS, VERSION_TABLE

_JOURNAL_SUFFIXES = ("-wal", "-shm", "-journal")
_SQLITE_HEADER = b"SQLite format 3\0"


def back_up_database(url: str, output_path: Path) -> None:
    """Write a verified snapshot to `output_path`. The database may be in use, and is not migrated."""
    database_path = _require_sqlite_path(url, "back it up with pg_dump --format=custom --file=FILE")
    if not database_path.is_file():
        raise StoreError(f"the database {database_path} does not exist")
    _check_output_path(output_path.resolve(), database_path)
    with write_file_atomically(output_path) as temp_path:
        _copy_and_verify(database_path, "mode=rw", temp_path)


def restore_database(url: str, backup_path: Path, now: datetime) -> Path | None:
    """Replace the database with a verified copy of `backup_path`. Return the new path of the replaced file, if any."""
    database_path = _require_sqlite_path(url, "stop the service and restore it with pg_restore --clean")
    backup_path = backup_path.resolve()
    if not backup_path.is_file():
        raise StoreError(f"the backup {backup_path} is not a file")
    if database_path.exists() and backup_path.samefile(database_path):
        raise StoreError(f"{backup_path} is the configured database; name a backup of it")
    # A raw copy may have commits in its own journal. Otherwise `immutable` allows read-only media and creates no files.
    options = "mode=ro" if _list_journals(backup_path) else "immutable=1"
    with write_file_atomically(database_path) as temp_path:
        _copy_and_verify(backup_path, options, temp_path)
        with closing(sqlite3.connect(temp_path)) as connection, connection:
            # Sessions that were signed out after the backup must stay ended.
            connection.execute(f"DELETE FROM {tickets.name}")
        if database_path.exists():
            _check_not_in_use(database_path)
            # After a restore by root, the service's account must still own the file.
            if (owner_id := database_path.stat().st_uid) != temp_path.stat().st_uid:
                shutil.chown(temp_path, owner_id)
        return _archive_database(database_path, now)


def _require_sqlite_path(url: str, postgres_advice: str) -> Path:
    if (path := get_sqlite_path(url)) is None:
        raise StoreError(f"this command is for SQLite, and the database is PostgreSQL; {postgres_advice}")
    return path


def _list_journals(path: Path) -> list[Path]:
    return [journal for suffix in _JOURNAL_SUFFIXES if (journal := Path(f"{path}{suffix}")).exists()]


def _check_output_path(output_path: Path, database_path: Path) -> None:
    if str(output_path) in [f"{database_path}{suffix}" for suffix in ("", *_JOURNAL_SUFFIXES)]:
        raise StoreError(f"--out {output_path} is a file of the database itself; name another file")
    if journals := _list_journals(output_path):
        raise StoreError(f"{journals[0]} exists and would corrupt a backup at {output_path}; name another file")
    if output_path.is_file():
        with output_path.open("rb") as file:
            if file.read(len(_SQLITE_HEADER)) not in (_SQLITE_HEADER, b""):
                raise StoreError(f"--out {output_path} exists and is not a backup; name another file")


def _copy_and_verify(source_path: Path, uri_options: str, target_path: Path) -> None:
    """Copy a snapshot, with the commits in its write-ahead log, into one owner-only file, and verify the copy."""
    target_path.touch(mode=0o600)
    try:
        with (
            closing(sqlite3.connect(f"{source_path.as_uri()}?{uri_options}", LOCK_TIMEOUT_SECONDS, uri=True)) as source,
            closing(sqlite3.connect(target_path)) as target,
        ):
            # Take the read lock here, under the timeout: `backup` retries a locked source without limit.
            source.execute("BEGIN")
            _check_format(source, source_path)
            source.backup(target)
            target.execute("PRAGMA journal_mode=DELETE")
            (result,) = target.execute("PRAGMA integrity_check(1)").fetchone()
    except sqlite3.Error as error:
        raise StoreError(f"cannot copy {source_path}: {error}; nothing was changed") from None
    if result != "ok":
        raise StoreError(f"{source_path} failed the integrity check ({' '.join(result.split())}); nothing was changed")


def _check_format(connection: sqlite3.Connection, path: Path) -> None:
    has_table = connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [VERSION_TABLE]).fetchone()
    row = has_table and connection.execute(f"SELECT version_num FROM {VERSION_TABLE}").fetchone()
    if not row:
        raise StoreError(f"{path} is not a t1d-cds database; nothing was changed")
    if row[0] not in FORMATS:
        raise StoreError(f"{path} has format {row[0]}, newer than format {FORMATS[-1]}; install a newer t1d-cds")


def _check_not_in_use(path: Path) -> None:
    """In WAL mode every open connection, even an idle one, holds a shared lock that denies an exclusive lock."""
    try:
        with closing(sqlite3.connect(path, timeout=0)) as connection:
            connection.execute("PRAGMA locking_mode=EXCLUSIVE")
            connection.execute("BEGIN EXCLUSIVE")
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise StoreError(f"the database {path} is in use; stop the service, then restore") from None
        if not is_corruption(error):
            raise StoreError(f"cannot lock the database {path}: {error}; nothing was changed") from None


def _archive_database(path: Path, now: datetime) -> Path | None:
    """Rename the database and its journals together, so that SQLite applies no stale journal to the restored file."""
    archive_path = Path(f"{path}.before-restore-{now.astimezone(UTC):%Y%m%dT%H%M%S.%fZ}")
    files = [file for file in (path, *_list_journals(path)) if file.exists()]
    for file in files:
        file.chmod(0o600)
        file.rename(f"{archive_path}{file.name.removeprefix(path.name)}")
    return archive_path if path in files else None
