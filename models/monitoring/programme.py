"""The record of a programme, and its join to the patients' later histories."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from msgspec import Struct

from models.inference.manifest import HORIZON_DAYS
from models.monitoring.histories import PatientHistory
from models.training.outcomes import build_outcomes

PredictionSource = Literal["lists", "cards", "silent_cards"]
#: The `outcome` of a prediction. Only the first two enter a rate; the others are reasons for censoring.
ADMITTED, NOT_ADMITTED, TOO_RECENT = "admitted", "not admitted", "less than 180 days of follow-up"
_ABSENT, _DEPARTED, _DIED, _UNCERTAIN = (
    "not in the export",
    "left the clinic",
    "died",
    "possible DKA or unknown history",
)
HORIZON = timedelta(HORIZON_DAYS)
# A later record can move the start of an episode by a few days.
_EPISODE_DATE_TOLERANCE = timedelta(14)


class ServedPrediction(NamedTuple):
    patient: str
    as_of: date
    source: PredictionSource
    model: str
    risk: float | None
    score: float | None  # of the published risk factors, where there is no risk
    is_alert: bool
    is_selected: bool  # within the team's capacity on a list, or an alert on a card
    has_earlier_dka: bool
    list_index: int = -1  # into `ProgrammeRecord.lists`
    rank: int = 0  # among open children; a closed child shares the rank of the next


class ServedList(NamedTuple):
    as_of: date
    saved_date: date
    model: str
    input_shares: Mapping[str, float] = {}  # of eligible patients with a record, by resource type


class ContactAttempt(NamedTuple):
    patient: str
    event_date: date
    user: str
    method: str
    is_reached: bool


class CardCounts(Struct):
    shown: int = 0
    silent: int = 0
    accepted: int = 0
    overridden: int = 0


@dataclass
class ProgrammeRecord:
    capacity: int
    first_admission_capacity: int
    lists: list[ServedList] = field(default_factory=list)  # by as-of date, then by time of saving
    predictions: list[ServedPrediction] = field(default_factory=list)
    attempts: list[ContactAttempt] = field(default_factory=list)
    cards: CardCounts = field(default_factory=CardCounts)
    survivors: Mapping[str, str] = field(default_factory=dict)  # by retired id
    attributes: dict[str, dict[str, str | None]] = field(default_factory=dict)  # on each patient's latest list
    known_admissions: set[tuple[str, date]] = field(default_factory=set)  # as the lists and cards gave them
    simulated_models: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class JoinedProgramme:
    """Patient-level, and never written. Each `patient` column indexes `histories`."""

    record: ProgrammeRecord
    histories: Sequence[PatientHistory]  # the export's patients, then a blank history for each absent patient
    #: The fields of `ServedPrediction`, with `outcome`, `is_labelled`, `label` and `days_to_admission` (NaN if none is
    #: recorded within the horizon). `is_served` excludes lists that a later run of the same date replaced.
    rows: pd.DataFrame
    attempts: pd.DataFrame
    end: date  # of the export's complete records
    log_end: date  # of the latest prediction or attempt, at least `end`
    lost_admission_patient_count: int  # an admission that was known when serving is not in the export

    @property
    def served(self) -> pd.DataFrame:
        return self.rows[self.rows["is_served"]]

    @property
    def listed(self) -> pd.DataFrame:
        return self.rows[self.rows["is_served"] & (self.rows["source"] == "lists")]


def join_programme(record: ProgrammeRecord, exported: Sequence[PatientHistory], end: date) -> JoinedProgramme:
    histories = sorted(exported, key=lambda history: history.id)
    indices = {retired: index for index, history in enumerate(histories) for retired in history.merged_ids}
    indices |= {history.id: index for index, history in enumerate(histories)}
    for retired, survivor in record.survivors.items():  # an export may predate a merge that the store knows
        if retired in indices:
            indices.setdefault(survivor, indices[retired])

    def resolve_index(patient: str) -> int:
        survivor = patient if patient in indices else record.survivors.get(patient, patient)
        if survivor not in indices:
            indices[survivor] = len(histories)
            histories.append(PatientHistory(survivor))
        return indices[survivor]

    rows = pd.DataFrame(record.predictions, columns=ServedPrediction._fields)
    attempts = pd.DataFrame(record.attempts, columns=ContactAttempt._fields).astype({"is_reached": bool})
    for frame, date_column in ((rows, "as_of"), (attempts, "event_date")):
        frame["patient"] = np.array([resolve_index(patient) for patient in frame["patient"]], int)
        frame[date_column] = np.array(frame[date_column].tolist(), "datetime64[D]")
    for patient, attributes in record.attributes.items():
        history = histories[index := resolve_index(patient)]
        recorded = {name: value for name, value in attributes.items() if value}
        histories[index] = replace(history, attributes=(history.attributes or {}) | recorded)

    first_date, lost_dates = rows["as_of"].min().date(), defaultdict(list)
    for patient, event_date in record.known_admissions:
        index = resolve_index(patient)
        if index < len(exported) and first_date < event_date <= end and not _has_episode(histories[index], event_date):
            lost_dates[index].append((event_date, event_date))
    for index, intervals in lost_dates.items():
        history = histories[index]
        histories[index] = replace(history, uncertain_intervals=[*history.uncertain_intervals, *intervals])

    rows = rows.astype({"risk": float, "score": float}).sort_values(["patient", "as_of", "rank"], ignore_index=True)
    last_indices = {served_list.as_of: index for index, served_list in enumerate(record.lists)}
    # Two ids that were merged later give one child two rows on a list; the higher one stands.
    is_repeated = rows.duplicated(["patient", "list_index"]) & (rows["source"] == "lists")
    rows["is_served"] = rows["list_index"].isin([-1, *last_indices.values()]) & ~is_repeated
    last_dates = [rows["as_of"].max().date(), *(attempt.event_date for attempt in record.attempts)]
    rows = _label_rows(rows, histories, len(exported), end)
    return JoinedProgramme(record, histories, rows, attempts, end, max(end, *last_dates), len(lost_dates))


def thin_predictions(rows: pd.DataFrame) -> pd.DataFrame:
    """Keep each patient's first prediction in every 28 days, so that frequent lists or visits gain no weight."""
    period = (rows["as_of"] - rows["as_of"].min()).dt.days // 28
    return rows[~rows.assign(period=period).duplicated(["patient", "period"])]


def _has_episode(history: PatientHistory, event_date: date) -> bool:
    earliest, latest = event_date - _EPISODE_DATE_TOLERANCE, event_date + _EPISODE_DATE_TOLERANCE
    intervals = [*((start, start) for start in history.admissions), *history.uncertain_intervals]
    return any(start <= latest and stop >= earliest for start, stop in intervals)


def _label_rows(
    rows: pd.DataFrame, histories: Sequence[PatientHistory], exported_count: int, end: date
) -> pd.DataFrame:
    """`rows` are sorted by patient. The labels are those of training, except that a death also censors."""
    follow_ups = [
        histories[index].build_follow_up(dates.dt.date.tolist())
        for index, (_, dates) in zip(rows["patient"].unique(), rows.groupby("patient")["as_of"], strict=True)
    ]
    outcomes = build_outcomes(follow_ups, end)
    horizon_end = outcomes.as_of + HORIZON_DAYS
    is_admitted = outcomes.label
    death_dates = np.array([follow_up.death_date or date.max for follow_up in follow_ups], "datetime64[D]")
    conditions = {
        TOO_RECENT: horizon_end > np.datetime64(end),
        _ABSENT: rows["patient"].to_numpy() >= exported_count,
        _DEPARTED: horizon_end > outcomes.departure,
        ADMITTED: is_admitted,
        _DIED: death_dates[outcomes.patient_index] <= horizon_end,
        _UNCERTAIN: outcomes.has_uncertain_dka,
    }
    outcome = np.select(list(conditions.values()), list(conditions), NOT_ADMITTED)
    return rows.assign(
        outcome=outcome,
        is_labelled=np.isin(outcome, (ADMITTED, NOT_ADMITTED)),
        label=outcome == ADMITTED,
        days_to_admission=np.where(is_admitted, outcomes.follow_up_days, np.nan),
    )
