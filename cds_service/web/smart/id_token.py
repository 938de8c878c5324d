"""Validate the OpenID Connect ID token and identify the user."""

import re
from collections.abc import Collection
from datetime import datetime
from typing import Any

from authlib.oidc.core import CodeIDToken
from joserfc import jwt
from joserfc.errors import JoseError
from joserfc.jwk import KeySet
from joserfc.jws import JWSRegistry

from cds_service.web.smart.oauth import TIMEOUT_SECONDS, AuthorizationError, TokenResponse
from fhir_mapping.client.rest import decode_response
from fhir_mapping.client.search import Deadline, FhirClient

_ALGORITHMS = ["RS256", "RS384", "RS512", "ES256", "ES384"]
_CLOCK_SKEW_SECONDS = 60
_PRACTITIONER = re.compile(r"(?P<base>https?://[^?#]+/)?(?P<user>Practitioner(Role)?/[^/?#\s]+)(/_history/[^/]+)?")


def fetch_jwks(client: FhirClient, jwks_uri: str) -> dict[str, Any]:
    """Fetch the key set without caching, so that a rotated key works immediately."""
    jwks_client = client.with_token(None).with_trusted_urls([jwks_uri.partition("?")[0]])
    response = jwks_client.request(
        "GET", jwks_uri, Deadline.after(TIMEOUT_SECONDS), headers={"Accept": "application/json"}
    )
    return decode_response(response.body, dict[str, Any])


def get_fhir_user(
    tokens: TokenResponse, jwks: Any, *, issuers: Collection[str], client_id: str, nonce: str, now: datetime
) -> str:
    """Return the `fhirUser` claim, or raise AuthorizationError if the ID token is invalid."""
    if not tokens.id_token:
        raise AuthorizationError("the EHR sent no ID token; it must grant the scopes openid and fhirUser")
    try:
        registry = JWSRegistry(algorithms=_ALGORITHMS, strict_check_header=False)
        token = jwt.decode(tokens.id_token, KeySet.import_key_set(jwks), registry=registry)
        claims = CodeIDToken(
            token.claims,
            token.header,
            {"iss": {"essential": True}, "aud": {"essential": True, "value": client_id}},
            {"client_id": client_id, "nonce": nonce, "access_token": tokens.access_token},
        )
        claims.validate(int(now.timestamp()), _CLOCK_SKEW_SECONDS)
    except JoseError as error:
        claim = f": {error.claim}" if hasattr(error, "claim") else ""
        raise AuthorizationError(f"the EHR's ID token is not valid ({error.error}{claim})") from None
    except (ValueError, TypeError, KeyError):
        raise AuthorizationError("the EHR's ID token or its keys cannot be read") from None
    if not isinstance(issuer := claims["iss"], str) or issuer not in issuers:
        raise AuthorizationError(
            f"the ID token's iss {str(issuer)[:300]!r} is not an accepted issuer;"
            " if it is this EHR's, add it to id_token_issuers in the [[ehr]] table"
        )
    if not isinstance(user := claims.get("fhirUser"), str):
        raise AuthorizationError("the EHR's ID token has no fhirUser")
    return user


def get_practitioner_reference(fhir_user: str, *bases: str) -> str | None:
    """Return a reference such as `Practitioner/7`, or None if the user is not a Practitioner or PractitionerRole.

    A reference outside `bases` stays absolute, so that it cannot match a local user with the same id.
    """
    if not (match := _PRACTITIONER.fullmatch(fhir_user)):
        return None
    base = match["base"] or ""
    return match["user"] if base.rstrip("/") in bases else base + match["user"]
