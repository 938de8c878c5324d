"""A patient's Timeline, and the as-of filter that turns it into the PatientSnapshot that models read."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from functools import lru_cache
from itertools import groupby
from math import fsum
from operator import attrgetter
from typing import Protocol, TypeVar

from fhir_mapping.clinical.derived_measurements import compute_who_bmi_z
from fhir_mapping.clinical.dka_evidence import review_dka_evidence
from fhir_mapping.clinical.episodes import MAX_EPISODE_GAP, count_episodes, merge_episodes
from fhir_mapping.clinical.facts import (
    DKA_CONCEPTS,
    TREATMENT_EVIDENCE_TTL,
    UNDATED,
    VISIT_KINDS,
    AppointmentEvent,
    CgmResult,
    CodedEvent,
    Demographics,
    Diagnosis,
    EncounterEvent,
    Episode,
    ExcludedRecord,
    ExclusionReason,
    Fact,
    Finding,
    InsurancePeriod,
    LocalValue,
    Measurement,
    Note,
    Onset,
    Treatment,
    TreatmentStop,
)
from fhir_mapping.clinical.hba1c_units import Hba1cUnit
from fhir_mapping.clinical.onset import ONSET_WINDOW, find_onset, get_ineligibility_reason, is_at_onset
from fhir_mapping.clinical.scope import ChartScope
from fhir_mapping.terminology.local_inputs import LANGUAGE

T = TypeVar("T")
F = TypeVar("F", bound=Fact)

_BATCH_SIZE = 250
_DEFAULT_SCOPE = ChartScope(unread_types=("Appointment",))

_get_event_date = attrgetter("event_date")


@dataclass(frozen=True, slots=True)
class Timeline:
    """All of a patient's facts, whatever their available date. Every list is sorted by event date."""

    demographics: Demographics
    measurements: Mapping[str, Sequence[Measurement]] = field(default_factory=dict)
    findings: Mapping[str, Sequence[Finding]] = field(default_factory=dict)
    diagnoses: Mapping[str, Sequence[Diagnosis]] = field(default_factory=dict)
    treatments: Mapping[str, Sequence[Treatment]] = field(default_factory=dict)
    encounters: Sequence[EncounterEvent] = ()
    insurance_periods: Sequence[InsurancePeriod] = ()
    coded_events: Sequence[CodedEvent] = ()
    notes: Sequence[Note] = ()
    excluded_records: Sequence[ExcludedRecord] = ()
    cgm_results: Mapping[str, Sequence[CgmResult]] = field(default_factory=dict)
    treatment_stops: Mapping[str, Sequence[TreatmentStop]] = field(default_factory=dict)
    appointments: Sequence[AppointmentEvent] = ()
    local_values: Mapping[str, Sequence[LocalValue]] = field(default_factory=dict)
    scope: ChartScope = _DEFAULT_SCOPE

    def get_snapshot(self, as_of: date, *, live: bool = False, is_current: bool = False) -> "PatientSnapshot":
        """Return the facts available on `as_of`. `live` also includes the next day's, to allow for time zones.

        `is_current`, which `live` implies, states that the records end on `as_of`, so that later DKA is misdated.
        """
        cutoff = as_of + timedelta(days=1) if live else as_of
        measurements = _filter_available_by_concept(self.measurements, cutoff)
        findings = _filter_available_by_concept(self.findings, cutoff)
        diagnoses = _filter_available_by_concept(self.diagnoses, cutoff)
        encounters = _filter_available(self.encounters, cutoff)
        episodes, uncounted, counted_sources = count_episodes(diagnoses, encounters, measurements, as_of)
        onset = find_onset(diagnoses.get("t1d", ()), episodes, measurements, findings, cutoff)
        review = review_dka_evidence(uncounted, counted_sources, episodes, encounters, onset, as_of)
        review.add_future_evidence(self.diagnoses, self.encounters, is_current=live or is_current)
        visits = [visit for visit in encounters if visit.kind in VISIT_KINDS and visit.event_date < as_of]
        appointments = _mask_future_outcomes(_filter_available(self.appointments, cutoff), cutoff)
        at_onset = [episode for episode in episodes if is_at_onset(episode.event_date, onset)]
        # An encounter of unknown kind is not excluded once it is part of an episode.
        episode_sources = {source for episode in episodes for source in episode.sources}
        exclusions = {
            (record.source, record.reason): record
            for record in (*_filter_available(self.excluded_records, cutoff), *review.exclusions)
            if record.category is not ExclusionReason.UNKNOWN_ENCOUNTER_KIND or record.source not in episode_sources
        }
        return PatientSnapshot(
            demographics=self.demographics,
            as_of=as_of,
            not_t1d_reason=get_ineligibility_reason(diagnoses, findings),
            onset=onset,
            onset_episode=next(iter(at_onset), review.uncounted_onset_episode),
            dka_episodes=episodes[len(at_onset) :],
            possible_dka=review.possible,
            dka_unknown_reason=review.unknown_reason,
            current_stay=next((stay for stay in encounters if stay.is_ongoing_stay(as_of)), None),
            visits=visits,
            encounters=encounters,
            measurements=measurements,
            findings=findings,
            diagnoses=diagnoses,
            treatments=_filter_available_by_concept(self.treatments, cutoff),
            insurance_periods=_filter_available(self.insurance_periods, cutoff),
            coded_events=_filter_available(self.coded_events, cutoff),
            notes=_filter_available(self.notes, cutoff),
            excluded_records=sorted(exclusions.values(), key=attrgetter("event_date", "source", "reason")),
            cgm_results=_filter_available_by_concept(self.cgm_results, cutoff),
            treatment_stops=_filter_available_by_concept(self.treatment_stops, cutoff),
            appointments=appointments,
            local_values=_filter_available_by_concept(self.local_values, cutoff),
            scope=self.scope.resolve_unread_types(as_of, appointments, visits),
        )

    def get_outcome_episodes(self) -> Sequence[Episode]:
        """Return every DKA episode after onset, using all records. Training labels are built from these."""
        return self.get_snapshot(date.max).dka_episodes

    def get_last_record_date(self, not_after: date) -> date | None:
        """Return the date of the latest encounter, measurement or DKA diagnosis on or before `not_after`."""
        series: list[Sequence[Fact]] = [self.encounters, *self.measurements.values()]
        dates = [
            facts[count - 1].event_date
            for facts in series
            if (count := bisect_right(facts, not_after, key=_get_event_date))
        ]
        dates += [fact.available_date for concept in DKA_CONCEPTS for fact in self.diagnoses.get(concept, ())]
        return max((record_date for record_date in dates if UNDATED < record_date <= not_after), default=None)


@dataclass(frozen=True, slots=True)
class PatientSnapshot:
    """The facts available on `as_of`, with the chart rules applied. Every list is sorted by event date."""

    demographics: Demographics
    as_of: date
    not_t1d_reason: str | None  # why the chart does not show type 1 diabetes
    onset: Onset | None
    onset_episode: Episode | None
    dka_episodes: Sequence[Episode]  # excludes DKA at onset
    possible_dka: Sequence[Episode]  # DKA evidence that is neither counted nor explained
    dka_unknown_reason: str | None  # why the DKA history is unknown
    current_stay: EncounterEvent | None  # a stay that continues after `as_of`
    visits: Sequence[EncounterEvent]  # attended clinic and video visits before `as_of`
    encounters: Sequence[EncounterEvent]  # of every kind
    measurements: Mapping[str, Sequence[Measurement]]
    findings: Mapping[str, Sequence[Finding]]
    diagnoses: Mapping[str, Sequence[Diagnosis]]
    treatments: Mapping[str, Sequence[Treatment]]
    insurance_periods: Sequence[InsurancePeriod]
    coded_events: Sequence[CodedEvent]
    notes: Sequence[Note]
    excluded_records: Sequence[ExcludedRecord]
    cgm_results: Mapping[str, Sequence[CgmResult]]
    treatment_stops: Mapping[str, Sequence[TreatmentStop]]
    appointments: Sequence[AppointmentEvent]  # includes future bookings
    local_values: Mapping[str, Sequence[LocalValue]]
    scope: ChartScope
    hba1c_unit: Hba1cUnit = "%"  # of display text; values are always in percent
    _daily_means: dict[str, Sequence[Measurement]] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def unread_types(self) -> tuple[str, ...]:
        return self.scope.unread_types

    @property
    def subgroups(self) -> dict[str, str | None]:
        """By the name of each declared subgroup, the patient's latest group, or None if it is not recorded."""
        groups: dict[str, str | None] = {}
        for subgroup in self.scope.subgroups:
            recorded = [fact.text for fact in self.local_values.get(subgroup.name, ()) if fact.value is None]
            groups[subgroup.name] = recorded[-1] if recorded else None
            if not recorded and subgroup.name == LANGUAGE and (language := self.demographics.language):
                groups[subgroup.name] = subgroup.answers.get(language, language)
        return groups

    @property
    def last_visit(self) -> Fact | None:
        """The latest attended visit or Appointment. Unlike `visits`, which the models read, it may be on `as_of`."""
        visit = next((item for item in reversed(self.encounters) if item.kind in VISIT_KINDS), None)
        appointment = next((item for item in reversed(self.appointments) if item.status == "attended"), None)
        return max(filter(None, (visit, appointment)), key=_get_event_date, default=None)

    @property
    def hba1c(self) -> Sequence[Measurement]:
        """HbA1c results in percent, including different values on one date."""
        return self.measurements.get("hba1c", ())

    @property
    def age(self) -> float | None:
        """Age in years, which is a whole number on each birthday."""
        birth_date = self.demographics.birth_date
        return None if birth_date is None else _compute_age(birth_date, self.as_of)

    @property
    def is_deceased(self) -> bool:
        return self.demographics.death_date is not None and self.demographics.death_date <= self.as_of

    @property
    def onset_dka(self) -> bool | None:
        """Whether there was DKA at onset; None if onset is not confirmed."""
        return self.onset_episode is not None if self.onset and self.onset.confirmed else None

    @property
    def current_dka_stay(self) -> Episode | None:
        """The DKA episode, at onset or later, that includes `current_stay`."""
        stay = self.current_stay
        episodes = filter(None, (self.onset_episode, *self.dka_episodes))
        return next(
            (episode for episode in episodes if stay and stay.event_date - episode.end_date <= MAX_EPISODE_GAP), None
        )

    def include_possible_dka(self) -> "PatientSnapshot":
        """Return the snapshot in which every entry of `possible_dka` is an admission."""
        if not self.possible_dka:
            return self
        episodes = merge_episodes([*self.dka_episodes, *self.possible_dka])
        at_onset = [episode for episode in episodes if is_at_onset(episode.event_date, self.onset)]
        onset_episode = self.onset_episode or next(iter(at_onset), None)
        return replace(self, onset_episode=onset_episode, dka_episodes=episodes[len(at_onset) :], possible_dka=())

    def get_daily_means(self, concept: str) -> Sequence[Measurement]:
        """Return one measurement per date, with the mean of that date's values."""
        if concept not in self._daily_means:
            results = self.measurements.get(concept, ())
            if len(set(map(_get_event_date, results))) < len(results):
                results = [_compute_mean(list(group)) for _, group in groupby(results, _get_event_date)]
            self._daily_means[concept] = results
        return self._daily_means[concept]

    def get_latest_measurement(self, concept: str) -> Measurement | None:
        """Return the latest daily mean."""
        results = self.measurements.get(concept)
        return compute_daily_mean(results, len(results) - 1) if results else None

    def get_nearest_measurement(self, concept: str, on_date: date, within_days: int) -> Measurement | None:
        """Return the daily mean nearest to `day`, if within `within_days`. A tie gives the earlier one."""
        results = self.get_daily_means(concept)
        index = bisect_left(results, on_date, key=_get_event_date)
        nearest = min(
            results[max(index - 1, 0) : index + 1], key=lambda result: abs(result.event_date - on_date), default=None
        )
        return nearest if nearest and abs(nearest.event_date - on_date).days <= within_days else None

    def get_onset_measurement(self, concept: str) -> Measurement | None:
        """Return the daily mean nearest to a confirmed onset, if within `ONSET_WINDOW`."""
        return (
            self.get_nearest_measurement(concept, self.onset.event_date, ONSET_WINDOW.days)
            if self.onset and self.onset.confirmed
            else None
        )

    def compute_bmi_z(self, bmi: Measurement | None) -> float | None:
        """Return the WHO BMI-for-age z-score, or None if it is undefined or implausible."""
        if bmi is None or self.demographics.sex is None or self.demographics.birth_date is None:
            return None
        return compute_who_bmi_z(self.demographics.sex, (bmi.event_date - self.demographics.birth_date).days, bmi.value)

    def get_latest_finding(self, concept: str) -> Finding | None:
        return self.findings[concept][-1] if concept in self.findings else None

    def get_active_treatment(self, concept: str, on_date: date | None = None) -> Treatment | None:
        """Return the latest evidence that the treatment was in use on `day` (default: `as_of`)."""
        target_date = on_date or self.as_of
        for treatment in reversed(self.treatments.get(concept, ())):
            end_date = treatment.end_date or treatment.event_date + TREATMENT_EVIDENCE_TTL
            if (on_date is None or treatment.event_date <= target_date) and target_date <= end_date:
                return treatment
        return None

    def get_primary_insurance(self, on_date: date | None = None) -> InsurancePeriod | None:
        """Return the primary insurance on `day` (default: `as_of`)."""
        target_date = on_date or self.as_of
        active_periods = [
            period
            for period in self.insurance_periods
            if (on_date is None or period.event_date <= target_date) and target_date <= (period.end_date or target_date)
        ]
        return min(reversed(active_periods), key=attrgetter("order"), default=None)


class Cohort(Protocol):
    """A set of patients that is processed in batches, since it may not fit in memory."""

    @property
    def size(self) -> int: ...

    def map(self, function: Callable[[Iterable[Timeline]], T]) -> Iterator[T]:
        """Run `function` on each batch in parallel. It may iterate its batch once; it and its result must pickle.

        Batch membership and order are unspecified, so sort the results by `demographics.id`.
        """


@dataclass(frozen=True)
class InMemoryCohort:
    timelines: list[Timeline]

    @property
    def size(self) -> int:
        return len(self.timelines)

    def map(self, function: Callable[[Iterable[Timeline]], T]) -> Iterator[T]:
        return (function(self.timelines[start : start + _BATCH_SIZE]) for start in range(0, self.size, _BATCH_SIZE))


def _filter_available(facts: Sequence[F], cutoff: date) -> list[F]:
    return [fact for fact in facts if fact.available_date <= cutoff]


def _filter_available_by_concept(series: Mapping[str, Sequence[F]], cutoff: date) -> dict[str, list[F]]:
    return {concept: available for concept, facts in series.items() if (available := _filter_available(facts, cutoff))}


def _mask_future_outcomes(appointments: Sequence[AppointmentEvent], cutoff: date) -> list[AppointmentEvent]:
    """Show each appointment after `cutoff` as booked, and omit it if it had been cancelled by then."""
    return [
        item
        if item.event_date <= cutoff
        else AppointmentEvent(item.event_date, item.available_date, item.source, "booked")
        for item in appointments
        if item.event_date <= cutoff or item.cancelled_date is None or item.cancelled_date > cutoff
    ]


def compute_daily_mean(results: Sequence[Measurement], last_index: int) -> Measurement:
    """Return the mean of the results on the date of `results[last_index]`, up to that index."""
    if last_index == 0 or results[last_index - 1].event_date != results[last_index].event_date:
        return results[last_index]
    return _compute_mean(
        results[bisect_left(results, results[last_index].event_date, key=_get_event_date) : last_index + 1]
    )


def _compute_mean(results: Sequence[Measurement]) -> Measurement:
    last = results[-1]
    if len(results) == 1:
        return last
    # Rounding drops only the noise of binary fractions, which could put a mean of 9.2 below a cut-off of 9.2.
    value = round(fsum(result.value for result in results) / len(results), 9)
    bounds = {result.bound for result in results} - {None}
    return Measurement(
        last.event_date,
        last.available_date,
        last.source,
        last.concept,
        value,
        bounds.pop() if len(bounds) == 1 else None,
    )


@lru_cache(maxsize=256)
def _compute_age(birth_date: date, as_of: date) -> float:
    years = as_of.year - birth_date.year - ((as_of.month, as_of.day) < (birth_date.month, birth_date.day))
    previous_birthday, next_birthday = _get_birthday(birth_date, years), _get_birthday(birth_date, years + 1)
    return years + (as_of - previous_birthday) / (next_birthday - previous_birthday)


def _get_birthday(birth_date: date, age: int) -> date:
    # Counting from the first of the month puts 29 February on 1 March in other years.
    return date(birth_date.year + age, birth_date.month, 1) + timedelta(days=birth_date.day - 1)
