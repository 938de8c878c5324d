"""The long-lived components of one application, and their life cycle in a process."""

import os
from collections.abc import Callable
from threading import Lock

from flask import Flask

from cds_service.config.settings import Settings
from cds_service.errors import ServiceError
from cds_service.store import open_store
from cds_service.store.retention import start_retention
from cds_service.web.clock import Clock
from cds_service.web.ehr_gateway import EhrGateway
from cds_service.web.metrics import Metrics

EXTENSION_NAME = "t1d-cds"
#: Timeout of one PostgreSQL statement. It exceeds the store's lock timeout.
DATABASE_TIMEOUT_SECONDS = 5


class Components:
    """For the code that assembles or runs the application. A handler is given only the components that it uses.

    No connection stays open and no thread starts before first use, so the process may fork after construction.
    """

    def __init__(self, settings: Settings, clock: Clock) -> None:
        _validate_serving_settings(settings)
        self.settings, self.clock = settings, clock
        self.metrics = Metrics()
        self.gateway = EhrGateway(settings, self.metrics)
        self.metrics.set_model(self.gateway.pack.manifest if self.gateway.pack else None)
        self.store = open_store(settings.database_url, statement_timeout=DATABASE_TIMEOUT_SECONDS)
        self._stop_retention: Callable[[], None] = lambda: None
        self._started_pid: int | None = None
        self._start_lock = Lock()

    def start(self) -> None:
        """Start the background jobs, once in each process: threads do not survive a fork."""
        with self._start_lock:
            if self._started_pid != os.getpid():
                self._stop_retention = start_retention(self.store.database, self.settings.retention_days)
                self._started_pid = os.getpid()

    def close(self) -> None:
        self._stop_retention()
        self.store.close()


def get_components(app: Flask) -> Components:
    components: Components = app.extensions[EXTENSION_NAME]
    return components


def _validate_serving_settings(settings: Settings) -> None:
    if not settings.ehr and not settings.sandbox:
        raise ServiceError("the settings name no [[ehr]], so no caller could be trusted; for test data use --sandbox")
    settings.get_public_url()
    for ehr in settings.ehr:
        if ehr.client_secret:
            ehr.client_secret.get_value()
