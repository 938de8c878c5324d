"""The demo FHIR server enforces scopes, patient context and user permissions."""

import pytest
from fhir.resources.R4B.bundle import Bundle

from cds_service.demo.ehr import EhrUser
from cds_service.demo.ehr.accounts import AccessContext
from cds_service.demo.ehr.records import FhirError

RISK = {
    "resourceType": "RiskAssessment",
    "status": "final",
    "subject": {"reference": "Patient/a"},
    "identifier": [{"system": "urn:example:risk", "value": "1"}],
}


@pytest.fixture
def bearer(ehr):
    def build_headers(scope, patient="a", user=None):
        return {
            "Authorization": f"Bearer {ehr.access_tokens.issue(AccessContext(user or EhrUser(), patient, scope), 60)}"
        }

    return build_headers


def get_entry_ids(response):
    return [entry["resource"]["id"] for entry in response.json.get("entry", [])]


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer made-up"}, {"Authorization": "Basic YTpi"}])
def test_invalid_token_returns_401(ehr_client, headers):
    response = ehr_client.get("/ehr/fhir/Patient/a", headers=headers)
    assert (response.status_code, response.json["resourceType"]) == (401, "OperationOutcome")


@pytest.mark.parametrize(
    ("scope", "path", "status"),
    [
        ("patient/Observation.rs", "Observation/a0", 200),
        ("patient/Observation.read", "Observation?patient=Patient/a", 200),
        ("patient/Observation.r", "Observation?patient=a", 403),
        ("patient/Observation.s", "Observation/a0", 403),
        ("patient/Observation.write", "Observation/a0", 403),
        ("patient/Condition.rs", "Observation/a0", 403),
        ("patient/Observation.rs", "Observation/b0", 403),
        ("patient/Observation.rs", "Observation?patient=b", 403),
        ("user/Observation.rs", "Observation?patient=b", 200),
        ("user/Observation.rs", "Observation/z", 404),
        ("user/Observation.rs", "Observation?patient=a&date=2026", 400),
        ("user/Observation.rs", "Observation?patient=a&patient=b", 400),
        ("user/Observation.rs", "Observation?patient=a&_count=-1", 400),
    ],
)
def test_scopes_and_parameters(ehr_client, bearer, scope, path, status):
    assert ehr_client.get(f"/ehr/fhir/{path}", headers=bearer(scope)).status_code == status


def test_search_without_patient_returns_only_readable_resources(ehr_client, bearer):
    assert get_entry_ids(ehr_client.get("/ehr/fhir/Patient", headers=bearer("patient/Patient.rs"))) == ["a"]
    only_b = bearer("user/Patient.rs user/Observation.rs", None, EhrUser(patients={"b"}))
    assert get_entry_ids(ehr_client.get("/ehr/fhir/Patient?_id=a,b", headers=only_b)) == ["b"]
    assert ehr_client.get("/ehr/fhir/Observation?patient=a", headers=only_b).status_code == 403


def test_paging_returns_each_match_once(ehr_client, bearer):
    headers, pages = bearer("patient/Observation.rs"), []
    url = "/ehr/fhir/Observation?patient=a&category=laboratory&_count=2"
    while url:
        response = ehr_client.get(url, headers=headers)
        assert Bundle.model_validate(response.json).total == 5
        pages.append(get_entry_ids(response))
        url = next((link["url"] for link in response.json["link"] if link["relation"] == "next"), None)
    assert pages == [["a0", "a1"], ["a2", "a3"], ["a4"]]


@pytest.mark.parametrize(
    ("token", "total"),
    [("urn:example:category|vital-signs", 1), ("urn:other|vital-signs", 0), ("vital-signs,laboratory", 6)],
)
def test_token_searches(ehr_client, bearer, token, total):
    response = ehr_client.get(
        "/ehr/fhir/Observation", query_string={"category": token}, headers=bearer("patient/Observation.s")
    )
    assert response.json["total"] == total


def test_conditional_create_is_idempotent(ehr_client, ehr, bearer):
    headers = bearer("patient/RiskAssessment.crs") | {"If-None-Exist": "identifier=urn:example:risk|1"}
    first, second = (ehr_client.post("/ehr/fhir/RiskAssessment", json=RISK, headers=headers) for _ in range(2))

    assert (first.status_code, second.status_code, second.location) == (201, 200, first.location)
    assert ehr_client.get(first.location, headers=headers).json == first.json
    assert len(ehr.records.search("RiskAssessment")) == 1


@pytest.mark.parametrize(
    ("scope", "resource", "status"),
    [
        ("patient/RiskAssessment.rs", RISK, 403),
        ("patient/RiskAssessment.c", RISK | {"subject": {"reference": "Patient/b"}}, 403),
        ("user/RiskAssessment.c", RISK | {"subject": {"reference": "Patient/z"}}, 404),
        ("user/RiskAssessment.c", RISK | {"subject": {"display": "somebody"}}, 422),
        ("user/RiskAssessment.c", RISK | {"subject": "a"}, 422),
        ("user/RiskAssessment.c", RISK | {"colour": "red"}, 422),
        ("user/RiskAssessment.c", RISK | {"resourceType": "Task"}, 400),
        ("user/RiskAssessment.c", [], 400),
    ],
)
def test_invalid_create_stores_nothing(ehr_client, ehr, bearer, scope, resource, status):
    assert ehr_client.post("/ehr/fhir/RiskAssessment", json=resource, headers=bearer(scope)).status_code == status
    assert not ehr.records.search("RiskAssessment")


def test_appointment_search_filters_by_participant_and_date(ehr):
    for patient, start in (("a", "2026-02-28T18:59:00-05:00"), ("a", "2026-02-28T19:00:00-05:00"), ("b", "2026-04-01")):
        participants = [{"actor": {"reference": "Practitioner/a"}}, {"actor": {"reference": f"Patient/{patient}"}}]
        ehr.records.add({"resourceType": "Appointment", "id": start, "start": start, "participant": participants})

    matches = ehr.records.search("Appointment", {"patient": "a", "date": "ge2026-03-01T00:00:00.000Z"})
    assert [match["start"] for match in matches] == ["2026-02-28T19:00:00-05:00"]
    with pytest.raises(FhirError, match="date must be ge"):
        ehr.records.search("Appointment", {"date": "2026-03-01"})
