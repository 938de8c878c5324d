"""Appointments, and the cancelled Encounters that some unattended appointments leave."""

from cds_service.demo.simulator.chart.writer import ChartWriter, format_instant
from cds_service.demo.simulator.trajectory import SimulatedAppointment


def write_appointments(writer: ChartWriter) -> None:
    for appointment in writer.trajectory.appointments:
        if appointment.status in ("noshow", "cancelled") and writer.draw_bernoulli(0.7):
            encounter, _ = writer.add_encounter("AMB", appointment.ordinal, None, "cancelled")
            if appointment.status == "noshow" and writer.draw_bernoulli(0.4):
                encounter["type"] = [{"text": "No show"}]
                if writer.draw_bernoulli(0.3):  # the Encounter is the only record of this no-show
                    encounter["status"] = "finished"
                    continue
        _write_appointment(writer, appointment)


def _write_appointment(writer: ChartWriter, appointment: SimulatedAppointment) -> None:
    status: str = appointment.status
    if status == "fulfilled" and writer.draw_bernoulli(0.08):  # the status was never updated after the visit
        status = writer.rng.choice(("booked", "arrived", "checked-in"))
    writer.add(
        "Appointment",
        status=status,
        serviceType=[{"text": "Diabetes clinic"}],
        start=format_instant(appointment.ordinal),
        end=format_instant(appointment.ordinal, "10:00"),
        created=format_instant(appointment.created, "10:05"),
        participant=[
            {"actor": {"display": "Simulated diabetes clinic"}, "status": "accepted"},
            {"actor": writer.subject, "status": "accepted"},
        ][:: writer.rng.choice((1, -1))],
    )
