"""Short names of tier rules, such as "repeated DKA". They hold no HbA1c value, so they suit either unit."""

from functools import lru_cache
from math import ceil, floor

from models.features.catalogue import FEATURES, LONG_AGO_DAYS, FeatureSpec
from models.inference.tiers import SplitCondition, TierRule

_DAYS_PER_MONTH = 365.25 / 12
_MAX_MONTH_COUNT = 18
_MAX_PHRASE_COUNT = 2


@lru_cache(maxsize=256)
def format_tier_name(rule: TierRule, missing_columns: tuple[int, ...] = ()) -> str:
    """Return the name of `rule`, omitting conditions on `missing_columns`, which only an imputed value meets."""
    phrases: dict[str, None] = {}
    absent_dka_phrase = None
    for condition in (condition for condition in rule.conditions if condition.column not in missing_columns):
        feature = FEATURES[condition.column]
        if feature.concept != "dka":
            is_range = sum(other.column == condition.column for other in rule.conditions) > 1
            phrases[_name_condition(feature, condition.above, is_range)] = None
        elif condition.above == (feature.direction > 0):
            phrases[_name_dka_history(feature.name, condition.cut)] = None
        else:
            absent_dka_phrase = absent_dka_phrase or _name_absent_dka(feature.name, condition)
    if "repeated DKA" in phrases:
        phrases.pop("earlier DKA", None)
    # The absence of DKA is named only as a last resort, since the record may cover little of the child's history.
    return ", ".join(list(phrases)[:_MAX_PHRASE_COUNT]) or absent_dka_phrase or "no distinguishing factor"


def _name_dka_history(name: str, cut: float) -> str:
    if name == "days_since_dka":
        return "earlier DKA" if cut >= LONG_AGO_DAYS else f"DKA in the past {_format_period(cut)}"
    if name == "dka_past_year":
        return f"{'repeated ' if cut >= 1 else ''}DKA in the past year"
    return "repeated DKA" if cut >= 1 else "earlier DKA"


def _name_absent_dka(name: str, condition: SplitCondition) -> str:
    if name == "days_since_dka" or (name == "dka_past_year" and condition.cut < 1):
        return "no recent DKA recorded after onset"
    if condition.cut < 1:
        return "no DKA recorded after onset"
    return (
        "no repeated DKA recorded" if name == "dka_count" and floor(condition.cut) == 1 else "no frequent DKA recorded"
    )


def _format_period(days: float) -> str:
    """Round up, so that the period holds for every child who meets the condition."""
    months = max(ceil(days / _DAYS_PER_MONTH), 1)
    if months > _MAX_MONTH_COUNT:
        return f"{ceil(months / 12)} years"
    return {1: "month", 12: "year"}.get(months, f"{months} months")


def _name_condition(feature: FeatureSpec, above: bool, is_range: bool) -> str:
    label = "HbA1c" if feature.name == "hba1c" else feature.label
    if label.split()[0][1:].islower():  # an acronym keeps its capitals
        label = label[0].lower() + label[1:]
    if not feature.unit:
        return label if above else f"{label}: no"
    if is_range:
        return f"intermediate {label}"
    is_duration = feature.unit == "days" or feature.name == "duration"
    low, high = ("shorter", "longer") if is_duration else ("lower", "higher")
    if feature.unit in ("visits", "admissions"):
        low, high = "fewer", "more"
    return f"{high if above else low} {label}"
