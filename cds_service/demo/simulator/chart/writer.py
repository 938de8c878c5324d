"""Accumulate the FHIR resources of one simulated patient."""

from datetime import date
from functools import cache
from random import Random
from typing import NamedTuple

from cds_service.demo.simulator.chart.codes import (
    HL7,
    ICD10,
    LABORATORY,
    OIDS,
    SIMULATED,
    SNOMED,
    Json,
    build_concept,
    build_quantity,
)
from cds_service.demo.simulator.trajectory import PatientTrajectory

Resource = Json

_CONFIRMED = build_concept(HL7 + "condition-ver-status", "confirmed")
_ACTIVE = build_concept(HL7 + "condition-clinical", "active")
_DIAGNOSIS = [build_concept(HL7 + "condition-category", "encounter-diagnosis")]
_PROBLEM = [build_concept(HL7 + "condition-category", "problem-list-item")]


@cache
def format_ordinal(ordinal: int) -> str:
    return date.fromordinal(ordinal).isoformat()


def format_instant(ordinal: int, time: str = "09:30") -> str:
    return f"{format_ordinal(ordinal)}T{time}:00-05:00"


class EncounterContext(NamedTuple):
    """The date, time and reference of an Encounter, for the resources recorded during it."""

    ordinal: int
    time: str
    reference: Json


class ChartWriter:
    def __init__(self, patient_id: str, number: int, trajectory: PatientTrajectory, rng: Random) -> None:
        self.id = patient_id
        self.number = number
        self.trajectory = trajectory
        self.rng = rng
        self.subject = {"reference": f"Patient/{patient_id}"}
        self.resources: list[Resource] = []
        self.encounters: list[tuple[str, EncounterContext]] = []  # each with its class
        self.imperial = self.draw_bernoulli(0.15)
        self.stature, self.build, self.lipids = rng.gauss(0, 1), rng.gauss(0.3, 1), rng.gauss(0, 1)
        self._uses_oids = self.draw_bernoulli(0.2)

    def draw_bernoulli(self, probability: float) -> bool:
        return self.rng.random() < probability

    def build_icd_concept(self, code: str, display: str | None = None) -> Json:
        return build_concept(OIDS[ICD10] if self._uses_oids else ICD10, code, display)

    def build_snomed_concept(self, code: str, display: str) -> Json:
        return build_concept(OIDS[SNOMED] if self._uses_oids else SNOMED, code, display)

    def add(self, kind: str, **fields: object) -> Resource:
        resource = {"resourceType": kind, "id": f"{self.id}-{len(self.resources)}", "meta": SIMULATED, **fields}
        self.resources.append(resource)
        return resource

    def add_encounter(
        self, kind: str, start: int, end: int | None, status: str = "finished"
    ) -> tuple[Resource, EncounterContext]:
        period = {"start": format_instant(start)} | ({} if end is None else {"end": format_instant(end, "15:00")})
        encounter = self.add("Encounter", status=status, subject=self.subject, period=period)
        encounter["class"] = build_concept(HL7 + "v3-ActCode", kind)["coding"][0]
        context = EncounterContext(start, period["start"], build_reference(encounter))
        if status == "finished":
            self.encounters.append((kind, context))
        return encounter, context

    def add_observation(
        self, context: EncounterContext, category: list[Json], code: Json, **fields: object
    ) -> Resource:
        # Built inline for speed: most resources are Observations.
        observation = {
            "resourceType": "Observation",
            "id": f"{self.id}-{len(self.resources)}",
            "meta": SIMULATED,
            "status": "final",
            "category": category,
            "code": code,
            "subject": self.subject,
            "encounter": context.reference,
            "effectiveDateTime": context.time,
            **fields,
        }
        self.resources.append(observation)
        return observation

    def add_lab_result(self, context: EncounterContext, code: Json, value: float, unit: str) -> Resource:
        return self.add_observation(context, LABORATORY, code, valueQuantity=build_quantity(value, unit))

    def add_diagnosis(self, context: EncounterContext, code: Json, recorded: int | None = None) -> Resource:
        return self._add_condition(_DIAGNOSIS, code, recorded or context.ordinal, encounter=context.reference)

    def add_problem(self, code: Json, recorded: int, **fields: object) -> Resource:
        return self._add_condition(_PROBLEM, code, recorded, **fields)

    def add_procedure(self, context: EncounterContext, code: Json) -> Resource:
        return self.add(
            "Procedure",
            status="completed",
            code=code,
            subject=self.subject,
            encounter=context.reference,
            performedDateTime=context.time,
        )

    def _add_condition(self, category: list[Json], code: Json, recorded: int, **fields: object) -> Resource:
        return self.add(
            "Condition",
            clinicalStatus=_ACTIVE,
            verificationStatus=_CONFIRMED,
            category=category,
            code=code,
            subject=self.subject,
            recordedDate=format_ordinal(recorded),
            **fields,
        )


def build_reference(resource: Resource) -> Json:
    return {"reference": f"{resource['resourceType']}/{resource['id']}"}
