"""SMART sessions. Each session cookie is scoped to the path of one patient's page, so tabs stay independent."""

import hmac
import secrets
import threading
import time
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any

import msgspec
from flask import g, request, url_for
from werkzeug import Response

from cds_service.config.settings import EhrConfig, Settings
from cds_service.store import Store
from cds_service.web.clock import Clock
from cds_service.web.ehr_gateway import EhrGateway
from cds_service.web.smart import browser_sessions, context, oauth, revocation, scopes
from cds_service.web.smart.browser_sessions import BrowserSessionIndex, SessionEntry
from cds_service.web.smart.cookies import CookieJar
from cds_service.web.smart.errors import PageError, build_relaunch_error
from cds_service.web.smart.scopes import LaunchView
from fhir_mapping.client.search import Deadline, FetchError, FhirClient
from fhir_mapping.inputs import BEST_EFFORT_TYPES

#: The print view opens in a new tab, which does not receive the partitioned cookies of the EHR's frame.
PRINT_ENDPOINT = "outreach.print"

_REFRESH_MARGIN = timedelta(seconds=15)


class SessionData(msgspec.Struct, frozen=True, kw_only=True):
    """The stored state of a session."""

    fhir_server: str
    user: str
    patient: str | None  # None for a worklist session
    scope: str
    csrf: str
    expires_at: datetime = msgspec.field(name="ends")
    token_endpoint: str
    access_token: str
    refresh_token: str | None
    refresh_at: datetime | None = msgspec.field(name="renew_at")
    refresh_count: int = msgspec.field(default=0, name="renewals")
    browser_hash: str = ""  # of the id in the browser cookie
    print_token: str = ""  # opens only the worklist's print view, and only while this session lasts

    @property
    def view(self) -> LaunchView:
        return "clinic" if self.patient is None else "child"


class SmartSession:
    """One request's view of a session. It is the FHIR client's TokenSource, so it must be thread-safe."""

    def __init__(
        self,
        gateway: EhrGateway,
        store: Store,
        clock: Clock,
        browser_index: BrowserSessionIndex,
        ehr: EhrConfig,
        session_id: str,
        data: SessionData,
    ) -> None:
        self.ehr, self.site = ehr, context.get_site_key(ehr)
        self.user, self.csrf, self.scope, self.view = data.user, data.csrf, data.scope, data.view
        self._gateway, self._store, self._clock, self._browser_index = gateway, store, clock, browser_index
        self._session_id, self._data = session_id, data
        self._lock = threading.Lock()
        self._is_token_rejected = False
        self._failure: FetchError | None = None

    @property
    def sign_out_url(self) -> str:
        return url_for(f"smart.leave_{self.view}", site=self.site, patient=self._data.patient)

    @property
    def can_view_worklist(self) -> bool:
        return self.user in self.ehr.outreach_users

    def require_scopes(self, types: Iterable[str], subject: str) -> None:
        """Raise PageError unless the required `types` are granted, so that unreadable records never seem absent."""
        required_types = (name for name in types if name not in BEST_EFFORT_TYPES)
        if ungranted_types := ", ".join(scopes.find_ungranted_types(self.scope, required_types)):
            cause = f"It did not grant the whole of {ungranted_types}. A part could mislead, so nothing is shown."
            raise PageError(403, f"The EHR does not let you read {subject}", cause)

    @property
    def print_token(self) -> str:
        return self._data.print_token

    def get_fhir_client(self) -> FhirClient:
        return self._gateway.get_client(self.ehr, self)

    def get_token(self) -> str:
        with self._lock:
            is_expiring = self._data.refresh_at is not None and self._data.refresh_at <= self._clock.now()
            if (is_expiring or self._is_token_rejected) and not self._failure:
                try:
                    self._data, self._is_token_rejected = self._refresh_session(), False
                except oauth.AuthorizationError as error:
                    is_rejected = not isinstance(error, oauth.AuthorizationUnavailableError)
                    self._failure = FetchError(str(error), status=401 if is_rejected else None)
            if self._failure:
                raise self._failure
            return self._data.access_token

    def invalidate_token(self, token: str) -> None:
        with self._lock:
            self._is_token_rejected |= token == self._data.access_token

    def accepts_csrf(self, csrf: str) -> bool:
        """A second launch for the same page replaces the session cookie, while the first view keeps its form token."""
        owner = (self._data.fhir_server, self.user, self._data.patient)
        return _is_same_token(csrf, self.csrf) or any(
            (entry.fhir_server, entry.user, entry.patient) == owner and _is_same_token(csrf, entry.csrf)
            for entry in self._browser_index.list_entries()
        )

    def _refresh_session(self) -> SessionData:
        """Refresh the tokens under a lock shared by all workers, because a refresh token may be single-use."""
        store, current = self._store, self._data
        if current.refresh_token is None:
            raise oauth.AuthorizationError("the access token has expired")
        key, deadline = ("refresh", self._session_id, str(current.refresh_count)), Deadline.after(oauth.TIMEOUT_SECONDS)
        now = self._clock.now()
        while not store.claims.claim(key, now=now, until=now + timedelta(seconds=3 * oauth.TIMEOUT_SECONDS)):
            if deadline.remaining_seconds <= 0:
                raise oauth.AuthorizationUnavailableError("the EHR's authorization server did not answer")
            time.sleep(0.05)
        try:
            stored = store.sessions.get(self._session_id, SessionData, now=now)
            if stored is None:
                raise oauth.AuthorizationError("the session has ended")
            if stored.refresh_count > current.refresh_count:
                return stored
            tokens = oauth.refresh_tokens(
                self._gateway.get_client(self.ehr), self.ehr, current.token_endpoint, current.refresh_token
            )
            # A response without a refresh token leaves the previous one valid.
            tokens.refresh_token = tokens.refresh_token or current.refresh_token
            refreshed = msgspec.structs.replace(
                current, refresh_count=current.refresh_count + 1, **_build_token_fields(tokens, now)
            )
            store.sessions.update(self._session_id, refreshed, until=refreshed.expires_at)
            return refreshed
        finally:
            store.claims.release(key)


class SessionManager:
    """Creates, loads and ends the sessions of the requesting browser."""

    def __init__(self, settings: Settings, gateway: EhrGateway, store: Store, clock: Clock) -> None:
        self._settings = settings
        self._gateway = gateway
        self._store = store
        self._clock = clock
        self._cookies = CookieJar(settings.get_public_url())
        self._browser_index = BrowserSessionIndex(store, clock, self._cookies)

    def create_session(
        self, ehr: EhrConfig, user: str, patient: str | None, tokens: oauth.TokenResponse, *, scope: str, endpoint: str
    ) -> Response:
        """Store a new session and return a redirect to its page."""
        site = context.get_site_key(ehr)
        now = self._clock.now()
        lifetime = timedelta(minutes=self._settings.session_minutes)
        page_path = _build_page_path(site, patient)
        response = Response(status=303, headers={"Location": page_path})
        # At a shared workstation, the next clinician's launch ends the previous clinician's sessions.
        entries = self._browser_index.list_entries()
        self._end_sessions([entry for entry in entries if entry.fhir_server == ehr.fhir_server and entry.user != user])
        browser_id = self._browser_index.get_or_create_id(response)
        data = SessionData(
            fhir_server=ehr.fhir_server,
            user=user,
            patient=patient,
            scope=scope,
            csrf=secrets.token_urlsafe(32),
            expires_at=now + lifetime,
            token_endpoint=endpoint,
            browser_hash=browser_sessions.hash_id(browser_id),
            **_build_token_fields(tokens, now),
        )
        session_id = self._store.sessions.create(data, until=data.expires_at)
        if patient is None:
            print_token = self._store.print_tokens.create(session_id, until=data.expires_at)
            self._store.sessions.update(
                session_id, msgspec.structs.replace(data, print_token=print_token), until=data.expires_at
            )
        entry = SessionEntry(
            session_id=session_id, fhir_server=ehr.fhir_server, user=user, patient=patient, csrf=data.csrf
        )
        self._browser_index.add_entry(browser_id, entry, data.expires_at)
        self._cookies.set_cookie(response, "session", session_id, page_path, lifetime)
        return response

    def sign_out(self, response: Response) -> None:
        """End all sessions of this browser at every EHR, even if the submitting page's session has expired."""
        if not (entries := self._browser_index.list_entries()):
            raise self.build_session_ended_error()
        if not any(_is_same_token(request.form.get("csrf", ""), entry.csrf) for entry in entries):
            raise build_stale_form_error()
        self._end_sessions(entries)
        self._browser_index.delete_index(response)
        view_args = request.view_args or {}
        self._cookies.clear_cookie(response, "session", _build_page_path(view_args["site"], view_args.get("patient")))

    def get_current_session(self) -> SmartSession:
        """Return the session for the request URL, or raise a 401 PageError."""
        if "smart_session" not in g:
            g.smart_session = self._load_session()
        session: SmartSession = g.smart_session
        return session

    def build_session_ended_error(self) -> PageError:
        ehr = context.get_requested_ehr(self._settings)
        return build_relaunch_error(
            401, "This session has ended.", _get_requested_view(), ehr.fhir_server if ehr else None
        )

    def _load_session(self) -> SmartSession:
        ehr, session_id = context.get_requested_ehr(self._settings), self._cookies.read_cookie("session")
        if is_print := request.endpoint == PRINT_ENDPOINT:
            session_id = self._store.print_tokens.get(request.form.get("token", ""), str, now=self._clock.now())
        data = self._store.sessions.get(session_id, SessionData, now=self._clock.now()) if session_id else None
        if not (ehr and session_id and data):
            raise self.build_session_ended_error()
        patient = (request.view_args or {})["patient"] if _get_requested_view() == "child" else None
        if (data.fhir_server, data.patient) != (ehr.fhir_server, patient):
            raise self.build_session_ended_error()
        if not (is_print or self._browser_index.has_id(data.browser_hash)):
            raise self.build_session_ended_error()
        return SmartSession(self._gateway, self._store, self._clock, self._browser_index, ehr, session_id, data)

    def _end_sessions(self, entries: Iterable[SessionEntry]) -> None:
        """Delete the sessions first, so that they end whether or not the EHR revokes their tokens."""
        session_data = [
            data
            for entry in entries
            if (data := self._store.sessions.take(entry.session_id, SessionData, now=self._clock.now()))
        ]
        for ehr in self._settings.ehr:
            tokens = [
                (token_type, token)
                for data in session_data
                for token_type, token in (("refresh_token", data.refresh_token), ("access_token", data.access_token))
                if token and data.fhir_server == ehr.fhir_server
            ]
            if tokens:
                revocation.revoke_tokens(self._gateway.get_client(ehr), ehr, tokens)


def build_stale_form_error() -> PageError:
    return PageError(403, "This page is out of date", "Nothing was changed. Go back, reload it and try again.")


def _is_same_token(received: str, expected: str) -> bool:
    return hmac.compare_digest(received.encode(), expected.encode())


def _build_token_fields(tokens: oauth.TokenResponse, now: datetime) -> dict[str, Any]:
    refresh_at = None
    if tokens.expires_in is not None:
        lifetime = timedelta(seconds=tokens.expires_in)
        refresh_at = now + lifetime - (min(_REFRESH_MARGIN, lifetime / 4) if tokens.refresh_token else timedelta())
    return {"access_token": tokens.access_token, "refresh_token": tokens.refresh_token, "refresh_at": refresh_at}


def _get_requested_view() -> LaunchView:
    return "clinic" if request.url_rule and request.url_rule.rule.startswith("/smart/<site>/clinic") else "child"


def _build_page_path(site: str, patient: str | None) -> str:
    if patient is None:
        return f"{request.script_root}/smart/{site}/clinic"
    return url_for("smart.child", site=site, patient=patient)
