import json

import pytest

from fhir_mapping.errors import SourceError
from fhir_mapping.mapping.mapper import Mapper
from fhir_mapping.parsing.documents import read_document
from tests.fhir_builders import (
    build_bundle,
    build_condition,
    build_encounter,
    build_hba1c,
    build_patient,
    build_reference,
    build_snapshot,
    build_t1d_condition,
    build_timeline,
)

DAY = "2026-11-02"


@pytest.mark.parametrize(
    ("reference", "counts"),
    [
        ("Patient/p1", True),
        ("https://ehr.example.org/fhir/Patient/p1", True),
        ("Patient/p1/_history/3", True),
        ("urn:uuid:p1", True),
        ("Patient/p10", False),
        ("Patient/P1", False),
        ("Group/p1", False),
        ("Patient?identifier=x/p1", False),
    ],
)
def test_other_patients_records_are_ignored(reference, counts):
    assert bool(build_snapshot(build_hba1c("a", DAY, 9, subject=build_reference(reference))).hba1c) == counts


def test_record_without_subject_is_excluded():
    assert [record.reason for record in build_snapshot(build_hba1c("a", DAY, 9, subject=None)).excluded_records] == [
        "it names no patient"
    ]


def test_urn_resolves_to_entry_with_full_url():
    entries = {
        "urn:uuid:1": build_patient("x" * 88),
        "urn:uuid:2": build_encounter(None, DAY, DAY, "IMP", subject=build_reference("urn:uuid:1")),
        "urn:uuid:3": build_condition(
            None, "E10.10", subject=build_reference("urn:uuid:1"), encounter=build_reference("urn:uuid:2")
        ),
    }
    transaction = {
        "resourceType": "Bundle",
        "entry": [{"fullUrl": url, "resource": record} for url, record in entries.items()],
    }
    [snapshot] = Mapper().build_timelines(read_document(json.dumps(transaction).encode()).resources)
    assert [episode.sources for episode in snapshot.get_outcome_episodes()] == [("Encounter/2",)]


def test_records_without_ids_are_distinct():
    assert len(build_snapshot(build_hba1c(None, DAY, 9), build_hba1c(None, "2026-12-01", 10)).hba1c) == 2


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ({"meta": {"versionId": "9"}}, {"meta": {"versionId": "10"}}, [8]),
        ({}, {"meta": {"versionId": "2"}}, [8]),
        (
            {"meta": {"lastUpdated": "2026-11-03T12:00:00+05:00"}},
            {"meta": {"lastUpdated": "2026-11-03T09:00:00Z"}},
            [8],
        ),
        ({"meta": {"versionId": "1"}}, {"meta": {"versionId": "2"}, "status": "entered-in-error"}, []),
        ({"meta": {"versionId": "1"}}, {"meta": {"versionId": "2"}, "patient": "p2"}, []),
        ({}, {"status": "entered-in-error"}, []),
    ],
)
@pytest.mark.parametrize("step", [1, -1])
def test_only_latest_version_counts(old, new, expected, step):
    copies = [build_hba1c("a", DAY, 9, **old), build_hba1c("a", DAY, 8, **new)][::step]
    assert [result.value for result in build_snapshot(*copies).hba1c] == expected


@pytest.mark.parametrize(
    "fields", [{"valueQuantity": 9}, {"code": "4548-4"}, {"effectiveDateTime": 2026}, {"subject": "Patient/p1"}]
)
def test_malformed_record_does_not_affect_other_records(fields):
    chart = build_snapshot(
        build_t1d_condition(),
        build_hba1c("bad", DAY, 9, **fields),
        build_hba1c("good", DAY, 8),
        {"resourceType": "Claim", "id": "x"},
    )
    assert [result.value for result in chart.hba1c] == [8]
    assert [record.source for record in chart.excluded_records] == ["Observation/bad"]


def test_missing_patient_is_an_error():
    with pytest.raises(SourceError, match="Patient is not among"):
        build_timeline([build_t1d_condition()])


def test_search_page_keeps_warning_and_next_link():
    outcome = {"resourceType": "OperationOutcome", "issue": [{"severity": "warning", "diagnostics": "some withheld"}]}
    page = build_bundle([outcome, build_hba1c("a", DAY, 9)]) | {
        "link": [{"relation": "next", "url": "https://x/2"}],
        "total": 2,
    }
    document = read_document(json.dumps(page).encode())
    assert [resource.id for resource in document.resources] == ["a"]
    assert ([issue.text for issue in document.issues], document.next_url) == (["some withheld"], "https://x/2")
