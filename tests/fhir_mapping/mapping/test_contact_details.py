import json

import pytest

from fhir_mapping.mapping.mapper import Mapper
from fhir_mapping.parsing.documents import read_document
from tests.fhir_builders import build_bundle, build_concept, build_patient, build_snapshot
from tests.models.signal_builders import build_appointment


def build_phone(value, **fields):
    return {"system": "phone", "value": value} | fields


def build_contact(role, *telecom):
    return {"relationship": [build_concept("urn:roles", role)], "telecom": list(telecom)}


@pytest.mark.parametrize(
    ("fields", "name", "expected"),
    [
        ({"identifier": [{"value": "1"}, {"type": build_concept("urn:types", "MR"), "value": "007"}]}, "mrn", "007"),
        ({"identifier": [{"system": "http://hl7.org/fhir/sid/us-ssn", "value": "1"}]}, "mrn", None),
        ({"telecom": [build_phone("1")], "contact": [build_contact("MTH", build_phone("2"))]}, "phone", "2"),
        ({"contact": [build_contact("I", build_phone("2"))]}, "phone", None),
        ({"telecom": [build_phone("1", use="old"), build_phone("2"), build_phone("3", rank=1)]}, "phone", "3"),
        ({"telecom": "555", "contact": [7]}, "phone", None),
        (
            {
                "communication": [
                    {"language": {"text": "English"}},
                    {"language": build_concept("", "es-MX"), "preferred": True},
                ]
            },
            "language",
            "es",
        ),
        ({"name": [{"given": ["Ann"], "family": "de la Cruz"}]}, "family_name", "de la Cruz"),
    ],
)
def test_contact_detail(fields, name, expected):
    assert getattr(build_snapshot(build_patient(**fields)).demographics, name) == expected


def test_appointment_participant_may_be_a_urn():
    participants = [{"actor": {"reference": reference}} for reference in ("urn:uuid:doctor", "urn:uuid:child")]
    bundle = build_bundle([build_patient(), build_appointment(10, "noshow", participant=participants)])
    bundle["entry"][0]["fullUrl"] = "urn:uuid:child"
    (timeline,) = Mapper().build_timelines(read_document(json.dumps(bundle).encode()).resources)
    assert [item.status for item in timeline.appointments] == ["missed"]


def test_group_session_and_ignored_service_are_not_counted():
    participants = [{"actor": {"reference": f"Patient/{id}"}} for id in ("p1", "p2")]
    snapshot = build_snapshot(
        build_appointment(10, "noshow", participant=participants),
        build_appointment(20, "noshow", serviceType=[{"text": "Dentistry"}]),
        build_appointment(30, "noshow", participant=[]),
        names={"ignore": ["Dentistry"]},
    )
    assert (snapshot.appointments, snapshot.excluded_records) == ([], [])
