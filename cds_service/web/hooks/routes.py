"""The CDS Hooks endpoints and their CORS policy. An error becomes an HTTP status, never an empty list of cards."""

from functools import partial

from flask import Blueprint, Response, g, request
from werkzeug.exceptions import Forbidden, NotFound

from cds_service.config.settings import EhrConfig, Settings
from cds_service.config.suggestions import SuggestionsSection
from cds_service.store import StoreError
from cds_service.web.admission_control import ServiceBusyError
from cds_service.web.ehr_gateway import EhrGateway
from cds_service.web.hooks import catalogue, limits, messages, suggestions
from cds_service.web.hooks.authentication import AuthenticationError, ClientAuthenticator
from cds_service.web.hooks.catalogue import HookDefinition
from cds_service.web.hooks.handlers import HookHandler
from cds_service.web.hooks.keys import KeysUnavailableError
from cds_service.web.responses import build_error_response, build_json_response
from fhir_mapping.client.server_urls import is_loopback
from fhir_mapping.errors import SourceError


def create_blueprint(
    settings: Settings, gateway: EhrGateway, authenticator: ClientAuthenticator, handler: HookHandler
) -> Blueprint:
    hooks = Blueprint("hooks", __name__)
    for suggestion_settings in {SuggestionsSection(), *(ehr.suggestions for ehr in settings.ehr)}:
        suggestions.validate_templates(suggestion_settings)

    def authenticate_request() -> EhrConfig | None:
        """Call this before reading the body, so that an unauthenticated request uses no memory."""
        _reject_unknown_origin(settings)
        authorization = request.headers.get("Authorization", "")
        # The demo is a sandbox with a configured issuer, so its tokens are verified.
        if settings.sandbox and not (authorization and authenticator.has_issuers):
            return None
        ehr = authenticator.authenticate_caller(authorization, request.path)
        g.log["ehr"] = ehr.issuer
        return ehr

    @hooks.get("/cds-services", strict_slashes=False)
    def get_discovery() -> Response:
        ehr = authenticate_request()
        read_requests = ehr is None or ehr.suggestions.read_requests
        document = catalogue.build_discovery_document(gateway.get_site_config(ehr), read_requests=read_requests)
        return build_json_response(document)

    @hooks.post("/cds-services/<name>")
    def post_call(name: str) -> Response:
        hook, ehr = _get_hook(name), authenticate_request()
        with gateway.open_reservation(ehr) as reservation:
            message = messages.parse_hook_call(limits.read_call_body(reservation))
            response = build_json_response({"cards": handler.handle_call(ehr, hook, message, reservation)})
        # Freeing a large chart takes a tenth of the call, so the callback holds it until the response is sent.
        response.call_on_close(lambda: message)
        return response

    @hooks.post("/cds-services/<name>/feedback")
    def post_feedback(name: str) -> Response:
        hook, ehr = _get_hook(name), authenticate_request()
        message = messages.parse_feedback_call(limits.read_feedback_body())
        # A card may have been deleted by retention. Rejecting the batch would make the EHR retry it indefinitely.
        g.log["unknown_cards"] = handler.store_feedback(ehr, hook, message)
        return build_json_response({})

    hooks.after_request(partial(_add_cors_headers, settings=settings))
    hooks.register_error_handler(messages.MalformedRequestError, lambda error: build_error_response(400, str(error)))
    hooks.register_error_handler(AuthenticationError, _handle_authentication_error)
    hooks.register_error_handler(SourceError, _handle_source_error)
    for error_class in (ServiceBusyError, KeysUnavailableError, StoreError):
        hooks.register_error_handler(error_class, _handle_transient_error)
    return hooks


def _get_hook(name: str) -> HookDefinition:
    if name not in catalogue.HOOKS:
        raise NotFound(f"There is no such service; the services are {' and '.join(catalogue.HOOKS)}")
    g.route = request.path
    return catalogue.HOOKS[name]


def _handle_authentication_error(error: AuthenticationError) -> Response:
    response = build_error_response(401, "The caller could not be authenticated", reason=str(error))
    response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _handle_source_error(error: SourceError) -> Response:
    return build_error_response(412, f"No assessment was made: {error}")


def _handle_transient_error(error: Exception) -> Response:
    response = build_error_response(503, "The service cannot answer just now; its log says why", reason=str(error))
    response.headers["Retry-After"] = "5"
    return response


def _is_allowed_origin(origin: str, settings: Settings) -> bool:
    return origin in settings.browser_origins or (settings.sandbox and is_loopback(origin))


def _reject_unknown_origin(settings: Settings) -> None:
    """Browsers send a simple POST without a preflight request, and the sandbox requires no token."""
    if settings.sandbox and request.origin and not _is_allowed_origin(request.origin, settings):
        raise Forbidden("Pages may call the sandbox only from loopback and the public CDS Hooks Sandbox")


def _add_cors_headers(response: Response, settings: Settings) -> Response:
    response.headers["Vary"] = "Origin"
    if request.origin and _is_allowed_origin(request.origin, settings):
        response.headers["Access-Control-Allow-Origin"] = request.origin
        if request.method == "OPTIONS":
            response.headers["Access-Control-Allow-Methods"] = "GET, POST"
            response.headers["Access-Control-Allow-Headers"] = "Authorization, Content-Type"
            response.headers["Access-Control-Max-Age"] = "600"
            # Chromium asks this before a public page may call a private address.
            response.headers["Access-Control-Allow-Private-Network"] = "true"
    return response
