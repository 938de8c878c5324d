"""SMART App Launch extensions of Authlib's authorization code and refresh token grants."""

from dataclasses import replace
from time import time
from typing import Any

from authlib.integrations.flask_oauth2 import AuthorizationServer
from authlib.oauth2.rfc6749 import (
    AuthorizationCodeGrant,
    InvalidRequestError,
    InvalidScopeError,
    OAuth2Request,
    RefreshTokenGrant,
)
from authlib.oauth2.rfc7523 import JWTBearerClientAssertion
from authlib.oauth2.rfc7636 import CodeChallenge
from authlib.oidc.core import OpenIDToken, UserInfo

from cds_service.demo.ehr import scopes
from cds_service.demo.ehr.accounts import AccessContext, IssuedCode, IssuedRefreshToken, RegisteredClient
from cds_service.demo.ehr.state import DemoEhr, get_id_token_key
from cds_service.demo.ehr.token_store import TokenStore

GrantRequest = OAuth2Request[RegisteredClient, AccessContext]

AUTH_METHODS = ["client_secret_basic", "private_key_jwt", "none"]
_CODE_SECONDS, _ASSERTION_SECONDS, _REFRESH_SECONDS = 60, 300, 8 * 3600


class SmartServer(AuthorizationServer[RegisteredClient, AccessContext]):
    def __init__(self, ehr: DemoEhr) -> None:
        super().__init__(query_client=ehr.find_client, resolve_jwks=get_id_token_key)
        self.ehr = ehr
        self.codes: TokenStore[IssuedCode] = TokenStore()
        self.register_token_generator("default", self._issue_token)
        self.register_client_auth_method("private_key_jwt", _ClientAssertion(ehr))
        self.register_grant(_CodeGrant, [_Pkce(), _IdToken(ehr)])
        self.register_grant(_RefreshGrant)

    def _issue_token(
        self, *, client: RegisteredClient, user: AccessContext, scope: str, request: GrantRequest, **_: Any
    ) -> dict[str, Any]:
        seconds = self.ehr.token_seconds
        key = self.ehr.access_tokens.issue(replace(user, scope=scope), seconds)
        token = {"access_token": key, "token_type": "Bearer", "expires_in": seconds, "scope": scope}
        if user.patient:
            token |= {"patient": user.patient, "need_patient_banner": True}
        if {"online_access", "offline_access"} & set(user.scope.split()):
            token["refresh_token"] = self.ehr.refresh_tokens.issue(IssuedRefreshToken(client, user), _REFRESH_SECONDS)
        return token

    def save_token(self, token: dict[str, Any], request: GrantRequest) -> None:
        """Do nothing: `_issue_token` has stored the token."""


class _CodeGrant(AuthorizationCodeGrant[RegisteredClient, AccessContext, IssuedCode]):
    server: SmartServer
    TOKEN_ENDPOINT_AUTH_METHODS = AUTH_METHODS

    def validate_requested_scope(self) -> None:
        """Authlib calls this once the redirect URI is trusted, so that these errors go back to the app."""
        ehr, data = self.server.ehr, self.request.payload.data
        requested_scopes = data.get("scope", "").split()
        if data.get("aud") != ehr.fhir_url:
            raise InvalidRequestError("'aud' must be this server's FHIR base.")
        if not data.get("state"):
            raise InvalidRequestError("Missing 'state'.")
        if ("launch" in requested_scopes) != ("launch" in data):
            raise InvalidScopeError("The 'launch' scope and the 'launch' parameter go together.")
        if "launch" in data and not ehr.launches.get(data["launch"]):
            raise InvalidRequestError("The launch is unknown, used or expired.")
        if any(scope.version not in ehr.scope_versions for scope in map(scopes.parse_scope, requested_scopes) if scope):
            raise InvalidScopeError("This server does not support the requested scope version.")

    def save_authorization_code(self, code: str, request: GrantRequest) -> None:
        data = request.payload.data
        self.server.ehr.launches.pop(data.get("launch", ""))
        access = replace(request.user, scope=request.scope)
        saved = IssuedCode(
            request.client, access, data.get("nonce"), data["code_challenge"], data["code_challenge_method"]
        )
        self.server.codes.issue(saved, _CODE_SECONDS, code)

    def query_authorization_code(self, code: str, client: RegisteredClient) -> IssuedCode | None:
        """Consume the code on any attempt, so that the PKCE verifier cannot be brute-forced."""
        saved = self.server.codes.pop(code)
        return saved if saved and saved.client.id == client.id else None

    def delete_authorization_code(self, authorization_code: IssuedCode) -> None:
        """Do nothing: `query_authorization_code` has consumed the code."""

    def authenticate_user(self, authorization_code: IssuedCode) -> AccessContext:
        return authorization_code.access


class _RefreshGrant(RefreshTokenGrant[RegisteredClient, AccessContext, IssuedRefreshToken]):
    """Refresh tokens are single-use and rotated."""

    server: SmartServer
    TOKEN_ENDPOINT_AUTH_METHODS = AUTH_METHODS

    def authenticate_refresh_token(self, refresh_token: str) -> IssuedRefreshToken | None:
        return self.server.ehr.refresh_tokens.pop(refresh_token)

    def authenticate_user(self, refresh_token: IssuedRefreshToken) -> AccessContext:
        return refresh_token.access

    def revoke_old_credential(self, refresh_token: IssuedRefreshToken) -> None:
        """Do nothing: `authenticate_refresh_token` has consumed the token."""


class _Pkce(CodeChallenge):
    """SMART requires PKCE of confidential clients too, and forbids the plain method."""

    SUPPORTED_CODE_CHALLENGE_METHOD = ["S256"]  # noqa: RUF012

    def is_code_challenge_required(self, request: GrantRequest) -> bool:
        return True


class _IdToken(OpenIDToken[RegisteredClient, AccessContext, Any]):
    def __init__(self, ehr: DemoEhr) -> None:
        self._ehr = ehr

    def get_client_algorithm(self, client: RegisteredClient) -> str:
        return "RS256"

    def get_client_claims(self, client: RegisteredClient) -> dict[str, Any]:
        return {"iss": self._ehr.issuer}

    def get_authorization_code_claims(self, authorization_code: IssuedCode) -> dict[str, Any]:
        return {"nonce": authorization_code.nonce} if authorization_code.nonce else {}

    def generate_user_info(self, user: AccessContext, scope: str, claims: dict[str, Any] | None) -> UserInfo:
        reference = user.user.reference
        fhir_user = {"fhirUser": f"{self._ehr.fhir_url}/{reference}"} if "fhirUser" in scope.split() else {}
        return UserInfo(sub=reference, **fhir_user)


class _ClientAssertion(JWTBearerClientAssertion[RegisteredClient]):
    CLIENT_AUTH_METHOD = "private_key_jwt"
    ALGORITHMS = ["RS384", "ES384"]  # noqa: RUF012

    def __init__(self, ehr: DemoEhr) -> None:
        super().__init__(leeway=5)
        self._ehr = ehr
        self._used_jtis: TokenStore[bool] = TokenStore()

    def get_audiences(self) -> list[str]:
        return [self._ehr.token_url]

    def validate_jti(self, claims: dict[str, Any], jti: str) -> bool:
        key = f"{claims['sub']} {jti}"
        if self._used_jtis.get(key) or claims["exp"] > time() + _ASSERTION_SECONDS + self.leeway:
            return False
        self._used_jtis.issue(True, 2 * _ASSERTION_SECONDS, key)
        return True
