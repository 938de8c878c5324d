"""The `[ehr.suggestions]` section: which draft resources the DKA card suggests."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from cds_service.config.sections import SettingsSection


def _validate_owner(reference: str) -> str:
    # The types that both Task.owner and ServiceRequest.performer accept, apart from patients, relatives and devices.
    types = ("Practitioner", "PractitionerRole", "Organization", "CareTeam", "HealthcareService")
    if not re.fullmatch(rf"({'|'.join(types)})/[\w.-]+", reference, re.ASCII):
        raise ValueError(f"expected TYPE/ID, where TYPE is one of {', '.join(types)}; found {reference!r}")
    return reference


class SuggestionCoding(SettingsSection):
    system: Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9+.-]*:\S+$")]
    code: Annotated[str, Field(pattern=r"^\S+( \S+)*$")]
    display: Annotated[str, Field(pattern=r"^\S[^\x00-\x1f]*$")] | None = None


class SuggestionSettings(SettingsSection):
    enabled: bool = True
    codes: Annotated[tuple[SuggestionCoding, ...], Field(strict=False)] = ()  # a tuple, so that the section is hashable
    owner: Annotated[str, AfterValidator(_validate_owner)] | None = None


class OutreachSuggestionSettings(SuggestionSettings):
    resource_type: Literal["Task", "ServiceRequest"] = "Task"

    @model_validator(mode="after")
    def _require_order_code(self) -> Self:
        if self.enabled and self.resource_type == "ServiceRequest" and not self.codes:
            raise ValueError('resource_type = "ServiceRequest" needs codes, which identify the order in the EHR')
        return self


class SuggestionsSection(SettingsSection):
    read_requests: bool = True  # search for open Tasks and ServiceRequests
    outreach: OutreachSuggestionSettings = OutreachSuggestionSettings()
    hba1c: SuggestionSettings = SuggestionSettings()
