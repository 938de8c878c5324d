"""Write a simulated clinic as the CSV tables that `import` reads. Intake answers and notes have no table."""

import csv
import io
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from datetime import date, timedelta
from pathlib import Path

from cds_service.demo.simulator.batch_output import Lines, write_batches
from cds_service.demo.simulator.chart.codes import Json
from cds_service.demo.simulator.chart.medications import build_shared_medications
from cds_service.demo.simulator.chart.writer import Resource
from cds_service.demo.simulator.clinic import Clinic
from fhir_mapping.progress import Progress, ignore_progress
from fhir_mapping.tables.schema import CGM_GLUCOSE_CODES, CGM_METRIC_CODES, CGM_RANGE_CODES, CGM_SUMMARY_CODE, TABLES
from fhir_mapping.terminology.tables import DEMOGRAPHICS, ENCOUNTERS, INSURANCE, SYSTEMS, CodeTable

#: A table's name and one of its rows.
_TableRow = tuple[str, dict[str, object]]

_CGM_COLUMNS = {code: name for name, code in (CGM_RANGE_CODES | CGM_METRIC_CODES).items()} | dict.fromkeys(
    CGM_GLUCOSE_CODES.values(), "mean_glucose"
)


def write_clinic_tables(
    clinic: Clinic, patients: int, out: Path, *, compress: bool = False, progress: Progress = ignore_progress
) -> Counter[str]:
    """Write patients 0 to `patients` − 1 and return the row counts by table."""
    headers = {name: (0, _encode_csv([spec.columns])) for name, spec in TABLES.items()}
    return write_batches(
        clinic, patients, out, first_lines=headers, encode_charts=_encode_charts, suffix=".csv", compress=compress,
        progress=progress,
    )  # fmt: skip


def _encode_charts(charts: Iterable[list[Resource]]) -> Lines:
    rows: defaultdict[str, list[list[object]]] = defaultdict(list)
    for chart in charts:
        for name, row in _ChartFlattener(chart).iter_rows():
            rows[name].append(list(map(row.get, TABLES[name].columns)))
    return {name: (len(table_rows), _encode_csv(table_rows)) for name, table_rows in rows.items()}


def _encode_csv(rows: Iterable[Iterable[object]]) -> bytes:
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue().encode()


class _ChartFlattener:
    def __init__(self, chart: list[Resource]) -> None:
        self._chart = chart
        self._resources = {f"{item['resourceType']}/{item['id']}": item for item in chart + build_shared_medications()}
        self._cgm_members = {member["reference"] for item in chart for member in item.get("hasMember", ())}
        self._encounter_ids = {
            reference["reference"]: item["id"]
            for item in chart
            for reference in (
                *item.get("reasonReference", ()),
                *(link["condition"] for link in item.get("diagnosis", ())),
            )
        }

    def iter_rows(self) -> Iterator[_TableRow]:
        flatteners = {
            "Patient": _flatten_patient,
            "Encounter": _flatten_encounter,
            "Condition": self._flatten_condition,
            "Observation": self._flatten_observation,
            "Coverage": _flatten_coverage,
            "MedicationRequest": self._flatten_medication_request,
            "Procedure": _flatten_procedure,
            "Device": _flatten_device,
            "Appointment": _flatten_appointment,
        }
        for resource in self._chart:
            if flatten := flatteners.get(resource["resourceType"]):
                for name, row in flatten(resource):
                    yield name, {"patient_id": self._chart[0]["id"], "row_id": resource["id"], **row}

    def _flatten_condition(self, condition: Resource) -> Iterator[_TableRow]:
        own_encounter_id = condition.get("encounter", {}).get("reference", "").removeprefix("Encounter/")
        row = {
            "date": condition["recordedDate"],
            "encounter_id": own_encounter_id or self._encounter_ids.get(f"Condition/{condition['id']}"),
            "onset_date": condition.get("onsetDateTime"),
        }
        yield "diagnoses", row | _flatten_code(condition["code"], "description", "icd10cm")

    def _flatten_observation(self, observation: Resource) -> Iterator[_TableRow]:
        if f"Observation/{observation['id']}" in self._cgm_members:
            return
        period = observation.get("effectivePeriod", {})
        if "hasMember" in observation and _get_code(observation["code"]) == CGM_SUMMARY_CODE:
            members = [self._resources[member["reference"]] for member in observation["hasMember"]]
            results = [result for member in members for result in member.get("component", [member])]
            yield (
                "cgm",
                period | {_CGM_COLUMNS[_get_code(item["code"])]: item["valueQuantity"]["value"] for item in results},
            )
            return
        common = {
            "date": _format_time(observation.get("effectiveDateTime") or period["start"]),
            "period_end": period.get("end"),
            "reported_date": _format_time(observation.get("issued")),
            "status": observation["status"],
        }
        yield "results", common | _flatten_result(observation)
        for number, component in enumerate(observation.get("component", ()), 1):
            yield "results", common | _flatten_result(component) | {"row_id": f"{observation['id']}.{number}"}

    def _flatten_medication_request(self, request: Resource) -> Iterator[_TableRow]:
        if (code := request.get("medicationCodeableConcept")) is None:
            reference = request["medicationReference"]["reference"]
            code = (request["contained"][0] if reference.startswith("#") else self._resources[reference])["code"]
        row = {**request["dispenseRequest"]["validityPeriod"], "status": request["status"]}
        yield "medications", row | _flatten_code(code, "name", "rxnorm")


def _flatten_patient(patient: Resource) -> Iterator[_TableRow]:
    phones = [point["value"] for owner in (*patient.get("contact", ()), patient) for point in owner.get("telecom", ())]
    languages = [entry["language"] for entry in patient.get("communication", ())]
    row = {
        "birth_date": patient["birthDate"],
        "sex": patient["gender"],
        "mrn": next((identifier["value"] for identifier in patient["identifier"] if "type" in identifier), None),
        "name": patient["name"][0]["text"],
        "family_name": patient["name"][0]["family"],
        "phone": next(iter(phones), None),
        "language": next((language.get("text") or _get_code(language) for language in languages), None),
        "death_date": patient.get("deceasedDateTime"),
        "simulated": "yes",
    }
    for extension in patient.get("extension", ()):
        row[extension["url"].rpartition("-")[2]] = _find_concept(DEMOGRAPHICS, extension["extension"][0]["valueCoding"])
    yield "patients", row


def _flatten_encounter(encounter: Resource) -> Iterator[_TableRow]:
    period = encounter["period"]
    row = {
        "encounter_id": encounter["id"],
        "start": _format_time(period["start"]),
        "end": _format_time(period.get("end")),
        "class": _find_concept(ENCOUNTERS, encounter["class"]),
        "type": next((concept.get("text") for concept in encounter.get("type", ())), None),
        "status": encounter["status"],
    }
    yield "encounters", row
    for reason in encounter.get("reasonCode", ()):
        row = {"date": period["start"][:10], "encounter_id": encounter["id"]}
        yield "diagnoses", row | _flatten_code(reason, "description", "icd10cm")


def _flatten_result(result: Json) -> dict[str, object]:
    quantity, answer = result.get("valueQuantity"), result.get("valueCodeableConcept")
    value = f"{quantity.get('comparator', '')}{quantity['value']}" if quantity else result.get("valueString")
    return _flatten_code(result["code"], "name", "loinc") | {
        "value": _get_code(answer) if answer else value,
        "unit": quantity and quantity.get("unit"),
        "interpretation": next(map(_get_code, result.get("interpretation", ())), None),
        "reference_high": next((limits["high"]["value"] for limits in result.get("referenceRange", ())), None),
    }


def _flatten_coverage(coverage: Resource) -> Iterator[_TableRow]:
    kind = _find_concept(INSURANCE, coverage["type"]["coding"][0]).removeprefix("insurance_")
    yield "insurance", {"type": kind, "payer": coverage["payor"][0]["display"], **coverage["period"]}


def _flatten_procedure(procedure: Resource) -> Iterator[_TableRow]:
    row = {"date": _format_time(procedure["performedDateTime"])}
    yield "procedures", {**row, **_flatten_code(procedure["code"], "description", "cpt")}


def _flatten_device(device: Resource) -> Iterator[_TableRow]:
    stop_time = device["meta"].get("lastUpdated")
    row = {
        "name": device["type"]["coding"][0]["display"],
        "start": device["manufactureDate"],
        "end": stop_time and date.fromisoformat(stop_time[:10]) - timedelta(days=1),
        "expiry_date": device.get("expirationDate"),
    }
    yield "devices", row


def _flatten_appointment(appointment: Resource) -> Iterator[_TableRow]:
    row = {
        "start": _format_time(appointment["start"]),
        "status": appointment["status"],
        "type": appointment["serviceType"][0]["text"],
        "created_date": _format_time(appointment["created"]),
    }
    yield "appointments", row


def _flatten_code(concept: Json, name_column: str, default_system: str) -> dict[str, object]:
    coding = concept.get("coding", [{}])[0]
    system = SYSTEMS.get(coding.get("system"), coding.get("system"))
    name = coding.get("display") or concept.get("text")
    return {"code": coding.get("code"), "system": None if system == default_system else system, name_column: name}


def _get_code(concept: Json) -> str:
    return str(concept["coding"][0]["code"])


def _find_concept(table: CodeTable, coding: Json) -> str:
    return table.find_by_code(SYSTEMS[coding["system"]], coding["code"])[0]


def _format_time(text: str | None) -> str | None:
    """Warehouses hold local times with no zone."""
    return text and text[:16].replace("T", " ")
