"""Classify DKA evidence that is not a counted episode as explained, possible DKA, or an unknown history."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, timedelta
from typing import TypeVar

from fhir_mapping.clinical.episodes import FOLLOW_UP_WINDOW, MAX_EPISODE_GAP, ONSET_DKA, DkaEvidence, merge_episodes
from fhir_mapping.clinical.facts import (
    TIME_ZONE_TOLERANCE,
    UNDATED,
    VISIT_KINDS,
    Diagnosis,
    EncounterEvent,
    Episode,
    ExcludedRecord,
    ExclusionReason,
    Onset,
)
from fhir_mapping.clinical.onset import ONSET_WINDOW, is_at_onset

T = TypeVar("T", Episode, EncounterEvent)

# A diagnosis dated this close to a stay, but not linked to it, refers to that stay.
_MAX_DAYS_BEFORE_STAY = timedelta(days=3)
_MAX_ONSET_AFTER_STAY = timedelta(days=7)
_MAX_CODING_DELAY = timedelta(days=14)
# Intervals in which a problem-list entry with no onset refers to an episode: if recorded at a visit, and otherwise.
_PROBLEM_LIST_WINDOW = timedelta(days=90)
_UNATTENDED_ENTRY_WINDOW = timedelta(days=45)

# DKA this long after an as-of date, with no visits around it, has a mistyped year.
_MAX_FOLLOW_UP = timedelta(days=3653)
_EVENT_CONCEPTS = ("dka", "diabetic_coma", "suspected_dka", "undetermined_dka")

_RESTATEMENT_QUALIFIER = "it may restate an earlier episode"
_QUALIFIERS = {
    "diabetic_coma": "diabetic coma with no result that confirms or excludes acidosis",
    "suspected_dka": "DKA is suspected, or is named beside another code",
    "past_dka": "a history of DKA is noted, with no earlier admission in the chart",
    "undetermined_dka": "it names DKA, but has no known code; if it should count, add it to [mapping]",
}
_EXPLAINED, _POSSIBLE, _UNKNOWN = (
    ExclusionReason.DKA_EXPLAINED,
    ExclusionReason.DKA_POSSIBLE,
    ExclusionReason.DKA_UNKNOWN,
)


@dataclass(slots=True)
class DkaReview:
    """The outcome of each piece of uncounted evidence, given to `classify_evidence` in date order."""

    episodes: Sequence[Episode]  # counted, including DKA at onset
    stays: Sequence[EncounterEvent]
    onset: Onset | None
    as_of: date
    visit_dates: Collection[date]
    possible: list[Episode] = field(default_factory=list)
    uncounted_onset_episode: Episode | None = None  # DKA at onset that has no stay in the chart
    exclusions: list[ExcludedRecord] = field(default_factory=list)
    unknown_reason: str | None = None
    _last_restatement: date = UNDATED

    def classify_evidence(self, evidence: DkaEvidence) -> tuple[ExclusionReason, str]:
        diagnosis, encounter, _ = evidence
        if diagnosis.concept == ONSET_DKA:
            if self.onset and self.onset.confirmed and not self.uncounted_onset_episode:
                onset_date = self.onset.event_date
                self.uncounted_onset_episode = Episode(onset_date, onset_date, (diagnosis.source,))
            return _EXPLAINED, "the diagnosis is DKA at onset"
        if diagnosis.event_date == UNDATED:
            if diagnosis.encounter:
                return _UNKNOWN, _describe_missing_encounter(evidence)
            if diagnosis.concept == "missing_diagnosis":
                return _UNKNOWN, _get_qualifier(evidence)
            if diagnosis.stated:
                return _UNKNOWN, "the onset of the DKA diagnosis cannot be read as a date"
            if self.episodes or self.uncounted_onset_episode:
                return _EXPLAINED, "the undated DKA diagnosis restates a listed episode"
            return _UNKNOWN, "the DKA diagnosis has no date and no encounter"
        first, last = (
            (encounter.event_date, encounter.end_date)
            if encounter
            else diagnosis.date_range or (diagnosis.event_date, diagnosis.event_date)
        )
        if diagnosis.concept == "past_dka" and not diagnosis.stated:
            if any(event.event_date <= last for event in self._get_events()):
                return _EXPLAINED, "the history of DKA restates a listed episode"
            return self._add_possible(evidence, None)
        if _find_overlap(self.episodes, first, last, MAX_EPISODE_GAP, MAX_EPISODE_GAP):
            return _EXPLAINED, "the diagnosis belongs to a counted DKA episode"
        if encounter is None and diagnosis.encounter:
            return _UNKNOWN, _describe_missing_encounter(evidence)
        if encounter and encounter.may_hold_dka:
            return self._classify_stay_evidence(evidence, encounter)
        if encounter and (encounter.kind == "unknown" or encounter.has_unknown_parent):
            return _UNKNOWN, f"the DKA code belongs to {encounter.source}, which may or may not be a hospital stay"
        return self._classify_unlinked_evidence(evidence, first, last)

    def add_future_evidence(
        self, diagnoses: Mapping[str, Sequence[Diagnosis]], encounters: Sequence[EncounterEvent], *, is_current: bool
    ) -> None:
        """Make the history unknown if DKA is dated in the future: the true date may precede the as-of date.

        Unless the as-of date `is_current`, later records are expected, and only the distant future is impossible.
        `diagnoses` and `encounters` are the whole timeline's, since no snapshot includes such evidence.
        """
        tolerance = TIME_ZONE_TOLERANCE if is_current else _MAX_FOLLOW_UP

        def is_future(event_date: date) -> bool:
            return event_date - self.as_of > tolerance

        evidence = [diagnosis for concept in _EVENT_CONCEPTS for diagnosis in diagnoses.get(concept, ())]
        future = [item for item in evidence if is_future(item.event_date) and is_future(item.available_date)]
        if not future:
            return
        # De-identified and simulated charts move all their dates, so their visits continue too.
        if sum(visit.kind in VISIT_KINDS and is_future(visit.event_date) for visit in encounters) > 1:
            return
        stay_sources = {stay.source for stay in encounters if stay.may_hold_dka}
        dated_sources = {item.source for item in evidence if not is_future(item.available_date)}
        for diagnosis in future:
            if diagnosis.encounter in stay_sources or diagnosis.source not in dated_sources:
                reason = f"the DKA diagnosis is dated {diagnosis.event_date}, which is in the future"
                self.unknown_reason = self.unknown_reason or f"{diagnosis.source}: {reason}"
                self.exclusions.append(ExcludedRecord(UNDATED, UNDATED, diagnosis.source, reason, _UNKNOWN, "dka"))

    def _classify_stay_evidence(self, evidence: DkaEvidence, stay: EncounterEvent) -> tuple[ExclusionReason, str]:
        concept = evidence.diagnosis.concept
        if concept == "diabetic_coma" and evidence.has_acidosis is False:
            return _EXPLAINED, "diabetic coma without acidosis is not DKA"
        if concept in ("missing_diagnosis", "undetermined_dka"):
            if not is_at_onset(stay.event_date, self.onset):
                return _UNKNOWN, _get_qualifier(evidence)
            if concept == "missing_diagnosis" and self.onset and self.onset.event_date - stay.end_date > ONSET_WINDOW:
                return _EXPLAINED, f"{_get_qualifier(evidence)}, and the stay precedes diabetes"
        return self._add_possible(evidence, stay)

    def _classify_unlinked_evidence(
        self, evidence: DkaEvidence, first: date, last: date
    ) -> tuple[ExclusionReason, str]:
        """Classify a visit's diagnosis or a problem-list entry, dated from `first` to `last`."""
        diagnosis, encounter, _ = evidence
        # An onset that equals the recorded date is often the system's default.
        has_independent_onset = diagnosis.stated and diagnosis.available_date > diagnosis.event_date
        delay = _MAX_ONSET_AFTER_STAY if has_independent_onset else _MAX_CODING_DELAY
        events = self._get_events()
        stay = _find_overlap(self.stays, first, last, _MAX_DAYS_BEFORE_STAY, delay)
        event = _find_overlap(events, first, last, _MAX_DAYS_BEFORE_STAY, delay)
        # A readmission that is nearer than the listed episode takes the diagnosis.
        is_restatement = event is not None and not (
            stay
            and stay.event_date - event.end_date > MAX_EPISODE_GAP
            and _get_distance(stay, first, last) < _get_distance(event, first, last)
        )
        if not is_restatement and not stay and not diagnosis.stated:
            # A code that is carried forward from visit to visit extends the window.
            latest = max((event.end_date for event in events if event.event_date <= first), default=UNDATED)
            if encounter or first in self.visit_dates:
                window = FOLLOW_UP_WINDOW if encounter else _PROBLEM_LIST_WINDOW
                is_restatement = first - max(latest, self._last_restatement) <= window
            else:
                is_restatement = first - latest <= _UNATTENDED_ENTRY_WINDOW
        if is_restatement:
            self._last_restatement = max(self._last_restatement, first)
            return _EXPLAINED, "the DKA diagnosis restates a listed episode"
        # A partial date that includes the onset of diabetes may equally be a later admission.
        if diagnosis.concept == "dka" and self.onset and is_at_onset(stay.event_date if stay else last, self.onset):
            start, end = (stay.event_date, stay.end_date) if stay else (self.onset.event_date, self.onset.event_date)
            self.uncounted_onset_episode = Episode(start, end, (diagnosis.source,))
            return _EXPLAINED, "the diagnosis is DKA at onset"
        return self._add_possible(evidence, stay)

    def _add_possible(self, evidence: DkaEvidence, stay: EncounterEvent | None) -> tuple[ExclusionReason, str]:
        diagnosis = evidence.diagnosis
        sources = tuple(dict.fromkeys((stay.source, diagnosis.source) if stay else (diagnosis.source,)))
        start, end = (stay.event_date, stay.end_date) if stay else (diagnosis.event_date, diagnosis.event_date)
        self.possible = merge_episodes([*self.possible, Episode(min(start, self.as_of), min(end, self.as_of), sources)])
        return _POSSIBLE, f"possible DKA: {_get_qualifier(evidence)}"

    def _get_events(self) -> list[Episode]:
        events = [*self.episodes, *self.possible, *filter(None, [self.uncounted_onset_episode])]
        return sorted(events, key=lambda event: event.event_date)


def review_dka_evidence(
    uncounted: Sequence[DkaEvidence],
    counted_sources: Collection[str],
    episodes: Sequence[Episode],
    encounters: Sequence[EncounterEvent],
    onset: Onset | None,
    as_of: date,
) -> DkaReview:
    encounters = encounters if uncounted else ()
    visit_dates = {visit.event_date for visit in encounters if visit.kind in VISIT_KINDS}
    review = DkaReview(episodes, [stay for stay in encounters if stay.may_hold_dka], onset, as_of, visit_dates)
    # Undated evidence comes last, since any dated event explains it.
    for evidence in sorted(uncounted, key=lambda evidence: evidence.diagnosis.event_date == UNDATED):
        diagnosis, encounter, _ = evidence
        is_counted = diagnosis.source in counted_sources
        if is_counted and encounter and not encounter.may_hold_dka and encounter.kind != "unknown":
            continue  # a visit that references the Condition of a counted stay
        category, reason = review.classify_evidence(evidence)
        if category is _UNKNOWN:
            review.unknown_reason = review.unknown_reason or f"{diagnosis.source}: {reason}"
        if not (is_counted and category is _EXPLAINED):
            event_date = min(diagnosis.event_date, diagnosis.available_date)
            review.exclusions.append(
                ExcludedRecord(event_date, diagnosis.available_date, diagnosis.source, reason, category, "dka")
            )
    return review


def _find_overlap(periods: Sequence[T], first: date, last: date, before: timedelta, after: timedelta) -> T | None:
    """Return the latest of `periods` that overlaps `first`..`last` once extended by `before` and `after`."""
    return next(
        (
            period
            for period in reversed(periods)
            if period.event_date - last <= before and first - period.end_date <= after
        ),
        None,
    )


def _get_distance(period: Episode | EncounterEvent, first: date, last: date) -> timedelta:
    return max(period.event_date - last, first - period.end_date, timedelta(0))


def _get_qualifier(evidence: DkaEvidence) -> str:
    diagnosis, encounter, _ = evidence
    if qualifier := diagnosis.qualifier or _QUALIFIERS.get(diagnosis.concept):
        return qualifier
    if encounter and encounter.may_hold_dka:
        return _RESTATEMENT_QUALIFIER
    return (
        "the code was given at a visit, not a hospital stay" if encounter else "the code is not tied to a hospital stay"
    )


def _describe_missing_encounter(evidence: DkaEvidence) -> str:
    return f"the DKA code belongs to {evidence.diagnosis.encounter}, which is missing, undated, misdated or unreadable"
