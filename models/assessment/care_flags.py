"""Care flags: dated observations that call for follow-up. They need no model, and they predict nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, field_validator

from fhir_mapping.clinical.facts import Measurement
from fhir_mapping.clinical.onset import ONSET_WINDOW
from fhir_mapping.clinical.timeline import PatientSnapshot
from models import formatting
from models.features import care_gaps
from models.features.cgm import CgmTrend, get_cgm_trend
from models.features.context import count_days_since, filter_past_year

# A stopped device or a missed follow-up is no longer news after this many days.
_MAX_EVENT_AGE_DAYS = 183
# A rise is fast if it is within two quarterly tests, with a month's margin.
_MAX_RISE_DAYS = 213


class CareFlagThresholds(BaseModel):
    """The `[care_flags]` table of the settings. docs/care-flags.md gives the source of each default."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    wear_percent: float = Field(default=70, ge=1, le=100)
    time_in_range_drop: float = Field(default=15, ge=1, le=100)
    very_high_percent: float = Field(default=35, ge=1, le=100)
    very_low_percent: float = Field(default=2, gt=0, le=100)
    low_percent: float = Field(default=8, ge=1, le=100)
    cgm_recent_days: int = Field(default=100, ge=7, le=365)
    hba1c_percent: float = Field(default=9, ge=6, le=20)
    hba1c_rise: float = Field(default=1.5, ge=0.1, le=10)
    no_show_count: int = Field(default=2, ge=1, le=50)
    visit_overdue_days: int = Field(default=183, ge=30, le=730)
    dka_follow_up_days: int = Field(default=30, ge=1, le=120)
    disabled: list[str] = []  # codes of flags that never fire

    @field_validator("disabled")
    @classmethod
    def _validate_codes(cls, codes: list[str]) -> list[str]:
        if unknown_codes := [code for code in codes if code not in _RULES]:
            raise ValueError(f"expected one of {', '.join(_RULES)}, found {unknown_codes[0]!r}")
        return codes


@dataclass(frozen=True, slots=True)
class CareFlag:
    code: str
    label: str
    text: str
    event_date: date
    sources: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        return {
            "code": self.code,
            "label": self.label,
            "text": self.text,
            "event_date": self.event_date.isoformat(),
            "sources": list(self.sources),
        }


class _FlagEvidence(NamedTuple):
    text: str
    event_date: date
    sources: Sequence[str]


def list_care_flags(snapshot: PatientSnapshot, thresholds: CareFlagThresholds) -> tuple[CareFlag, ...]:
    """Return the flags that apply, most important first."""
    return tuple(
        CareFlag(code, label, evidence.text, evidence.event_date, tuple(dict.fromkeys(evidence.sources)))
        for code, (label, check) in _RULES.items()
        if code not in thresholds.disabled and (evidence := check(snapshot, thresholds))
    )


def _describe_booking(snapshot: PatientSnapshot) -> str:
    if booking := care_gaps.get_next_booking(snapshot):
        return f"booked for {formatting.format_full_date(booking.event_date)}"
    return "none booked" if care_gaps.has_bookings(snapshot) else "bookings not read"


def _check_dka_follow_up(snapshot: PatientSnapshot, thresholds: CareFlagThresholds) -> _FlagEvidence | None:
    episode = snapshot.dka_episodes[-1] if snapshot.dka_episodes else snapshot.onset_episode
    if episode is None or snapshot.current_stay:
        return None
    overdue_days = count_days_since(episode.end_date, snapshot) - thresholds.dka_follow_up_days
    if not 0 < overdue_days <= _MAX_EVENT_AGE_DAYS:
        return None
    if any(visit.event_date > episode.end_date for visit in care_gaps.list_visits(snapshot)):
        return None
    discharge_date = formatting.format_date(episode.end_date, snapshot.as_of)
    text = f"No visit since DKA discharge on {discharge_date}; {_describe_booking(snapshot)}"
    return _FlagEvidence(text, episode.end_date, episode.sources)


def _check_visit_overdue(snapshot: PatientSnapshot, thresholds: CareFlagThresholds) -> _FlagEvidence | None:
    if care_gaps.get_next_booking(snapshot):
        return None
    if visits := care_gaps.list_visits(snapshot):
        last_date, sources, prefix = visits[-1].event_date, [visits[-1].source], "No clinic visit since"
    elif onset := snapshot.onset:
        last_date, sources, prefix = onset.event_date, list(onset.sources), "No clinic visit on record since"
    else:
        return None
    if count_days_since(last_date, snapshot) <= thresholds.visit_overdue_days:
        return None
    text = f"{prefix} {formatting.format_date(last_date, snapshot.as_of)}; {_describe_booking(snapshot)}"
    return _FlagEvidence(text, last_date, sources)


def _check_no_shows(snapshot: PatientSnapshot, thresholds: CareFlagThresholds) -> _FlagEvidence | None:
    missed = filter_past_year(care_gaps.list_missed_visits(snapshot), snapshot)
    if len(missed) < thresholds.no_show_count:
        return None
    last_date = missed[-1].event_date
    count = formatting.format_count(len(missed), "appointment")
    text = f"Missed {count} in 12 months, most recently on {formatting.format_date(last_date, snapshot.as_of)}"
    return _FlagEvidence(text, last_date, [item.source for item in missed])


def _check_device(concept: str, snapshot: PatientSnapshot, _: CareFlagThresholds) -> _FlagEvidence | None:
    gap = care_gaps.find_device_gap(snapshot, concept)
    if gap is None or count_days_since(gap.start_date, snapshot) > _MAX_EVENT_AGE_DAYS:
        return None
    text = care_gaps.describe_device_gap(concept, gap, snapshot.as_of)
    return _FlagEvidence(text[0].upper() + text[1:], gap.evidence.event_date, [gap.evidence.source])


def _list_recent_hba1c(snapshot: PatientSnapshot) -> Sequence[Measurement]:
    """Omit the result at onset, which is nearly always high and says nothing about care."""
    results, onset = snapshot.get_daily_means("hba1c"), snapshot.onset
    if not filter_past_year(results, snapshot):
        return ()
    if onset and onset.confirmed:
        return [result for result in results[-2:] if result.event_date > onset.event_date + ONSET_WINDOW]
    return results[-2:]


def _describe_hba1c(result: Measurement, snapshot: PatientSnapshot) -> str:
    value = formatting.format_hba1c(result, snapshot.hba1c_unit)
    return f"{value} on {formatting.format_date(result.event_date, snapshot.as_of)}"


def _check_hba1c_high(snapshot: PatientSnapshot, thresholds: CareFlagThresholds) -> _FlagEvidence | None:
    results = _list_recent_hba1c(snapshot)
    if not results or (latest := results[-1]).bound == "<" or round(latest.value, 1) < thresholds.hba1c_percent:
        return None
    return _FlagEvidence(formatting.describe_latest_hba1c(snapshot), latest.event_date, [latest.source])


def _check_hba1c_rising(snapshot: PatientSnapshot, thresholds: CareFlagThresholds) -> _FlagEvidence | None:
    if len(results := _list_recent_hba1c(snapshot)) < 2:
        return None
    previous, latest = results
    if previous.bound == ">" or latest.bound == "<" or (latest.event_date - previous.event_date).days > _MAX_RISE_DAYS:
        return None
    if round(latest.value - previous.value, 1) < thresholds.hba1c_rise:
        return None
    previous_value = formatting.format_hba1c(previous, snapshot.hba1c_unit)
    text = f"HbA1c rose from {previous_value} to {_describe_hba1c(latest, snapshot)}"
    return _FlagEvidence(text, latest.event_date, [previous.source, latest.source])


def _build_cgm_evidence(text: str, trend: CgmTrend, snapshot: PatientSnapshot) -> _FlagEvidence:
    end_date = trend.latest.event_date
    return _FlagEvidence(
        f"{text} (report of {formatting.format_date(end_date, snapshot.as_of)})", end_date, [trend.latest.source]
    )


def _check_wear(snapshot: PatientSnapshot, thresholds: CareFlagThresholds) -> _FlagEvidence | None:
    trend = get_cgm_trend(snapshot, "wear", thresholds.cgm_recent_days)
    if trend is None or round(trend.level) >= thresholds.wear_percent:
        return None
    return _build_cgm_evidence(f"CGM wear {trend.level:.0f}%", trend, snapshot)


def _check_time_in_range(snapshot: PatientSnapshot, thresholds: CareFlagThresholds) -> _FlagEvidence | None:
    trend = get_cgm_trend(snapshot, "time_in_range", thresholds.cgm_recent_days)
    if (
        not trend
        or trend.baseline is None
        or round(trend.baseline) - round(trend.level) < thresholds.time_in_range_drop
    ):
        return None
    evidence = _build_cgm_evidence(
        f"Time in range fell from {trend.baseline:.0f}% to {trend.level:.0f}%", trend, snapshot
    )
    return evidence._replace(sources=[result.source for result in trend.results])


def _check_time_above(
    metric: str, name: str, limit: float, snapshot: PatientSnapshot, thresholds: CareFlagThresholds
) -> _FlagEvidence | None:
    trend = get_cgm_trend(snapshot, metric, thresholds.cgm_recent_days)
    if trend is None or (level := round(trend.level, 1)) <= limit:
        return None
    return _build_cgm_evidence(f"Glucose {name} {level:g}% of the time", trend, snapshot)


def _check_time_very_high(snapshot: PatientSnapshot, thresholds: CareFlagThresholds) -> _FlagEvidence | None:
    return _check_time_above("time_very_high", "very high", thresholds.very_high_percent, snapshot, thresholds)


def _check_time_low(snapshot: PatientSnapshot, thresholds: CareFlagThresholds) -> _FlagEvidence | None:
    very_low = _check_time_above("time_very_low", "very low", thresholds.very_low_percent, snapshot, thresholds)
    return very_low or _check_time_above("time_below_range", "low", thresholds.low_percent, snapshot, thresholds)


#: By code, most important first: the label and the check.
_RULES: dict[str, tuple[str, Callable[[PatientSnapshot, CareFlagThresholds], _FlagEvidence | None]]] = {
    "dka_follow_up": ("No visit after DKA", _check_dka_follow_up),
    "pump_stopped": ("Pump stopped", partial(_check_device, "pump")),
    "cgm_stopped": ("CGM stopped or silent", partial(_check_device, "cgm")),
    "time_very_high": ("Much time very high", _check_time_very_high),
    "time_low": ("Much time low", _check_time_low),
    "repeated_no_shows": ("Repeated no-shows", _check_no_shows),
    "visit_overdue": ("Visit overdue", _check_visit_overdue),
    "low_wear": ("Low CGM wear", _check_wear),
    "time_in_range_falling": ("Time in range falling", _check_time_in_range),
    "hba1c_rising": ("HbA1c rising fast", _check_hba1c_rising),
    "hba1c_high": ("High HbA1c", _check_hba1c_high),
}
CARE_FLAG_LABELS = {code: label for code, (label, _) in _RULES.items()}
