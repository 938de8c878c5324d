"""The `[outreach]` and `[refresh]` tables."""

from typing import Literal, Self

from pydantic import Field, model_validator

from cds_service.config.sections import BaseUrl, FilePath, SettingsSection, Text


class OutreachSection(SettingsSection):
    """The number of children that the team can follow from each list."""

    capacity: int = Field(default=25, ge=1, le=100_000)
    first_admission_capacity: int = Field(default=10, ge=1, le=100_000)


class RefreshSection(SettingsSection):
    """The options of `t1d-cds refresh`, for one EHR."""

    directory: FilePath | None = None  # the export; default: under `exports` beside the settings file
    group: Text | None = None
    patients: FilePath | None = None  # a file with one Patient id per line
    method: Literal["auto", "bulk", "crawl"] = "auto"
    answers: bool = False  # also fetch QuestionnaireResponse where the model does not read it
    full_export_days: int = Field(default=7, ge=1, le=365)
    out: list[FilePath] = []  # lists to write, each FILE.csv or FILE.html
    workers: int = Field(default=2, ge=1, le=16)
    trust: list[BaseUrl] = []

    @model_validator(mode="after")
    def _validate_cohort(self) -> Self:
        if self.patients and (self.group or self.method == "bulk"):
            raise ValueError('patients cannot be combined with group or with method = "bulk"')
        return self
