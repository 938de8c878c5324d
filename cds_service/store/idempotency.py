"""Idempotency keys and JWT replay detection, shared by all workers and replicas."""

from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import bindparam, select, text

from cds_service.store.database import Database
from cds_service.store.tables import UtcDateTime, claims, hash_key

_UPSERT_CLAIM = text(
    "INSERT INTO claims (digest, expires) VALUES (:digest, :until) ON CONFLICT (digest)"
    " DO UPDATE SET expires = excluded.expires, result = NULL WHERE claims.expires < :now RETURNING 1"
).bindparams(bindparam("until", type_=UtcDateTime), bindparam("now", type_=UtcDateTime))


class IdempotencyStore:
    """A key is a sequence of strings that starts with the operation, such as ("write-back", identifier)."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def record_token_use(self, issuer: str, jti: str, *, now: datetime, until: datetime) -> bool:
        """Return False if `jti` is a replay. `until` is the last time at which the token could be accepted."""
        return self._insert_claim(("jti", issuer, jti), now, until, durable=False)

    def claim(self, key: Sequence[str], *, now: datetime, until: datetime) -> bool:
        """Return True for exactly one caller. An unfinished claim expires at `until`."""
        return self._insert_claim(key, now, until, durable=True)

    def check_writable(self, now: datetime) -> None:
        """Raise StoreError if a write fails. A full disk or a read-only database still serves reads."""
        self._insert_claim(("readiness",), now, now, durable=False)

    def finish(self, key: Sequence[str], result: str, *, until: datetime) -> None:
        with self._database.begin_transaction() as connection:
            connection.execute(claims.update().filter_by(digest=hash_key(*key)).values(result=result, expires=until))

    def release(self, key: Sequence[str]) -> None:
        """Delete an unfinished claim, so that the operation can be retried."""
        with self._database.begin_transaction() as connection:
            connection.execute(claims.delete().filter_by(digest=hash_key(*key), result=None))

    def get_result(self, key: Sequence[str], *, now: datetime) -> str | None:
        """Return the stored result, or None if `key` is unclaimed, unfinished or expired."""
        query = select(claims.c.result).where(claims.c.digest == hash_key(*key), claims.c.expires >= now)
        with self._database.open_read_connection() as connection:
            result: str | None = connection.scalar(query)
        return result

    def _insert_claim(self, key: Sequence[str], now: datetime, until: datetime, *, durable: bool) -> bool:
        with self._database.begin_transaction(durable=durable) as connection:
            return bool(connection.execute(_UPSERT_CLAIM, {"digest": hash_key(*key), "now": now, "until": until}).all())
