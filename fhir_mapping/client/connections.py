"""A requests adapter that enforces a total deadline, even on a server that sends one byte at a time."""

import http.client
import io
import os
import socket
import ssl
import time
from contextvars import ContextVar
from functools import cache
from typing import Any

import urllib3
from requests import PreparedRequest, Response
from requests.adapters import HTTPAdapter
from requests.utils import DEFAULT_CA_BUNDLE_PATH, get_environ_proxies
from urllib3.connection import HTTPConnection, HTTPSConnection

from fhir_mapping.client.server_urls import is_loopback

READ_TIMEOUT = 120.0  # seconds without a byte, whatever the deadline
CONNECT_TIMEOUT = 15.0

#: The `time.monotonic` value by which the response to this thread's current request must be complete.
_deadline: ContextVar[float] = ContextVar("deadline")


class DeadlineAdapter(HTTPAdapter):
    """Connections to one origin. Used without a Session, so no cookie, .netrc entry or redirect is applied."""

    def __init__(self, origin: str, max_connections: int) -> None:
        self._ssl_context = _load_ssl_context() if origin.startswith("https:") else None
        # Resolved once, because the lookup costs as much as a request.
        proxies = {} if is_loopback(origin) else get_environ_proxies(origin)
        self._proxies = {scheme: url if "://" in url else f"http://{url}" for scheme, url in proxies.items()}
        super().__init__(pool_maxsize=max_connections)

    def send_within(self, request: PreparedRequest, seconds: float) -> Response:
        """Return a streaming response whose headers and body must arrive within `seconds`."""
        _deadline.set(time.monotonic() + seconds)
        timeout = min(seconds, CONNECT_TIMEOUT), min(seconds, READ_TIMEOUT)
        return self.send(request, stream=True, timeout=timeout, proxies=self._proxies)

    def init_poolmanager(self, *args: Any, **kwargs: Any) -> None:
        super().init_poolmanager(*args, ssl_context=self._ssl_context, **kwargs)
        self.poolmanager.pool_classes_by_scheme = _POOL_CLASSES

    def proxy_manager_for(self, proxy: str, **kwargs: Any) -> Any:
        manager = super().proxy_manager_for(proxy, ssl_context=self._ssl_context, **kwargs)
        manager.pool_classes_by_scheme = _POOL_CLASSES
        return manager

    def cert_verify(self, *args: Any, **kwargs: Any) -> None:
        """The shared SSL context verifies certificates. The base method would reload the CA bundle per connection."""


@cache
def _load_ssl_context() -> ssl.SSLContext:
    # Shared, because loading the CA certificates takes longer than a round trip.
    context = ssl.create_default_context()
    context.load_verify_locations(os.environ.get("REQUESTS_CA_BUNDLE") or DEFAULT_CA_BUNDLE_PATH)
    return context


class _TimedReader(io.RawIOBase):
    """Shortens the socket timeout before each read, because that timeout restarts with every byte received."""

    def __init__(self, connection: socket.socket, stream: io.RawIOBase) -> None:
        self._connection, self._stream, self._deadline = connection, stream, _deadline.get()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        remaining_seconds = self._deadline - time.monotonic()
        if remaining_seconds <= 0:
            raise TimeoutError
        self._connection.settimeout(min(remaining_seconds, READ_TIMEOUT))
        return self._stream.readinto(buffer)

    def close(self) -> None:
        self._stream.close()
        super().close()


class _TimedResponse(http.client.HTTPResponse):
    def __init__(self, sock: socket.socket, *args: Any, **kwargs: Any) -> None:
        super().__init__(sock, *args, **kwargs)
        self.fp = io.BufferedReader(_TimedReader(sock, self.fp.detach()))


class _PlainConnection(HTTPConnection):
    response_class = _TimedResponse


class _SecureConnection(HTTPSConnection):
    response_class = _TimedResponse


class _PlainPool(urllib3.HTTPConnectionPool):
    ConnectionCls = _PlainConnection


class _SecurePool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _SecureConnection


_POOL_CLASSES: dict[str, Any] = {"http": _PlainPool, "https": _SecurePool}
