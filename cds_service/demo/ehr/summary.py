"""The demo EHR's patient banners."""

from datetime import date
from typing import NamedTuple

from cds_service.demo.ehr.records import Resource, get_display_text, get_first_coding
from cds_service.demo.ehr.state import DemoEhr, Example
from models import formatting


class PatientBanner(NamedTuple):
    id: str
    name: str
    sex: str
    birth_date: str
    age: int | None
    last_visit: str
    mrn: str | None
    phone: str | None  # the guardian's, if there is one
    language: str | None
    merged_mrns: list[str]
    example: Example | None


def list_patients(ehr: DemoEhr) -> list[PatientBanner]:
    """Return the banners of the patients that the user may read, omitting records that were merged into another."""
    return [
        build_banner(ehr, resource)
        for resource in ehr.records.search("Patient")
        if ehr.user.can_read_patient(resource["id"]) and resource.get("active", True)
    ]


def build_banner(ehr: DemoEhr, patient: Resource) -> PatientBanner:
    birth_date = patient.get("birthDate", "")
    today = date.today().isoformat()
    encounters = ehr.records.search("Encounter", {"patient": patient["id"], "status": "finished"})
    visits = [item for item in encounters if item.get("class", {}).get("code") in ("AMB", "VR") and "type" not in item]
    telecoms = [item for owner in (*patient.get("contact", ()), patient) for item in owner.get("telecom", ())]
    merged_ids = ehr.records.find_merged_ids(patient["id"]) - {patient["id"]}
    merged_records = ehr.records.search("Patient", {"_id": ",".join(merged_ids)}) if merged_ids else []
    return PatientBanner(
        id=patient["id"],
        name=patient.get("name", [{}])[0].get("text", patient["id"]),
        sex=patient.get("gender", "unknown"),
        birth_date=birth_date,
        age=int(today[:4]) - int(birth_date[:4]) - (today[4:] < birth_date[4:]) if birth_date else None,
        last_visit=max(map(_get_start_date, visits), default=""),
        mrn=_get_mrn(patient),
        phone=telecoms[0]["value"] if telecoms else None,
        language=next((get_display_text(item["language"]) for item in patient.get("communication", ())), None),
        merged_mrns=[_get_mrn(record) or record["id"] for record in merged_records],
        example=ehr.examples.get(patient["id"]),
    )


def format_date(iso_date: str) -> str:
    return formatting.format_full_date(date.fromisoformat(iso_date)) if len(iso_date) == len("2027-01-31") else iso_date


def _get_mrn(patient: Resource) -> str | None:
    identifiers = patient.get("identifier", ())
    return next(
        (item["value"] for item in identifiers if get_first_coding(item.get("type", {})).get("code") == "MR"), None
    )


def _get_start_date(encounter: Resource) -> str:
    return str(encounter.get("period", {}).get("start", ""))[:10]
