"""Users, registered OAuth clients, and the permissions that tokens carry."""

from collections.abc import Collection
from dataclasses import dataclass
from secrets import compare_digest

from authlib.oauth2.rfc6749 import AuthorizationCodeMixin, ClientMixin, TokenMixin
from joserfc.jwk import Key

from cds_service.demo.ehr import scopes
from cds_service.demo.ehr.records import Resource


@dataclass(frozen=True)
class EhrUser:
    reference: str = "Practitioner/demo"
    name: str = "Demo clinician"
    patients: Collection[str] | None = None  # the ids that they may read; None is all

    def can_read_patient(self, patient: str) -> bool:
        return self.patients is None or patient in self.patients

    def build_practitioner(self) -> Resource:
        return {"resourceType": "Practitioner", "id": self.reference.rpartition("/")[2], "name": [{"text": self.name}]}


#: The fictional outreach team of the demo clinic.
DEMO_USERS = (
    EhrUser("Practitioner/demo", "Alex Example (demo nurse)"),
    EhrUser("Practitioner/demo-2", "Sam Sample (demo social worker)"),
)


@dataclass(frozen=True, kw_only=True)
class RegisteredClient(ClientMixin):
    """A registered OAuth client. It is public unless it has a `secret` or a `public_key`."""

    id: str = "t1d-cds"
    redirect_uri: str
    launch_urls: Collection[str] = ()
    secret: str | None = None
    public_key: Key | None = None
    registered_scopes: str = "patient/*.rs user/*.rs patient/RiskAssessment.cruds user/RiskAssessment.cruds"
    withheld: Collection[str] = ()  # resource types that may be requested but are not granted

    def can_request_scope(self, text: str) -> bool:
        scope = scopes.parse_scope(text)
        if scope is None:
            return text in scopes.CONTEXT_SCOPES
        # As at Oracle Health, each type must be named.
        named = scope.resource_type != "*"
        return named and scopes.has_permissions(
            self.registered_scopes, scope.level, scope.resource_type, scope.permissions
        )

    def get_allowed_scope(self, scope: str | None) -> str | None:
        requested = (scope or "").split()
        if not requested or not all(map(self.can_request_scope, requested)):
            return None
        return " ".join(
            text
            for text in requested
            if not ((parsed := scopes.parse_scope(text)) and parsed.resource_type in self.withheld)
        )

    def get_client_id(self) -> str:
        return self.id

    def get_default_redirect_uri(self) -> None:
        """Return no default, because SMART requires the redirect_uri parameter."""

    def get_jwks(self) -> Key | None:
        return self.public_key

    def check_redirect_uri(self, redirect_uri: str) -> bool:
        return redirect_uri == self.redirect_uri

    def check_client_secret(self, client_secret: str) -> bool:
        return self.secret is not None and compare_digest(self.secret.encode(), client_secret.encode())

    def check_endpoint_auth_method(self, method: str, endpoint: str) -> bool:
        return method == ("private_key_jwt" if self.public_key else "client_secret_basic" if self.secret else "none")

    def check_response_type(self, response_type: str) -> bool:
        return response_type == "code"

    def check_grant_type(self, grant_type: str) -> bool:
        return grant_type in ("authorization_code", "refresh_token")


@dataclass(frozen=True)
class AccessContext:
    """The user, patient context and scopes of a launch, authorization code or token."""

    user: EhrUser
    patient: str | None = None
    scope: str = ""
    merged_ids: frozenset[str] = frozenset()  # other ids of `patient`, which patient scopes also cover

    def allows(self, resource_type: str, permission: str, patient: str | None = None) -> bool:
        """Return whether `permission` is granted on `patient`'s resources; with no `patient`, on any of the type."""
        if patient is not None and not self.user.can_read_patient(patient):
            return False
        if scopes.has_permissions(self.scope, "user", resource_type, permission):
            return True
        in_context = self.patient is not None and patient in (None, self.patient, *self.merged_ids)
        return in_context and scopes.has_permissions(self.scope, "patient", resource_type, permission)


@dataclass(frozen=True)
class IssuedCode(AuthorizationCodeMixin):
    client: RegisteredClient
    access: AccessContext
    nonce: str | None
    code_challenge: str
    code_challenge_method: str

    def get_redirect_uri(self) -> str:
        return self.client.redirect_uri

    def get_scope(self) -> str:
        return self.access.scope


@dataclass(frozen=True)
class IssuedRefreshToken(TokenMixin):
    client: RegisteredClient
    access: AccessContext

    def check_client(self, client: RegisteredClient) -> bool:
        return client.id == self.client.id

    def get_scope(self) -> str:
        return self.access.scope
