"""Expiring values stored under random keys."""

from secrets import token_urlsafe
from threading import Lock
from time import monotonic
from typing import Generic, TypeVar

T = TypeVar("T")


class TokenStore(Generic[T]):
    def __init__(self) -> None:
        self._entries: dict[str, tuple[float, T]] = {}
        self._lock = Lock()

    def issue(self, value: T, ttl_seconds: float, key: str | None = None) -> str:
        key = key or token_urlsafe(32)
        now = monotonic()
        with self._lock:
            self._entries = {key: entry for key, entry in self._entries.items() if entry[0] > now}
            self._entries[key] = (now + ttl_seconds, value)
        return key

    def get(self, key: str) -> T | None:
        return _get_unexpired_value(self._entries.get(key))

    def pop(self, key: str) -> T | None:
        """Remove and return the value. Of concurrent callers, only one receives it."""
        with self._lock:
            return _get_unexpired_value(self._entries.pop(key, None))

    def clear(self) -> None:
        with self._lock:
            self._entries = {}


def _get_unexpired_value(entry: tuple[float, T] | None) -> T | None:
    return entry[1] if entry and entry[0] > monotonic() else None
