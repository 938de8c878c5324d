"""Request handling shared by all pages: security headers, CSRF checks, silent mode and error pages."""

import logging
from urllib.parse import urlsplit

from flask import Blueprint, g, render_template, request
from werkzeug import Response
from werkzeug.datastructures import MultiDict
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge

from cds_service.config.settings import EhrConfig, Settings
from cds_service.store import StoreError
from cds_service.web.admission_control import ServiceBusyError
from cds_service.web.smart import context
from cds_service.web.smart.errors import PageError
from cds_service.web.smart.sessions import PRINT_ENDPOINT, SessionManager, build_stale_form_error
from fhir_mapping.client.search import FetchError, IncompleteChartError
from fhir_mapping.errors import SourceError

MAX_FORM_BYTES = 64 * 1024

_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors "
)
_SIGN_OUT_ENDPOINTS = ("smart.leave_child", "smart.leave_clinic")
_OUTREACH_FORM_ENDPOINTS = ("outreach.save", "outreach.assign")
_log = logging.getLogger(__name__)


class PageGuard:
    def __init__(self, settings: Settings, sessions: SessionManager) -> None:
        self._settings = settings
        self._sessions = sessions

    def protect_blueprint(self, blueprint: Blueprint) -> None:
        blueprint.before_request(self._check_request)
        blueprint.after_request(self._add_security_headers)
        blueprint.context_processor(lambda: {"smart_session": g.get("smart_session")})
        blueprint.register_error_handler(Exception, self._render_error_page)

    def _check_request(self) -> None:
        if _is_static():
            return
        if self._settings.silent:
            raise PageError(
                403, "Not in use yet", "This service is in silent mode while it is evaluated, and shows nothing."
            )
        if request.method == "POST":
            request.max_content_length = MAX_FORM_BYTES
            # The cookies need SameSite=None to work in an iframe, so a CSRF token is required.
            if request.endpoint in _SIGN_OUT_ENDPOINTS:
                return  # sign-out checks the token itself, because it also works from a page whose session has expired
            if request.endpoint == PRINT_ENDPOINT:
                return  # it changes nothing, and is authenticated by a token instead of a cookie
            if not self._sessions.get_current_session().accepts_csrf(request.form.get("csrf", "")):
                raise build_stale_form_error()

    def _add_security_headers(self, response: Response) -> Response:
        ehr = context.get_requested_ehr(self._settings)
        ancestors = {
            origin for config in ([ehr] if ehr else self._settings.ehr) for origin in _list_frame_ancestors(config)
        }
        response.headers["Content-Security-Policy"] = _CONTENT_SECURITY_POLICY + (
            " ".join(sorted(ancestors)) or "'none'"
        )
        response.headers["Referrer-Policy"] = "no-referrer"
        if not _is_static():
            response.headers["Cache-Control"] = "no-store"
        return response

    def _render_error_page(self, error: Exception) -> tuple[str, int]:
        page_error = self._to_page_error(error)
        if page_error.status == 401:
            g.pop("smart_session", None)
        page = render_template(
            "smart/message.html",
            title=page_error.title,
            text=page_error.text,
            links=page_error.links,
            unsaved_form=_get_unsaved_form(),
            can_retry=page_error.status >= 500,
        )
        return page, page_error.status

    def _to_page_error(self, error: Exception) -> PageError:
        if isinstance(error, PageError):
            return error
        if isinstance(error, HTTPException):
            return PageError(error.code or 500, error.name, error.description or "")
        if isinstance(error, SourceError):
            _log.warning("a page could not read the EHR: %s", error)
            return self._build_fetch_error(error)
        if isinstance(error, StoreError | ServiceBusyError):
            _log.error("a page could not be served: %s", error)
            return PageError(503, "The service is not available", "Reload the page in a little while.")
        _log.error("a page failed", exc_info=error)
        return PageError(500, "Something went wrong", "The page could not be made. The fault has been logged.")

    def _build_fetch_error(self, error: SourceError) -> PageError:
        failures = error.missing.values() if isinstance(error, IncompleteChartError) else [error]
        statuses = {failure.status for failure in failures if isinstance(failure, FetchError)}
        if 401 in statuses:
            return self._sessions.build_session_ended_error()
        detail = f"Nothing is shown from part of a chart, because it could mislead. The cause: {error}."
        if 403 in statuses:
            return PageError(403, "The EHR does not let you read all of this chart", detail)
        return PageError(502, "The chart could not be read", f"{detail} Reload the page to try again.")


def _get_unsaved_form() -> MultiDict[str, str] | None:
    """Return the outreach form of a failed request, so that the error page can keep what the user typed."""
    if request.endpoint not in _OUTREACH_FORM_ENDPOINTS or request.headers.get("Sec-Fetch-Site") == "cross-site":
        return None
    try:
        return request.form
    except RequestEntityTooLarge:
        return None


def _is_static() -> bool:
    return request.endpoint == f"{request.blueprint}.static"


def _list_frame_ancestors(ehr: EhrConfig) -> list[str]:
    urls = map(urlsplit, ehr.frame_origins or [ehr.fhir_server, ehr.issuer or ""])
    return [f"{url.scheme}://{url.netloc}" for url in urls if url.scheme in ("http", "https")]
