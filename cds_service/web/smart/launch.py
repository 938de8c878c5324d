"""SMART EHR launch and standalone launch, from the authorization redirect to the session."""

import hmac
import logging
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from hashlib import sha256
from threading import BoundedSemaphore
from typing import Literal, get_args
from urllib.parse import unquote, urlsplit

import msgspec
from flask import after_this_request, redirect, request, url_for
from werkzeug import Response

from cds_service.config.settings import EhrConfig, Settings
from cds_service.store import Store
from cds_service.web.clock import Clock
from cds_service.web.ehr_gateway import EhrGateway
from cds_service.web.smart import id_token, oauth, scopes
from cds_service.web.smart.cookies import CookieJar
from cds_service.web.smart.errors import PageError, PageLink, build_launch_url, build_relaunch_error
from cds_service.web.smart.scopes import LaunchView
from cds_service.web.smart.sessions import SessionManager
from cds_service.web.smart.write_back import WriteBackService
from fhir_mapping.client.authorization import discover_smart_configuration
from fhir_mapping.client.error_reasons import redact_text
from fhir_mapping.client.search import Deadline, FetchError, FhirClient
from fhir_mapping.client.server_urls import is_loopback
from fhir_mapping.inputs import BEST_EFFORT_TYPES

LAUNCH_TTL = timedelta(minutes=10)
MAX_PARAMETER_LENGTH = 4096
#: How many of a worker's threads may wait for EHRs in each phase of a launch. Both phases are unauthenticated.
MAX_CONCURRENT_LAUNCHES = 40

LaunchPhase = Literal["discovery", "token_exchange"]

# The app works without these scopes, and a client that was registered for an earlier release lacks them.
_OPTIONAL_SCOPE = re.compile(rf"(patient|user)/({'|'.join(BEST_EFFORT_TYPES)}|Practitioner|PractitionerRole)\.")

_log = logging.getLogger(__name__)


class LaunchState(msgspec.Struct, frozen=True, kw_only=True):
    """The data stored under the OAuth `state` until the callback."""

    view: LaunchView
    iss: str
    launch: str | None
    scope: str
    browser: str  # cookie value that binds `state` to the initiating browser
    verifier: str
    nonce: str
    issuer: str | None  # from the SMART configuration; Oracle Health's has none
    jwks_uri: str
    token_endpoint: str


class LaunchHandler:
    def __init__(
        self,
        settings: Settings,
        gateway: EhrGateway,
        store: Store,
        clock: Clock,
        sessions: SessionManager,
        write_back: WriteBackService,
    ) -> None:
        self._settings = settings
        self._gateway = gateway
        self._store = store
        self._clock = clock
        self._sessions = sessions
        self._write_back = write_back
        self._cookies = CookieJar(settings.get_public_url())
        # The limit is divided between the EHRs, so that an unresponsive one fails only its own launches.
        self._semaphores = {
            (ehr.fhir_server, phase): BoundedSemaphore(max(2, MAX_CONCURRENT_LAUNCHES // len(settings.ehr)))
            for ehr in settings.ehr
            for phase in get_args(LaunchPhase)
        }

    @contextmanager
    def _limit_concurrency(self, ehr: EhrConfig, phase: LaunchPhase) -> Iterator[None]:
        semaphore = self._semaphores[ehr.fhir_server, phase]
        if not semaphore.acquire(blocking=False):
            _log.warning("a launch was refused: too many are waiting for %s at %s", phase, ehr.fhir_server)
            raise build_relaunch_error(503, "Too many launches are waiting for the EHR. Wait a few seconds.")
        try:
            yield
        finally:
            semaphore.release()

    def start_launch(self, view: LaunchView) -> Response:
        iss, launch_id = request.args.get("iss", ""), request.args.get("launch") or None
        if max(len(iss), len(launch_id or "")) > MAX_PARAMETER_LENGTH:
            raise PageError(
                400, "This launch cannot be used", f"A parameter is longer than {MAX_PARAMETER_LENGTH} characters."
            )
        iss = iss or self._get_default_issuer(view, launch_id)
        ehr = self._require_configured_ehr(iss)
        if self._is_loopback_alias():
            return redirect(self._build_public_url(build_launch_url(view, iss, launch_id)))
        return self._redirect_to_authorization(ehr, view, iss, launch_id)

    def _redirect_to_authorization(
        self, ehr: EhrConfig, view: LaunchView, iss: str, launch_id: str | None, scope: str | None = None
    ) -> Response:
        """`scope` replaces the default scopes."""
        try:
            with self._limit_concurrency(ehr, "discovery"):
                configuration = discover_smart_configuration(
                    FhirClient(iss.rstrip("/")), Deadline.after(oauth.TIMEOUT_SECONDS)
                )
        except FetchError as error:
            raise _build_discovery_error(
                f"the EHR's .well-known/smart-configuration could not be read: {error}"
            ) from None
        if not (configuration.authorization_endpoint and configuration.jwks_uri):
            raise _build_discovery_error("the EHR's SMART configuration must name authorization_endpoint and jwks_uri")
        types, write = self._gateway.get_site_config(ehr).types, self._write_back.get_ehr_block_reason(ehr) is None
        launch = LaunchState(
            view=view,
            iss=iss,
            launch=launch_id,
            scope=scope
            or scopes.build_requested_scopes(
                view, types, configuration.capabilities, from_ehr=bool(launch_id), write=write
            ),
            browser=secrets.token_urlsafe(24),
            verifier=secrets.token_urlsafe(48),
            nonce=secrets.token_urlsafe(24),
            issuer=configuration.issuer,
            jwks_uri=configuration.jwks_uri,
            token_endpoint=configuration.token_endpoint,
        )
        state = self._store.launches.create(launch, until=self._clock.now() + LAUNCH_TTL)
        parameters = {
            "scope": launch.scope,
            "aud": iss,
            "launch": launch_id,
            "nonce": launch.nonce,
            "redirect_uri": self._get_redirect_uri(),
        }
        url = oauth.build_authorization_url(
            ehr, configuration.authorization_endpoint, state=state, verifier=launch.verifier, **parameters
        )
        response = redirect(url)
        self._cookies.set_cookie(
            response, _get_cookie_name(state), launch.browser, url_for("smart.callback"), LAUNCH_TTL
        )
        return response

    def finish_launch(self) -> Response:
        launch = self._consume_launch_state()
        ehr = self._require_configured_ehr(launch.iss)
        if request.args.get("error") == "invalid_scope":
            required_scope = " ".join(name for name in launch.scope.split() if not _OPTIONAL_SCOPE.match(name))
            if required_scope != launch.scope:
                return self._redirect_to_authorization(ehr, launch.view, launch.iss, launch.launch, required_scope)
        try:
            with self._limit_concurrency(ehr, "token_exchange"):
                tokens, fhir_user = self._authenticate_user(launch, ehr)
        except (oauth.AuthorizationError, FetchError) as error:
            _log.warning("a launch failed: %s", error)
            status = 502 if isinstance(error, oauth.AuthorizationUnavailableError | FetchError) else 400
            raise build_relaunch_error(status, f"The launch failed: {error}.", launch.view, launch.iss) from None
        user = id_token.get_practitioner_reference(fhir_user, ehr.fhir_server, launch.iss.rstrip("/"))
        if user is None:
            raise PageError(403, "For clinicians only", "Please ask the diabetes team about anything in the chart.")
        scope = launch.scope if tokens.scope is None else tokens.scope
        patient = _get_launch_patient(launch, tokens) if launch.view == "child" else None
        return self._sessions.create_session(ehr, user, patient, tokens, scope=scope, endpoint=launch.token_endpoint)

    def _consume_launch_state(self) -> LaunchState:
        state = request.args.get("state", "")
        launch = self._store.launches.take(state, LaunchState, now=self._clock.now())
        if launch is None:
            raise build_relaunch_error(400, "This launch has expired, or has been used.")

        @after_this_request
        def clear_launch_cookie(response: Response) -> Response:
            self._cookies.clear_cookie(response, _get_cookie_name(state), url_for("smart.callback"))
            return response

        if not hmac.compare_digest(
            launch.browser.encode(), (self._cookies.read_cookie(_get_cookie_name(state)) or "").encode()
        ):
            link = PageLink(
                "Launch again in a new tab", build_launch_url(launch.view, launch.iss, launch.launch), new_tab=True
            )
            cause = "The browser did not keep the app's cookie. Some browsers refuse cookies inside an EHR's frame."
            raise PageError(400, "Launch again", cause, [link])
        return launch

    def _authenticate_user(self, launch: LaunchState, ehr: EhrConfig) -> tuple[oauth.TokenResponse, str]:
        if "error" in request.args or not request.args.get("code"):
            # Anyone can write these parameters into a link, so their text goes to the log and not to the page.
            fields = filter(None, map(request.args.get, ("error", "error_description", "error_uri")))
            reason = redact_text(unquote(": ".join(fields)), [request.args.get("code", "")])
            _log.warning("the authorization endpoint returned no code: %s", reason or "no reason given")
            raise oauth.AuthorizationError(
                f"the EHR did not allow it ({oauth.sanitize_error_code(request.args.get('error'))})"
            )
        issuers = [issuer for issuer in (launch.issuer, *ehr.id_token_issuers) if issuer]
        # RFC 9207: one EHR's code must not be sent to another.
        if "iss" in request.args and request.args["iss"] not in issuers:
            raise oauth.AuthorizationError("the answer came from another authorization server")
        client, code = self._gateway.get_client(ehr), request.args["code"]
        tokens = oauth.exchange_code(
            client,
            ehr,
            launch.token_endpoint,
            code=code,
            verifier=launch.verifier,
            redirect_uri=self._get_redirect_uri(),
        )
        jwks = id_token.fetch_jwks(client, launch.jwks_uri)
        return tokens, id_token.get_fhir_user(
            tokens, jwks, issuers=issuers, client_id=ehr.client_id, nonce=launch.nonce, now=self._clock.now()
        )

    def _require_configured_ehr(self, iss: str) -> EhrConfig:
        """Return the EHR of `iss`, or raise PageError. Call it before sending any request to `iss`."""
        ehr = self._settings.find_ehr(iss)
        if ehr is None:
            _log.warning("a launch came from an iss that is not the fhir_server of any [[ehr]]")
            raise PageError(
                403, "This EHR is not connected", "The launch came from a server that the settings do not name."
            )
        return ehr

    def _get_default_issuer(self, view: LaunchView, launch_id: str | None) -> str:
        servers = [ehr.fhir_server for ehr in self._settings.ehr]
        if launch_id or not servers:
            raise build_relaunch_error(400, "The launch did not say which EHR it came from.")
        if len(servers) > 1:
            links = [PageLink(url.partition("://")[2], build_launch_url(view, url)) for url in servers]
            raise PageError(400, "Choose an EHR", "Sign in to the EHR that holds the chart.", links)
        return servers[0]

    def _is_loopback_alias(self) -> bool:
        """Detect a loopback host name other than the callback's: a cookie for localhost is not sent to 127.0.0.1."""
        request_url, public_url = urlsplit(request.host_url), urlsplit(self._get_redirect_uri())
        on_loopback = is_loopback(request.host_url) and is_loopback(self._get_redirect_uri())
        return on_loopback and request_url.hostname != public_url.hostname and request_url.port == public_url.port

    def _get_redirect_uri(self) -> str:
        return self._build_public_url(url_for("smart.callback"))

    def _build_public_url(self, path: str) -> str:
        return f"{self._settings.get_public_url()}{path.removeprefix(request.script_root)}"


def _get_launch_patient(launch: LaunchState, tokens: oauth.TokenResponse) -> str:
    if not tokens.patient or "/" in tokens.patient or not tokens.patient.strip("."):
        raise build_relaunch_error(
            400, "The EHR named no patient, so open the child's chart first.", "child", launch.iss
        )
    return tokens.patient


def _get_cookie_name(state: str) -> str:
    """Each launch has its own cookie, so that concurrent launches do not overwrite each other."""
    return f"launch-{sha256(state.encode()).hexdigest()[:12]}"


def _build_discovery_error(cause: str) -> PageError:
    _log.warning("a launch failed: %s", cause)
    return PageError(502, "The launch failed", f"The cause: {cause}.")
