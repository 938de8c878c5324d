"""The state of a demo EHR: resources, accounts, signing keys and issued tokens."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from joserfc.jwk import ECKey, KeySet, RSAKey

from cds_service.demo.ehr.accounts import AccessContext, EhrUser, IssuedRefreshToken, RegisteredClient
from cds_service.demo.ehr.records import ResourceStore
from cds_service.demo.ehr.token_store import TokenStore

_LAUNCH_SECONDS = 300


class Example(NamedTuple):
    """The label and description of an example patient."""

    label: str
    description: str


@cache
def get_id_token_key() -> RSAKey:
    return RSAKey.generate_key(2048, {"alg": "RS256", "use": "sig"}, auto_kid=True)


@cache
def get_hook_key() -> ECKey:
    return ECKey.generate_key("P-384", {"alg": "ES384", "use": "sig"}, auto_kid=True)


def get_public_keys() -> Mapping[str, Any]:
    return KeySet([get_id_token_key(), get_hook_key()]).as_dict(private=False)


@dataclass(kw_only=True)
class DemoEhr:
    """An EHR without login: every request acts as `user`. Any field but `origin` may change while it serves."""

    origin: str  # such as http://127.0.0.1:8000; all but the home page lies under /ehr
    records: ResourceStore
    clients: Sequence[RegisteredClient]
    user: EhrUser = field(default_factory=EhrUser)
    users: Sequence[EhrUser] = ()  # the accounts that the pages offer as `user`
    token_seconds: int = 3600
    scope_versions: Collection[str] = ("v1", "v2")
    page_size: int = 200  # the upper limit of _count
    cds_url: str | None = None  # the base of the CDS service that opening a chart calls
    clinic_url: str | None = None  # the launch URL of the ranked clinic
    render_report: Callable[[], str] | None = None  # returns the programme report as a self-contained HTML page
    uses_model: bool | None = None  # the position of the model switch; None hides the switch
    examples: Mapping[str, Example] = field(default_factory=dict)  # by patient id

    launches: TokenStore[AccessContext] = field(default_factory=TokenStore, init=False)
    access_tokens: TokenStore[AccessContext] = field(default_factory=TokenStore, init=False)
    refresh_tokens: TokenStore[IssuedRefreshToken] = field(default_factory=TokenStore, init=False)

    def __post_init__(self) -> None:
        for user in (self.user, *self.users):
            self.records.add(user.build_practitioner())

    @property
    def issuer(self) -> str:
        return f"{self.origin}/ehr"

    @property
    def fhir_url(self) -> str:
        return f"{self.issuer}/fhir"

    @property
    def jwks_url(self) -> str:
        return f"{self.issuer}/auth/keys"

    @property
    def token_url(self) -> str:
        return f"{self.issuer}/auth/token"

    def find_client(self, client_id: str) -> RegisteredClient | None:
        return next((client for client in self.clients if client.id == client_id), None)

    def create_launch_parameters(self, patient: str | None = None) -> dict[str, str]:
        """Return the `iss` and single-use `launch` parameters of an EHR launch."""
        return {"iss": self.fhir_url, "launch": self.launches.issue(AccessContext(self.user, patient), _LAUNCH_SECONDS)}
