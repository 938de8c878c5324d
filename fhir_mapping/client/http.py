"""HTTP requests to one FHIR server, with retries, time and size limits, and a token sent to trusted URLs only."""

import copy
import re
import ssl
import sys
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from threading import BoundedSemaphore, Event
from time import monotonic, sleep
from typing import Literal, Protocol, Self, TypeVar
from urllib.parse import urljoin

import requests
from urllib3 import HTTPHeaderDict, HTTPResponse, Retry, exceptions

from fhir_mapping.client import error_reasons, server_urls
from fhir_mapping.client.connections import DeadlineAdapter
from fhir_mapping.errors import SourceError
from fhir_mapping.parsing.input_limits import decompress_gzip

MAX_RESPONSE_BYTES = 128 * 2**20  # after decompression
MAX_ERROR_BYTES = 2**20
MAX_REDIRECTS = 5
#: Per server and process: the limit on sockets, and on the threads that run searches.
MAX_CONNECTIONS = 128
FHIR_JSON = "application/fhir+json"

#: For unattended jobs: `status` retries cover a ten-minute outage; `other` retries cover any other transient error.
BATCH_RETRY = Retry(total=None, status=16, other=4, backoff_factor=0.5, backoff_max=60, backoff_jitter=0.5)
OUTAGE_STATUSES = frozenset({429, 502, 503, 504})

_HEADERS = {"Accept": FHIR_JSON, "Accept-Encoding": "gzip", "User-Agent": "t1d-cds"}
_TRANSIENT_STATUSES = OUTAGE_STATUSES | {408, 500}
_REDIRECTS = frozenset({301, 302, 303, 307, 308})
_TOKEN = re.compile(r"[!-~]+")
_RETRY_AFTER_PARSER = Retry(retry_after_max=sys.maxsize)

ErrorKind = Literal["status", "timeout", "connection", "tls", "proxy", "invalid"]
T = TypeVar("T")


class FetchError(SourceError):
    """The message holds no URL, token or patient data, and can be logged. `body` may hold patient data."""

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        body: bytes = b"",
        is_transient: bool = False,
        retry_after_seconds: float = 0,
        kind: ErrorKind = "invalid",
        reason: str = "",
    ) -> None:
        super().__init__(message)
        self.status, self.body, self.is_transient = status, body, is_transient
        self.retry_after_seconds = retry_after_seconds
        self.kind: ErrorKind = "status" if status else kind
        self.reason = reason  # the server's own, redacted; also part of the message


@dataclass(frozen=True, slots=True)
class RequestEvent:
    """One attempt at a request, for metrics."""

    seconds: float
    status: int | None  # None if the attempt failed for another cause than its status
    error: ErrorKind | None


@dataclass(frozen=True, slots=True)
class Deadline:
    monotonic_time: float

    @classmethod
    def after(cls, seconds: float) -> Self:
        return cls(monotonic() + seconds)

    @property
    def remaining_seconds(self) -> float:
        return self.monotonic_time - monotonic()


@dataclass(frozen=True, slots=True)
class HttpResponse:
    status: int
    headers: HTTPHeaderDict
    body: bytes


class TokenSource(Protocol):
    def get_token(self) -> str: ...

    def invalidate_token(self, token: str) -> None:
        """Discard `token`, which the server rejected with 401."""


class FhirClient:
    """A thread-safe client for one server. It stores no cookies, so callers share no state."""

    def __init__(
        self,
        base_url: str,
        *,
        max_attempts: int = 3,
        initial_backoff_seconds: float = 0.05,
        observer: Callable[[RequestEvent], None] | None = None,
        max_connections: int = MAX_CONNECTIONS,
    ) -> None:
        self.base_url = server_urls.normalize_base_url(base_url)
        self.thread_slots = BoundedSemaphore(max_connections)
        self._socket_slots = BoundedSemaphore(max_connections)
        self._retry = Retry(
            total=max_attempts - 1, backoff_factor=initial_backoff_seconds, backoff_jitter=initial_backoff_seconds
        )
        self._on_retry: Callable[[FetchError, float], None] | None = None
        self._on_bytes: Callable[[int], None] | None = None
        self._observer = observer
        self._has_responded = Event()
        self.accepted_withheld: Collection[str] = ()
        self._token: str | TokenSource | None = None
        self._trusted_urls: tuple[str, ...] = (self.base_url,)
        self._get_adapter = lru_cache(maxsize=8)(partial(DeadlineAdapter, max_connections=max_connections))

    def with_retry(self, retry: Retry, on_retry: Callable[[FetchError, float], None] | None = None) -> Self:
        """Return a client with this retry policy. `on_retry` receives the error and the delay before each retry."""
        client = copy.copy(self)
        client._retry, client._on_retry = retry, on_retry
        return client

    def with_byte_counter(self, on_bytes: Callable[[int], None]) -> Self:
        """Return a client that reports each decompressed chunk's size, on any thread. `on_bytes` may raise to abort."""
        client = copy.copy(self)
        client._on_bytes = on_bytes
        return client

    def with_token(self, token: str | TokenSource | None) -> Self:
        """Return a client that sends `token` and shares this client's connections."""
        client = copy.copy(self)
        client._token = token
        return client

    def with_accepted_withheld(self, labels: Collection[str]) -> Self:
        """Return a client whose searches do not fail when the server withholds the sub-types in `labels`."""
        client = copy.copy(self)
        client.accepted_withheld = labels
        return client

    def with_trusted_urls(self, urls: Collection[str]) -> Self:
        """Return a client that may also send its token to URLs under `urls`."""
        client = copy.copy(self)
        client._trusted_urls = (*self._trusted_urls, *map(server_urls.normalize_base_url, urls))
        return client

    def owns_url(self, url: str) -> bool:
        return any(server_urls.is_under_base(trusted_url, url) for trusted_url in self._trusted_urls)

    def resolve_url(self, url: str) -> str:
        """Return `url` resolved against the base URL."""
        return _join_url(f"{self.base_url}/", url) if url and url[0] != "?" else self.base_url + url

    def request(
        self,
        method: str,
        url: str,
        deadline: Deadline,
        *,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
        is_idempotent: bool = True,
    ) -> HttpResponse:
        """Return a 2xx response or raise FetchError. Unless `repeatable`, the request is retried only after a 429."""

        def send_request() -> HttpResponse:
            with self._open_response(method, self.resolve_url(url), deadline, headers or {}, body) as response:
                return HttpResponse(response.status_code, response.raw.headers, self._read_body(response))

        return self.call_with_retry(send_request, deadline, is_idempotent=is_idempotent)

    def download(self, url: str, deadline: Deadline, consume: Callable[[Iterator[bytes]], T], *, send_token: bool) -> T:
        """Stream a file, possibly from another host, into `consume`, which is called once per attempt."""
        client = self if send_token else self.with_token(None)

        def send_request() -> T:
            headers = {"Accept": "application/fhir+ndjson"}
            with client._open_response(
                "GET", self.resolve_url(url), deadline, headers, None, allow_external=True
            ) as response:
                return consume(_stream_download(response))

        return self.call_with_retry(send_request, deadline)

    def call_with_retry(self, send_request: Callable[[], T], deadline: Deadline, *, is_idempotent: bool = True) -> T:
        """Apply the retry policy to `send_request`. An adapter's retries miss a truncated body or an expired token."""
        retry = self._retry
        while True:
            try:
                return send_request()
            except FetchError as error:
                if not error.is_transient or not (is_idempotent or error.status == 429):
                    raise
                retry = self._increment_retry(retry, error)
                delay = max(error.retry_after_seconds, retry.get_backoff_time(), retry.backoff_factor)
                if delay >= deadline.remaining_seconds:
                    raise
                if self._on_retry:
                    self._on_retry(error, delay)
            sleep(delay)

    def _increment_retry(self, retry: Retry, error: FetchError) -> Retry:
        """Raise `error` if `retry` is exhausted."""
        # A server that has never responded is more likely misconfigured than restarting.
        is_restarting = error.kind in ("connection", "timeout") and self._has_responded.is_set()
        try:
            if is_restarting or error.status in OUTAGE_STATUSES:
                return retry.increment(response=HTTPResponse(status=error.status or 503))
            return retry.increment(error=error)
        except exceptions.MaxRetryError:
            raise error from None

    @contextmanager
    def _open_response(
        self,
        method: str,
        url: str,
        deadline: Deadline,
        headers: Mapping[str, str],
        body: bytes | None,
        *,
        allow_external: bool = False,
    ) -> Iterator[requests.Response]:
        """Follow redirects here, not in requests, which would send the token to other paths of the same host."""
        for _ in range(MAX_REDIRECTS + 1):
            is_own_url = self.owns_url(url)
            if not is_own_url and not (allow_external and self._is_allowed_external_url(url)):
                raise FetchError("a link or redirect leads away from the server")
            token = self._get_token() if is_own_url else None
            bearer = {"Authorization": f"Bearer {token}"} if token else {}
            with self._send_request(method, url, deadline, {**_HEADERS, **headers, **bearer}, body) as response:
                status = response.status_code
                if 200 <= status < 300:
                    yield response
                    return
                error_body = _read_error_body(response)
                # After 301 to 303 a POST would turn into a GET, and seem to have worked.
                is_redirect = status in _REDIRECTS and (method == "GET" or status >= 307)
                if not is_redirect or "Location" not in response.headers:
                    raise self._build_status_error(response, error_body, token)
                url = _join_url(url, response.headers["Location"])
        raise FetchError(f"more than {MAX_REDIRECTS} redirects")

    def _is_allowed_external_url(self, url: str) -> bool:
        # A remote server must not redirect the client to a loopback port.
        allow_loopback = server_urls.is_loopback(self.base_url)
        return server_urls.is_secure_transport(url) and (allow_loopback or not server_urls.is_loopback(url))

    def _get_token(self) -> str | None:
        token = self._token if self._token is None or isinstance(self._token, str) else self._token.get_token()
        if token and not _TOKEN.fullmatch(token):
            raise FetchError("the access token holds characters that a header cannot carry")
        return token

    def _build_status_error(self, response: requests.Response, body: bytes, token: str | None) -> FetchError:
        status = response.status_code
        is_transient = status in _TRANSIENT_STATUSES
        if status == 401 and token and self._token and not isinstance(self._token, str):
            self._token.invalidate_token(token)
            is_transient = True
        reason = error_reasons.extract_reason(response.request, status, response.headers, body)
        retry_after_seconds = parse_retry_after(HttpResponse(status, response.raw.headers, body))
        message = f"the server answered {status}"
        message += f" with Retry-After {retry_after_seconds:,.0f} s" if retry_after_seconds else ""
        message += f": {reason}" if reason else ""
        for secret in error_reasons.get_secrets(response.request):
            body = re.sub(rb"(?<!\w)%s(?!\w)" % re.escape(secret.encode()), b"[redacted]", body)
        return FetchError(
            message,
            status=status,
            body=body,
            is_transient=is_transient,
            retry_after_seconds=retry_after_seconds,
            reason=reason,
        )

    @contextmanager
    def _send_request(
        self, method: str, url: str, deadline: Deadline, headers: Mapping[str, str], body: bytes | None
    ) -> Iterator[requests.Response]:
        if deadline.remaining_seconds <= 0 or not self._socket_slots.acquire(
            timeout=max(deadline.remaining_seconds, 0)
        ):
            raise build_timeout_error()
        start_time = monotonic()
        status: int | None = None
        error_kind: ErrorKind | None = None
        try:
            try:
                request = _prepare_request(method, url, headers, body)
                response = self._get_adapter(server_urls.get_origin(url)).send_within(
                    request, max(deadline.remaining_seconds, 0.001)
                )
            except (requests.RequestException, exceptions.HTTPError) as error:
                raise _translate_error(error) from None
            self._has_responded.set()
            with response:
                status = response.status_code
                yield response
        except FetchError as error:
            status, error_kind = error.status, error.kind
            raise
        finally:
            self._socket_slots.release()
            if self._observer:
                self._observer(RequestEvent(monotonic() - start_time, status, error_kind))

    def _read_body(self, response: requests.Response) -> bytes:
        chunks, byte_count = [], 0
        for chunk in _stream_body(response):
            byte_count += len(chunk)
            if byte_count > MAX_RESPONSE_BYTES:
                raise FetchError(f"a response is larger than the limit of {MAX_RESPONSE_BYTES // 2**20} MB")
            if self._on_bytes:
                self._on_bytes(len(chunk))
            chunks.append(chunk)
        return b"".join(chunks)


def parse_retry_after(response: HttpResponse) -> float:
    """Return the Retry-After header, a number or a date, in seconds; 0 if it is absent or invalid."""
    try:
        return _RETRY_AFTER_PARSER.parse_retry_after(response.headers.get("Retry-After", "0"))
    except (exceptions.InvalidHeader, ValueError, OverflowError):
        return 0


def build_timeout_error() -> FetchError:
    return FetchError("the server did not answer in time", is_transient=True, kind="timeout")


def _prepare_request(method: str, url: str, headers: Mapping[str, str], body: bytes | None) -> requests.PreparedRequest:
    """Omit the steps for cookies and `auth`. The latter would replace the token by credentials in a link's userinfo."""
    request = requests.PreparedRequest()
    request.prepare_method(method)
    request.prepare_url(url, None)
    request.prepare_headers(headers)
    request.prepare_body(body, None)
    return request


def _translate_error(error: Exception) -> FetchError:
    """The libraries' own messages quote the URL, which identifies the patient."""
    cause = error.args[0] if isinstance(error, requests.RequestException) and error.args else error
    cause = cause.reason if isinstance(cause, exceptions.MaxRetryError) else cause
    if isinstance(cause, exceptions.ProxyError):
        return FetchError("the proxy could not be reached, or refused", is_transient=True, kind="proxy")
    if isinstance(cause, exceptions.NewConnectionError):
        return FetchError("the server could not be reached", is_transient=True, kind="connection")
    if isinstance(cause, exceptions.TimeoutError):
        return build_timeout_error()
    if isinstance(cause, exceptions.SSLError):
        reason = cause.args[0].verify_message if isinstance(cause.args[0], ssl.SSLCertVerificationError) else None
        message = f"no secure connection could be made ({reason or 'TLS failed'})"
        return FetchError(message, is_transient=not reason, kind="tls")
    if isinstance(error, ValueError):
        return FetchError("the request has an invalid URL, header or proxy setting")
    if isinstance(cause, exceptions.DecodeError):
        return FetchError("the response cannot be decompressed", is_transient=True)
    return FetchError("the connection failed before the response was complete", is_transient=True, kind="connection")


def _join_url(url: str, link: str) -> str:
    try:
        return urljoin(url, link)
    except ValueError:
        raise FetchError("a link or redirect is not a valid URL") from None


def _stream_body(response: requests.Response, *, decode_content: bool = True) -> Iterator[bytes]:
    try:
        yield from response.raw.stream(2**18, decode_content=decode_content)
    except exceptions.HTTPError as error:
        raise _translate_error(error) from None


def _stream_download(response: requests.Response) -> Iterator[bytes]:
    """Verify the gzip trailer, which urllib3 does not: NDJSON that is truncated at a line boundary still parses."""
    if "gzip" not in response.headers.get("Content-Encoding", "").lower():
        yield from _stream_body(response)
        return
    try:
        yield from decompress_gzip(_stream_body(response, decode_content=False))
    except zlib.error:
        raise FetchError("the gzip response is truncated or corrupt", is_transient=True) from None


def _read_error_body(response: requests.Response) -> bytes:
    body = b""
    for chunk in _stream_body(response):
        body += chunk
        if len(body) >= MAX_ERROR_BYTES:
            break
    return body
