"""Rows of the outreach list. They are small, so that a regional cohort fits in memory."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import date, datetime, timedelta
from heapq import nlargest
from math import fsum
from typing import Literal

from msgspec import Struct, field

from cds_service.workflows.rank.input_summary import InputSummary
from fhir_mapping.clinical.facts import Bound
from fhir_mapping.clinical.hba1c_units import Hba1cUnit
from fhir_mapping.clinical.timeline import PatientSnapshot
from models.assessment import data_quality
from models.assessment.care_flags import list_care_flags
from models.assessment.results import Assessment, DkaRisk
from models.assessment.risk_factor_score import RiskFactorScore, get_history_start
from models.features.attendance import get_last_seen_date, is_recently_seen
from models.inference.manifest import TierName

RowGroup = Literal["ranked", "not_seen", "not_scored", "not_eligible"]

#: Group titles, in display order.
GROUPS: dict[RowGroup, str] = {
    "ranked": "Ranked",
    "not_seen": "Not seen for 18 months",
    "not_scored": "Not scored",
    "not_eligible": "Not eligible",
}
DRIVER_COUNT = 3
#: The `model` of a run that is ordered by published risk factors. Increment it when the score changes.
PUBLISHED_MODEL_ID = "published-risk-factors-1"
#: Data that ends longer than this before the as-of date is stale.
MAX_DATA_LAG = timedelta(days=30)


class RowCareFlag(Struct, frozen=True, gc=False):
    code: str
    label: str
    text: str  # dated, for a clinician


class OutreachRow(Struct, gc=False, omit_defaults=True):
    """Saved runs store rows as JSON, so a new field needs a default."""

    patient: str
    group: RowGroup
    name: str | None = None
    birth_date: date | None = field(default=None, name="birth")
    reason: str | None = None  # why the child is not ranked
    rank: int | None = None
    risk: float | None = None
    lstm_risk: float | None = None
    tier: TierName | None = None
    above_threshold: bool = False
    drivers: tuple[str, ...] = ()  # the largest positive contributions
    cautions: tuple[str, ...] = ()
    hba1c: float | None = None  # the latest
    hba1c_bound: Bound = None
    hba1c_date: date | None = field(default=None, name="hba1c_day")
    dka_episodes: int | None = None  # None where the history is unknown
    last_dka: date | None = None
    last_seen: date | None = None
    previous_risk: float | None = None
    risk_upper: float | None = None  # the risk if each possible DKA was an admission
    possible_dka: tuple[date, ...] = ()
    onset_dka: bool | None = None  # None where onset is not confirmed
    history_start: date | None = None  # set only where the records do not reach back to onset
    risk_interval: tuple[float, float] | None = None  # 95%
    tier_name: str | None = None
    care_flags: tuple[RowCareFlag, ...] = ()  # most important first
    first_admission_rank: int | None = None  # among ranked children with no DKA after onset, confirmed or possible
    score: float | None = None  # of the published risk factors; set only if no model gives a `risk`
    score_upper: float | None = None  # the score if each possible DKA was an admission
    previous_rank: int | None = None
    last_visit: date | None = None  # the last attended clinic or video visit; `last_seen` includes hospital stays
    mrn: str | None = None
    phone: str | None = None
    family_name: str | None = None
    # Subgroups, for the audit of outreach.
    sex: str | None = None
    race: str | None = None
    ethnicity: str | None = None
    insurance: str | None = None
    language: str | None = None
    subgroups: dict[str, str | None] | None = None  # by the name of each `[[subgroups]]` table

    @property
    def has_unknown_dka_history(self) -> bool:
        return self.dka_episodes is None and self.group != "not_eligible"

    @property
    def latest_dka_date(self) -> date | None:
        """The date of the latest admission or possible DKA."""
        return max(filter(None, (self.last_dka, *self.possible_dka)), default=None)

    @property
    def priority(self) -> float | None:
        """The value that orders ranked rows: the risk, or without a model the score."""
        return self.score if self.risk is None else self.risk

    @property
    def upper_priority(self) -> float | None:
        return self.score_upper if self.risk_upper is None else self.risk_upper

    @property
    def change(self) -> float | None:
        return None if self.risk is None or self.previous_risk is None else self.risk - self.previous_risk


class RunMetadata(Struct, frozen=True, kw_only=True):
    as_of: date
    created_at: datetime = field(name="made")
    model: str
    simulated: bool  # the model was trained on simulated children
    compared_with: date | None = None  # the as-of date of the run behind `previous_risk`
    data_end: date | None = None  # the last date in the records, at most `as_of`; None in runs of earlier releases
    hba1c_unit: Hba1cUnit = "%"  # of the rows' text; `OutreachRow.hba1c` is always in percent
    unread_types: tuple[str, ...] = ()  # resource types that are not granted, or absent from the files
    inputs: InputSummary | None = None  # set in saved runs, for comparison with the next run

    @property
    def has_model(self) -> bool:
        """False if published risk factors set the order, in which case no row has a risk or a tier."""
        return self.model != PUBLISHED_MODEL_ID

    @property
    def has_stale_data(self) -> bool:
        return self.as_of - (self.data_end or self.as_of) > MAX_DATA_LAG


def build_outreach_row(assessment: Assessment, data_end: date) -> OutreachRow:
    """Gaps in care are measured up to `data_end`, since the records say nothing of later dates."""
    snapshot, demographics = assessment.snapshot, assessment.snapshot.demographics
    if assessment.status == "not_eligible":
        return OutreachRow(
            demographics.id, "not_eligible", demographics.name, demographics.birth_date, assessment.reason,
            mrn=demographics.mrn, family_name=demographics.family_name,
        )  # fmt: skip
    row = OutreachRow(
        demographics.id,
        "not_scored",
        demographics.name,
        demographics.birth_date,
        assessment.reason,
        last_seen=get_last_seen_date(snapshot),
    )
    _add_patient_details(row, snapshot)
    if hba1c := snapshot.get_latest_measurement("hba1c"):
        row.hba1c, row.hba1c_bound, row.hba1c_date = round(hba1c.value, 2), hba1c.bound, hba1c.event_date
    if snapshot.dka_unknown_reason is None:
        row.dka_episodes = len(snapshot.dka_episodes)
    if snapshot.dka_episodes:
        row.last_dka = snapshot.dka_episodes[-1].event_date
    row.possible_dka = tuple(episode.event_date for episode in snapshot.possible_dka)
    row.onset_dka, row.history_start = snapshot.onset_dka, get_history_start(snapshot)
    observed = replace(snapshot, as_of=data_end) if data_end < snapshot.as_of else snapshot
    care_flags = list_care_flags(observed, assessment.options.care_flags)
    row.care_flags = tuple(RowCareFlag(flag.code, flag.label, flag.text) for flag in care_flags)
    risk_factors = None if assessment.model else assessment.risk_factors
    if risk_factors and is_recently_seen(observed):
        _add_score(row, risk_factors, data_quality.list_data_flags(observed))
    elif assessment.dka and is_recently_seen(observed):
        flags = (
            assessment.flags
            if observed is snapshot
            else (*data_quality.list_data_flags(observed), *data_quality.list_model_flags(observed))
        )
        _add_risk(row, assessment.dka, flags, is_stale=snapshot.as_of - data_end > MAX_DATA_LAG)
    elif assessment.dka or risk_factors:
        # These patients are excluded from training, and many are admitted elsewhere: a risk would mislead.
        row.group, row.reason = "not_seen", "not seen for 18 months, and may have moved to another clinic"
    return row


def sum_expected_admissions(rows: Iterable[OutreachRow]) -> float:
    """Return the expected number of patients admitted within the horizon, assuming calibrated risks."""
    return fsum(row.risk or 0 for row in rows)


def _add_patient_details(row: OutreachRow, snapshot: PatientSnapshot) -> None:
    demographics, insurance = snapshot.demographics, snapshot.get_primary_insurance()
    row.sex, row.race, row.ethnicity = demographics.sex, demographics.race, demographics.ethnicity
    row.mrn, row.phone, row.family_name = demographics.mrn, demographics.phone, demographics.family_name
    row.language, row.subgroups = demographics.language, snapshot.subgroups or None
    row.insurance = insurance.kind if insurance else None
    row.last_visit = visit.event_date if (visit := snapshot.last_visit) else None


def _add_score(row: OutreachRow, risk_factors: RiskFactorScore, flags: Iterable[str]) -> None:
    row.group, row.score, row.score_upper = "ranked", risk_factors.score, risk_factors.score_upper
    row.drivers, row.cautions = risk_factors.reasons[:DRIVER_COUNT], tuple(flags)


def _add_risk(row: OutreachRow, dka: DkaRisk, flags: tuple[str, ...], is_stale: bool) -> None:
    # With stale data, the attendance driver would report the missing records as missed visits.
    drivers = (driver for driver in dka.drivers if not (is_stale and driver.concept == "visits"))
    positive_drivers = (driver for driver in drivers if driver.found and driver.shap > 0)
    row.group, row.tier, row.above_threshold = "ranked", dka.tier, dka.above_threshold
    row.risk_interval, row.tier_name = dka.risk_interval, dka.tier_name
    row.risk, row.risk_upper, row.lstm_risk = dka.risk, dka.risk_upper, dka.lstm_risk
    row.drivers = tuple(
        driver.phrase for driver in nlargest(DRIVER_COUNT, positive_drivers, key=lambda driver: driver.shap)
    )
    row.cautions = (*flags, "the two models disagree") if dka.models_disagree else flags
