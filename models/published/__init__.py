"""Published models from two studies of real patients. They need no model pack."""

from dataclasses import dataclass
from typing import Any

from fhir_mapping.clinical.timeline import PatientSnapshot
from models.published.dka_tier import PublishedDkaTier, get_published_dka_tier
from models.published.predictors import compute_poor_control_probability


@dataclass(frozen=True, slots=True)
class PublishedResults:
    dka_tier: PublishedDkaTier
    poor_control_probability: tuple[float, float] | None

    def to_json(self) -> dict[str, Any]:
        probability = self.poor_control_probability
        return {"dka_tier": self.dka_tier.tier, "poor_control_probability": list(probability) if probability else None}


def apply_published_rules(snapshot: PatientSnapshot) -> PublishedResults:
    return PublishedResults(get_published_dka_tier(snapshot), compute_poor_control_probability(snapshot))
