"""The DKA tier rule of doi:10.2196/53338.

The study's outcome is an admission at any time after diagnosis. Its rates have no horizon: they are not 180-day risks.
"""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

from fhir_mapping.clinical.timeline import PatientSnapshot
from models import formatting
from models.formatting import capitalize_first, format_dated_hba1c, format_hba1c_level

Tier = Literal["low", "medium", "high"]

DOI = "10.2196/53338"
DURATION_YEARS = 2.2
HBA1C_PERCENT = 9.2
#: Of the study's children in each tier, the percentage who were ever admitted after diagnosis.
EVER_ADMITTED: dict[Tier, int] = {"low": 5, "medium": 20, "high": 48}

_YEAR = timedelta(days=365)
_TOLERANCE_DAYS = 45


@dataclass(frozen=True, slots=True)
class PublishedDkaTier:
    tier: Tier | None
    reason: str  # what decided the tier, or why there is none

    @property
    def text(self) -> str:
        """The tier, named by its rule: "high" or "low" would be read as a band of the 180-day risk."""
        if self.tier is None:
            return f"Not given: {self.reason}."
        return (
            f"{capitalize_first(self.reason)}. In a study of 1,787 children, {EVER_ADMITTED[self.tier]}% of "
            "such children were admitted with DKA at some time after diagnosis. That is not a risk over any set period."
        )

    def to_json(self) -> dict[str, Any]:
        return {"tier": self.tier, "text": self.text, "doi": DOI}


def get_published_dka_tier(snapshot: PatientSnapshot) -> PublishedDkaTier:
    if snapshot.dka_episodes:
        return PublishedDkaTier(
            None, "the rule predicts a first DKA admission after diagnosis, which has already happened"
        )
    if snapshot.dka_unknown_reason:
        return PublishedDkaTier(None, "the DKA history is not known")
    if possible := formatting.describe_possible_dka(snapshot):
        return PublishedDkaTier(
            None, f"the rule predicts a first DKA admission after diagnosis, and the chart shows {possible}"
        )
    if snapshot.onset is None or not snapshot.onset.confirmed:
        return PublishedDkaTier(None, "the rule needs the date of onset, which the chart does not confirm")
    if (snapshot.as_of - snapshot.onset.event_date).days / 365.25 < DURATION_YEARS:
        return PublishedDkaTier("low", f"diabetes for under {DURATION_YEARS} years")

    hba1c = snapshot.get_nearest_measurement("hba1c", snapshot.onset.event_date + _YEAR, _TOLERANCE_DAYS)
    if hba1c is None:
        return PublishedDkaTier(None, f"the rule needs an HbA1c within {_TOLERANCE_DAYS} days of 12 months after onset")
    is_high = hba1c.value >= HBA1C_PERCENT
    result, cut_off = (
        format_dated_hba1c(hba1c, snapshot.hba1c_unit),
        format_hba1c_level(HBA1C_PERCENT, snapshot.hba1c_unit),
    )
    if hba1c.bound == ("<" if is_high else ">"):
        return PublishedDkaTier(None, f"the HbA1c 12 months after onset is only a bound, {result}")
    side = f"{cut_off} or more" if is_high else f"under {cut_off}"
    return PublishedDkaTier(
        "high" if is_high else "medium",
        f"diabetes for {DURATION_YEARS} years or more, and HbA1c {side} at 12 months ({result})",
    )
