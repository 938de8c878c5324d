"""A deterministic clinic: each patient is generated independently from the seed and a patient number."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import partial
from random import Random

import msgspec

from cds_service.demo.simulator import admissions
from cds_service.demo.simulator.care_signals import sample_care_signals
from cds_service.demo.simulator.chart import write_chart
from cds_service.demo.simulator.chart.medications import build_shared_medications
from cds_service.demo.simulator.chart.notes import build_nickname
from cds_service.demo.simulator.chart.writer import ChartWriter, Resource
from cds_service.demo.simulator.hazards import Hazard, starter
from cds_service.demo.simulator.patient_generator import generate_trajectory
from cds_service.demo.simulator.trajectory import PatientTrajectory, View
from cds_service.errors import ServiceError

_YEARS = range(1950, 2201)
_SEEDS = range(10**18)  # longer ones would overrun FHIR's 64 characters for an id


@dataclass(frozen=True, slots=True, kw_only=True)
class Clinic:
    seed: int
    end: date  # the data's end date; changing it shifts the same patients in time
    hazard: Hazard = starter
    notes: bool = False
    leavers: bool = True  # whether children move away or on to adult care, after which nothing is recorded
    contacts: Mapping[int, Sequence[date]] = field(default_factory=dict, hash=False)  # outreach, by patient number
    contact_factor: float = 1.0  # multiplies the hazard for CONTACT_EFFECT_DAYS after each contact

    def __post_init__(self) -> None:
        if self.end.year not in _YEARS:
            raise ServiceError(f"end must be in the years {_YEARS[0]} to {_YEARS[-1]}, found {self.end}")
        if self.seed not in _SEEDS:
            raise ServiceError(f"the seed must be from 0 to {_SEEDS[-1]}, found {self.seed}")
        if not 0 <= self.contact_factor <= 1:
            raise ServiceError(f"contact_factor must be from 0 to 1, found {self.contact_factor}")

    def child(self, number: int) -> "SimulatedChild":
        trajectory = generate_trajectory(self.create_rng(number, "course"), self.end.toordinal(), leavers=self.leavers)
        trajectory.contacts = [contact_date.toordinal() for contact_date in self.contacts.get(number, ())]
        trajectory.contact_factor = self.contact_factor
        create_rng = partial(self.create_rng, number)
        sample_care_signals(create_rng, trajectory)
        admissions.sample_admissions(create_rng, trajectory, self.hazard)
        return SimulatedChild(self, number, trajectory)

    def find_patient(self, patient_id: str) -> "SimulatedChild":
        return self.child(int(patient_id.removeprefix(f"sim{self.seed}-")))

    def create_rng(self, number: int, purpose: str) -> Random:
        return Random(f"{self.seed}/{number}/{purpose}")


@dataclass(frozen=True, slots=True)
class SimulatedChild:
    """A patient's chart and its ground truth, which is never written to the chart."""

    clinic: Clinic
    number: int
    trajectory: PatientTrajectory

    @property
    def id(self) -> str:
        return f"sim{self.clinic.seed}-{self.number:06}"

    @property
    def nickname(self) -> str:
        """The synthetic name that occurs only in this patient's notes."""
        return build_nickname(self.number)

    @property
    def admissions(self) -> list[date]:
        """The first day of each DKA admission after onset, whether or not it was coded by the data's end."""
        return [date.fromordinal(stay.start) for stay in self.trajectory.stays]

    def build_chart(self) -> list[Resource]:
        """Return the patient's resources. They share elements with other charts and must not be mutated."""
        chart = ChartWriter(self.id, self.number, self.trajectory, self.clinic.create_rng(self.number, "chart"))
        write_chart(chart, partial(self.clinic.create_rng, self.number), notes=self.clinic.notes)
        return chart.resources

    def build_complete_chart(self) -> list[Resource]:
        """Return `build_chart`, with the shared Medications that it references."""
        chart = self.build_chart()
        references = {
            resource["medicationReference"]["reference"] for resource in chart if "medicationReference" in resource
        }
        chart += [resource for resource in build_shared_medications() if f"Medication/{resource['id']}" in references]
        return chart

    def resources(self) -> list[Resource]:
        """Return a deep copy of the complete chart, Patient first."""
        return msgspec.json.decode(msgspec.json.encode(self.build_complete_chart()), type=list[Resource])

    def view(self, day: date) -> View:
        """Return the hazard function's input on `day`."""
        return self.trajectory.get_view(day.toordinal())

    def hazard(self, day: date) -> float:
        """Return admissions per year given the chart on `day`. A model's ranking should match this."""
        return admissions.compute_rate(self.trajectory, self.clinic.hazard, day.toordinal())

    def risk(self, day: date, horizon_days: int = 180) -> float:
        """Return the true probability of a recorded admission within `horizon_days` of `day`.

        It is conditional on future visits and on loss to follow-up, which no model can observe.
        """
        return admissions.compute_probability(self.trajectory, self.clinic.hazard, day.toordinal(), horizon_days)
