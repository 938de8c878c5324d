"""MedicationRequests whose medication is coded, contained or referenced."""

from cds_service.demo.simulator.chart.codes import RXNORM, SIMULATED, Json, build_concept
from cds_service.demo.simulator.chart.writer import (
    ChartWriter,
    EncounterContext,
    Resource,
    format_instant,
    format_ordinal,
)
from cds_service.demo.simulator.trajectory import PRESCRIPTION_DAYS

_RAPID = (
    build_concept(RXNORM, "242120", "Rapid-acting insulin"),
    build_concept(RXNORM, "311040", "Rapid-acting insulin"),
)
_LONG = (build_concept(RXNORM, "311041", "Long-acting insulin"), build_concept(RXNORM, "847230", "Long-acting insulin"))
_SHARED = {medication["coding"][0]["code"]: medication for medication in (*_RAPID, *_LONG)}


def build_shared_medications() -> list[Resource]:
    """Return the Medication resources that all charts may reference."""
    return [
        {"resourceType": "Medication", "id": f"sim-medication-{code}", "meta": SIMULATED, "code": medication}
        for code, medication in _SHARED.items()
    ]


def write_insulin(writer: ChartWriter, context: EncounterContext) -> None:
    write_prescription(writer, context, _RAPID[writer.number % 2], days=PRESCRIPTION_DAYS)
    if not writer.trajectory.has_pump(context.ordinal):
        write_prescription(writer, context, _LONG[writer.number // 2 % 2], days=PRESCRIPTION_DAYS)


def write_refills(writer: ChartWriter) -> None:
    """Add the insulin orders that were not written at a visit or stay."""
    trajectory = writer.trajectory
    visit_ordinals = {trajectory.arrival, *(visit.ordinal for visit in trajectory.visits)}
    for ordinal in trajectory.prescriptions:
        if ordinal not in visit_ordinals:
            write_insulin(writer, EncounterContext(ordinal, format_instant(ordinal), {}))


def write_prescription(writer: ChartWriter, context: EncounterContext, medication: Json, *, days: int) -> None:
    end_ordinal = context.ordinal + days
    request = writer.add(
        "MedicationRequest",
        status="active" if end_ordinal >= writer.trajectory.end else "completed",
        intent="order",
        subject=writer.subject,
        authoredOn=context.time,
        dispenseRequest={
            "validityPeriod": {"start": format_ordinal(context.ordinal), "end": format_ordinal(end_ordinal)}
        },
    )
    if context.reference:
        request["encounter"] = context.reference
    code = medication["coding"][0]["code"]
    if writer.draw_bernoulli(0.1):
        request["contained"] = [{"resourceType": "Medication", "id": "medicine", "code": medication}]
        request["medicationReference"] = {"reference": "#medicine"}
    elif code in _SHARED and writer.draw_bernoulli(0.35):
        request["medicationReference"] = {"reference": f"Medication/sim-medication-{code}"}
    else:
        request["medicationCodeableConcept"] = medication
