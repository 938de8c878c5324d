"""Persistent state of the service, in SQLite or PostgreSQL. Callers pass timezone-aware times."""

from contextlib import closing

from cds_service.store.audit import AuditLog, AuditRecord
from cds_service.store.database import DEFAULT_STATEMENT_TIMEOUT_SECONDS, Database, StoreError
from cds_service.store.feedback import Feedback, FeedbackLog, Override
from cds_service.store.idempotency import IdempotencyStore
from cds_service.store.outreach import OutreachLog
from cds_service.store.runs import RunStore
from cds_service.store.session_store import SessionListStore, SessionStore
from cds_service.store.upgrade import check_format, upgrade_database

__all__ = ["AuditRecord", "Feedback", "Override", "Store", "StoreError", "open_store"]

#: Anyone can start a launch without authentication, so only the newest ones are kept.
MAX_PENDING_LAUNCHES = 1000


class Store:
    """Thread-safe access to all tables. Every method raises StoreError if the database fails."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.audit = AuditLog(database)
        self.feedback = FeedbackLog(database)
        self.claims = IdempotencyStore(database)
        self.launches = SessionStore(database, "launch", max_count=MAX_PENDING_LAUNCHES)
        self.sessions = SessionStore(database, "session")
        self.print_tokens = SessionStore(database, "print")
        self.browser_sessions = SessionListStore(database, "browser")
        self.runs = RunStore(database)
        self.outreach = OutreachLog(database)

    def check_health(self) -> None:
        """Raise StoreError if the database is unreachable, corrupt, or not in this release's format."""
        check_format(self.database)
        self.database.check_integrity()

    def close(self) -> None:
        """Checkpoint and close the pooled connections, as required before a fork. Later calls reconnect."""
        self.database.checkpoint()
        self.database.close()


def open_store(url: str, *, create: bool = True, statement_timeout: float = DEFAULT_STATEMENT_TIMEOUT_SECONDS) -> Store:
    """Open and migrate the database. No connection stays open, so the process may fork afterwards."""
    with closing(Database(url, create=create)) as database:
        upgrade_database(database, create=create)
    return Store(Database(url, create=False, statement_timeout=statement_timeout))
