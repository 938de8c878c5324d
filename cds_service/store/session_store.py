"""Launch state and sessions, readable only by the holder of a random id.

The id is stored as a hash, and the data is encrypted with a key derived from the id. A copy of the database therefore
reveals no session id or access token.
"""

import hmac
import secrets
from base64 import urlsafe_b64encode
from datetime import datetime
from typing import TypeVar

import msgspec
from cryptography.fernet import Fernet
from sqlalchemy import ColumnElement, select

from cds_service.store.database import Database
from cds_service.store.tables import hash_key, tickets

T = TypeVar("T")

_KEY_SUFFIX_BYTES = 32  # the size of a digest


class SessionStore:
    """Stores any value that msgspec can encode as JSON, and decodes it as `data_type`."""

    def __init__(self, database: Database, kind: str, *, max_count: int | None = None) -> None:
        """With `max_count`, `create` evicts the earliest-expiring entries beyond that count."""
        self._database = database
        self._kind = kind
        self._max_count = max_count
        self._key_prefix = b"" if max_count is None else hash_key(kind)

    def create(self, data: object, *, until: datetime) -> str:
        """Store `data` and return its id: 256 random bits, safe in a URL or a cookie."""
        session_id = secrets.token_urlsafe(32)
        row = {"digest": self._build_key(session_id), "expires": until, "sealed": _encrypt(session_id, data)}
        # An evictable entry need not survive a power failure.
        with self._database.begin_transaction(durable=self._max_count is None) as connection:
            connection.execute(tickets.insert(), row)
            if self._max_count is not None:
                keys = select(tickets.c.digest).where(_match_prefix(self._key_prefix))
                excess = keys.order_by(tickets.c.expires.desc()).offset(self._max_count).correlate(None)
                connection.execute(tickets.delete().where(tickets.c.digest.in_(excess)))
        return session_id

    def get(self, session_id: str, data_type: type[T], *, now: datetime) -> T | None:
        """Return the data, or None if `session_id` is unknown or expired."""
        query = select(tickets.c.sealed).where(self._match_id(session_id), tickets.c.expires > now)
        with self._database.open_read_connection() as connection:
            return _decrypt(session_id, connection.scalar(query), data_type)

    def take(self, session_id: str, data_type: type[T], *, now: datetime) -> T | None:
        """Atomically delete the entry and return its data, so that only one caller receives it."""
        statement = (
            tickets.delete().where(self._match_id(session_id), tickets.c.expires > now).returning(tickets.c.sealed)
        )
        with self._database.begin_transaction() as connection:
            return _decrypt(session_id, connection.scalar(statement), data_type)

    def update(self, session_id: str, data: object, *, until: datetime) -> None:
        """Replace the data of an existing entry. A deleted entry is not recreated."""
        statement = (
            tickets.update()
            .where(self._match_id(session_id))
            .values({"expires": until, "sealed": _encrypt(session_id, data)})
        )
        with self._database.begin_transaction() as connection:
            connection.execute(statement)

    def delete(self, session_id: str) -> None:
        with self._database.begin_transaction() as connection:
            connection.execute(tickets.delete().where(self._match_id(session_id)))

    def _match_id(self, session_id: str) -> ColumnElement[bool]:
        return tickets.c.digest == self._build_key(session_id)

    def _build_key(self, session_id: str) -> bytes:
        return self._key_prefix + hash_key(self._kind, session_id)


class SessionListStore:
    """Several items under one id. Each item is a row, so concurrent appends do not overwrite each other."""

    def __init__(self, database: Database, kind: str) -> None:
        self._database = database
        self._kind = kind

    def append(self, session_id: str, data: object, *, until: datetime) -> None:
        key = hash_key(self._kind, session_id) + secrets.token_bytes(_KEY_SUFFIX_BYTES)
        with self._database.begin_transaction() as connection:
            connection.execute(
                tickets.insert(), {"digest": key, "expires": until, "sealed": _encrypt(session_id, data)}
            )

    def get_items(self, session_id: str, data_type: type[T], *, now: datetime) -> list[T]:
        query = select(tickets.c.sealed).where(_match_prefix(hash_key(self._kind, session_id)), tickets.c.expires > now)
        with self._database.open_read_connection() as connection:
            return [
                item
                for ciphertext in connection.scalars(query)
                if (item := _decrypt(session_id, ciphertext, data_type))
            ]

    def delete(self, session_id: str) -> None:
        with self._database.begin_transaction() as connection:
            connection.execute(tickets.delete().where(_match_prefix(hash_key(self._kind, session_id))))


def _match_prefix(prefix: bytes) -> ColumnElement[bool]:
    """Select the rows whose key starts with `prefix`, as a range scan of the primary key."""
    return tickets.c.digest.between(prefix, prefix + b"\xff" * _KEY_SUFFIX_BYTES)


def _decrypt(session_id: str, ciphertext: bytes | None, data_type: type[T]) -> T | None:
    return (
        None
        if ciphertext is None
        else msgspec.json.decode(_derive_cipher(session_id).decrypt(ciphertext), type=data_type)
    )


def _encrypt(session_id: str, data: object) -> bytes:
    return _derive_cipher(session_id).encrypt(msgspec.json.encode(data))


def _derive_cipher(session_id: str) -> Fernet:
    return Fernet(urlsafe_b64encode(hmac.digest(session_id.encode(), b"t1d-cds ticket", "sha256")))
