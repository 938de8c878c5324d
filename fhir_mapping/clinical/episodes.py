"""Count DKA episodes: a DKA diagnosis linked to a stay, with adjoining stays merged."""

from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from typing import NamedTuple

from fhir_mapping.clinical.facts import DKA_CONCEPTS, UNDATED, Diagnosis, EncounterEvent, Episode, Measurement

#: Concept of text such as "DKA at diagnosis", which is no evidence of a later admission.
ONSET_DKA = "onset_dka"
#: Maximum interval between stays of one episode.
MAX_EPISODE_GAP = timedelta(days=2)
#: Interval after an episode in which a visit's DKA code refers to that episode: two quarterly visits.
FOLLOW_UP_WINDOW = timedelta(days=183)

_TIME_ZONE_TOLERANCE = timedelta(days=1)
# ISPAD's thresholds for DKA.
_ACIDOSIS_UPPER_LIMITS = {"ph": 7.3, "bicarbonate": 18}
_MIN_KETONES = 3


class DkaEvidence(NamedTuple):
    diagnosis: Diagnosis
    encounter: EncounterEvent | None
    has_acidosis: bool | None  # None where no result in the stay decides it


def count_episodes(
    diagnoses: Mapping[str, Sequence[Diagnosis]],
    encounters: Sequence[EncounterEvent],
    measurements: Mapping[str, Sequence[Measurement]],
    as_of: date,
) -> tuple[list[Episode], list[DkaEvidence], set[str]]:
    """Return the episodes, the evidence that is not counted, and the sources of the evidence that is."""
    evidence = [diagnosis for concept in (*sorted(DKA_CONCEPTS), ONSET_DKA) for diagnosis in diagnoses.get(concept, ())]
    if not evidence:
        return [], [], set()
    by_source = {encounter.source: encounter for encounter in encounters}
    episodes: list[Episode] = []
    uncounted, counted_sources = [], set()
    for diagnosis in sorted(evidence, key=lambda diagnosis: (diagnosis.event_date, diagnosis.source)):
        stay = by_source.get(diagnosis.encounter) if diagnosis.encounter else _find_stay_by_date(diagnosis, encounters)
        if stay is None or not stay.may_hold_dka:
            uncounted.append(DkaEvidence(diagnosis, stay, None))
            continue
        has_acidosis = _check_acidosis(stay, measurements)
        is_dka = diagnosis.concept == "dka" and not _may_restate_episode(diagnosis, stay, episodes)
        if is_dka or (has_acidosis and diagnosis.concept in ("dka", "diabetic_coma")):
            is_previous_local_day = stay.may_start_earlier and UNDATED < diagnosis.event_date < stay.event_date
            start = stay.event_date - _TIME_ZONE_TOLERANCE if is_previous_local_day else stay.event_date
            episodes.append(Episode(start, max(stay.event_date, min(stay.end_date, as_of)), (stay.source,)))
            counted_sources.add(diagnosis.source)
        else:
            uncounted.append(DkaEvidence(diagnosis, stay, has_acidosis))
    return merge_episodes(episodes), uncounted, counted_sources


def merge_episodes(episodes: Sequence[Episode]) -> list[Episode]:
    """Sort `episodes` and merge those that overlap or are at most `MAX_EPISODE_GAP` apart."""
    merged: list[Episode] = []
    for episode in sorted(episodes, key=lambda episode: (episode.event_date, episode.sources)):
        if merged and episode.event_date - merged[-1].end_date <= MAX_EPISODE_GAP:
            last = merged[-1]
            sources = tuple(dict.fromkeys(last.sources + episode.sources))
            merged[-1] = Episode(last.event_date, max(last.end_date, episode.end_date), sources)
        else:
            merged.append(episode)
    return merged


def _may_restate_episode(diagnosis: Diagnosis, stay: EncounterEvent, episodes: Sequence[Episode]) -> bool:
    if diagnosis.qualifier:  # the earlier episode need not be in the chart
        return True
    earlier = [episode for episode in episodes if stay.event_date - episode.end_date > MAX_EPISODE_GAP]
    if onset := diagnosis.date_range:
        return any(
            episode.event_date - MAX_EPISODE_GAP <= onset[1] and onset[0] - episode.end_date <= MAX_EPISODE_GAP
            for episode in earlier
        )
    # An ambulatory encounter of several days may be a follow-up visit that was closed late.
    return stay.kind == "clinic" and any(stay.event_date - episode.end_date <= FOLLOW_UP_WINDOW for episode in earlier)


def _find_stay_by_date(diagnosis: Diagnosis, encounters: Sequence[EncounterEvent]) -> EncounterEvent | None:
    """Return a stay within one day of `diagnosis`: one of the two dates may be in UTC."""
    if diagnosis.date_range:
        return None
    distances = (
        (max(stay.event_date - diagnosis.event_date, diagnosis.event_date - stay.end_date), index)
        for index, stay in enumerate(encounters)
        if stay.may_hold_dka
    )
    distance, index = min(distances, default=(timedelta.max, 0))
    return encounters[index] if distance <= _TIME_ZONE_TOLERANCE else None


def _check_acidosis(stay: EncounterEvent, measurements: Mapping[str, Sequence[Measurement]]) -> bool | None:
    """Return True if a result meets a threshold, False if every pH and bicarbonate is normal, and otherwise None."""

    def get_results(concept: str) -> list[Measurement]:
        first, last = stay.event_date - _TIME_ZONE_TOLERANCE, stay.last_possible_date
        return [result for result in measurements.get(concept, ()) if first <= result.event_date <= last]

    if any(result.value >= _MIN_KETONES and result.bound != "<" for result in get_results("ketones")):
        return True
    is_normal = []
    for concept, limit in _ACIDOSIS_UPPER_LIMITS.items():
        for result in get_results(concept):
            if result.value <= limit if result.bound == "<" else result.value < limit and not result.bound:
                return True
            is_normal.append(result.value >= limit and result.bound != "<")
    return False if is_normal and all(is_normal) else None
