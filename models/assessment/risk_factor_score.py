"""Score a patient by published risk factors. This needs no model pack, and gives an order but no probability."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import Any

from fhir_mapping.clinical.timeline import PatientSnapshot
from models import formatting
from models.assessment.drivers import Driver
from models.features.catalogue import get_feature
from models.features.context import FeatureContext
from models.features.model_inputs import filter_model_inputs
from models.published import risk_factors
from models.published.risk_factors import RISK_FACTORS, FeatureValues, GroupRate

# A smaller term, such as that of an HbA1c of 8.1%, affects the order but is not worth stating as a reason.
_MIN_REASON_LOG_ODDS = 0.15
# A possible DKA adds this share of an admission's term, so that it ranks between no admission and a confirmed one.
_POSSIBLE_DKA_WEIGHT = 0.5
# If the first record is later than this after onset, the records do not reach back to onset.
_MAX_FIRST_RECORD_DAYS = 183


@dataclass(frozen=True)
class RiskFactorScore:
    score: float  # the sum of the log ratios; 0 for a child with no factor and the reference HbA1c
    score_upper: float | None  # the score if each possible DKA was an admission; None if there is no possible DKA
    group_rate: GroupRate
    raising: tuple[Driver | str, ...] = field(repr=False)  # largest term first; a Driver's text is built lazily

    @cached_property
    def reasons(self) -> tuple[str, ...]:
        """The dated phrases of the factors that raise the score, largest first."""
        return tuple(reason if isinstance(reason, str) else reason.phrase for reason in self.raising)

    def to_json(self) -> dict[str, Any]:
        rate = self.group_rate
        return {
            "score": self.score,
            "score_upper": self.score_upper,
            "reasons": list(self.reasons),
            "group_rate": {
                "per_100_patient_years": rate.rate,
                "interval": list(rate.interval),
                "group": rate.group,
                "source": rate.citation.reference,
            },
        }


def score_risk_factors(snapshot: PatientSnapshot) -> RiskFactorScore:
    """Score `snapshot`, whose status must be `assessed`."""
    model_snapshot = filter_model_inputs(snapshot, None)
    values = _compute_inputs(model_snapshot)
    terms = _sum_terms_by_concept(values)
    score, score_upper = sum(terms.values()), None
    reasons: list[tuple[float, Driver | str]] = [
        (term, Driver(concept, term, True, model_snapshot, (), snapshot))
        for concept, term in terms.items()
        if term >= _MIN_REASON_LOG_ODDS
    ]
    unseen_term = 0.0
    if not snapshot.dka_episodes and (start_date := get_history_start(snapshot)):
        unseen_term = risk_factors.compute_unseen_history_term((snapshot.as_of - start_date).days)
        if unseen_term >= _MIN_REASON_LOG_ODDS:
            reasons.append((unseen_term, f"DKA history not seen before {formatting.format_full_date(start_date)}"))
    score += unseen_term
    if snapshot.possible_dka:
        upper_values = _compute_inputs(filter_model_inputs(snapshot.include_possible_dka(), None))
        # Counting an admission also excludes its HbA1c, which can lower the score.
        score_upper = max(score, sum(_sum_terms_by_concept(upper_values).values()))
        possible_term = _POSSIBLE_DKA_WEIGHT * (score_upper - score)
        score += possible_term
        if not snapshot.dka_episodes:  # otherwise the admissions' phrase names it
            reasons.append((possible_term, formatting.describe_possible_dka(snapshot)))
    raising = tuple(reason for _, reason in sorted(reasons, key=lambda pair: -pair[0]))
    return RiskFactorScore(score, score_upper, _select_group_rate(snapshot, values), raising)


def _compute_inputs(snapshot: PatientSnapshot) -> FeatureValues:
    context = FeatureContext(snapshot)
    values = ((name, get_feature(name).compute(context)) for name in risk_factors.INPUT_FEATURES)
    return {name: value for name, value in values if value is not None}


def _sum_terms_by_concept(values: FeatureValues) -> dict[str, float]:
    terms: dict[str, float] = defaultdict(float)
    for factor in RISK_FACTORS:
        terms[factor.concept] += factor.coefficient * factor.compute(values)
    return terms


def _select_group_rate(snapshot: PatientSnapshot, values: FeatureValues) -> GroupRate:
    """Return the highest rate among the groups to which the chart shows that the patient belongs."""
    if snapshot.dka_episodes:
        return risk_factors.EARLIER_DKA_RATE
    if values.get("hba1c", 0) >= risk_factors.HIGH_HBA1C and not risk_factors.is_onset_hba1c(values):
        return risk_factors.HIGH_HBA1C_RATE
    if snapshot.possible_dka or get_history_start(snapshot):
        return risk_factors.OVERALL_RATE
    return risk_factors.NO_EARLIER_DKA_RATE


def get_history_start(snapshot: PatientSnapshot) -> date | None:
    """Return the date from which admissions would be on record, or None if that is the onset."""
    onset, extract_start = snapshot.onset, min(snapshot.scope.get_extract_period("dka").start, snapshot.as_of)
    if onset and not onset.confirmed:
        return max(onset.event_date, extract_start)
    first_date = min(
        (facts[0].event_date for facts in (snapshot.encounters, snapshot.hba1c) if facts), default=snapshot.as_of
    )
    first_date = max(first_date, extract_start)
    return None if onset and (first_date - onset.event_date).days <= _MAX_FIRST_RECORD_DAYS else first_date
