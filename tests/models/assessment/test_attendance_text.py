"""What is said of a child's last clinic visit."""

import pytest

from models.assessment.data_quality import list_data_flags
from models.assessment.drivers import Driver
from tests.fhir_builders import build_encounter, build_reference, build_snapshot, build_t1d_condition

AS_OF = "2026-10-05"
CHART = [build_t1d_condition(), build_encounter("last", "2026-01-05")]
ATTENDED_APPOINTMENT = {
    "resourceType": "Appointment",
    "id": "a",
    "status": "arrived",
    "start": f"{AS_OF}T09:00:00Z",
    "participant": [{"actor": build_reference("Patient/p1")}],
}
ABSENT, SEEN = "no clinic visit for 9 months", "seen on 5 Oct, 9 months after the previous visit on record"


@pytest.mark.parametrize(
    ("resources", "expected_text", "expected_date"),
    [
        ([], ABSENT, "2026-01-05"),
        ([build_encounter("today", AS_OF, status="in-progress")], SEEN, AS_OF),
        ([ATTENDED_APPOINTMENT], SEEN, AS_OF),
    ],
)
def test_visit_on_the_as_of_date_ends_an_absence(resources, expected_text, expected_date):
    snapshot = build_snapshot(*CHART, *resources, as_of=AS_OF)
    assert list_data_flags(snapshot) == [expected_text]
    assert Driver("visits", 1, True, snapshot, (), snapshot).phrase == expected_text
    assert snapshot.last_visit.event_date.isoformat() == expected_date


@pytest.mark.parametrize(
    ("type_text", "is_visit"),
    [
        ("Lab Only", False),
        ("Lab", False),
        ("Prior Authorization", False),
        ("Scanned Document", False),
        ("Results Follow-Up", False),
        ("Immunization", False),
        ("Diabetes follow-up with lab review", True),
        ("History and physical", True),
        ("Office visit with blood draw", True),
    ],
)
def test_laboratory_and_administrative_encounters_do_not_end_an_absence(type_text, is_visit):
    snapshot = build_snapshot(*CHART, build_encounter("e", "2026-09-01", type=[{"text": type_text}]), as_of=AS_OF)
    assert list_data_flags(snapshot) == ([] if is_visit else [ABSENT])
