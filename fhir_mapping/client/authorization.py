"""SMART discovery and SMART Backend Services authorization."""

import json
import re
import threading
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import msgspec
from authlib.oauth2.rfc7523 import JWTBearerClientAssertion, private_key_jwt_sign
from joserfc.errors import JoseError
from joserfc.jwk import ECKey, RSAKey

from fhir_mapping.client import server_urls
from fhir_mapping.client.http import Deadline, FetchError, FhirClient
from fhir_mapping.client.operation_outcomes import AccessRefusedError
from fhir_mapping.client.rest import decode_response
from fhir_mapping.client.scopes import format_read_scopes
from fhir_mapping.errors import SourceError
from fhir_mapping.inputs import BEST_EFFORT_TYPES, EXTRA_TYPES

_ASSERTION_TTL_SECONDS = 240  # SMART's maximum is 300; the rest allows for clock skew
_JSON_HEADERS = {"Accept": "application/json"}


class SmartConfiguration(msgspec.Struct):
    token_endpoint: str
    authorization_endpoint: str | None = None
    issuer: str | None = None
    jwks_uri: str | None = None
    revocation_endpoint: str | None = None
    capabilities: list[str] = []


def discover_smart_configuration(client: FhirClient, deadline: Deadline) -> SmartConfiguration:
    response = client.with_token(None).request(
        "GET", ".well-known/smart-configuration", deadline, headers=_JSON_HEADERS
    )
    configuration = decode_response(response.body, SmartConfiguration)
    for name in ("token_endpoint", "authorization_endpoint", "jwks_uri", "revocation_endpoint"):
        if (url := getattr(configuration, name)) is not None:
            if not server_urls.is_secure_transport(url := client.resolve_url(url)):
                raise FetchError(f"the server's {name} is not an https address")
            setattr(configuration, name, url)
    return configuration


@dataclass(frozen=True, slots=True)
class SigningKey:
    key: RSAKey | ECKey
    key_id: str

    @property
    def algorithm(self) -> str:
        return "RS384" if isinstance(self.key, RSAKey) else "ES384"

    def build_assertion_fields(self, client_id: str, token_url: str) -> dict[str, str]:
        """Return the form fields that authenticate one token request (RFC 7523)."""
        assertion = private_key_jwt_sign(
            self.key,
            client_id,
            token_url,
            self.algorithm,
            header={"kid": self.key_id},
            expires_in=_ASSERTION_TTL_SECONDS,
        )
        return {"client_assertion_type": JWTBearerClientAssertion.CLIENT_ASSERTION_TYPE, "client_assertion": assertion}

    def export_public_jwk(self) -> dict[str, Any]:
        """Return the public key as a member of the JWK Set that an EHR registers."""
        members = {name: value for name, value in self.key.as_dict(private=False).items() if name != "key_ops"}
        return members | {"kid": self.key_id, "alg": self.algorithm, "use": "sig"}


def load_signing_key(path: Path, key_id: str | None = None) -> SigningKey:
    """Read a PEM, JWK or JWK Set file. The key id is `key_id`, else the JWK's `kid`, else its RFC 7638 thumbprint."""
    try:
        text = path.read_text(encoding="utf-8-sig").strip()
        document = json.loads(text) if text.startswith("{") else {"keys": [text]}
        entries = msgspec.convert(document.get("keys", [document]), list[str | dict[str, Any]])
    except ValueError:
        raise SourceError(f"{path} is neither a PEM file nor a JWK") from None
    keys = [key for item in entries if (key := _import_private_key(item))]
    keys = [key for key in keys if key.kid == key_id] or keys
    if len(keys) != 1:
        raise SourceError(f"expected one unencrypted RSA or P-384 private key in {path}, found {len(keys)}")
    return SigningKey(keys[0], key_id or keys[0].kid or keys[0].thumbprint())


def _import_private_key(entries: str | dict[str, Any]) -> RSAKey | ECKey | None:
    for key_class in (RSAKey, ECKey):
        try:
            key = key_class.import_key(entries)
            if key.is_private and (isinstance(key, RSAKey) or key.curve_name == "P-384"):
                return key
        except (JoseError, ValueError, TypeError, KeyError):
            continue
    return None


class _Grant(msgspec.Struct):
    access_token: str
    expires_in: float = 300
    scope: str | None = None


class BackendTokens:
    """A token source that renews each token before it expires, because an export outlasts many tokens."""

    def __init__(self, client: FhirClient, client_id: str, key: SigningKey, types: Collection[str]) -> None:
        try:
            configuration = discover_smart_configuration(client, Deadline.after(60))
        except FetchError as error:
            raise SourceError(f"cannot read {client.base_url}/.well-known/smart-configuration: {error}") from None
        self._url, self._client_id, self._key = configuration.token_endpoint, client_id, key
        self._client = client.with_token(None).with_trusted_urls([self._url.partition("?")[0]])
        self._scope = format_read_scopes("system", types, configuration.capabilities)
        self._required_types = [
            name for name in types if name not in ("Medication", "Group")
        ]  # not read by every export
        self._lock = threading.Lock()
        self._token, self._expiry = "", Deadline.after(0)

    def get_token(self) -> str:
        with self._lock:
            if self._expiry.remaining_seconds <= 0:
                self._renew_token()
            return self._token

    def invalidate_token(self, token: str) -> None:
        with self._lock:
            if token == self._token:
                self._expiry = Deadline.after(0)

    def _renew_token(self) -> None:
        deadline = Deadline.after(600)
        try:
            grant = self._client.call_with_retry(lambda: self._request_token(deadline), deadline)
        except FetchError as error:
            message = f"no access token for client {self._client_id}: {error}"
            if b"invalid_scope" not in error.body:
                raise SourceError(message) from None
            # The error names no scope. These are the ones most often not registered.
            suspect_types = [name for name in self._required_types if name in (*EXTRA_TYPES, *BEST_EFFORT_TYPES)]
            raise AccessRefusedError(message, suspect_types) from None
        # A server may grant fewer scopes than requested, and then silently omit those types from an export.
        granted = set(re.findall(r"system/([\w*]+)\.", grant.scope or ""))
        if (
            granted
            and "*" not in granted
            and (missing_types := [name for name in self._required_types if name not in granted])
        ):
            raise AccessRefusedError(
                f"client {self._client_id} was not granted access to {', '.join(missing_types)}", missing_types
            )
        self._token, self._expiry = grant.access_token, Deadline.after(0.8 * grant.expires_in)

    def _request_token(self, deadline: Deadline) -> _Grant:
        form = {"grant_type": "client_credentials", "scope": self._scope}
        form |= self._key.build_assertion_fields(self._client_id, self._url)
        headers = _JSON_HEADERS | {"Content-Type": "application/x-www-form-urlencoded"}
        body = urlencode(form).encode()
        response = self._client.request("POST", self._url, deadline, headers=headers, body=body, is_idempotent=False)
        return decode_response(response.body, _Grant)
