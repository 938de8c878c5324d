"""The production server: gunicorn with threaded workers, so that a slow FHIR server blocks no other request."""

import gc
import logging
import os
import socket
import struct
from collections.abc import Callable
from typing import Any
from wsgiref.types import WSGIApplication

from gunicorn.app.base import BaseApplication
from gunicorn.glogging import Logger

from cds_service.errors import ServiceError
from cds_service.web import logs, metrics
from cds_service.web.admission_control import WORKER_THREAD_COUNT, get_max_client_connections, raise_open_file_limit
from fhir_mapping.temp_directory import create_temp_directory

CLIENT_TIMEOUT_SECONDS = 30
_SHARED_MEMORY_PATH = "/dev/shm"


def run_server(
    create_app: Callable[[], WSGIApplication],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    workers: int = 1,
    log_level: str = "info",
    on_ready: Callable[[], None] = lambda: None,
    on_worker_start: Callable[[], None] = lambda: None,
    on_exit: Callable[[], None] = lambda: None,
) -> None:
    """Serve until SIGTERM, which lets active requests finish, or SIGINT; then exit the process.

    The application is created once and the workers are forked from it, so a replacement worker has the same
    model. `on_ready` is called when the port accepts connections, `on_worker_start` in each worker after the
    fork, and `on_exit` when a worker or the master ends.
    """
    # Metrics are counted in mapped files, and on a full disk a write to one would kill the worker with SIGBUS.
    parent_directory = _SHARED_MEMORY_PATH if os.access(_SHARED_MEMORY_PATH, os.W_OK) else None
    with _open_listener(host, port) as listener, create_temp_directory(parent_directory) as directory:
        metrics.enable_multiprocess_metrics(directory)
        logs.configure_json_logging(log_level)
        raise_open_file_limit()
        app = create_app()
        # The collector would otherwise walk every library's objects during calls, and unshare their pages.
        gc.freeze()
        options = {
            "bind": f"fd://{os.dup(listener.fileno())}",
            "workers": workers,
            "worker_class": "gthread",
            "worker_tmp_dir": str(directory),
            "threads": WORKER_THREAD_COUNT,  # started only as they are needed
            "worker_connections": get_max_client_connections(),
            "post_worker_init": lambda worker: on_worker_start(),
            "worker_exit": lambda arbiter, worker: on_exit(),
            "on_exit": lambda arbiter: on_exit(),
            "child_exit": lambda arbiter, worker: metrics.remove_worker_gauges(worker.pid),
            "keepalive": 75,  # longer than a load balancer's usual 60, so that it is the one to close
            "limit_request_field_size": 32_768,
            "logger_class": _ForwardingLogger,
            "loglevel": log_level,
            "control_socket_disable": True,
            "when_ready": lambda arbiter: on_ready(),
        }
        listener.close()
        _Gunicorn(app, options).run()


def _open_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise ServiceError(f"cannot listen on {host} port {port}: {reason}") from None
    # Connections inherit these. Without them a client that stops half-way would hold its thread for ever.
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        listener.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", CLIENT_TIMEOUT_SECONDS, 0))
    return listener


class _ForwardingLogger(Logger):  # type: ignore[misc]
    """Passes gunicorn's messages to the process's own handler."""

    def setup(self, cfg: Any) -> None:
        super().setup(cfg)
        self.error_log.handlers = logging.getLogger().handlers[:]


class _Gunicorn(BaseApplication):  # type: ignore[misc]
    def __init__(self, app: WSGIApplication, options: dict[str, Any]) -> None:
        self._app, self._options = app, options
        super().__init__()

    def load_config(self) -> None:
        for name, value in self._options.items():
            self.cfg.set(name, value)

    def load(self) -> WSGIApplication:
        return self._app
