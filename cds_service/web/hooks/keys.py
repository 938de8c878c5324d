"""A cache of one EHR's JWK Set, which is read only from the configured URL or file and follows key rotation."""

import logging
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from threading import BoundedSemaphore, Lock
from typing import Any

import msgspec
from joserfc.errors import JoseError
from joserfc.jwk import ECKey, RSAKey

from cds_service.errors import ServiceError
from fhir_mapping.client import server_urls
from fhir_mapping.client.http import Deadline, FhirClient
from fhir_mapping.errors import SourceError

log = logging.getLogger(__name__)

PublicKey = RSAKey | ECKey

REFRESH_INTERVAL_SECONDS = 300  # the maximum time for which a revoked key is still accepted
MAX_KEY_AGE_SECONDS = 3600  # the maximum age of cached keys while the source is unreachable
_FETCH_TIMEOUT_SECONDS = 3
# Anyone can send an unknown `kid`, so that must not become a way to flood the EHR.
_MAX_READS_PER_WINDOW, _WINDOW_SECONDS = 5, 10
MAX_WAITING_CALLS = 32  # on one key server, so that a hanging one cannot hold all of a worker's threads
_KEY_CLASSES: Mapping[str, type[PublicKey]] = {"RSA": RSAKey, "EC": ECKey}


class KeysUnavailableError(ServiceError):
    """The JWK Set cannot be read, so the token can be neither accepted nor rejected."""


class _JwkSet(msgspec.Struct):
    keys: list[dict[str, Any]]


class KeyCache:
    def __init__(self, source: str) -> None:
        self._source = source
        self._client = FhirClient(server_urls.get_origin(source), max_attempts=1) if "://" in source else None
        self._keys: Mapping[str, PublicKey] = {}
        self._read_at = float("-inf")
        self._attempt_times = deque([float("-inf")], maxlen=_MAX_READS_PER_WINDOW)
        self._read_lock = Lock()
        self._waiting_slots = BoundedSemaphore(MAX_WAITING_CALLS)
        # An invalid file fails start-up; an unreachable server does not.
        if self._client is None:
            self._keys, self._read_at = self.read_keys(), time.monotonic()

    def find_key(self, kid: str) -> PublicKey | None:
        request_time = time.monotonic()
        age = request_time - self._read_at
        usable = kid in self._keys and age < MAX_KEY_AGE_SECONDS
        # A call with a usable cached key does not wait for another call's refresh.
        if (not usable or age > REFRESH_INTERVAL_SECONDS) and self._acquire_read_lock(
            0 if usable else _FETCH_TIMEOUT_SECONDS
        ):
            try:
                self._refresh_keys(request_time)
            finally:
                self._read_lock.release()
        if time.monotonic() - self._read_at >= MAX_KEY_AGE_SECONDS:
            raise KeysUnavailableError("the EHR's keys cannot be read")
        return self._keys.get(kid)

    def _acquire_read_lock(self, timeout: float) -> bool:
        if not timeout:
            return self._read_lock.acquire(blocking=False)
        if not self._waiting_slots.acquire(blocking=False):
            raise KeysUnavailableError("too many calls are already waiting for the EHR's keys")
        try:
            return self._read_lock.acquire(timeout=timeout)
        finally:
            self._waiting_slots.release()

    def _refresh_keys(self, request_time: float) -> None:
        is_already_attempted = self._attempt_times[-1] >= request_time
        is_rate_limited = (
            len(self._attempt_times) == _MAX_READS_PER_WINDOW
            and request_time - self._attempt_times[0] < _WINDOW_SECONDS
        )
        if is_already_attempted or is_rate_limited:
            return
        try:
            self._keys, self._read_at = self.read_keys(), time.monotonic()
        except KeysUnavailableError as error:
            log.warning("%s", error)
        self._attempt_times.append(time.monotonic())

    def read_keys(self) -> Mapping[str, PublicKey]:
        try:
            jwks = msgspec.json.decode(self._read_source(), type=_JwkSet).keys
        except (OSError, SourceError) as error:
            raise KeysUnavailableError(f"cannot read the keys at {self._source}: {error}") from None
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise KeysUnavailableError(f'{self._source} is not a JWK Set: expected {{"keys": [...]}}') from None
        keys = {key.kid: key for key in map(_import_signing_key, jwks) if key and key.kid}
        # An empty set from the EHR revokes every key, but an empty file at start-up is a configuration error.
        if not keys and self._client is None and not self._keys:
            raise KeysUnavailableError(f"{self._source} holds no RSA or EC signing key with a kid")
        return keys

    def _read_source(self) -> str | bytes:
        if self._client is None:
            return Path(self._source).read_text(encoding="utf-8-sig")
        headers = {"Accept": "application/json"}
        return self._client.request("GET", self._source, Deadline.after(_FETCH_TIMEOUT_SECONDS), headers=headers).body


def _import_signing_key(jwk: dict[str, Any]) -> PublicKey | None:
    """RFC 7517 requires unusable keys to be ignored."""
    try:
        return _KEY_CLASSES[jwk["kty"]].import_key(jwk) if jwk.get("use", "sig") == "sig" else None
    except (JoseError, KeyError, TypeError, ValueError):
        return None
