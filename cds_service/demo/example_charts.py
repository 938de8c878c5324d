"""Edits that turn a simulated chart into an example which the simulator produces rarely or never."""

from random import Random

from cds_service.demo.simulator import SimulatedChild
from cds_service.demo.simulator.chart import labs
from cds_service.demo.simulator.chart.codes import HL7, build_concept
from cds_service.demo.simulator.chart.writer import ChartWriter, Resource, build_reference, format_ordinal
from cds_service.demo.simulator.trajectory import SimulatedAppointment

_FALLING_WEAR = (81, 58, 34)  # percent, in the last three summaries
_NO_SHOW_DAYS_AGO = (130, 20)
_POSSIBLE_DKA_DAYS_AGO = 75


def add_disengagement(child: SimulatedChild) -> None:
    """Give the trajectory of `child` a falling CGM wear and two recent no-shows."""
    trajectory = child.trajectory
    for index, wear in enumerate(_FALLING_WEAR, -len(_FALLING_WEAR)):
        trajectory.cgm_summaries[index] = trajectory.cgm_summaries[index]._replace(wear=wear)
    for days_ago in _NO_SHOW_DAYS_AGO:
        ordinal = trajectory.end - days_ago
        trajectory.appointments.append(SimulatedAppointment(ordinal, ordinal - 30, "noshow"))
    trajectory.appointments.sort()


def build_possible_dka_chart(child: SimulatedChild) -> list[Resource]:
    """Return the chart with an emergency visit whose DKA diagnosis was left provisional, with no blood gas."""
    writer = ChartWriter(child.id, child.number, child.trajectory, Random(0))
    writer.resources = child.resources()
    ordinal = child.trajectory.end - _POSSIBLE_DKA_DAYS_AGO
    _, context = writer.add_encounter("EMER", ordinal, ordinal)
    code = writer.build_icd_concept("E10.10", "Type 1 diabetes mellitus with ketoacidosis")
    writer.add_diagnosis(context, code)["verificationStatus"] = build_concept(
        HL7 + "condition-ver-status", "provisional"
    )
    labs.write_ketones(writer, context, 2.6)
    return writer.resources


def build_merged_chart(child: SimulatedChild) -> list[Resource]:
    """Return the chart with its last DKA stay under a duplicate registration that was later merged."""
    resources = child.resources()
    survivor, stay_date = resources[0], format_ordinal(child.trajectory.stays[-1].start)
    duplicate = {name: survivor[name] for name in ("resourceType", "meta", "name", "gender", "birthDate")} | {
        "id": f"{child.id}-duplicate",
        "identifier": [survivor["identifier"][-1] | {"value": f"99{child.number + 900_000}"}],
        "active": False,
        "link": [{"other": build_reference(survivor), "type": "replaced-by"}],
    }
    survivor["link"] = [{"other": build_reference(duplicate), "type": "replaces"}]
    encounters = [
        resource
        for resource in resources
        if resource["resourceType"] == "Encounter" and resource["period"]["start"].startswith(stay_date)
    ]
    references = list(map(build_reference, encounters))
    for resource in [*encounters, *(resource for resource in resources if resource.get("encounter") in references)]:
        resource["subject"] = build_reference(duplicate)
    return [*resources, duplicate]
