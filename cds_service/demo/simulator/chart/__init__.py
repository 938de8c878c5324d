"""Write a patient trajectory as FHIR R4 resources, with the data quality problems of real charts."""

from collections.abc import Callable
from random import Random

from cds_service.demo.simulator.chart.appointments import write_appointments
from cds_service.demo.simulator.chart.cgm import write_cgm_summaries
from cds_service.demo.simulator.chart.medications import write_refills
from cds_service.demo.simulator.chart.notes import write_notes
from cds_service.demo.simulator.chart.patient import write_contact_details, write_patient
from cds_service.demo.simulator.chart.stays import write_onset_stay, write_stays
from cds_service.demo.simulator.chart.visits import write_visits
from cds_service.demo.simulator.chart.writer import ChartWriter


def write_chart(writer: ChartWriter, create_rng: Callable[[str], Random], *, notes: bool) -> None:
    write_patient(writer)
    write_onset_stay(writer)
    write_visits(writer)
    # Separate random streams keep these records the same when a hazard or a contact changes the admissions.
    sections = {
        "contact details": write_contact_details,
        "appointments": write_appointments,
        "cgm": write_cgm_summaries,
        "refills": write_refills,
        "stays": write_stays,
    }
    for purpose, write_section in sections.items():
        writer.rng = create_rng(f"chart/{purpose}")
        write_section(writer)
    if notes:  # last, so that the rest is the same with or without them
        write_notes(writer)
