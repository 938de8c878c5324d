"""What was looked for in a chart, and over which dates. The absence of a record outside that scope is no evidence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from typing import Literal, NamedTuple

from fhir_mapping.clinical.facts import AppointmentEvent, EncounterEvent
from fhir_mapping.terminology.local_inputs import LocalFeature, LocalSubgroup

#: A series of records that an extract may cut short. "pump" and "cgm" are any evidence of device use.
Signal = Literal["appointments", "cgm_summaries", "prescriptions", "pump", "cgm", "dka"]

#: An extract's first or last record may be this far from the date at which the extract was cut.
EXTRACT_MARGIN = timedelta(days=30)
#: The next visit is usually booked this far ahead.
BOOKING_INTERVAL = timedelta(days=90)
_YEAR = timedelta(days=365)


class ExtractPeriod(NamedTuple):
    """The dates for which the files hold the records of a signal."""

    start: date = date.min
    end: date = date.max

    def covers(self, first: date, last: date) -> bool:
        return self.start - first <= EXTRACT_MARGIN and last - self.end <= EXTRACT_MARGIN


ALL_DATES = ExtractPeriod()


@dataclass(frozen=True, slots=True)
class ChartScope:
    unread_types: tuple[str, ...] = ()  # not granted, not fetched, or absent from the files
    features: Sequence[LocalFeature] = ()
    subgroups: Sequence[LocalSubgroup] = ()
    #: Only the signals that the files hold for a shorter period than the visits.
    extract_periods: Mapping[Signal, ExtractPeriod] = field(default_factory=dict)
    has_attended_appointments: bool = False  # the files record many patients' visits as Appointments too

    def get_extract_period(self, signal: Signal) -> ExtractPeriod:
        return self.extract_periods.get(signal, ALL_DATES)

    def resolve_unread_types(
        self, as_of: date, appointments: Sequence[AppointmentEvent] = (), visits: Sequence[EncounterEvent] = ()
    ) -> "ChartScope":
        """Return the scope with Appointment as unread if the files lack it for the year up to `as_of`.

        With one patient's `appointments` and `visits`, that includes a patient whom the extract omits.
        """
        if not (self.has_attended_appointments or self.extract_periods) or "Appointment" in self.unread_types:
            return self
        start_date = max(as_of, date.min + _YEAR) - _YEAR
        is_patient_omitted = (
            self.has_attended_appointments
            and len(visits) > 1  # a first visit may have no Appointment
            and visits[-2].event_date >= start_date
            and not any(item.source.startswith("Appointment/") for item in appointments)
        )
        if self.get_extract_period("appointments").covers(start_date, as_of) and not is_patient_omitted:
            return self
        return replace(self, unread_types=(*self.unread_types, "Appointment"))
