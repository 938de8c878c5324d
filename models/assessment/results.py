"""Assessment results, from which cards, pages, worklists and JSON are rendered."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import Any, Literal

from msgspec import Struct

from fhir_mapping.clinical.facts import Episode
from fhir_mapping.clinical.timeline import PatientSnapshot
from models.assessment.care_flags import CareFlag, list_care_flags
from models.assessment.drivers import Driver
from models.assessment.eligibility import AssessmentStatus
from models.assessment.options import DEFAULT_OPTIONS, AssessmentOptions
from models.assessment.risk_factor_score import RiskFactorScore, score_risk_factors
from models.features.supplied import SuppliedAnswers
from models.inference.manifest import HORIZON_DAYS, PackManifest, TierName
from models.published import PublishedResults, apply_published_rules

Level = Literal["info", "warning"]


class DkaRisk(Struct, frozen=True):
    """`baseline_log_odds` plus every driver's `shap` is the log-odds of `risk`."""

    risk: float
    risk_interval: tuple[float, float]  # 95%
    lstm_risk: float | None  # None unless the pack has an LSTM that validated
    tier: TierName
    tier_name: str  # from the rule that gave the tier, such as "repeated DKA"
    tier_rate: float  # the share of this tier that was admitted within the horizon
    clinic_average: float
    baseline_log_odds: float
    drivers: tuple[Driver, ...]  # every concept that the risk depends on, largest first
    above_threshold: bool  # true for a simulated pack too, whose level stays `info`
    is_first_admission_priority: bool  # no DKA after onset, and in the top tenth of such children
    models_disagree: bool
    tier_at_odds: bool  # `risk` or `risk_upper` is more like that of another tier
    features: Mapping[str, float | None]
    horizon_days: int = HORIZON_DAYS
    risk_upper: float | None = None  # the risk if each possible DKA was an admission; None if there is no possible DKA
    upper_above_threshold: bool = False  # `risk_upper` reaches the alert threshold

    @property
    def may_reach_threshold(self) -> bool:
        """Whether `risk` or `risk_upper` reaches the alert threshold."""
        return self.above_threshold or self.upper_above_threshold

    def to_json(self) -> dict[str, Any]:
        return {
            "horizon_days": self.horizon_days,
            "risk": self.risk,
            "risk_interval": list(self.risk_interval),
            "risk_upper": self.risk_upper,
            "lstm_risk": self.lstm_risk,
            "tier": self.tier,
            "tier_name": self.tier_name,
            "is_first_admission_priority": self.is_first_admission_priority,
            "tier_rate": self.tier_rate,
            "clinic_average": self.clinic_average,
            "models_disagree": self.models_disagree,
            "baseline_log_odds": self.baseline_log_odds,
            "drivers": [
                {"concept": d.concept, "label": d.label, "value": d.value, "shap": d.shap, "sources": d.sources}
                for d in self.drivers
            ],
        }


@dataclass(frozen=True)
class Assessment:
    snapshot: PatientSnapshot  # includes the supplied answers
    status: AssessmentStatus
    reason: str | None = None  # why there is no risk, unless it is only that no model was named
    level: Level = "info"
    dka: DkaRisk | None = None  # None even when assessed, if there is no pack or the child is outside its ages
    model: PackManifest | None = None
    missing: tuple[str, ...] = ()  # to follow "Not found:", such as "insurance"
    flags: tuple[str, ...] = ()  # stale or sparse data, such as "no HbA1c for 9 months"
    supplied: SuppliedAnswers = field(default_factory=dict)
    options: AssessmentOptions = DEFAULT_OPTIONS

    @property
    def patient(self) -> str:
        return self.snapshot.demographics.id

    @property
    def as_of(self) -> date:
        return self.snapshot.as_of

    @cached_property
    def published(self) -> PublishedResults | None:
        return apply_published_rules(self.snapshot) if self.status == "assessed" else None

    @cached_property
    def risk_factors(self) -> RiskFactorScore | None:
        return score_risk_factors(self.snapshot) if self.status == "assessed" else None

    @cached_property
    def care_flags(self) -> tuple[CareFlag, ...]:
        """The care flags, most important first. They need no model, HbA1c or DKA history."""
        return () if self.status == "not_eligible" else list_care_flags(self.snapshot, self.options.care_flags)

    @property
    def simulated(self) -> bool:
        """Whether the model was trained on simulated children."""
        return self.model is not None and self.model.simulated

    def to_json(self) -> dict[str, Any]:
        result: dict[str, Any] = {
            "patient": self.patient,
            "as_of": self.as_of.isoformat(),
            "status": self.status,
            "reason": self.reason,
            "level": self.level,
            "timeline": _serialize_timeline(self.snapshot),
            "missing": list(self.missing),
            "flags": list(self.flags),
            "care_flags": [flag.to_json() for flag in self.care_flags],
            "unread_types": list(self.snapshot.unread_types),
        }
        if self.snapshot.subgroups:
            result["subgroups"] = self.snapshot.subgroups
        if self.dka:
            result["dka"] = self.dka.to_json()
        if self.published and self.risk_factors:
            result["published"] = self.published.to_json() | {"risk_factors": self.risk_factors.to_json()}
        if self.supplied:
            result["supplied"] = dict(self.supplied)
        result["model"] = self.model and {"id": self.model.id, "trained_on": self.model.trained_on}
        return result


def _serialize_episodes(episodes: Sequence[Episode]) -> list[dict[str, Any]]:
    return [{"date": episode.event_date.isoformat(), "sources": list(episode.sources)} for episode in episodes]


def _serialize_timeline(snapshot: PatientSnapshot) -> dict[str, Any]:
    onset = snapshot.onset
    return {
        "onset": onset.event_date.isoformat() if onset else None,
        "onset_confirmed": bool(onset and onset.confirmed),
        "onset_dka": snapshot.onset_dka,
        "hba1c": [
            {"date": result.event_date.isoformat(), "percent": result.value, "source": result.source}
            | ({"bound": result.bound} if result.bound else {})
            for result in snapshot.hba1c
        ],
        "dka_episodes": _serialize_episodes(snapshot.dka_episodes),
        "possible_dka": _serialize_episodes(snapshot.possible_dka),
        "set_aside": [{"source": record.source, "reason": record.reason} for record in snapshot.excluded_records],
    }
