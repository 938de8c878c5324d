"""A threaded loopback server. The EHR and the service call each other, so requests must run concurrently."""

import logging
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Thread
from wsgiref.types import WSGIApplication

from werkzeug.serving import WSGIRequestHandler, make_server

from cds_service.errors import ServiceError

HOST = "127.0.0.1"
_SHUTDOWN_POLL_SECONDS = 0.02


class _SilentRequestHandler(WSGIRequestHandler):
    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """Log nothing, because request URLs contain authorization codes."""


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={value!r}" for name, value in getattr(record, "fields", {}).items())
        return f"{record.levelname.lower()}: {record.message}{fields}"


def configure_text_logging() -> None:
    """Print warnings and errors with their fields, such as a failed request's route, status and reason."""
    handler = logging.StreamHandler()
    handler.setFormatter(_TextFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)


def open_listener(port: int) -> socket.socket:
    """Bind a loopback socket; `port` 0 selects a free port. Raises ServiceError on failure."""
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise ServiceError(f"cannot listen on port {port} ({reason}); try another --port") from None


def get_listener_origin(listener: socket.socket) -> str:
    return f"http://{HOST}:{listener.getsockname()[1]}"


@contextmanager
def serve_on_listener(listener: socket.socket, app: WSGIApplication) -> Iterator[None]:
    port = listener.getsockname()[1]
    server = make_server(HOST, port, app, threaded=True, request_handler=_SilentRequestHandler, fd=listener.fileno())
    Thread(target=server.serve_forever, args=(_SHUTDOWN_POLL_SECONDS,), daemon=True).start()
    try:
        yield
    finally:
        server.shutdown()


@contextmanager
def serve_app(make_app: Callable[[str], WSGIApplication], port: int = 0) -> Iterator[str]:
    """Serve `make_app(origin)` until the context exits, and yield the origin."""
    with open_listener(port) as listener, serve_on_listener(listener, make_app(get_listener_origin(listener))):
        yield get_listener_origin(listener)
