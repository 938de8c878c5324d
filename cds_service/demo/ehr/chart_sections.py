"""The sections of a demo chart. They show resources as recorded, without applying the chart rules."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from cds_service.demo.ehr.records import Resource, ResourceStore, get_display_text, get_first_coding, get_patient_id
from cds_service.demo.ehr.summary import format_date

_VISIT_LABELS = {"AMB": "Clinic visit", "VR": "Video visit"}
_STAY_LABELS = {"IMP": "Inpatient stay", "EMER": "Emergency visit", "OBSENC": "Observation stay"}
_APPOINTMENT_LABELS = {"noshow": "Missed appointment", "cancelled": "Cancelled appointment"}
_WRITABLE_TYPES = ("RiskAssessment", "ServiceRequest", "Task", "CommunicationRequest")
_HBA1C = re.compile("a1c", re.IGNORECASE)
# Short names by LOINC code.
_ACID_BASE_TESTS = {"2746-6": "pH", "1963-8": "bicarbonate", "6873-4": "ketones"}
_CGM_METRICS = {
    "97510-2": "In range", "104639-0": "very high", "104641-6": "low", "104642-4": "very low", "104637-4": "wear",
}  # fmt: skip
_UNIT_LABELS = {"%": "%", "[pH]": "", "[arb'U]/mL": " U/mL", "10*3/uL": " ×10³/µL", "": ""}
# The simulator's rare local codes have no meaning.
_FILLER_PREFIX = "Simulated "


class ChartRow(NamedTuple):
    date: str
    text: str
    detail: str = ""
    tags: tuple[str, ...] = ()


class ChartSection(NamedTuple):
    heading: str
    rows: list[ChartRow]  # latest first


class ChartReader:
    """The resources of one patient, including those of merged records."""

    def __init__(self, records: ResourceStore, patient: str) -> None:
        self._records, self._patient = records, patient
        self._patient_ids = sorted(records.find_merged_ids(patient))

    def build_sections(self) -> list[ChartSection]:
        saved_rows = list(self._iter_saved_rows())
        rows_by_heading = {
            **({"Added from decision support": saved_rows} if saved_rows else {}),
            "Hospital stays and emergency visits": self._iter_stay_rows(),
            "HbA1c": self._iter_result_rows(is_hba1c=True),
            "CGM summaries": self._iter_cgm_rows(),
            "Visits and appointments": self._iter_visit_rows(),
            "Problem list": self._iter_problem_rows(),
            "Devices": self._iter_device_rows(),
            "Insulin prescriptions": self._iter_prescription_rows(),
            "Insurance": self._iter_insurance_rows(),
            "Other laboratory results": self._iter_result_rows(is_hba1c=False),
        }
        return [ChartSection(heading, sorted(rows, reverse=True)) for heading, rows in rows_by_heading.items()]

    def _search(self, resource_type: str, **parameters: str) -> list[Resource]:
        return [
            resource
            for patient in self._patient_ids
            for resource in self._records.search(resource_type, {"patient": patient, **parameters})
        ]

    def _build_row(self, resource: Resource, time: str, text: str, detail: str = "", *tags: str) -> ChartRow:
        merge_tag = "" if get_patient_id(resource) == self._patient else "merged record"
        return ChartRow(time[:10], text, detail, tuple(filter(None, (*tags, merge_tag))))

    def _iter_saved_rows(self) -> Iterator[ChartRow]:
        for resource in (resource for resource_type in _WRITABLE_TYPES for resource in self._search(resource_type)):
            time = resource.get("occurrenceDateTime") or resource.get("authoredOn", "")
            text = get_display_text(resource.get("code", {})) or resource["resourceType"]
            requester = resource.get("requester", {}).get("display", "")
            yield self._build_row(resource, time, text, requester, resource["resourceType"], resource["status"])

    def _iter_encounters(self, labels: dict[str, str]) -> Iterator[tuple[Resource, str, str]]:
        """Yield each Encounter whose class is in `labels`, with its label and diagnoses."""
        conditions = self._search("Condition", category="encounter-diagnosis")
        for encounter in self._search("Encounter"):
            if label := labels.get(encounter.get("class", {}).get("code")):
                linked = [condition for condition in conditions if _is_diagnosis_of(condition, encounter)]
                names = [*map(get_display_text, encounter.get("reasonCode", ())), *map(_describe_condition, linked)]
                diagnoses = dict.fromkeys(name for name in names if not name.startswith(_FILLER_PREFIX))
                yield encounter, label, "; ".join(diagnoses)

    def _iter_stay_rows(self) -> Iterator[ChartRow]:
        results = self._search("Observation", code=",".join(_ACID_BASE_TESTS))
        for encounter, label, diagnoses in self._iter_encounters(_STAY_LABELS):
            first_results = _describe_results(
                (result for result in results if _refers_to(result.get("encounter", {}), encounter)), _ACID_BASE_TESTS
            )
            period = encounter.get("period", {})
            detail = ". ".join(
                filter(None, (diagnoses or "No diagnosis coded", first_results and f"First {first_results}"))
            )
            status = "" if encounter["status"] == "finished" else encounter["status"]
            yield self._build_row(encounter, period.get("start", ""), label, detail, status)

    def _iter_visit_rows(self) -> Iterator[ChartRow]:
        """An Appointment and an Encounter on one date make one row."""
        rows: dict[str, ChartRow] = {}
        for appointment in self._search("Appointment"):
            label = _APPOINTMENT_LABELS.get(appointment["status"], "Booked appointment")
            row = self._build_row(appointment, appointment.get("start", ""), label)
            rows[row.date] = row
        for encounter, label, diagnoses in self._iter_encounters(_VISIT_LABELS):
            start = encounter.get("period", {}).get("start", "")
            if encounter["status"] == "finished" or start[:10] not in rows:
                name = next(map(get_display_text, encounter.get("type", ())), label)
                status = "" if encounter["status"] == "finished" else encounter["status"]
                rows[start[:10]] = self._build_row(encounter, start, name, diagnoses, status)
        yield from rows.values()

    def _iter_result_rows(self, *, is_hba1c: bool) -> Iterator[ChartRow]:
        for result in self._search("Observation", category="laboratory"):
            name = get_display_text(result["code"])
            if bool(_HBA1C.search(name)) != is_hba1c or name.startswith(_FILLER_PREFIX):
                continue
            status = "" if result["status"] == "final" else result["status"].replace("-", " ")
            if is_hba1c:
                yield self._build_row(result, _get_result_time(result), _format_value(result), "", status)
            elif "encounter" in result:  # CGM summaries have none
                yield self._build_row(result, _get_result_time(result), f"{name} {_format_value(result)}", "", status)

    def _iter_cgm_rows(self) -> Iterator[ChartRow]:
        results_by_date: defaultdict[str, list[Resource]] = defaultdict(list)
        for result in self._search("Observation", category="laboratory"):
            results_by_date[_get_result_time(result)[:10]] += [result, *result.get("component", ())]
        for result_date, results in results_by_date.items():
            if text := _describe_results(results, _CGM_METRICS):
                yield ChartRow(result_date, text)

    def _iter_problem_rows(self) -> Iterator[ChartRow]:
        for problem in self._search("Condition", category="problem-list-item"):
            onset = problem.get("onsetDateTime")
            detail = f"Onset {format_date(onset)}" if onset else ""
            yield self._build_row(problem, problem.get("recordedDate", ""), _describe_condition(problem), detail)

    def _iter_device_rows(self) -> Iterator[ChartRow]:
        for device in self._search("Device"):
            updated = device.get("meta", {}).get("lastUpdated")
            detail = f"Last updated {format_date(updated[:10])}" if updated else ""
            name = get_display_text(device.get("type", {}))
            yield self._build_row(device, device.get("manufactureDate", ""), name, detail, device.get("status", ""))

    def _iter_prescription_rows(self) -> Iterator[ChartRow]:
        for order in self._search("MedicationRequest"):
            reference = order.get("medicationReference", {})
            medications = order.get("contained") or self._records.search(
                "Medication", {"_id": reference.get("reference", "").removeprefix("Medication/")}
            )
            name = get_display_text(
                medications[0]["code"] if medications else order.get("medicationCodeableConcept", {})
            )
            if not name.startswith(_FILLER_PREFIX):
                period = order.get("dispenseRequest", {}).get("validityPeriod", {})
                yield self._build_row(order, order.get("authoredOn", ""), name, _describe_end(period))

    def _iter_insurance_rows(self) -> Iterator[ChartRow]:
        for coverage in self._search("Coverage"):
            period = coverage.get("period", {})
            name = get_display_text(coverage.get("type", {}))
            yield self._build_row(coverage, period.get("start", ""), name, _describe_end(period))


def _is_diagnosis_of(condition: Resource, encounter: Resource) -> bool:
    references = [
        *encounter.get("reasonReference", ()),
        *(item["condition"] for item in encounter.get("diagnosis", ())),
    ]
    start_date = encounter.get("period", {}).get("start", "")[:10]
    return (
        _refers_to(condition.get("encounter", {}), encounter)
        or any(_refers_to(reference, condition) for reference in references)
        or ("encounter" not in condition and condition.get("onsetDateTime") == start_date)
    )


def _refers_to(reference: dict[str, Any], resource: Resource) -> bool:
    return reference.get("reference") == f"{resource['resourceType']}/{resource['id']}"


def _get_result_time(result: Resource) -> str:
    return str(result.get("effectiveDateTime") or result.get("effectivePeriod", {}).get("end", ""))


def _describe_condition(condition: Resource) -> str:
    status = get_display_text(condition.get("verificationStatus", {}))
    return get_display_text(condition["code"]) + ("" if status in ("", "confirmed") else f" ({status})")


def _describe_end(period: dict[str, str]) -> str:
    return f"Until {format_date(period['end'])}" if "end" in period else ""


def _describe_results(results: Iterable[Resource], names: dict[str, str]) -> str:
    """Return the first value of each code in `names`."""
    first_results = {get_first_coding(result["code"]).get("code"): result for result in reversed(list(results))}
    return ", ".join(
        f"{name} {_format_value(first_results[code])}" for code, name in names.items() if code in first_results
    )


def _format_value(result: Resource) -> str:
    if quantity := result.get("valueQuantity"):
        unit = quantity.get("unit", "")
        return f"{quantity.get('comparator', '')}{quantity['value']}{_UNIT_LABELS.get(unit, f' {unit}')}"
    return str(result.get("valueString", "No result"))
