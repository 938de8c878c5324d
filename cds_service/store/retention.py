"""Delete expired rows, and records older than `retention_days`."""

import logging
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from sqlalchemy import ColumnElement, Table, select, tuple_

from cds_service.store.database import Database, StoreError
from cds_service.store.tables import assessments, claims, outreach_events, patient_merges, run_rows, runs, tickets

log = logging.getLogger(__name__)

_BATCH_SIZE = 500
_INTERVAL_SECONDS = 600
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def purge_expired(database: Database, now: datetime, retention_days: int | None) -> int:
    """Return the count of deleted assessments. If `retention_days` is None, only expired rows are deleted."""
    cutoff = _EPOCH if retention_days is None else now - timedelta(days=retention_days)
    # Allow for clock skew: a `jti` must be kept while any replica could accept its token.
    _delete_in_batches(database, claims, claims.c.expires < now - timedelta(minutes=10))
    _delete_in_batches(database, tickets, tickets.c.expires < now)
    _delete_in_batches(database, outreach_events, outreach_events.c.at < cutoff)
    _delete_in_batches(database, patient_merges, patient_merges.c.at < cutoff)
    with database.begin_transaction(durable=False) as connection:
        connection.execute(runs.update().where(runs.c.at < cutoff).values(complete=False))
    abandoned = ~runs.c.complete & (runs.c.at < now - timedelta(days=1))
    _delete_in_batches(database, run_rows, run_rows.c.run.in_(select(runs.c.id).where(abandoned)))
    _delete_in_batches(database, runs, abandoned)
    return _delete_in_batches(database, assessments, assessments.c.at < cutoff)


def start_retention(database: Database, retention_days: int | None) -> Callable[[], None]:
    """Start a thread that purges now and every ten minutes; return its stop function. Call it after forking."""
    stop_event = threading.Event()

    def run_purge_loop() -> None:
        while not stop_event.is_set():
            try:
                if deleted_count := purge_expired(database, datetime.now(UTC), retention_days):
                    log.info("deleted %d assessments older than %d days", deleted_count, retention_days)
            except StoreError as error:
                log.warning("retention will be tried again: %s", error)
            stop_event.wait(_INTERVAL_SECONDS)

    threading.Thread(target=run_purge_loop, name="retention", daemon=True).start()
    return stop_event.set


def _delete_in_batches(database: Database, table: Table, condition: ColumnElement[bool]) -> int:
    key = table.primary_key.columns.values()
    statement = table.delete().where(tuple_(*key).in_(select(*key).where(condition).limit(_BATCH_SIZE).correlate(None)))
    total_count = 0
    while True:
        with database.begin_transaction(durable=False) as connection:
            deleted_count = connection.execute(statement).rowcount
        total_count += deleted_count
        if deleted_count < _BATCH_SIZE:
            return total_count
        time.sleep(0.05)  # SQLite's write lock has no queue, so pause to let hook calls acquire it
