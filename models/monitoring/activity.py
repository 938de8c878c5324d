"""The outreach that took place: workload, reach and time to contact."""

from datetime import date

import numpy as np
import pandas as pd
from msgspec import Struct

from models.arrays import Floats
from models.inference.manifest import HORIZON_DAYS
from models.monitoring.programme import JoinedProgramme, thin_predictions
from models.validation.resampling import Estimate, Resamples, round_significant
from models.validation.suppression import pool_small_groups

#: A selected child counts as contacted if that happens within this many days of the first selection.
CONTACT_WINDOW_DAYS = 30


class WorkloadPeriod(Struct, frozen=True):
    first_month: str
    last_month: str
    attempt_count: int
    patient_count: int
    success_share: float  # of attempts that reached the family


class OutreachActivity(Struct, frozen=True, kw_only=True):
    """A count or an estimate is None if it describes too few children."""

    first_date: date | None = None  # of any attempt
    attempt_count: int | None = 0
    patient_count: int | None = 0
    attempts_per_week: float | None = None
    staff_count: int = 0
    method_shares: dict[str, float] = {}
    periods: list[WorkloadPeriod] = []
    selected_patient_count: int | None = None  # first selected at least `CONTACT_WINDOW_DAYS` ago
    attempted_share: Estimate | None = None  # of those, within the window
    reached_share: Estimate | None = None
    days_to_attempt: tuple[float, float, float] | None = None  # quartiles, among those attempted within the window
    days_to_reach: tuple[float, float, float] | None = None
    #: Confounded. The 180-day admission rate of those reached in the 180 days before a list, and of the others.
    contacted_admission_rate: Estimate | None = None
    uncontacted_admission_rate: Estimate | None = None


def find_first_selections(programme: JoinedProgramme) -> pd.DataFrame:
    """Return, by patient, the days from the first selection to an attempt and to reaching the family, or NaN.

    Selections in silent mode asked nothing of the team, and recent ones have not had the whole window.
    """
    rows = programme.served
    selected = rows[rows["is_selected"] & (rows["source"] != "silent_cards")].drop_duplicates("patient")
    selected = selected[(pd.Timestamp(programme.log_end) - selected["as_of"]).dt.days >= CONTACT_WINDOW_DAYS]
    attempts = programme.attempts
    delays = {
        "days_to_attempt": _measure_contact_days(selected, attempts, is_forward=True),
        "days_to_reach": _measure_contact_days(selected, attempts[attempts["is_reached"]], is_forward=True),
    }
    frame = pd.DataFrame(delays, index=selected["patient"])
    return frame.where(frame <= CONTACT_WINDOW_DAYS)


def compute_contact_coverage(rows: pd.DataFrame, attempts: pd.DataFrame) -> Floats:
    """Return the share of each row's follow-up, up to an admission, that lies within 180 days after a contact."""
    as_of, coverage = rows["as_of"].to_numpy("datetime64[D]").astype(int), np.zeros(len(rows))
    duration = rows["days_to_admission"].fillna(HORIZON_DAYS).to_numpy()
    row_indices = rows.groupby("patient").indices
    for patient, dates in attempts[attempts["is_reached"]].groupby("patient")["event_date"]:
        if (index := row_indices.get(patient)) is not None:
            starts = np.unique(dates.to_numpy("datetime64[D]").astype(int))
            stops = np.minimum(starts + HORIZON_DAYS, np.append(starts[1:], np.inf))  # the intervals are disjoint
            first_day = as_of[index, None]
            overlap = np.minimum(stops, first_day + duration[index, None]) - np.maximum(starts, first_day)
            coverage[index] = overlap.clip(0).sum(axis=1) / duration[index]
    return coverage


def measure_activity(programme: JoinedProgramme, seed: int, min_count: int) -> OutreachActivity:
    attempts, selections = programme.attempts, find_first_selections(programme)
    if attempts.empty:
        return OutreachActivity(selected_patient_count=len(selections) if len(selections) >= min_count else None)
    first_date, patient_count = attempts["event_date"].min().date(), attempts["patient"].nunique()
    if patient_count < min_count:
        return OutreachActivity(first_date=first_date, attempt_count=None, patient_count=None)

    def estimate_contact_share(column: str) -> Estimate | None:
        if len(selections) < min_count:
            return None
        return Resamples(selections.index.to_numpy(), seed).estimate_share(selections[column].notna().to_numpy())

    def compute_quartiles(column: str) -> tuple[float, float, float] | None:
        low, median, high = selections[column].quantile([0.25, 0.5, 0.75]).round().tolist()
        return (low, median, high) if selections[column].count() >= min_count else None

    methods = _pool_attempts(attempts, attempts["method"], min_count, ordered=False)
    months = _pool_attempts(attempts, attempts["event_date"].dt.strftime("%Y-%m"), min_count, ordered=True)
    contacted_rate, uncontacted_rate = _compare_contacted(programme, seed, min_count)
    return OutreachActivity(
        first_date=first_date,
        attempt_count=len(attempts),
        patient_count=patient_count,
        attempts_per_week=round(len(attempts) / max((programme.log_end - first_date).days / 7, 1), 1),
        staff_count=attempts["user"].nunique(),
        method_shares={" or ".join(names): round_significant(len(part) / len(attempts)) for names, part in methods},
        periods=[
            WorkloadPeriod(
                names[0], names[-1], len(part), part["patient"].nunique(), round_significant(part["is_reached"].mean())
            )
            for names, part in months
        ],
        selected_patient_count=len(selections) if len(selections) >= min_count else None,
        attempted_share=estimate_contact_share("days_to_attempt"),
        reached_share=estimate_contact_share("days_to_reach"),
        days_to_attempt=compute_quartiles("days_to_attempt"),
        days_to_reach=compute_quartiles("days_to_reach"),
        contacted_admission_rate=contacted_rate,
        uncontacted_admission_rate=uncontacted_rate,
    )


def _pool_attempts(
    attempts: pd.DataFrame, group: "pd.Series[str]", min_count: int, *, ordered: bool
) -> list[tuple[list[str], pd.DataFrame]]:
    def count_patients(names: list[str]) -> int:
        return attempts["patient"][group.isin(names)].nunique()

    pools = pool_small_groups(sorted(group.unique()), count_patients, ordered=ordered, min_count=min_count)
    return [(names, attempts[group.isin(names)]) for names in pools]


def _measure_contact_days(rows: pd.DataFrame, attempts: pd.DataFrame, *, is_forward: bool) -> Floats:
    """Return the days from each row's date to the patient's next attempt, or since the previous one; NaN if none."""
    left = rows[["patient", "as_of"]].reset_index(drop=True).sort_values("as_of")
    matched = pd.merge_asof(
        left,
        attempts.sort_values("event_date"),
        left_on="as_of",
        right_on="event_date",
        by="patient",
        direction="forward" if is_forward else "backward",
    ).set_index(left.index)
    return np.asarray((matched["event_date"] - matched["as_of"]).dt.days.abs().sort_index(), float)


def _compare_contacted(
    programme: JoinedProgramme, seed: int, min_count: int
) -> tuple[Estimate | None, Estimate | None]:
    rows, attempts = thin_predictions(programme.listed), programme.attempts
    rows = rows[rows["is_labelled"]]
    # Only earlier contacts count, since a later one may be the consequence of an admission.
    is_contacted = _measure_contact_days(rows, attempts[attempts["is_reached"]], is_forward=False) <= HORIZON_DAYS
    cell_sizes = rows.groupby([is_contacted, "label"])["patient"].nunique()
    if len(cell_sizes) < 4 or cell_sizes.min() < min_count:
        return None, None
    resamples, label = Resamples(rows["patient"].to_numpy(), seed), rows["label"].to_numpy()
    return resamples.estimate_share(label, is_contacted), resamples.estimate_share(label, ~is_contacted)
