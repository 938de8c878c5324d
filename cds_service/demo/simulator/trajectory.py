"""The simulated events of one patient, independent of FHIR. Dates are `date.toordinal()` values."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Literal, NamedTuple, TypeVar

DAYS_PER_YEAR = 365.25
#: The first day of something that never starts.
NEVER = 10**7
# Each visit records the devices in use, and the chart rules trust such a record for this long.
_DEVICE_EVIDENCE_DAYS = 548
#: Validity period of an insulin prescription.
PRESCRIPTION_DAYS = 365
#: A CGM with no summary for longer than this is silent, and its last summary is no longer current.
CGM_SILENCE_DAYS = 180
#: The period after an outreach contact in which the hazard is multiplied by the contact factor.
CONTACT_EFFECT_DAYS = 180
_RAISED_KETONES = 1.5  # mmol/L
_ORDINAL = attrgetter("ordinal")

DiabetesType = Literal["type1", "type2", "none"]
InsuranceKind = Literal["public", "private", "self_pay"]
Hba1cPattern = Literal["low", "middling", "high", "rising"]
AppointmentStatus = Literal["fulfilled", "noshow", "cancelled", "booked"]


class Hba1cReading(NamedTuple):
    """An HbA1c result. `percent` is the value after the rounding and unit conversion of the chart."""

    ordinal: int
    available_ordinal: int
    percent: float
    above: bool = False  # over the analyser's range, so reported as ">14"


class SimulatedVisit(NamedTuple):
    ordinal: int
    video: bool = False
    hba1c: Hba1cReading | None = None


class SimulatedStay(NamedTuple):
    """A DKA admission. Its diagnosis is recorded on `available_ordinal`."""

    start: int
    end: int
    available_ordinal: int
    hba1c: Hba1cReading | None = None
    follow_up: int = NEVER  # an extra clinic visit after discharge


class SimulatedAppointment(NamedTuple):
    ordinal: int
    created: int
    status: AppointmentStatus


class SimulatedCgmSummary(NamedTuple):
    """A summary of the 14 days that end on `ordinal`."""

    ordinal: int
    wear: int  # percent
    mean_glucose: int  # mg/dL
    variation: float  # percent
    ranges: tuple[int, ...]  # percent of time very low, low, in range, high and very high


class KetoneReading(NamedTuple):
    ordinal: int
    ketones: float  # beta-hydroxybutyrate in mmol/L


_EventT = TypeVar("_EventT", SimulatedVisit, SimulatedCgmSummary)


class View(NamedTuple):
    """The state of the chart at the end of a day, which is the input of a hazard function."""

    age: float
    female: bool
    duration: float | None  # years; None for a child who was diagnosed elsewhere
    onset_dka: bool
    c_peptide: float | None  # ng/mL at onset
    hba1c: float  # the latest
    first_hba1c: float
    dka_count: int  # leaves out DKA at onset
    days_since_dka: int | None
    days_since_visit: int  # since the first record, until there has been a visit
    insurance: InsuranceKind
    pump: bool
    cgm: bool
    mental_health: bool
    cgm_wear: int | None  # percent in the latest summary; None with no summary in CGM_SILENCE_DAYS
    time_in_range: int | None  # likewise
    cgm_silent: bool  # `cgm` is true, but there is no summary in CGM_SILENCE_DAYS
    no_show_count: int  # in the past 365 days
    cancellation_count: int  # likewise
    has_booked_appointment: bool
    insulin_lapsed: bool
    days_since_pump_stop: int | None
    days_since_raised_ketones: int | None  # 1.5 mmol/L or more, outside a DKA admission
    days_since_emergency_visit: int | None  # for hyperglycaemia without DKA
    days_since_insurance_change: int | None  # to another kind of insurance


@dataclass(slots=True, kw_only=True)
class PatientTrajectory:
    diabetes: DiabetesType
    female: bool
    birth: int
    onset: int
    arrival: int  # the first record at this clinic
    last: int  # nothing later is recorded: the child left or died, or the data end
    end: int  # the data's last day
    died: bool
    ifcc: bool  # HbA1c is reported in mmol/mol
    hba1c_pattern: Hba1cPattern
    insurance_periods: list[tuple[int, InsuranceKind]]
    first_hba1c: Hba1cReading
    onset_dka: bool = False
    onset_discharge: int | None = None  # None where diagnosis needed no stay here
    c_peptide: float | None = None
    pump_from: int = NEVER
    pump_until: int = NEVER  # the first day without the pump
    cgm_from: int = NEVER
    cgm_until: int = NEVER
    mental_health_from: int = NEVER
    visits: list[SimulatedVisit] = field(default_factory=list)
    missed_visits: list[int] = field(default_factory=list)
    next_visit: int = NEVER  # the first appointment after `last`
    stays: list[SimulatedStay] = field(default_factory=list)
    appointments: list[SimulatedAppointment] = field(default_factory=list)
    cgm_summaries: list[SimulatedCgmSummary] = field(default_factory=list)
    prescriptions: list[int] = field(default_factory=list)  # dates of insulin orders
    ketone_tests: list[KetoneReading] = field(default_factory=list)  # at clinic visits
    emergency_visits: list[KetoneReading] = field(default_factory=list)  # for hyperglycaemia without DKA
    contacts: list[int] = field(default_factory=list)  # dates on which outreach reached the family
    contact_factor: float = 1.0

    @property
    def diagnosed_here(self) -> bool:
        return self.arrival == self.onset

    @property
    def pump_device_start(self) -> int:
        """The first day of the chart's pump Device: the first pump, or the yearly replacement that was stopped."""
        last_day = self.pump_from if self.pump_until == NEVER else self.pump_until - 1
        return last_day - (last_day - self.pump_from) % 365

    def get_age(self, ordinal: int) -> float:
        return (ordinal - self.birth) / DAYS_PER_YEAR

    def get_hba1c_readings(self) -> list[Hba1cReading]:
        events: list[SimulatedVisit | SimulatedStay] = [*self.visits, *self.stays]
        return sorted({self.first_hba1c, *(event.hba1c for event in events if event.hba1c)})

    def get_view(self, ordinal: int) -> View:
        """Return the state of the chart on `ordinal`, which must not precede `arrival`."""
        last_visit = _find_latest(self.visits, ordinal - 1)
        last_visit_ordinal = last_visit.ordinal if last_visit else self.arrival
        dka_count, days_since_dka = 0, None
        for stay in self.stays:
            if stay.available_ordinal <= ordinal:
                dka_count, days_since_dka = dka_count + 1, ordinal - stay.start
            if last_visit_ordinal < stay.follow_up < ordinal:
                last_visit_ordinal = stay.follow_up
        insurance, days_since_insurance_change = self.insurance_periods[0][1], None
        for start, kind in self.insurance_periods:
            if start <= ordinal and kind != insurance:
                insurance, days_since_insurance_change = kind, ordinal - start
        prescription_count = bisect_right(self.prescriptions, ordinal)
        pump_visit = _find_latest(self.visits, min(ordinal, self.pump_until - 1))
        days_since_pump_record = ordinal - pump_visit.ordinal if pump_visit else NEVER
        summary = _find_latest(self.cgm_summaries, ordinal)
        days_since_summary = ordinal - summary.ordinal if summary else NEVER
        has_cgm = days_since_summary <= _DEVICE_EVIDENCE_DAYS
        current_summary = summary if days_since_summary <= CGM_SILENCE_DAYS else None
        past_count = bisect_right(self.appointments, ordinal, key=_ORDINAL)
        year_start_index = bisect_right(self.appointments, ordinal - 365, key=_ORDINAL)
        past_year_statuses = [item.status for item in self.appointments[year_start_index:past_count]]
        return View(
            age=self.get_age(ordinal),
            female=self.female,
            duration=(ordinal - self.onset) / DAYS_PER_YEAR if self.diagnosed_here else None,
            onset_dka=self.onset_dka,
            c_peptide=self.c_peptide,
            hba1c=self.get_latest_hba1c(ordinal).percent,
            first_hba1c=self.first_hba1c.percent,
            dka_count=dka_count,
            days_since_dka=days_since_dka,
            days_since_visit=ordinal - last_visit_ordinal,
            insurance=insurance,
            pump=(self.pump_from <= ordinal and days_since_pump_record <= _DEVICE_EVIDENCE_DAYS)
            or self.pump_device_start <= ordinal < self.pump_until < NEVER,
            cgm=has_cgm,
            mental_health=self.mental_health_from <= ordinal,
            cgm_wear=current_summary.wear if current_summary else None,
            time_in_range=current_summary.ranges[2] if current_summary else None,
            cgm_silent=has_cgm and not current_summary,
            no_show_count=past_year_statuses.count("noshow"),
            cancellation_count=past_year_statuses.count("cancelled"),
            has_booked_appointment=past_count < len(self.appointments)
            and self.appointments[past_count].created <= ordinal,
            insulin_lapsed=prescription_count > 0
            and ordinal - self.prescriptions[prescription_count - 1] > PRESCRIPTION_DAYS,
            days_since_pump_stop=ordinal - self.pump_until if self.pump_until <= ordinal else None,
            days_since_raised_ketones=_count_days_since(
                self.ketone_tests + self.emergency_visits, ordinal, _RAISED_KETONES
            ),
            days_since_emergency_visit=_count_days_since(self.emergency_visits, ordinal),
            days_since_insurance_change=days_since_insurance_change,
        )

    def has_pump(self, ordinal: int) -> bool:
        return self.pump_from <= ordinal < self.pump_until

    def get_latest_hba1c(self, ordinal: int) -> Hba1cReading:
        latest = self.first_hba1c
        past_visits = self.visits[: bisect_right(self.visits, ordinal, key=_ORDINAL)]
        event_lists: list[Sequence[SimulatedVisit | SimulatedStay]] = [past_visits, self.stays]
        for events in event_lists:
            for event in reversed(events):
                if (reading := event.hba1c) and reading.available_ordinal <= ordinal:
                    latest = max(latest, reading)
                    break
        return latest


def _find_latest(events: Sequence[_EventT], ordinal: int) -> _EventT | None:
    """Return the last of the sorted `events` that is dated on or before `ordinal`."""
    count = bisect_right(events, ordinal, key=_ORDINAL)
    return events[count - 1] if count else None


def _count_days_since(tests: list[KetoneReading], ordinal: int, min_ketones: float = 0) -> int | None:
    day_count = None
    for test_ordinal, ketones in tests:
        if test_ordinal <= ordinal and ketones >= min_ketones:
            day_count = min(ordinal - test_ordinal, NEVER if day_count is None else day_count)
    return day_count
