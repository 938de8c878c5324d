"""Builders of appointments, CGM summaries, devices and orders, dated in days before `AS_OF`."""

from tests import fhir_builders
from tests.models.patient_builders import format_days_ago

WEAR, DAYS_WORN, IN_RANGE, VERY_HIGH, LOW, VERY_LOW = (
    "104637-4", "104636-6", "97510-2", "104639-0", "104641-6", "104642-4",
)  # fmt: skip
SUBJECT = fhir_builders.build_reference("Patient/p1")


def build_appointment(days, status, **fields):
    actors = [fhir_builders.build_reference("Practitioner/7"), SUBJECT]
    defaults = {
        "status": status,
        "start": f"{format_days_ago(days)}T14:00:00Z",
        "participant": [{"actor": actor, "status": "accepted"} for actor in actors],
    }
    return fhir_builders.build_resource("Appointment", f"ap{days}-{status}", defaults, fields)


def build_cgm_result(days, loinc, value, unit="%", period_days=14, **fields):
    """`days` is the age of the period's last date."""
    period = {"start": format_days_ago(days + period_days - 1), "end": format_days_ago(days)}
    return fhir_builders.build_observation(
        f"g{days}-{loinc}-{period_days}", None, loinc, value, unit, **{"effectivePeriod": period} | fields
    )


def build_pump(id, status, updated_days, **fields):
    defaults = {
        "status": status,
        "patient": SUBJECT,
        "type": fhir_builders.build_concept(fhir_builders.SNOMED, "69805005"),
        "meta": {"lastUpdated": f"{format_days_ago(updated_days)}T12:00:00Z"},
    }
    return fhir_builders.build_resource("Device", id, defaults, fields)


def build_order(name, days, end_days=None, status="active", updated_days=None):
    fields = {
        "status": status,
        "subject": SUBJECT,
        "authoredOn": format_days_ago(days),
        "medicationCodeableConcept": {"text": name},
        "dispenseRequest": end_days and {"validityPeriod": {"end": format_days_ago(end_days)}},
        "meta": updated_days and {"lastUpdated": f"{format_days_ago(updated_days)}T12:00:00Z"},
    }
    return fhir_builders.build_resource("MedicationRequest", f"rx{days}", fields, {})
