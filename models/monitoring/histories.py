"""What a later export shows of each patient: admissions, the period of observation and model inputs."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import date, timedelta

import numpy as np

from fhir_mapping.clinical.timeline import PatientSnapshot, Timeline
from models.arrays import Floats
from models.assessment.eligibility import AGE_LIMIT
from models.features.attendance import filter_attended
from models.features.extraction import extract_features
from models.training.landmarks import FollowUp, find_departure_date, is_on_clinic_list


@dataclass(frozen=True)
class PatientHistory:
    id: str
    merged_ids: Sequence[str] = ()
    simulated: bool = False
    admissions: Sequence[date] = ()  # DKA after onset, ascending
    uncertain_intervals: Sequence[tuple[date, date]] = ()  # possible DKA, or an unknown DKA history
    death_date: date | None = None
    departure_date: date | None = None
    at_risk: tuple[date, date] | None = None  # under the clinic's care with type 1 diabetes; the start is exclusive
    birth_date: date | None = None
    attributes: dict[str, str | None] | None = None  # see `collect_attributes`
    #: On the baseline date and on the data end date; None if the patient was not then on the clinic's list.
    features: tuple[Floats | None, Floats | None] = (None, None)

    def build_follow_up(self, dates: Sequence[date]) -> FollowUp:
        return FollowUp(
            as_of=list(dates),
            next_episode=[next((start for start in self.admissions if start > as_of), None) for as_of in dates],
            next_uncertain=[
                min((max(start, as_of) for start, stop in self.uncertain_intervals if stop > as_of), default=None)
                for as_of in dates
            ],
            death_date=self.death_date,
            departure_date=self.departure_date,
        )


def build_histories(
    timelines: Iterable[Timeline], *, baseline_date: date, end: date, inputs: Collection[str] | None
) -> list[PatientHistory]:
    """`baseline_date` is no later than the first prediction, and `end` is the data end date."""
    return [_build_history(timeline, baseline_date, end, inputs) for timeline in timelines]


def collect_attributes(snapshot: PatientSnapshot) -> dict[str, str | None]:
    """Return the codes by which outreach is audited. A `[[subgroups]]` name gets the prefix "local:"."""
    demographics, insurance = snapshot.demographics, snapshot.get_primary_insurance()
    return {
        **{name: getattr(demographics, name) for name in ("sex", "race", "ethnicity", "language")},
        "insurance": insurance.kind if insurance else None,
        **{f"local:{name}": group for name, group in snapshot.subgroups.items()},
    }


def _build_history(
    timeline: Timeline, baseline_date: date, end: date, inputs: Collection[str] | None
) -> PatientHistory:
    demographics, complete = timeline.demographics, timeline.get_snapshot(date.max)
    baseline, latest = timeline.get_snapshot(baseline_date), timeline.get_snapshot(end)
    intervals = [(episode.event_date, episode.end_date) for episode in complete.possible_dka]
    if not filter_attended(timeline.encounters):  # a Patient without encounters cannot show an admission
        intervals.append((date.min, date.max))
    elif latest.dka_unknown_reason:
        offset = bisect_left(
            range((end - baseline_date).days),
            True,
            key=lambda days: bool(timeline.get_snapshot(baseline_date + timedelta(days)).dka_unknown_reason),
        )
        intervals.append((baseline_date + timedelta(offset), date.max))
    departure_date = find_departure_date(timeline, end)
    return PatientHistory(
        id=demographics.id,
        merged_ids=demographics.merged_ids,
        simulated=demographics.simulated,
        admissions=[episode.event_date for episode in complete.dka_episodes],
        uncertain_intervals=intervals,
        death_date=demographics.death_date,
        departure_date=departure_date,
        at_risk=_find_risk_period(latest, min(end, departure_date or end, demographics.death_date or end)),
        birth_date=demographics.birth_date,
        attributes=collect_attributes(latest),
        features=(_extract_inputs(baseline, inputs), _extract_inputs(latest, inputs)),
    )


def _find_risk_period(snapshot: PatientSnapshot, stop_date: date) -> tuple[date, date] | None:
    encounters, birth_date = filter_attended(snapshot.encounters), snapshot.demographics.birth_date
    if snapshot.not_t1d_reason or snapshot.dka_unknown_reason or not (snapshot.onset and encounters and birth_date):
        return None
    start_date = max(snapshot.onset.event_date, encounters[0].event_date)
    stop_date = min(stop_date, birth_date + timedelta(round(AGE_LIMIT * 365.25)))
    return (start_date, stop_date) if start_date < stop_date else None


def _extract_inputs(snapshot: PatientSnapshot, inputs: Collection[str] | None) -> Floats | None:
    return np.array(extract_features(snapshot, inputs).current, np.float32) if is_on_clinic_list(snapshot) else None
