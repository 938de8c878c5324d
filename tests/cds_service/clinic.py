"""A small clinic with patients in every outreach group. Dates are relative to today."""

import json
from datetime import date, timedelta

from tests import fhir_builders

TODAY = date.today()
FORMULA, MARKUP = "=HYPERLINK(1)", "<script>alert(1)</script> & Zoë"
RANKED = ["often", "once", "007", "steady"]  # by risk


def format_days_ago(day_count):
    return (TODAY - timedelta(day_count)).isoformat()


def build_chart(patient_id, name, hba1c=7.0, *, last_seen_days=0, admission_offsets=(), **fields):
    visit_offsets = [last_seen_days + 90 * number for number in range(8)]
    return [
        fhir_builders.build_patient(patient_id, birth_date=format_days_ago(5400), name=[{"text": name}], **fields),
        fhir_builders.build_t1d_condition(f"{patient_id}-t1d", format_days_ago(2500), patient=patient_id),
        *(
            fhir_builders.build_encounter(f"{patient_id}-v{offset}", format_days_ago(offset), patient=patient_id)
            for offset in visit_offsets
        ),
        *(
            fhir_builders.build_hba1c(f"{patient_id}-a{offset}", format_days_ago(offset), hba1c, patient=patient_id)
            for offset in visit_offsets
            if hba1c
        ),
        *(
            resource
            for offset in admission_offsets
            for resource in fhir_builders.build_dka_stay(
                f"{patient_id}-s{offset}", format_days_ago(offset), format_days_ago(offset - 2), patient=patient_id
            )
        ),
    ]


def build_appointment(encounter):
    return {
        "resourceType": "Appointment",
        "id": encounter["id"],
        "status": "fulfilled",
        "start": f"{encounter['period']['start']}T14:00:00Z",
        "participant": [{"actor": encounter["subject"], "status": "accepted"}],
    }


def build_resources():
    resources = [
        *build_chart("steady", "Steady", 6.5),
        *build_chart("often", "Often admitted", 13.0, last_seen_days=20, admission_offsets=(40, 200, 400)),
        *build_chart("007", FORMULA, 9.6, last_seen_days=10),
        *build_chart("once", MARKUP, 11.0, last_seen_days=30, admission_offsets=(50,)),
        *build_chart("gone", "Long gone", 12.0, last_seen_days=600),
        *build_chart("untested", "Never tested", None),
        fhir_builders.build_patient("well", name=[{"text": "No diabetes"}]),
    ]
    # Files whose visits have no Appointments count as not read, unlike an EHR whose search finds none.
    return [*resources, *(build_appointment(item) for item in resources if item.get("class", {}).get("code") == "AMB")]


def write_ndjson(path, records):
    path.write_text("".join(json.dumps(resource) + "\n" for resource in records))
    return path
