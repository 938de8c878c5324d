"""The settings file: its top-level keys, `[[ehr]]` tables and loading. `sections.py` explains how to add a section."""

import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import ErrorDetails

from cds_service.config.model_facts import ModelFactsSection
from cds_service.config.outreach import OutreachSection, RefreshSection
from cds_service.config.sections import (
    BaseUrl,
    FilePath,
    Origin,
    Secret,
    SettingsSection,
    Text,
    resolve_path,
    validate_secure_url,
)
from cds_service.config.suggestions import SuggestionsSection
from cds_service.errors import ServiceError
from fhir_mapping.client.server_urls import is_loopback
from fhir_mapping.clinical.hba1c_units import Hba1cUnit
from fhir_mapping.inputs import OPTIONAL_TYPES
from fhir_mapping.tables.site import TableSettings
from fhir_mapping.terminology.local_inputs import LocalFeatures, LocalSubgroups
from fhir_mapping.terminology.site import SiteMapping
from models.assessment.care_flags import CareFlagThresholds
from models.assessment.options import AssessmentOptions

STARTER = "starter"
PUBLIC_FHIR_SANDBOXES = (
    "https://hapi.fhir.org/baseR4",
    "https://launch.smarthealthit.org/v/r4/fhir",
    "https://r4.smarthealthit.org",
)
PUBLIC_HOOKS_SANDBOX = "https://sandbox.cds-hooks.org"
# The SMART launcher writes a launch's options into its FHIR base, as in /v/r4/sim/OPTIONS/fhir.
_LAUNCHER_OPTIONS = re.compile(r"/sim/[\w=-]+(?=/fhir/?\Z)", re.ASCII)


def _resolve_model(value: str, info: ValidationInfo) -> str:
    return value if value == STARTER else resolve_path(value, info)


def _resolve_url_or_path(value: str, info: ValidationInfo) -> str:
    return validate_secure_url(value) if "://" in value else resolve_path(value, info)


def _validate_optional_type(name: str) -> str:
    if name not in OPTIONAL_TYPES:
        raise ValueError(f"expected one of {', '.join(OPTIONAL_TYPES)}, found {name!r}")
    return name


def _validate_practitioner(reference: str) -> str:
    resource_type, _, resource_id = reference.partition("/")
    if resource_type not in ("Practitioner", "PractitionerRole") or not resource_id:
        raise ValueError(f"expected Practitioner/ID or PractitionerRole/ID, found {reference!r}")
    return reference


OptionalTypes = list[Annotated[str, AfterValidator(_validate_optional_type)]]


class EhrConfig(SettingsSection):
    """An `[[ehr]]` table. `fhir_server` is its key in the store, because patient ids are unique only per server."""

    fhir_server: BaseUrl
    issuer: Text | None = None  # omitted, with `jwks`, for an EHR without CDS Hooks
    jwks: Annotated[Text, AfterValidator(_resolve_url_or_path)] | None = None
    jku: Text | None = None  # the tokens' `jku` header, if it differs from `jwks`; never fetched
    audiences: list[Text] = []
    id_token_issuers: list[Text] = []  # accepted besides the `issuer` of the SMART configuration
    client_id: Text = "t1d-cds"
    client_secret: Secret | None = None
    private_key: FilePath | None = None  # a PEM or JWK file
    key_id: Text | None = None
    unavailable_types: OptionalTypes = []
    outreach_users: list[Annotated[str, AfterValidator(_validate_practitioner)]] = []
    frame_origins: list[Origin] = []  # default: the origins of `issuer` and `fhir_server`
    write_back: bool = False
    suggestions: SuggestionsSection = SuggestionsSection()
    refresh: RefreshSection = RefreshSection()

    @model_validator(mode="after")
    def _validate_credentials(self) -> Self:
        if (self.issuer is None) != (self.jwks is None):
            raise ValueError("issuer and jwks go together: give both")
        if self.client_secret and self.private_key:
            raise ValueError("give client_secret or private_key, not both")
        return self


class Settings(SettingsSection):
    #: Not a key, so that no file can switch authentication off.
    sandbox: ClassVar[bool] = False

    public_url: BaseUrl | None = None
    model: Annotated[Text, AfterValidator(_resolve_model)] | None = None
    database: Secret = Secret.model_validate("sqlite:///t1d-cds.db")
    ehr: list[EhrConfig] = []
    mapping: SiteMapping = SiteMapping()
    tables: TableSettings = TableSettings()
    features: LocalFeatures = []
    subgroups: LocalSubgroups = []
    unavailable_types: OptionalTypes = []
    browser_origins: list[Origin] = []
    silent: bool = False
    override_days: int = Field(default=30, ge=0, le=365)
    retention_days: int | None = Field(default=None, ge=1, le=36_500)  # None disables deletion
    hba1c_target: float = Field(default=7.0, ge=5, le=10)
    hba1c_unit: Hba1cUnit = "%"
    hba1c_overdue_days: int = Field(default=120, ge=30, le=730)
    deadline_seconds: float = Field(default=5, gt=0, le=60)
    session_minutes: int = Field(default=60, ge=1, le=24 * 60)
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    care_flags: CareFlagThresholds = CareFlagThresholds()
    model_facts: ModelFactsSection = ModelFactsSection()
    outreach: OutreachSection = OutreachSection()

    _directory: Path = PrivateAttr()

    def model_post_init(self, context: Path | None, /) -> None:
        self._directory = context or Path.cwd()

    @model_validator(mode="after")
    def _validate_unique_ehrs(self) -> Self:
        for key in ("fhir_server", "issuer"):
            values = [value for ehr in self.ehr if (value := getattr(ehr, key))]
            if duplicates := [value for value in values if values.count(value) > 1]:
                raise ValueError(f"two [[ehr]] tables have the {key} {duplicates[0]}")
        return self

    @property
    def directory(self) -> Path:
        """The settings file's directory."""
        return self._directory

    @property
    def assessment_options(self) -> AssessmentOptions:
        return AssessmentOptions(self.hba1c_unit, self.care_flags)

    @property
    def database_url(self) -> str:
        """The SQLAlchemy URL. A relative SQLite path is resolved against the settings file's directory."""
        scheme, separator, rest = self.database.get_value().partition(":///")
        if scheme.startswith("sqlite") and rest not in ("", ":memory:"):
            rest = str(self._directory / rest)
        return scheme + separator + rest

    def get_public_url(self) -> str:
        """Return `public_url`, which serving requires, or raise ServiceError."""
        if self.public_url is None:
            raise ServiceError("the settings need public_url, the address at which EHRs reach this service")
        return self.public_url

    def find_ehr(self, fhir_server: str) -> EhrConfig | None:
        """Return the EHR with this FHIR base. No other server may be called."""
        return next((ehr for ehr in self.ehr if ehr.fhir_server == fhir_server.rstrip("/")), None)


class SandboxSettings(Settings):
    """For test data: callers are not authenticated, and pages on loopback may call."""

    sandbox: ClassVar[bool] = True

    def find_ehr(self, fhir_server: str) -> EhrConfig | None:
        return super().find_ehr(fhir_server) or super().find_ehr(_LAUNCHER_OPTIONS.sub("", fhir_server))


def load_settings(path: Path | str | None) -> Settings:
    """Return the settings in the file at `path`, or the defaults if it is None. Raise ServiceError if invalid."""
    if path is None:
        return Settings()
    path = Path(path)
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return Settings.model_validate(values, context=path.absolute().parent)
    except OSError as error:
        raise ServiceError(f"cannot read the settings file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ServiceError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ServiceError(f"{path} is not valid TOML: {error}") from None
    except ValidationError as error:
        raise ServiceError(f"{path}: {_format_errors(error)}") from None


def build_sandbox_settings(
    public_url: str, fhir_servers: Iterable[str], directory: Path, **keys: Any
) -> SandboxSettings:
    """Return settings with the starter model, a database in `directory` and one EHR for each of `fhir_servers`."""
    servers = dict.fromkeys(url.rstrip("/") for url in fhir_servers)
    values = {
        "public_url": public_url,
        "model": STARTER,
        "ehr": [{"fhir_server": url, "write_back": True} for url in servers],
        "browser_origins": [PUBLIC_HOOKS_SANDBOX],
    }
    try:
        return SandboxSettings.model_validate(values | keys, context=directory)
    except ValidationError as error:
        raise ServiceError(_format_errors(error)) from None


def load_sandbox_settings(
    path: Path, public_url: str, fhir_servers: Iterable[str], temp_directory: Path
) -> SandboxSettings:
    """Return the sandbox's defaults, overridden by the keys of the settings file at `path`."""
    file_settings = load_settings(path)
    # A public address means a proxy, which would expose the unauthenticated service beyond loopback.
    if file_settings.public_url and not is_loopback(file_settings.public_url):
        raise ServiceError(f"--sandbox authenticates nobody, so public_url in {path} must be on loopback or left out")
    keys = {name: getattr(file_settings, name) for name in file_settings.model_fields_set}
    if "database" in keys:
        keys["database"] = file_settings.database_url
    defaults = build_sandbox_settings(public_url, fhir_servers, temp_directory)
    tables = {ehr.fhir_server: ehr for ehr in defaults.ehr}
    for ehr in file_settings.ehr:
        default = tables.get(ehr.fhir_server, ehr)
        tables[ehr.fhir_server] = default.model_copy(update={name: getattr(ehr, name) for name in ehr.model_fields_set})
    keys["ehr"] = list(tables.values())
    return build_sandbox_settings(keys.pop("public_url", public_url), (), temp_directory, **keys)


def _format_errors(error: ValidationError) -> str:
    return "; ".join(map(_format_error, error.errors()))


def _format_error(error: ErrorDetails) -> str:
    """Pydantic's own message would repeat the value, which may be a secret."""
    key = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in error["loc"]).lstrip(".")
    if not key.isprintable():
        key = repr(key)
    if error["type"] == "extra_forbidden" and len(error["loc"]) > 1 and error["loc"][-1] in Settings.model_fields:
        return f"unknown key {key} ({error['loc'][-1]} belongs above the first table)"
    if error["type"] == "extra_forbidden":
        return f"unknown key {key}"
    if error["type"] == "missing":
        return f"{key} is missing"
    if error["type"] == "tuple_type":
        return f"{key}: expected a list"
    if error["type"] == "list_type" and key == "ehr":
        return "write [[ehr]], with double brackets"
    message = error["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    if error["type"] in ("int_type", "float_type", "bool_type") and isinstance(error["input"], str):
        message += ", without quotes"
    return f"{key}: {message}" if key else message
