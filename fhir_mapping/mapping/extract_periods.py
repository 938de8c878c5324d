"""Detect the signals that a set of files holds for a shorter period than its visits."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from math import log
from typing import Literal, NamedTuple

from fhir_mapping.clinical.facts import UNDATED, VISIT_KINDS, AppointmentEvent, CgmResult, Treatment
from fhir_mapping.clinical.scope import ALL_DATES, BOOKING_INTERVAL, EXTRACT_MARGIN, ChartScope, ExtractPeriod, Signal
from fhir_mapping.mapping.record_columns import RecordColumns
from fhir_mapping.mapping.records import ConditionRecord, EncounterRecord, PrescriptionRecord

# Outside an extract, records per visit are below this share of the rate inside it.
_MAX_RATE_RATIO = 0.1
# At most this share of a signal's records lies outside its extract, as with mistyped dates.
_MAX_OUTLIER_SHARE = 0.05
# A range of dates is outside the extract only if at least this many records were expected in it.
_MIN_EXPECTED_COUNT = 10
# A smaller cohort is read as a hook reads one chart: a gap in its records may be chance.
_MIN_COHORT_SIZE = 20
# With fewer patients, the first or last record is one patient's start or end of treatment.
_MIN_TREATED_PATIENT_COUNT = 10
# DKA diagnoses within a shorter span are a cohort selected by its admissions, and show nothing about the extract.
_MIN_DKA_SPAN = timedelta(days=300)
_YEAR = timedelta(days=365)
_COUNTED_TYPES = frozenset(
    {EncounterRecord, ConditionRecord, AppointmentEvent, CgmResult, Treatment, PrescriptionRecord}
)
_DEVICE_SIGNALS: dict[str | None, Signal] = {"pump": "pump", "cgm": "cgm"}
_LABELS: dict[Signal, str] = {
    "appointments": "appointments",
    "cgm_summaries": "CGM summaries",
    "prescriptions": "prescriptions",
    "pump": "records of pump use",
    "cgm": "records of CGM use",
    "dka": "DKA diagnoses",
}

_SeriesName = Signal | Literal["visits", "attended_appointments"]

_log = logging.getLogger(__name__)


class _DailyCount(NamedTuple):
    event_date: date
    record_count: int
    visit_count: int


@dataclass
class _Series:
    """The dates of one kind of record in a cohort."""

    counts: Counter[date] = field(default_factory=Counter)
    first_dates: dict[str, date] = field(default_factory=dict)  # by owner key

    def add(self, owner_key: str, dates: Collection[date]) -> None:
        self.counts.update(dates)
        self.first_dates[owner_key] = min(self.first_dates.get(owner_key, date.max), *dates)

    def merge(self, other: "_Series") -> None:
        self.counts.update(other.counts)
        for owner_key, first_date in other.first_dates.items():
            self.first_dates[owner_key] = min(self.first_dates.get(owner_key, first_date), first_date)

    def get_counts(self, last_date: date) -> dict[date, int]:
        return {event_date: count for event_date, count in self.counts.items() if event_date <= last_date}

    def count_patients(self, last_date: date) -> int:
        return sum(first_date <= last_date for first_date in self.first_dates.values())


@dataclass
class SignalCounts:
    """A cohort's visits and the records of each signal, counted by date."""

    series: defaultdict[_SeriesName, _Series] = field(default_factory=lambda: defaultdict(_Series))

    def add(self, charts: Mapping[str, RecordColumns]) -> None:
        for key, chart in charts.items():
            dates: dict[_SeriesName, list[date]] = defaultdict(list)
            for part in chart.parts:
                if type(part) not in _COUNTED_TYPES:
                    continue
                signal: Signal | None
                if type(part) is CgmResult:
                    signal = "cgm_summaries"
                elif type(part) is Treatment:
                    signal = _DEVICE_SIGNALS.get(part.concept)
                elif type(part) is AppointmentEvent:
                    signal = "appointments"
                    if part.status == "attended":
                        dates["attended_appointments"].append(part.event_date)
                elif type(part) is PrescriptionRecord:
                    signal = _DEVICE_SIGNALS.get(part.classification.treatment, "prescriptions")
                else:
                    if type(part) is EncounterRecord and part.start and part.kind in VISIT_KINDS:
                        dates["visits"].append(part.start)
                    elif dka_date := _get_dka_date(part):
                        dates["dka"].append(dka_date)
                    continue
                if signal and part.event_date:
                    dates[signal].append(part.event_date)
            for name, event_dates in dates.items():
                self.series[name].add(key, event_dates)

    def merge(self, other: "SignalCounts") -> None:
        for name, series in other.series.items():
            self.series[name].merge(series)

    def restrict_scope(self, scope: ChartScope, end_date: date) -> ChartScope:
        """Return `scope` with the period of each signal that does not span the visits, and log a warning for each.

        Records after `end_date` are ignored, except the next year's appointments, which are its bookings.
        """
        if self.series["visits"].count_patients(end_date) < _MIN_COHORT_SIZE:
            return scope
        visits, periods = self.series["visits"].get_counts(end_date), {}
        for signal, label in _LABELS.items():
            if (period := _find_signal_period(signal, self.series[signal], visits, end_date)) != ALL_DATES:
                periods[signal] = period
                _log.warning("The files hold almost no %s %s, so these count as not read", label, _describe_gap(period))
        has_attended = self.series["attended_appointments"].count_patients(end_date) >= _MIN_TREATED_PATIENT_COUNT
        return replace(scope, extract_periods=periods, has_attended_appointments=has_attended)


def _find_signal_period(signal: Signal, series: _Series, visits: Mapping[date, int], end_date: date) -> ExtractPeriod:
    if signal == "appointments":
        if not (records := series.get_counts(_add_year(end_date))):
            return ExtractPeriod(min(series.counts, default=date.min))
        period = _find_period(records, visits)
        if period.end == date.max and _lacks_bookings(records, visits):
            return ExtractPeriod(period.start, max(visits))
        return period
    if series.count_patients(end_date) < _MIN_TREATED_PATIENT_COUNT:
        return ALL_DATES
    records = series.get_counts(end_date)
    if signal == "dka" and max(records) - min(records) < _MIN_DKA_SPAN:
        return ALL_DATES
    period = _find_period(records, visits)
    if signal in ("cgm_summaries", "prescriptions"):  # their features are already missing before the first record
        return ExtractPeriod(end=period.end)
    # Evidence of use outlasts its date, and training has its own check of where admissions end.
    return ExtractPeriod(period.start) if _is_abrupt_start(period.start, series, visits, end_date) else ALL_DATES


def _is_abrupt_start(start: date, series: _Series, visits: Mapping[date, int], end_date: date) -> bool:
    """Return whether the first year from `start` has enough patients to rule out a gradual adoption.

    Patients are counted instead of records, because one patient's records are not independent.
    """
    year_end = min(_add_year(start), end_date)
    patient_count = series.count_patients(year_end)
    earlier_count = sum(count for visit_date, count in visits.items() if visit_date < start)
    year_count = sum(count for visit_date, count in visits.items() if start <= visit_date <= year_end)
    return (
        patient_count >= _MIN_TREATED_PATIENT_COUNT
        and patient_count * earlier_count >= _MIN_EXPECTED_COUNT * year_count
    )


def _add_year(start: date) -> date:
    return min(start, date.max - _YEAR) + _YEAR


def _get_dka_date(part: object) -> date | None:
    """Return None unless `part` is coded as DKA. An undated record may be from any year, so it counts as the oldest."""
    if type(part) is ConditionRecord and "dka" in part.classification.diagnoses:
        return part.onset[0] if part.onset else part.recorded_date or UNDATED
    if type(part) is EncounterRecord and any("dka" in reason.diagnoses for reason in part.reasons):
        return part.start
    return None


def _describe_gap(period: ExtractPeriod) -> str:
    limits = (f"before {period.start}" * (period.start != date.min), f"after {period.end}" * (period.end != date.max))
    return " or ".join(filter(None, limits))


def _lacks_bookings(appointments: Mapping[date, int], visits: Mapping[date, int]) -> bool:
    """Return whether the last quarter's visits have almost no successors among the later appointments."""
    last_date = max(visits)
    visit_count = sum(count for visit_date, count in visits.items() if last_date - visit_date <= BOOKING_INTERVAL)
    booking_count = sum(count for event_date, count in appointments.items() if event_date > last_date)
    return visit_count >= _MIN_EXPECTED_COUNT and booking_count < _MAX_RATE_RATIO * visit_count


def _find_period(records: Mapping[date, int], visits: Mapping[date, int]) -> ExtractPeriod:
    first_visit_date, last_visit_date = min(visits), max(visits)
    dates = sorted(day for day in {*records, *visits} if day <= last_visit_date)
    days = [_DailyCount(day, records.get(day, 0), visits.get(day, 0)) for day in dates]
    has_only_bookings = _sum_counts(days)[0] <= _MAX_OUTLIER_SHARE * sum(records.values())
    start_index = len(days) if has_only_bookings else _find_change_point(days)
    end_index = len(days) - _find_change_point(days[start_index:][::-1])
    before, inside, after = days[:start_index], days[start_index:end_index], days[end_index:]
    record_count, visit_count = _sum_counts(inside)
    rate = min(record_count / visit_count, 1) if visit_count else 1

    def is_significant(outside: Sequence[_DailyCount], duration: timedelta) -> bool:
        return duration > EXTRACT_MARGIN and rate * _sum_counts(outside)[1] >= _MIN_EXPECTED_COUNT

    start, end = (inside[0].event_date, inside[-1].event_date) if inside else (last_visit_date, last_visit_date)
    return ExtractPeriod(
        start if is_significant(before, start - first_visit_date) else date.min,
        end if is_significant(after, last_visit_date - end) else date.max,
    )


def _find_change_point(days: Sequence[_DailyCount]) -> int:
    """Return the maximum-likelihood index at which records per visit rise from almost none, or 0 if they never do."""
    total_records, total_visits = _sum_counts(days)
    best_index, best_likelihood = 0, float("-inf")
    records_before = visits_before = 0
    for index, (_, record_count, visit_count) in enumerate(days):
        if records_before > _MAX_OUTLIER_SHARE * total_records:
            break
        records_after, visits_after = total_records - records_before, total_visits - visits_before
        if record_count and records_before * visits_after < _MAX_RATE_RATIO * records_after * visits_before:
            likelihood = _compute_log_likelihood(records_before, visits_before)
            likelihood += _compute_log_likelihood(records_after, visits_after)
            if likelihood > best_likelihood:
                best_index, best_likelihood = index, likelihood
        records_before += record_count
        visits_before += visit_count
    return best_index


def _sum_counts(days: Sequence[_DailyCount]) -> tuple[int, int]:
    return sum(day.record_count for day in days), sum(day.visit_count for day in days)


def _compute_log_likelihood(record_count: int, visit_count: int) -> float:
    """Return the binomial log-likelihood of the two counts at their own proportion."""
    return sum(count * log(count / (record_count + visit_count)) for count in (record_count, visit_count) if count)
