"""Seeded simulation of a paediatric diabetes clinic. Its output is not evidence about real patients."""

from cds_service.demo.simulator.clinic import Clinic, SimulatedChild
from cds_service.demo.simulator.hazards import HAZARDS, Hazard
from cds_service.demo.simulator.ndjson_output import write_clinic
from cds_service.demo.simulator.trajectory import View

__all__ = ["HAZARDS", "Clinic", "Hazard", "SimulatedChild", "View", "write_clinic"]
