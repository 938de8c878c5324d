import pytest

from cds_service.demo.ehr import DemoEhr, RegisteredClient, ResourceStore, create_ehr_app

CALLBACK = "http://127.0.0.1/app/callback"
LAUNCH = "http://127.0.0.1/app/launch"


def build_observation(patient, index, category):
    return {
        "resourceType": "Observation",
        "id": f"{patient}{index}",
        "status": "final",
        "category": [{"coding": [{"system": "urn:example:category", "code": category}]}],
        "code": {"text": "HbA1c"},
        "subject": {"reference": f"Patient/{patient}"},
    }


@pytest.fixture
def ehr():
    """Patients a and b, each with five laboratory results and one vital sign."""
    records = ResourceStore({"resourceType": "Patient", "id": patient} for patient in "ab")
    for patient in "ab":
        for index in range(6):
            records.add(build_observation(patient, index, "laboratory" if index < 5 else "vital-signs"))
    client = RegisteredClient(redirect_uri=CALLBACK, launch_urls=[LAUNCH])
    return DemoEhr(origin="http://localhost", records=records, clients=[client])


@pytest.fixture
def ehr_client(ehr):
    """An in-process test client of the EHR."""
    return create_ehr_app(ehr).test_client()
