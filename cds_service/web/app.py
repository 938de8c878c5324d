"""The application factory: builds the components and passes them to the blueprints."""

import logging
import time
from collections.abc import Iterable
from urllib.parse import urlsplit
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from flask import Flask, Response, g, request
from jinja2 import StrictUndefined
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from werkzeug.exceptions import HTTPException, MethodNotAllowed

from cds_service.config.settings import Settings
from cds_service.store import Store, StoreError
from cds_service.web.clock import Clock
from cds_service.web.components import EXTENSION_NAME, Components
from cds_service.web.hooks import publications, routes
from cds_service.web.hooks.authentication import ClientAuthenticator
from cds_service.web.hooks.handlers import HookHandler
from cds_service.web.metrics import Metrics, RunAgeCollector
from cds_service.web.responses import build_error_response, build_json_response
from cds_service.web.scheduling import TIME_SLICE_SECONDS, FifoScheduler
from cds_service.web.smart import routes as smart_routes
from cds_service.web.worklist import routes as worklist_routes

log = logging.getLogger(__name__)

_PROBE_ROUTES = frozenset({"/healthz", "/readyz", "/metrics"})


def create_app(settings: Settings, clock: Clock | None = None) -> Flask:
    """Return the application. Errors in the settings, model, keys or database are raised here, at start-up."""
    _raise_malloc_trim_threshold()
    components = Components(settings, clock or Clock())
    clock, gateway, store, metrics = components.clock, components.gateway, components.store, components.metrics
    app = Flask(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = 2**20  # the hooks have limits of their own
    app.extensions[EXTENSION_NAME] = components
    _register_request_logging(app, metrics)
    app.before_request(components.start)
    _register_probes(app, settings, store, clock, metrics)
    # PostgreSQL has no single write lock, and its round trips should overlap.
    scheduler = FifoScheduler(TIME_SLICE_SECONDS if store.database.is_sqlite else 0)
    authenticator = ClientAuthenticator(settings, store.claims, clock, scheduler)
    handler = HookHandler(settings, gateway, store, clock, metrics, scheduler)
    app.register_blueprint(routes.create_blueprint(settings, gateway, authenticator, handler))
    app.register_blueprint(publications.create_blueprint(settings))
    _register_smart_app(app, components)
    if prefix := urlsplit(settings.get_public_url()).path:
        app.wsgi_app = _mount_at_prefix(app.wsgi_app, prefix)  # type: ignore[method-assign, assignment]
    app.register_error_handler(HTTPException, _handle_http_error)
    app.register_error_handler(Exception, _handle_unexpected_error)
    if notice := gateway.get_site_config().notice:
        log.warning("%s", notice)
    return app


def _register_smart_app(app: Flask, components: Components) -> None:
    app.jinja_options = {"trim_blocks": True, "lstrip_blocks": True, "undefined": StrictUndefined}
    for create_blueprint in (smart_routes.create_blueprint, worklist_routes.create_blueprint):
        app.register_blueprint(
            create_blueprint(components.settings, components.gateway, components.store, components.clock)
        )


def _mount_at_prefix(wsgi_app: WSGIApplication, prefix: str) -> WSGIApplication:
    """The proxy strips the path of `public_url` from each request, but links and cookies must include it."""

    def handle_request(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        return wsgi_app({**environ, "SCRIPT_NAME": prefix}, start_response)

    return handle_request


def _raise_malloc_trim_threshold() -> None:
    """glibc keeps freed memory up to twice the largest block it has freed (mallopt(3)), so free a large one now.

    Otherwise each large chart's buffers go back to the kernel, and faulting them in again takes a seventh of the call.
    """
    bytes(16 << 20)


def _register_request_logging(app: Flask, metrics: Metrics) -> None:
    """Requests are labelled by route, because a URL may contain a patient id or an authorization code."""

    @app.before_request
    def start_timer() -> None:
        g.start_time, g.log = time.perf_counter(), {}
        g.route = request.url_rule.rule if request.url_rule else "unknown"

    @app.after_request
    def log_request(response: Response) -> Response:
        seconds, status = time.perf_counter() - g.start_time, response.status_code
        response.headers["X-Content-Type-Options"] = "nosniff"
        metrics.requests.labels(g.route, status).inc()
        metrics.request_seconds.labels(g.route).observe(seconds)
        fields = {"route": g.route, "status": status, "ms": round(seconds * 1000, 1), **g.log}
        log.log(_get_log_level(g.route, status), "request", extra={"fields": fields})
        return response


def _get_log_level(route: str, status: int) -> int:
    if status >= 400:
        return logging.ERROR if status >= 500 else logging.WARNING
    return logging.DEBUG if route in _PROBE_ROUTES else logging.INFO


def _register_probes(app: Flask, settings: Settings, store: Store, clock: Clock, metrics: Metrics) -> None:
    @app.get("/healthz")
    def check_liveness() -> Response:
        return build_json_response({"status": "alive"})

    @app.get("/readyz")
    def check_readiness() -> Response:
        try:
            store.check_health()
            store.claims.check_writable(clock.now())
        except StoreError as error:
            return build_error_response(503, "The database cannot be used", reason=str(error))
        return build_json_response({"status": "ready"})

    @app.get("/metrics")
    def get_metrics() -> Response:
        run_ages = generate_latest(RunAgeCollector(settings, store, clock))
        return Response(metrics.render_exposition() + run_ages, content_type=CONTENT_TYPE_PLAIN_0_0_4)


def _handle_http_error(error: HTTPException) -> Response:
    response = build_error_response(error.code or 500, error.description or error.name)
    if isinstance(error, MethodNotAllowed):
        response.allow.update(error.valid_methods or ())
    return response


def _handle_unexpected_error(error: Exception) -> Response:
    log.error("unexpected error", exc_info=error)
    return build_error_response(500, "The service failed; its log says where")
