"""Read an Appointment: its date, when it was booked and its outcome."""

from datetime import date, timedelta

from fhir_mapping.caching import cache_by_size
from fhir_mapping.clinical.facts import UNDATED, AppointmentEvent, AppointmentStatus
from fhir_mapping.mapping.dates import localize_time, parse_event_date
from fhir_mapping.mapping.patients import decode_list
from fhir_mapping.parsing.resources import Appointment, CodeableConcept
from fhir_mapping.terminology.lookup import Terminology
from fhir_mapping.terminology.tables import ENCOUNTERS

# The other statuses (proposed, waitlist, entered-in-error) are not bookings.
_STATUSES: dict[str, AppointmentStatus] = {
    **dict.fromkeys(("booked", "pending"), "booked"),
    **dict.fromkeys(("arrived", "checked-in", "fulfilled"), "attended"),
    **dict.fromkeys(("noshow", "no-show"), "missed"),
    "cancelled": "cancelled",
}
# Without `created`, the booking date must not depend on the status, which would reveal the outcome early.
_ASSUMED_LEAD_TIME = timedelta(days=365)


def build_planned_visit(start: date, source: str) -> AppointmentEvent:
    """Return the booking that a `planned` Encounter stands for. An Encounter has no booking date."""
    return AppointmentEvent(start, start - _ASSUMED_LEAD_TIME, source, "booked")


class AppointmentReader:
    def __init__(self, terms: Terminology) -> None:
        self._terms = terms
        self._is_ignored = cache_by_size(self._check_ignored)
        self._is_no_show = cache_by_size(self._check_no_show)

    def __call__(self, resource: Appointment, source: str) -> list[AppointmentEvent]:
        zone = self._terms.time_zone
        status = _STATUSES.get((resource.status or "").lower())
        event_date = parse_event_date(localize_time(resource.start, zone))
        # A group session's status does not say which of its patients attended.
        if status is None or event_date is None or len(resource.list_patients()) != 1:
            return []
        if self._is_ignored(bytes(resource.service_type), bytes(resource.appointment_type)):
            return []
        if status == "cancelled" and self._is_no_show(bytes(resource.cancelation_reason)):
            status = "missed"
        booked_date = parse_event_date(localize_time(resource.created, zone)) or event_date - _ASSUMED_LEAD_TIME
        cancelled_date = None
        if status == "cancelled":
            cancelled_date = parse_event_date(resource.meta.last_updated if resource.meta else None) or UNDATED
        return [AppointmentEvent(event_date, booked_date, source, status, cancelled_date)]

    def _check_ignored(self, *raw_types: bytes) -> bool:
        return any(
            self._terms.is_ignored(concept) for raw in raw_types for concept in decode_list(raw, CodeableConcept)
        )

    def _check_no_show(self, raw: bytes) -> bool:
        return any(
            self._terms.find_concept(ENCOUNTERS, reason) == "no_show" for reason in decode_list(raw, CodeableConcept)
        )
