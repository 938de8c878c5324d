"""Authenticate the calling EHR by the client JWT that CDS Hooks requires on every call."""

from datetime import UTC, datetime
from typing import Annotated

import msgspec
from joserfc import jws
from joserfc.errors import JoseError
from msgspec import Meta, Struct

from cds_service.config.settings import EhrConfig, Settings
from cds_service.errors import ServiceError
from cds_service.store.idempotency import IdempotencyStore
from cds_service.web.clock import Clock
from cds_service.web.hooks.keys import KeyCache
from cds_service.web.scheduling import FifoScheduler

ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512")
CLOCK_SKEW_SECONDS = 60
MAX_TOKEN_LIFETIME_SECONDS = 24 * 3600  # each `jti` is remembered until its token expires


class AuthenticationError(ServiceError):
    """The message is only logged; the caller receives a generic 401."""


class _JwtHeader(Struct):
    alg: str
    kid: str
    typ: str = "JWT"
    jku: str | None = None


class _ClientClaims(Struct):
    iss: str
    aud: str | list[str]
    exp: float
    iat: float
    jti: Annotated[str, Meta(min_length=1)]
    nbf: float = 0


class ClientAuthenticator:
    def __init__(
        self, settings: Settings, used_tokens: IdempotencyStore, clock: Clock, scheduler: FifoScheduler
    ) -> None:
        self._scheduler = scheduler
        self._public_url, self._used_tokens, self._clock = settings.get_public_url(), used_tokens, clock
        self._issuers = {ehr.issuer: (ehr, KeyCache(ehr.jwks)) for ehr in settings.ehr if ehr.jwks}
        # Some EHRs add header fields of their own, and a certificate chain makes a header long.
        self._registry = jws.JWSRegistry(algorithms=ALGORITHMS, strict_check_header=False)
        self._registry.max_header_length = 8192

    @property
    def has_issuers(self) -> bool:
        return bool(self._issuers)

    def authenticate_caller(self, authorization: str, path: str) -> EhrConfig:
        """Verify the single-use JWT for the endpoint at `path`, and return its issuer's config."""
        token, header, claims = self._parse_token(authorization)
        if claims.iss not in self._issuers:
            raise AuthenticationError(f"the issuer {claims.iss[:200]!r} is not in the settings")
        ehr, keys = self._issuers[claims.iss]
        self._check_signature(token, header, ehr, keys)
        _check_audience(claims, [self._public_url + path, *ehr.audiences])
        now = self._clock.now()
        _check_times(claims, now.timestamp())
        until = datetime.fromtimestamp(claims.exp + CLOCK_SKEW_SECONDS, UTC)
        with self._scheduler.enter_section():
            is_first_use = self._used_tokens.record_token_use(claims.iss, claims.jti, now=now, until=until)
        if not is_first_use:
            raise AuthenticationError("the token's jti was used before")
        return ehr

    def _parse_token(self, authorization: str) -> tuple[jws.CompactSignature, _JwtHeader, _ClientClaims]:
        scheme, _, text = authorization.partition(" ")
        if scheme.lower() != "bearer":
            raise AuthenticationError("there is no bearer token")
        try:
            token = jws.extract_compact(text.strip().encode(), registry=self._registry)
            return (
                token,
                msgspec.convert(token.headers(), _JwtHeader),
                msgspec.json.decode(token.payload, type=_ClientClaims),
            )
        except msgspec.ValidationError as error:
            raise AuthenticationError(f"the token's header or claims are invalid: {error}") from None
        except (JoseError, ValueError, TypeError, RecursionError):
            raise AuthenticationError("the token is not a signed JWT") from None

    def _check_signature(self, token: jws.CompactSignature, header: _JwtHeader, ehr: EhrConfig, keys: KeyCache) -> None:
        if header.alg not in ALGORITHMS or header.typ.upper() != "JWT":
            raise AuthenticationError(f"the token has alg {header.alg[:20]!r} and typ {header.typ[:20]!r}")
        if header.jku is not None and header.jku not in (ehr.jwks, ehr.jku):
            raise AuthenticationError(f"the jku {header.jku[:200]!r} is not in the settings")
        if (key := keys.find_key(header.kid)) is None:
            raise AuthenticationError(f"the EHR has no key with the kid {header.kid[:200]!r}")
        try:
            is_valid = jws.validate_compact(token, key, registry=self._registry)
        except (JoseError, ValueError, TypeError):
            is_valid = False
        if not is_valid:
            raise AuthenticationError("the token's signature is invalid")


def _check_audience(claims: _ClientClaims, expected: list[str]) -> None:
    received = [claims.aud] if isinstance(claims.aud, str) else claims.aud
    if set(received).isdisjoint(expected):
        raise AuthenticationError(
            f"expected the audience {' or '.join(expected)}, received {', '.join(received)[:500]}"
        )


def _check_times(claims: _ClientClaims, now: float) -> None:
    if claims.exp <= now:
        raise AuthenticationError(f"the token expired {now - claims.exp:.0f} s ago")
    if (skew_seconds := max(claims.iat, claims.nbf) - now) > CLOCK_SKEW_SECONDS:
        raise AuthenticationError(f"the token is not valid for another {skew_seconds:.0f} s; check both clocks")
    if claims.exp - now > MAX_TOKEN_LIFETIME_SECONDS:
        raise AuthenticationError(f"the token's exp is more than {MAX_TOKEN_LIFETIME_SECONDS} s in the future")
