"""The base class and the field types of settings sections.

To add a section, subclass SettingsSection in a new module of this package, and give `Settings` (or `EhrConfig`, for a
section of each EHR) one field of that type. `suggestions.py` is an example. Loading, error messages and relative paths
need no further code.
"""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, model_validator

from cds_service.errors import ServiceError
from fhir_mapping.client.server_urls import is_secure_transport, split_url


def resolve_path(path: str, info: ValidationInfo) -> str:
    """Resolve `path` against the settings file's directory, which is the validation context."""
    directory: Path = info.context or Path.cwd()
    return str(directory / path)


def validate_secure_url(url: str) -> str:
    parts = split_url(url)
    if "@" in url.partition("://")[2].partition("/")[0]:
        raise ValueError("a URL must hold no user name or password")
    if not parts.host or parts.scheme not in ("http", "https") or " " in url or "\\" in url:
        raise ValueError(f"expected a URL that starts with https://, found {url!r}")
    if not is_secure_transport(url):
        raise ValueError(f"plain http is accepted for loopback alone; use https in {url!r}")
    return url


def validate_base_url(url: str) -> str:
    """Return the base URL without its trailing slash, or raise ValueError."""
    if "?" in validate_secure_url(url) or "#" in url:
        raise ValueError(f"a base URL has no query or fragment, found {url!r}")
    return url.rstrip("/")


def validate_origin(url: str) -> str:
    """Return the origin in the form of an Origin header, or raise ValueError."""
    url = validate_base_url(url)
    if split_url(url).path:
        raise ValueError(f"an origin has no path, found {url!r}")
    return url.lower()


Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00-\x1f]*$")]
FilePath = Annotated[Text, AfterValidator(resolve_path)]
BaseUrl = Annotated[Text, AfterValidator(validate_base_url)]
Origin = Annotated[Text, AfterValidator(validate_origin)]


class SettingsSection(BaseModel):
    """A TOML table. Unknown keys are errors, so that a typo cannot disable a safeguard."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Secret(SettingsSection):
    """Written as text, or as `{ env = "NAME" }`. The environment is read only by the commands that need the value."""

    env: Text | None = None
    text: Text | None = Field(default=None, repr=False)

    @model_validator(mode="before")
    @classmethod
    def _parse_value(cls, value: Any) -> Any:
        if isinstance(value, str):
            return {"text": value}
        if isinstance(value, dict) and list(value) == ["env"]:
            return value
        raise ValueError('expected text, or { env = "NAME" }')

    def get_value(self) -> str:
        value = os.environ.get(self.env) if self.env else self.text
        if not value:
            raise ServiceError(f"the settings name the environment variable {self.env}, which is not set")
        return value
