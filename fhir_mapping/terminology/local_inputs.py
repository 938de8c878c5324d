"""A site's `[[features]]` and `[[subgroups]]` tables: local Observations and intake answers that have no concept."""

from collections.abc import Sequence
from typing import Annotated, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

#: The number of columns that the feature catalogue reserves for local features.
MAX_LOCAL_FEATURES = 12
#: The subgroup that is read from `Patient.communication` if it lists no codes or names.
LANGUAGE = "language"


def _validate_token(text: str) -> str:
    if not text.partition("|")[2]:
        raise ValueError(f'expected "system|code" (or "|code" where there is no system), found {text!r}')
    return text


Token = Annotated[str, AfterValidator(_validate_token)]
_DisplayText = Annotated[str, Field(min_length=1, max_length=80, pattern=r"^[^\x00-\x1f]*$")]


class LocalInput(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    name: Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,39}$")]
    label: _DisplayText
    codes: list[Token] = []  # an Observation's "system|code", or an intake question's "questionnaire URL|linkId"
    names: list[_DisplayText] = []  # whole names of Observations


class LocalFeature(LocalInput):
    unit: _DisplayText | None = None  # a result in any other unit is excluded
    answers: dict[str, float] = {}  # answer (code or text) -> value
    max_age_days: int = Field(default=365, ge=1, le=36_500)  # an older value is missing

    @model_validator(mode="after")
    def _require_source(self) -> Self:
        if not (self.codes or self.names):
            raise ValueError(f"feature {self.name!r} needs codes or names")
        return self


class LocalSubgroup(LocalInput):
    answers: dict[str, _DisplayText] = {}  # answer (code or text) -> group; any other answer is its own group

    @model_validator(mode="after")
    def _require_source(self) -> Self:
        if not (self.codes or self.names or self.name == LANGUAGE):
            raise ValueError(f"subgroup {self.name!r} needs codes or names; only {LANGUAGE!r} is read from the Patient")
        return self


InputsT = TypeVar("InputsT", bound=Sequence[LocalInput])


def _validate_unique_names(inputs: InputsT) -> InputsT:
    names = [item.name for item in inputs]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two tables have the name {duplicates[0]!r}")
    return inputs


LocalFeatures = Annotated[
    list[LocalFeature], Field(max_length=MAX_LOCAL_FEATURES), AfterValidator(_validate_unique_names)
]
LocalSubgroups = Annotated[list[LocalSubgroup], AfterValidator(_validate_unique_names)]
