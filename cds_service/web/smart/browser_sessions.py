"""The server-side index of one browser's sessions. Each session cookie reaches only its own page; sign-out needs all.

A browser cookie holds a random id, under which the index is encrypted. Concurrent first launches each create an id, so
each id has its own cookie name and a browser may hold several.
"""

import secrets
from datetime import datetime, timedelta
from hashlib import sha256

import msgspec
from flask import request
from werkzeug import Response

from cds_service.store import Store
from cds_service.web.clock import Clock
from cds_service.web.smart.cookies import CookieJar

_COOKIE_PREFIX = "browser-"
_MAX_BROWSER_IDS = 16
# An entry outlives its session, so that a page that was left open can still sign out the newer sessions.
_ENTRY_RETENTION = timedelta(days=1)


class SessionEntry(msgspec.Struct, frozen=True, kw_only=True):
    session_id: str = msgspec.field(name="ticket")
    fhir_server: str
    user: str
    patient: str | None
    csrf: str


class BrowserSessionIndex:
    def __init__(self, store: Store, clock: Clock, cookies: CookieJar) -> None:
        self._store = store
        self._clock = clock
        self._cookies = cookies

    def get_or_create_id(self, response: Response) -> str:
        """Return the browser's id, and set its cookie on `response`. The cookie lasts until the browser closes."""
        browser_id = next(iter(self._read_ids()), None) or secrets.token_urlsafe(32)
        self._cookies.set_cookie(response, _get_cookie_name(browser_id), browser_id, _get_cookie_path())
        return browser_id

    def has_id(self, browser_hash: str) -> bool:
        return browser_hash in map(hash_id, self._read_ids())

    def add_entry(self, browser_id: str, entry: SessionEntry, session_end: datetime) -> None:
        self._store.browser_sessions.append(browser_id, entry, until=session_end + _ENTRY_RETENTION)

    def list_entries(self) -> list[SessionEntry]:
        index, now = self._store.browser_sessions, self._clock.now()
        return [
            entry for browser_id in self._read_ids() for entry in index.get_items(browser_id, SessionEntry, now=now)
        ]

    def delete_index(self, response: Response) -> None:
        for browser_id in self._read_ids():
            self._store.browser_sessions.delete(browser_id)
            self._cookies.clear_cookie(response, _get_cookie_name(browser_id), _get_cookie_path())

    def _read_ids(self) -> list[str]:
        return self._cookies.read_by_prefix(_COOKIE_PREFIX)[:_MAX_BROWSER_IDS]


def hash_id(browser_id: str) -> str:
    return sha256(browser_id.encode()).hexdigest()


def _get_cookie_name(browser_id: str) -> str:
    return f"{_COOKIE_PREFIX}{hash_id(browser_id)[:12]}"


def _get_cookie_path() -> str:
    return f"{request.script_root}/smart"
