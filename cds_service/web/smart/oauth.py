"""The authorization-code flow with PKCE, as a public or a confidential client."""

import re
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import msgspec
from authlib.common.urls import add_params_to_qs
from authlib.oauth2.auth import ClientAuth
from authlib.oauth2.rfc6749.parameters import prepare_grant_uri, prepare_token_request
from authlib.oauth2.rfc7636 import create_s256_code_challenge

from cds_service.config.settings import EhrConfig
from cds_service.errors import ServiceError
from fhir_mapping.client.authorization import SigningKey, load_signing_key
from fhir_mapping.client.rest import decode_response
from fhir_mapping.client.search import Deadline, FetchError, FhirClient

TIMEOUT_SECONDS = 10


class AuthorizationError(ServiceError):
    """The EHR refused authorization or sent an invalid response. The message holds no code or token."""


class AuthorizationUnavailableError(AuthorizationError):
    """The authorization server is unreachable or failed transiently; a retry may succeed."""


class TokenResponse(msgspec.Struct):
    """A token response. The access token is opaque, and is never decoded."""

    access_token: Annotated[str, msgspec.Meta(min_length=1)]
    expires_in: Annotated[float, msgspec.Meta(ge=-1e9, le=1e10)] | None = None
    scope: str | None = None  # omitted if it equals the requested scope
    refresh_token: str | None = None
    id_token: str | None = None
    patient: str | None = None


class _ErrorResponse(msgspec.Struct):
    error: str


def check_credentials(ehr: EhrConfig) -> None:
    """Load the private key, so that an unreadable key fails at startup instead of during a launch."""
    if ehr.private_key:
        _get_signing_key(ehr.private_key, ehr.key_id)


def build_authorization_url(ehr: EhrConfig, endpoint: str, *, verifier: str, **parameters: Any) -> str:
    challenge = {"code_challenge": create_s256_code_challenge(verifier), "code_challenge_method": "S256"}
    return prepare_grant_uri(endpoint, ehr.client_id, "code", **parameters | challenge)


def exchange_code(
    client: FhirClient, ehr: EhrConfig, endpoint: str, *, code: str, verifier: str, redirect_uri: str
) -> TokenResponse:
    form = prepare_token_request("authorization_code", redirect_uri=redirect_uri, code=code, code_verifier=verifier)
    return _request_tokens(client, ehr, endpoint, form)


def refresh_tokens(client: FhirClient, ehr: EhrConfig, endpoint: str, refresh_token: str) -> TokenResponse:
    return _request_tokens(client, ehr, endpoint, prepare_token_request("refresh_token", refresh_token=refresh_token))


def sanitize_error_code(text: str | None) -> str:
    """Return `text` only if it has the form of an OAuth error code, because it may come from a crafted link."""
    return text if text and re.fullmatch(r"[a-z_]{1,40}", text) else "no reason given"


def post_form(client: FhirClient, ehr: EhrConfig, endpoint: str, form: str, deadline: Deadline) -> bytes:
    """POST `form` with client authentication and return the body. Redirects to other servers are refused."""
    headers, form = _add_client_authentication(ehr, endpoint, form)
    client = client.with_trusted_urls([endpoint.partition("?")[0]])
    return client.request("POST", endpoint, deadline, headers=headers, body=form.encode(), is_idempotent=False).body


def _request_tokens(client: FhirClient, ehr: EhrConfig, endpoint: str, form: str) -> TokenResponse:
    try:
        body = post_form(client, ehr, endpoint, form, Deadline.after(TIMEOUT_SECONDS))
    except FetchError as error:
        error_type = AuthorizationUnavailableError if error.is_transient or error.status is None else AuthorizationError
        raise error_type(f"the EHR gave no access token ({error})") from None
    try:
        return decode_response(body, TokenResponse)
    except FetchError:
        raise AuthorizationError(f"the EHR gave no access token ({_parse_error_code(body)})") from None


def _parse_error_code(body: bytes) -> str:
    """Return the OAuth error code that a server sent with a 2xx status. The other members may hold tokens."""
    try:
        return sanitize_error_code(decode_response(body, _ErrorResponse).error)
    except FetchError:
        return "its response is not a token response"


def _add_client_authentication(ehr: EhrConfig, endpoint: str, form: str) -> tuple[dict[str, str], str]:
    headers = {"Accept": "application/json", "Content-Type": "application/x-www-form-urlencoded"}
    if ehr.private_key:
        fields = _get_signing_key(ehr.private_key, ehr.key_id).build_assertion_fields(ehr.client_id, endpoint)
        return headers, add_params_to_qs(form, fields)
    secret = ehr.client_secret.get_value() if ehr.client_secret else None
    auth = ClientAuth(ehr.client_id, secret, "client_secret_basic" if secret else "none")
    _, prepared, form = auth.prepare("POST", endpoint, headers, form)
    return dict(prepared), form


@cache
def _get_signing_key(path: str, key_id: str | None) -> SigningKey:
    return load_signing_key(Path(path), key_id)
