"""Missed appointments and interruptions of treatment or insurance, shared by features, drivers and care flags."""

from collections.abc import Iterator, Sequence
from datetime import date, timedelta
from itertools import chain, islice, pairwise
from operator import attrgetter, itemgetter
from statistics import median
from typing import NamedTuple

from fhir_mapping.clinical.facts import (
    STAY_KINDS,
    TREATMENT_EVIDENCE_TTL,
    UNDATED,
    VISIT_KINDS,
    AppointmentEvent,
    Fact,
    InsurancePeriod,
    Treatment,
)
from fhir_mapping.clinical.scope import BOOKING_INTERVAL, EXTRACT_MARGIN, Signal
from fhir_mapping.clinical.timeline import PatientSnapshot
from models.features import supplied
from models.features.context import count_days_since, filter_past_year, filter_since
from models.features.model_inputs import get_source_type
from models.formatting import format_date, format_duration

#: A renewal or the next insurance period may be recorded this late.
GRACE_PERIOD = timedelta(days=30)
MIN_SILENT_CGM_DAYS = 30
_MIN_REGULAR_RECORD_COUNT = 3
_INTERVAL_RECORD_COUNT = 7


class DeviceGap(NamedTuple):
    start_date: date  # when the device was stopped, or became silent
    is_stopped: bool  # False if it is only silent
    evidence: Fact  # the stop, or the last record of use


def has_appointments(snapshot: PatientSnapshot) -> bool:
    """Return whether the past year's Appointments were read, so that finding none is evidence."""
    return "Appointment" not in snapshot.unread_types


def has_missed_count(snapshot: PatientSnapshot) -> bool:
    """Like `has_appointments`, but also true if the part of the year that was read holds a missed Appointment."""
    return has_appointments(snapshot) or any(
        item.status == "missed" for item in filter_past_year(snapshot.appointments, snapshot)
    )


def has_bookings(snapshot: PatientSnapshot) -> bool:
    """Return whether the Appointments after the as-of date were read."""
    period = snapshot.scope.get_extract_period("appointments")
    if period.start - snapshot.as_of > EXTRACT_MARGIN or period.end - snapshot.as_of < BOOKING_INTERVAL:
        return False
    # An extract that began within the past year is unread for that year, but it does hold the bookings.
    return has_appointments(snapshot) or (snapshot.as_of - period.start).days < 365


def is_device_used(snapshot: PatientSnapshot, concept: Signal) -> bool | None:
    """Return None if there is no evidence of use, and the files hold none for any patient at that time."""
    if snapshot.get_active_treatment(concept):
        return True
    return None if snapshot.as_of < snapshot.scope.get_extract_period(concept).start else False


def _get_last_read_date(snapshot: PatientSnapshot, signal: Signal) -> date:
    return min(snapshot.as_of, snapshot.scope.get_extract_period(signal).end)


def list_visits(snapshot: PatientSnapshot) -> list[Fact]:
    """Return one attended visit or appointment per date. Unlike `snapshot.visits`, it includes the as-of date."""
    by_date = {fact.event_date: fact for fact in _iter_visits(snapshot)}
    return [by_date[event_date] for event_date in sorted(by_date)]


def describe_absence(snapshot: PatientSnapshot, start_date: date) -> str:
    """Describe the time since the visit on `start_date`, which a visit on the as-of date may just have ended."""
    last_visit = snapshot.last_visit
    if last_visit is None or last_visit.event_date <= start_date:
        return f"no clinic visit for {format_duration(count_days_since(start_date, snapshot))}"
    duration = format_duration((min(last_visit.event_date, snapshot.as_of) - start_date).days)
    return (
        f"seen on {format_date(last_visit.event_date, snapshot.as_of)}, {duration} after the previous visit on record"
    )


def _iter_visits(snapshot: PatientSnapshot, start_date: date = date.min) -> Iterator[Fact]:
    return chain(
        [item for item in filter_since(snapshot.appointments, start_date) if item.status == "attended"],
        [item for item in filter_since(snapshot.encounters, start_date) if item.kind in VISIT_KINDS],
    )


def list_missed_visits(snapshot: PatientSnapshot, start_date: date = date.min) -> list[Fact]:
    """Return the missed appointments and no-show encounters from `start_date` on, one per date, oldest first."""
    missed = [item for item in filter_since(snapshot.appointments, start_date) if item.status == "missed"]
    encounters = filter_since(snapshot.encounters, start_date)
    no_shows = [item for item in encounters if item.kind == "no_show" and item.event_date <= snapshot.as_of]
    return _filter_absences([*no_shows, *missed], snapshot)


def list_cancellations(snapshot: PatientSnapshot) -> list[Fact]:
    """Return the past year's cancelled appointments, one per date."""
    appointments = filter_past_year(snapshot.appointments, snapshot)
    return _filter_absences([item for item in appointments if item.status == "cancelled"], snapshot)


def _filter_absences(facts: Sequence[Fact], snapshot: PatientSnapshot) -> list[Fact]:
    """Keep one fact per date, except dates on which the patient was in hospital or attended another visit."""
    if not facts:
        return []
    stays = [stay for stay in snapshot.encounters if stay.kind in STAY_KINDS]
    by_date = {fact.event_date: fact for fact in facts}
    visit_dates = {visit.event_date for visit in _iter_visits(snapshot, min(by_date))}
    return [
        fact
        for event_date, fact in sorted(by_date.items())
        if fact.source == supplied.SOURCE
        or not (event_date in visit_dates or any(stay.event_date <= event_date <= stay.end_date for stay in stays))
    ]


def get_next_booking(snapshot: PatientSnapshot) -> AppointmentEvent | None:
    bookings = (item for item in snapshot.appointments if item.status == "booked")
    return next((item for item in bookings if item.event_date >= snapshot.as_of), None)


def was_device_interrupted(snapshot: PatientSnapshot, concept: str) -> bool | None:
    """Return whether use ended in the past year; None if it never began, or if the CGM summaries were not read."""
    if not (snapshot.treatments.get(concept) or snapshot.treatment_stops.get(concept)):
        return None
    if gap := find_device_gap(snapshot, concept):
        return count_days_since(gap.start_date, snapshot) <= 365
    is_unread = concept == "cgm" and snapshot.as_of - _get_last_read_date(snapshot, "cgm_summaries") > EXTRACT_MARGIN
    return None if is_unread else False


def find_device_gap(snapshot: PatientSnapshot, concept: str) -> DeviceGap | None:
    """Return how the use of "pump" or "cgm" ended, or None if it continues or never began."""
    evidence = snapshot.treatments.get(concept, ())
    # A summary shows use up to the end of its period.
    summaries = [results[-1] for results in snapshot.cgm_results.values()] if concept == "cgm" else []
    if stops := snapshot.treatment_stops.get(concept):
        stop = stops[-1]
        is_resumed = any(fact.event_date >= stop.event_date for fact in (*evidence[-1:], *summaries))
        # An order for supplies can outlast the device itself, so only another Device replaces a Device.
        replacement_types = {"Device", get_source_type(stop)}
        if not is_resumed and not any(
            get_source_type(item) in replacement_types and _get_end_date(item) >= snapshot.as_of for item in evidence
        ):
            return DeviceGap(stop.event_date, True, stop)
    if summaries:
        # A prescription or a Device does not show that a sensor is worn.
        uses = (item for item in reversed(evidence) if get_source_type(item) not in ("MedicationRequest", "Device"))
        last_use = max([*summaries, *islice(uses, 1)], key=attrgetter("event_date"))
        last_read_date = _get_last_read_date(snapshot, "cgm_summaries")
        return _find_silence(max(snapshot.cgm_results.values(), key=len), last_use, MIN_SILENT_CGM_DAYS, last_read_date)
    # Without a later visit, nobody could have recorded the device.
    if evidence and not snapshot.get_active_treatment(concept) and len(filter_past_year(snapshot.visits, snapshot)) > 1:
        return _find_silence(evidence, evidence[-1], TREATMENT_EVIDENCE_TTL.days, snapshot.as_of)
    return None


def _find_silence(records: Sequence[Fact], last_use: Fact, min_days: int, last_read_date: date) -> DeviceGap | None:
    """A device is silent after `min_days`, or twice the usual interval of its `records` if that is longer."""
    if (last_read_date - last_use.event_date).days <= min_days:
        return None
    dates = sorted({record.event_date for record in records})[-_INTERVAL_RECORD_COUNT:]
    if len(dates) < _MIN_REGULAR_RECORD_COUNT:
        return None
    usual_interval = median((later - earlier).days for earlier, later in pairwise(dates))
    start_date = last_use.event_date + timedelta(max(min_days, round(2 * usual_interval)))
    return DeviceGap(start_date, False, last_use) if start_date < last_read_date else None


def describe_device_gap(concept: str, gap: DeviceGap, as_of: date) -> str:
    name, event_date = "CGM" if concept == "cgm" else concept, format_date(gap.evidence.event_date, as_of)
    if not gap.is_stopped:
        return f"no {name} record since {event_date}"
    return f"{name}{'' if get_source_type(gap.evidence) == 'Device' else ' order'} recorded as stopped on {event_date}"


def _get_end_date(treatment: Treatment) -> date:
    return treatment.end_date or treatment.event_date + TREATMENT_EVIDENCE_TTL


def get_last_insulin_order(snapshot: PatientSnapshot) -> tuple[Treatment, date] | None:
    """Return the insulin order that ends last, and its end date. Orders that end within a stay are inpatient doses."""
    stays = [stay for stay in snapshot.encounters if stay.kind in STAY_KINDS]
    orders = [
        (order, _get_end_date(order))
        for concept, evidence in snapshot.treatments.items()
        if concept.startswith("insulin")
        for order in evidence
    ]
    for order, end_date in sorted(orders, key=itemgetter(1), reverse=True):
        if not any(stay.event_date <= order.event_date and end_date <= stay.end_date for stay in stays):
            return order, end_date
    return None


def is_insulin_lapsed(snapshot: PatientSnapshot) -> bool | None:
    """Return None if insulin was never prescribed here, or if a renewal would be outside the extract."""
    if not (last_order := get_last_insulin_order(snapshot)):
        return None
    if last_order[1] >= snapshot.as_of - GRACE_PERIOD:
        return False
    return True if snapshot.scope.get_extract_period("prescriptions").covers(snapshot.as_of, snapshot.as_of) else None


def find_insurance_loss(snapshot: PatientSnapshot) -> InsurancePeriod | None:
    """Return the last insurance, if it ended in the past year and only self-pay or nothing follows it."""
    current = snapshot.get_primary_insurance()
    if current and current.kind != "self_pay":
        return None
    ended = [
        (period.end_date, period)
        for period in snapshot.insurance_periods
        if period.kind != "self_pay" and period.end_date and period.end_date < snapshot.as_of
    ]
    if not ended:
        return None
    end_date, period = max(ended, key=lambda pair: pair[0])
    days_since_end = (snapshot.as_of - end_date).days
    return period if days_since_end <= 365 and (current or days_since_end > GRACE_PERIOD.days) else None


def find_insurance_change(snapshot: PatientSnapshot) -> tuple[InsurancePeriod, InsurancePeriod] | None:
    """Return the primary insurance before and after its last change of kind in the past year. A renewal is none."""
    for period in reversed(filter_past_year(snapshot.insurance_periods, snapshot)):
        if period.event_date == UNDATED or snapshot.get_primary_insurance(period.event_date) is not period:
            continue
        earlier = [item for item in snapshot.insurance_periods if item.event_date < period.event_date]
        previous = snapshot.get_primary_insurance(period.event_date - timedelta(1)) or next(reversed(earlier), None)
        if previous and previous.kind != period.kind:
            return previous, period
    return None
