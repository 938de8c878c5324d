"""The LSTM's input sequence: seven periods of 90 days that end on the as-of date.

A period maps tokens ("kind|name") to values and omits missing data. A pack's vocabulary selects the tokens it reads.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, timedelta
from itertools import chain, pairwise
from typing import NamedTuple

from fhir_mapping.clinical.facts import Episode, Fact, Measurement
from fhir_mapping.clinical.timeline import PatientSnapshot, compute_daily_mean
from models.features import care_gaps
from models.features.context import YEAR_DAYS, DatedT, filter_since
from models.features.model_inputs import get_event_date
from models.features.notes import tokenize_note

PERIOD_COUNT = 7
PERIOD_DAYS = 90

#: Levels are carried forward, and imputed with the training mean until first measured. All other kinds are counts.
LEVEL_KINDS = frozenset({"level", "measurement", "result", "score"})
HBA1C = "level|hba1c"
#: Holds the age in a period that has no HbA1c, for which the pack has the median at that age.
AGE_WITHOUT_HBA1C = "level|age_without_hba1c"
AGE = "level|age"
#: A level and not a count, so that it is imputed, and not zero, where Appointments were not read.
MISSED_APPOINTMENTS = "level|missed_appointments"

_HBA1C_CARRY_FORWARD_DAYS = 3 * PERIOD_DAYS  # its own period and two more
_DKA_CAP_DAYS = 365
_DEVICES = ("pump", "cgm")
_DAY, _PERIOD = timedelta(1), timedelta(PERIOD_DAYS)
#: From the as-of date to the first date of each period, and to the date after the last period. That period includes
#: tomorrow, as a live snapshot does.
_BOUND_OFFSETS = (*(_DAY - count * _PERIOD for count in range(PERIOD_COUNT, 0, -1)), 2 * _DAY)

PeriodValues = dict[str, float]


class _PeriodSummary(NamedTuple):
    """The tokens of a period that depend on no fact dated after it."""

    levels: PeriodValues  # carried into the next period
    values: PeriodValues  # includes `levels`


def build_periods(snapshot: PatientSnapshot) -> list[PeriodValues]:
    """Return the token values of each period, oldest first."""
    return next(iter_periods([snapshot]))


def iter_periods(snapshots: Iterable[PatientSnapshot]) -> Iterator[list[PeriodValues]]:
    """Yield `build_periods` of each of one patient's `snapshots`, reusing the summaries of the previous snapshot."""
    previous: PatientSnapshot | None = None
    summaries: list[_PeriodSummary] = []
    for snapshot in snapshots:
        bounds = [snapshot.as_of + offset for offset in _BOUND_OFFSETS]
        # The last period has its own rules, so it is never reused.
        summaries = summaries[1:-1] if previous and _has_same_history(previous, snapshot) else []
        carried_levels = summaries[-1].levels if summaries else None
        summaries += _summarise_periods(snapshot, bounds[len(summaries) :], carried_levels)
        periods = [summary.values.copy() for summary in summaries]
        _add_hba1c(periods, snapshot, bounds)
        _add_missed_appointments(periods, snapshot, bounds)
        previous = snapshot
        yield periods


def _has_same_history(previous: PatientSnapshot, snapshot: PatientSnapshot) -> bool:
    """Return whether `snapshot` is one period after `previous`, with the same facts in the reusable periods."""
    if snapshot.as_of - previous.as_of != _PERIOD or snapshot.onset != previous.onset:
        return False
    end_date = previous.as_of - _PERIOD
    return _collect_history(snapshot, end_date) == _collect_history(previous, end_date)


def _collect_history(snapshot: PatientSnapshot, end_date: date) -> dict[object, Sequence[Fact | Episode]]:
    """Return the facts up to `end_date` of every series that `_summarise_periods` reads, omitting empty series."""
    series: list[Sequence[Fact | Episode]] = [snapshot.coded_events, snapshot.encounters, snapshot.notes]
    series += [snapshot.dka_episodes, snapshot.insurance_periods]
    series += [snapshot.treatments.get(device, ()) for device in _DEVICES]
    return {
        key: facts[:count]
        for key, facts in chain(enumerate(series), snapshot.measurements.items())
        if (count := bisect_right(facts, end_date, key=get_event_date))
    }


def _split_by_period(facts: Sequence[DatedT], bounds: Sequence[date]) -> list[Sequence[DatedT]]:
    """Return the `facts` from each of `bounds` until the day before the next."""
    indices = [bisect_left(facts, bound, key=get_event_date) for bound in bounds]
    return [facts[start:stop] for start, stop in pairwise(indices)]


def _iter_with_period(facts: Sequence[DatedT], bounds: Sequence[date]) -> Iterator[tuple[int, DatedT]]:
    """Yield (period index, fact) for the `facts` that fall in a period between `bounds`, oldest first."""
    for fact in filter_since(facts, bounds[0]):
        if fact.event_date < bounds[-1]:
            yield bisect_right(bounds, fact.event_date) - 1, fact


def _summarise_periods(
    snapshot: PatientSnapshot, bounds: Sequence[date], carried_levels: PeriodValues | None
) -> list[_PeriodSummary]:
    """Summarise the periods between `bounds`. If `carried_levels` is None, they are read from all earlier facts."""
    level_changes = _list_level_changes(snapshot, [date.min, *bounds[1:]] if carried_levels is None else bounds)
    levels, summaries = carried_levels or {}, []
    for changes, bound in zip(level_changes, bounds[1:], strict=True):
        levels, is_latest = levels | changes, bound == bounds[-1]
        values = levels.copy()
        _add_state(values, snapshot, snapshot.as_of if is_latest else bound - _DAY, is_latest)
        summaries.append(_PeriodSummary(levels, values))
    periods = [summary.values for summary in summaries]
    _add_counts(periods, snapshot, bounds)
    _add_notes(periods, snapshot, bounds)
    return summaries


def _list_level_changes(snapshot: PatientSnapshot, bounds: Sequence[date]) -> list[PeriodValues]:
    """Return the last value of each measurement and result in each period between `bounds`."""
    changes: list[PeriodValues] = []
    for events in _split_by_period(snapshot.coded_events, bounds):
        # By code first: a long chart repeats each code many times, and only the last in a period needs a token.
        latest = {event.code: event for event in events if event.value is not None}.values()
        changes.append(
            {f"{'score' if event.kind == 'answer' else 'result'}|{event.code}": event.value or 0.0 for event in latest}
        )
    for concept, results in snapshot.measurements.items():
        if concept == "hba1c":
            continue
        token, stop = f"measurement|{concept}", len(results)
        while stop and (index := bisect_right(bounds, results[stop - 1].event_date) - 1) >= 0:
            if index < len(changes):  # a future-dated result has no period
                changes[index][token] = compute_daily_mean(results, stop - 1).value
            stop = bisect_left(results, bounds[index], 0, stop - 1, key=get_event_date) if index else 0
    return changes


def _add_state(period: PeriodValues, snapshot: PatientSnapshot, end_date: date, is_latest: bool) -> None:
    """Add age, DKA history, insurance and devices as of `end_date` to `period`."""
    reference_date = None if is_latest else end_date
    if snapshot.demographics.birth_date:
        period[AGE] = max((end_date - snapshot.demographics.birth_date).days, 0) / YEAR_DAYS
    if snapshot.onset and snapshot.onset.event_date > end_date and not is_latest:
        period["state|before_onset"] = 1
    period["level|days_since_dka"] = _DKA_CAP_DAYS
    if episodes := [episode for episode in snapshot.dka_episodes if is_latest or episode.event_date <= end_date]:
        period["state|dka_count"] = len(episodes)
        period["level|days_since_dka"] = min(max((end_date - episodes[-1].event_date).days, 0), _DKA_CAP_DAYS)
    if insurance := snapshot.get_primary_insurance(reference_date):
        period["level|not_private"] = insurance.kind != "private"
    for device in _DEVICES:
        if snapshot.get_active_treatment(device, reference_date):
            period[f"state|{device}"] = 1


def _add_hba1c(periods: list[PeriodValues], snapshot: PatientSnapshot, bounds: Sequence[date]) -> None:
    results = snapshot.get_daily_means("hba1c")
    for index, measurement in _iter_with_period(results, bounds):
        periods[index][HBA1C] = measurement.value
        periods[index]["state|hba1c_measured"] = 1
    for index, period in enumerate(periods):
        if HBA1C not in period:
            end_date = min(bounds[index + 1] - _DAY, snapshot.as_of)
            if (value := _impute_hba1c(results, end_date)) is not None:
                period[HBA1C] = value
            elif AGE in period:
                period[AGE_WITHOUT_HBA1C] = period[AGE]


def _impute_hba1c(results: Sequence[Measurement], reference_date: date) -> float | None:
    """Interpolate between `results` at `reference_date`, or carry the last one forward for two periods."""
    if not results or reference_date < results[0].event_date:
        return None
    for after, before in pairwise(reversed(results)):
        if before.event_date <= reference_date < after.event_date:
            return before.value + (after.value - before.value) * (
                (reference_date - before.event_date) / (after.event_date - before.event_date)
            )
    return results[-1].value if (reference_date - results[-1].event_date).days < _HBA1C_CARRY_FORWARD_DAYS else None


def _add_counts(periods: list[PeriodValues], snapshot: PatientSnapshot, bounds: Sequence[date]) -> None:
    # The sets count each token once per date, however many records repeat it.
    for period, events in zip(periods, _split_by_period(snapshot.coded_events, bounds), strict=True):
        for _, kind, code in {(event.event_date, event.kind, event.code) for event in events if event.value is None}:
            token = f"{'test' if kind == 'result' else kind}|{code}"
            period[token] = period.get(token, 0) + 1
    occurrences = {
        (index, episode.event_date, "state|dka") for index, episode in _iter_with_period(snapshot.dka_episodes, bounds)
    }
    # Encounters on the as-of date are excluded: hook calls usually have one, and training rows rarely do.
    occurrences.update(
        (index, encounter.event_date, f"encounter|{encounter.kind}")
        for index, encounter in _iter_with_period(snapshot.encounters, bounds)
        if encounter.event_date < snapshot.as_of
    )
    for index, _, token in occurrences:
        period = periods[index]
        period[token] = period.get(token, 0) + 1


def _add_missed_appointments(periods: list[PeriodValues], snapshot: PatientSnapshot, bounds: Sequence[date]) -> None:
    if not (care_gaps.has_appointments(snapshot) or any(item.status == "missed" for item in snapshot.appointments)):
        return
    extract_period = snapshot.scope.get_extract_period("appointments")
    for period, (start_date, bound) in zip(periods, pairwise(bounds), strict=True):
        if extract_period.covers(start_date - _DAY, min(bound - _DAY, snapshot.as_of)):
            period[MISSED_APPOINTMENTS] = 0
    for index, _ in _iter_with_period(care_gaps.list_missed_visits(snapshot, bounds[0]), bounds):
        periods[index][MISSED_APPOINTMENTS] = periods[index].get(MISSED_APPOINTMENTS, 0) + 1


def _add_notes(periods: list[PeriodValues], snapshot: PatientSnapshot, bounds: Sequence[date]) -> None:
    for index, note in _iter_with_period(snapshot.notes, bounds):
        period = periods[index]
        for token, count in tokenize_note(note.kind, note.text):
            period[token] = period.get(token, 0) + count
