"""The part of a PatientSnapshot that the models may read."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from datetime import date, timedelta
from operator import attrgetter
from typing import TypeVar

from fhir_mapping.clinical.facts import Episode, Fact, Measurement
from fhir_mapping.clinical.timeline import PatientSnapshot
from models.features import supplied

FactT = TypeVar("FactT", bound=Fact)

get_event_date = attrgetter("event_date")


def get_source_type(fact: Fact) -> str:
    return fact.source.partition("/")[0]


def get_dka_dates(snapshot: PatientSnapshot) -> set[date]:
    """Return every date of every DKA admission after onset."""
    return {
        episode.event_date + timedelta(offset)
        for episode in snapshot.dka_episodes
        for offset in range((episode.end_date - episode.event_date).days + 1)
    }


def list_dka_stay_results(snapshot: PatientSnapshot, concept: str | None = None) -> list[Measurement]:
    """Return the measurements of `concept` (default: all) that the filter excludes as taken during a DKA admission."""
    series = [snapshot.measurements.get(concept, ())] if concept else snapshot.measurements.values()
    return [results[index] for results in series for index in _find_stay_results(results, snapshot.dka_episodes)]


def _find_stay_facts(facts: Sequence[Fact], episodes: Sequence[Episode]) -> Iterator[int]:
    """Yield the ascending indices of the `facts` dated within `episodes`. Both must be sorted by date."""
    stop = 0
    for episode in episodes:
        start = bisect_left(facts, episode.event_date, stop, key=get_event_date)
        stop = bisect_right(facts, episode.end_date, start, key=get_event_date)
        yield from range(start, stop)


def _find_stay_results(results: Sequence[Measurement], episodes: Sequence[Episode]) -> list[int]:
    return [index for index in _find_stay_facts(results, episodes) if results[index].source != supplied.SOURCE]


def _drop_indices(facts: Sequence[FactT], indices: Sequence[int]) -> Sequence[FactT]:
    if not indices:
        return facts
    included = list(facts)
    for index in reversed(indices):
        del included[index]
    return included


def filter_model_inputs(snapshot: PatientSnapshot, inputs: Collection[str] | None) -> PatientSnapshot:
    """Remove DKA-stay results and resource types outside `inputs`, the pack's types (None during training)."""
    if snapshot.dka_episodes:
        snapshot = _exclude_dka_stay_results(snapshot)
    return snapshot if inputs is None else _filter_by_resource_type(snapshot, {*inputs, supplied.SOURCE})


def _exclude_dka_stay_results(snapshot: PatientSnapshot) -> PatientSnapshot:
    """These results describe the admission, so they would only duplicate the DKA features."""
    episodes, events = snapshot.dka_episodes, snapshot.coded_events
    measurements = {
        concept: included
        for concept, results in snapshot.measurements.items()
        if (included := _drop_indices(results, _find_stay_results(results, episodes)))
    }
    result_indices = [index for index in _find_stay_facts(events, episodes) if events[index].kind == "result"]
    return replace(snapshot, measurements=measurements, coded_events=_drop_indices(events, result_indices))


def _filter_by_resource_type(snapshot: PatientSnapshot, types: Collection[str]) -> PatientSnapshot:
    """Keep treatments and insurance only from `types`, because both can come from several resource types."""
    if "Appointment" not in types and (snapshot.appointments or "Appointment" not in snapshot.unread_types):
        scope = replace(snapshot.scope, unread_types=tuple(dict.fromkeys((*snapshot.unread_types, "Appointment"))))
        snapshot = replace(snapshot, appointments=(), scope=scope)
    if {"Coverage", "Device", "Procedure", "MedicationRequest"}.issubset(types):
        return snapshot
    treatments = {
        concept: [treatment for treatment in evidence if get_source_type(treatment) in types]
        for concept, evidence in snapshot.treatments.items()
    }
    return replace(
        snapshot,
        treatments=treatments,
        treatment_stops={
            concept: [stop for stop in stops if get_source_type(stop) in types]
            for concept, stops in snapshot.treatment_stops.items()
        },
        insurance_periods=[period for period in snapshot.insurance_periods if get_source_type(period) in types],
    )
