"""The schema of manifest.json: a pack's origin, inputs and validation metrics."""

from datetime import date
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

#: Format 2 adds the regression and makes the LSTM optional. Format 1 packs still load.
FORMAT = 2
HORIZON_DAYS = 180
CURVE_DAYS = 365
#: The share of rows that reach the alert threshold, unless a site asks for another.
ALERT_SHARE = 0.05
#: The share of children with no DKA after onset who are first-admission priorities.
FIRST_ADMISSION_SHARE = 0.1

TierName = Literal["low", "medium", "high"]
TIERS: tuple[TierName, ...] = ("low", "medium", "high")
Origin = Literal["simulated", "site"]


class Population(Struct, frozen=True):
    """The cohort that a pack was fitted or recalibrated on."""

    children: int
    children_with_event: int
    rows: int
    events: int  # rows followed by an admission; one admission follows two quarterly rows
    first_day: date
    last_day: date


class ValidationMetric(Struct, frozen=True):
    """One result of validation, with its 95% interval."""

    label: str
    value: float
    low: float | None = None
    high: float | None = None


class Recalibration(Struct, frozen=True):
    parent: str  # the id of the pack that it was made from
    population: Population


class PriorSummary(Struct, frozen=True):
    """What the regression started from."""

    source: Literal["literature", "sites"]  # "sites" is the literature updated by other sites' statistics
    site_count: int  # the number of other sites
    share: float  # the fraction of the information in a child's log-odds that came from the prior


class PackManifest(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    id: str = ""  # set from the contents when the pack is written
    trained_on: Origin
    population: Population
    inputs: tuple[str, ...]  # the FHIR resource types that it needs
    mapping: dict[str, Any]  # the site's [mapping] in training
    uses_race: bool
    seed: int
    alert_share: float = ALERT_SHARE
    validation: tuple[ValidationMetric, ...] = ()
    lstm_served: bool = True  # False if none was fitted, or it validated no better than chance
    recalibration: Recalibration | None = None
    held_by: dict[str, float] | UnsetType = UNSET  # the share of the children who had records of each type
    prior: PriorSummary | UnsetType = UNSET
    pooled_site_count: int | UnsetType = UNSET  # set only by `pool`
    checksums: dict[str, str] = {}

    @property
    def simulated(self) -> bool:
        return self.trained_on == "simulated"
