"""Build one patient's training rows at the landmarks: the quarterly dates on which an assessment was possible."""

import sys
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import chain, pairwise

import numpy as np

from fhir_mapping.clinical.facts import Fact
from fhir_mapping.clinical.timeline import PatientSnapshot, Timeline
from models.arrays import Floats, Integers
from models.assessment.eligibility import AGE_LIMIT, get_assessment_status
from models.features.attendance import RECENTLY_SEEN_DAYS, filter_attended, is_recently_seen
from models.features.extraction import extract_features
from models.features.model_inputs import get_source_type
from models.features.periods import AGE, PERIOD_DAYS, PeriodValues, iter_periods

#: Records must be visible for this long before a landmark, since features count the past year's events.
LOOK_BACK_DAYS = 365
#: A patient with no record in this many days before the data end date has left the clinic.
DEPARTURE_DAYS = 365
# A patient leaves at some time between the last record and the next quarterly visit.
_TIME_TO_DEPARTURE = timedelta(PERIOD_DAYS // 2)
_ONSET_TOLERANCE = timedelta(30)

#: Collects validation data in the same pass, from the timeline, its landmark snapshots and that of the data end date.
PatientDescriber = Callable[[Timeline, list[PatientSnapshot], PatientSnapshot], object]


@dataclass(frozen=True)
class SparsePeriods:
    """A patient's distinct periods as a CSR matrix. Successive rows share six of their seven periods."""

    tokens: list[str]
    sizes: Integers
    columns: Integers
    values: Floats


@dataclass(frozen=True)
class FollowUp:
    """A patient's landmark dates, and what followed each."""

    as_of: list[date]
    next_episode: list[date | None]
    next_uncertain: list[date | None]  # the next possible DKA, or the date from which the DKA history is unknown
    death_date: date | None
    departure_date: date | None


@dataclass(frozen=True)
class Landmarks:
    follow_up: FollowUp
    current: Floats
    periods: Integers  # each row's seven indices into `steps`
    steps: SparsePeriods
    types: frozenset[str]  # the resource types in the patient's record


@dataclass(frozen=True)
class PatientRows:
    id: str
    simulated: bool
    landmarks: Landmarks | str  # or the exclusion reason
    description: object
    latest: Floats | None  # the features on the data end date, if the patient is then on the clinic's list


def build_patient_rows(
    timelines: Iterable[Timeline], *, end: date, inputs: Collection[str] | None, describe: PatientDescriber | None
) -> list[PatientRows]:
    patients = []
    for timeline in timelines:
        snapshots, final_snapshot = list_landmark_snapshots(timeline, end), timeline.get_snapshot(end)
        landmarks = (
            _build_landmarks(timeline, snapshots, final_snapshot, inputs)
            if snapshots
            else _get_exclusion_reason(final_snapshot)
        )
        description = describe(timeline, snapshots, final_snapshot) if describe else None
        latest = (
            np.array(extract_features(final_snapshot, inputs).current, np.float32)
            if is_on_clinic_list(final_snapshot)
            else None
        )
        demographics = timeline.demographics
        patients.append(PatientRows(demographics.id, demographics.simulated, landmarks, description, latest))
    return patients


def list_follow_ups(timelines: Iterable[Timeline], end: date) -> list[FollowUp]:
    """Return the follow-up of each patient who has a landmark, without computing features."""
    return [
        _build_follow_up(timeline, snapshots, timeline.get_snapshot(end))
        for timeline in timelines
        if (snapshots := list_landmark_snapshots(timeline, end))
    ]


def list_landmark_snapshots(timeline: Timeline, end: date) -> list[PatientSnapshot]:
    departure_date = find_departure_date(timeline, end) or date.max
    snapshots = (timeline.get_snapshot(as_of) for as_of in iter_landmark_dates(timeline, end) if as_of < departure_date)
    return [snapshot for snapshot in snapshots if is_on_clinic_list(snapshot) and has_look_back(snapshot)]


def is_on_clinic_list(snapshot: PatientSnapshot) -> bool:
    return get_assessment_status(snapshot)[0] == "assessed" and is_recently_seen(snapshot)


def has_look_back(snapshot: PatientSnapshot) -> bool:
    """Return whether the records cover the past `LOOK_BACK_DAYS`, or all the time since a confirmed onset.

    A long gap restarts the look-back, because an export may hold a few old encounters from before its period.
    """
    dates = [encounter.event_date for encounter in filter_attended(snapshot.encounters)]
    restarts = (later for earlier, later in pairwise(dates) if (later - earlier).days > RECENTLY_SEEN_DAYS)
    start_date = max(max(restarts, default=dates[0]), snapshot.scope.get_extract_period("dka").start)
    onset = snapshot.onset
    if onset and onset.confirmed and onset.event_date >= start_date - _ONSET_TOLERANCE:
        return True
    return (snapshot.as_of - start_date).days >= LOOK_BACK_DAYS


def find_departure_date(timeline: Timeline, end: date) -> date | None:
    """Return when the patient left the clinic, as for adult care, after which admissions are not recorded."""
    last_record_date = timeline.get_last_record_date(date.max)
    stop_date = min(timeline.demographics.death_date or end, end)
    if last_record_date and (stop_date - last_record_date).days > DEPARTURE_DAYS:
        return last_record_date + _TIME_TO_DEPARTURE
    return None


def iter_landmark_dates(timeline: Timeline, end: date) -> Iterator[date]:
    """Yield the patient's candidate landmarks, from a grid counted back from `end` that all patients share."""
    encounters, birth_date = filter_attended(timeline.encounters), timeline.demographics.birth_date
    if not (encounters and birth_date and timeline.diagnoses.get("t1d") and timeline.measurements.get("hba1c")):
        return
    first_date = max(encounters[0].event_date, timeline.diagnoses["t1d"][0].event_date, birth_date)
    last_ordinal = min(
        encounters[-1].event_date.toordinal() + RECENTLY_SEEN_DAYS, birth_date.toordinal() + AGE_LIMIT * 366
    )
    for periods_before_end in range((end - first_date).days // PERIOD_DAYS, 0, -1):
        if (as_of := end - timedelta(periods_before_end * PERIOD_DAYS)).toordinal() <= last_ordinal:
            yield as_of


def _get_exclusion_reason(snapshot: PatientSnapshot) -> str:
    """Return why a patient has no landmark. Reasons are counted and printed, so they hold no patient data."""
    if snapshot.not_t1d_reason:
        return "Not type 1 diabetes"
    if snapshot.demographics.birth_date is None:
        return "No birth date"
    if snapshot.onset is None:
        return "No dated diagnosis"
    if not snapshot.hba1c:
        return "No usable HbA1c"
    if snapshot.dka_unknown_reason:
        return "DKA history unknown"
    if (snapshot.onset.event_date - snapshot.demographics.birth_date).days >= AGE_LIMIT * 365.25:
        return f"Aged {AGE_LIMIT} or older"
    if not filter_attended(snapshot.encounters):
        return "No visit or stay"
    return "No quarterly date with enough history, as when newly diagnosed or transferred"


def _build_landmarks(
    timeline: Timeline,
    snapshots: list[PatientSnapshot],
    final_snapshot: PatientSnapshot,
    inputs: Collection[str] | None,
) -> Landmarks:
    features = [extract_features(snapshot, inputs) for snapshot in snapshots]
    periods, distinct_periods = _index_periods(iter_periods(row.snapshot for row in features))
    return Landmarks(
        follow_up=_build_follow_up(timeline, snapshots, final_snapshot),
        current=np.array([row.current for row in features], np.float32),
        periods=periods,
        steps=_compress_periods(distinct_periods),
        types=_collect_resource_types(snapshots[-1]),
    )


def _build_follow_up(timeline: Timeline, snapshots: list[PatientSnapshot], final_snapshot: PatientSnapshot) -> FollowUp:
    """`final_snapshot` is that of the data end date."""
    landmark_dates, episodes = [snapshot.as_of for snapshot in snapshots], timeline.get_outcome_episodes()
    return FollowUp(
        as_of=landmark_dates,
        next_episode=[
            next((episode.event_date for episode in episodes if episode.event_date > as_of), None)
            for as_of in landmark_dates
        ],
        next_uncertain=_find_uncertain_dates(timeline, landmark_dates, final_snapshot),
        death_date=timeline.demographics.death_date,
        departure_date=find_departure_date(timeline, final_snapshot.as_of),
    )


def _find_uncertain_dates(
    timeline: Timeline, landmark_dates: list[date], final_snapshot: PatientSnapshot
) -> list[date | None]:
    """For each landmark, return the first later date on which the patient may have had an uncounted admission."""
    end, possible_dka = final_snapshot.as_of, timeline.get_snapshot(date.max).possible_dka
    intervals = [(episode.event_date, episode.end_date) for episode in possible_dka]
    if final_snapshot.dka_unknown_reason:
        # The history is known on every row's date, so it becomes unknown between the last row and `end`.
        dates = [landmark_dates[-1] + timedelta(offset) for offset in range((end - landmark_dates[-1]).days + 1)]
        index = bisect_left(dates, True, key=lambda as_of: bool(timeline.get_snapshot(as_of).dka_unknown_reason))
        intervals.append((dates[index], end))
    return [
        min((max(start, as_of) for start, stop in intervals if stop > as_of), default=None) for as_of in landmark_dates
    ]


def _index_periods(sequences: Iterable[Sequence[PeriodValues]]) -> tuple[Integers, list[PeriodValues]]:
    """Return each of `sequences` as indices into the distinct periods, and those periods."""
    distinct: list[PeriodValues] = []
    indices_by_age: dict[float, list[int]] = defaultdict(list)  # comparing a few periods costs less than hashing one

    def find_index(period: PeriodValues) -> int:
        candidates = indices_by_age[period[AGE]]
        for index in reversed(candidates):
            if distinct[index] == period:
                return index
        candidates.append(len(distinct))
        distinct.append(period)
        return candidates[-1]

    return np.array([list(map(find_index, sequence)) for sequence in sequences], np.int32), distinct


def _compress_periods(periods: Sequence[PeriodValues]) -> SparsePeriods:
    tokens = sorted(map(sys.intern, set().union(*periods)))
    column = {token: index for index, token in enumerate(tokens)}
    return SparsePeriods(
        tokens,
        np.array([len(period) for period in periods], np.int32),
        np.fromiter(map(column.__getitem__, chain.from_iterable(periods)), np.int32),
        np.fromiter(chain.from_iterable(map(dict.values, periods)), np.float32),
    )


def _collect_resource_types(snapshot: PatientSnapshot) -> frozenset[str]:
    series: list[Sequence[Fact]] = [snapshot.insurance_periods, snapshot.coded_events, snapshot.notes]
    series += [snapshot.appointments, *snapshot.local_values.values(), *snapshot.treatment_stops.values()]
    for by_concept in (snapshot.treatments, snapshot.findings, snapshot.measurements, snapshot.diagnoses):
        series += by_concept.values()
    return frozenset(map(get_source_type, chain.from_iterable(series)))
