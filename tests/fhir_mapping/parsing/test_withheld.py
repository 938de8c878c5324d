"""Epic's suppressed results, and saved pages that repeat the first page's `self` link."""

import json
from pathlib import Path

import pytest

from fhir_mapping.errors import SourceError
from fhir_mapping.inputs import DEFAULT_TYPES
from fhir_mapping.parsing.documents import read_document
from fhir_mapping.parsing.saved_pages import SavedPageTracker
from fhir_mapping.parsing.withheld import describe_failure
from tests import fhir_builders
from tests.fhir_mapping.client.server import build_outcome, build_searchset
from tests.fhir_mapping.client.test_search import (
    ABSENT,
    CHART,
    DKA,
    RESULTS,
    T1D,
    build_prefetch,
    fetch_error,
    fetch_timeline,
)


def build_suppression(subtype, severity="warning"):
    text = f"Client not authorized for {subtype}. Search results of this type have not been included."
    return build_outcome(severity, "suppressed", text)


def describe_outcome(resource):
    return describe_failure(read_document(json.dumps(resource).encode()).issues, DEFAULT_TYPES)


@pytest.mark.parametrize("severity", ["information", "warning", "error"])
@pytest.mark.parametrize(
    ("subtype", "is_failure"),
    [
        ("Condition - Encounter Diagnosis", True),
        ("Observation - Labs", True),
        ("Encounter - Outside Record", True),
        ("Condition - Future Category", True),
        ("Condition - Dental Finding and Problems", True),
        ("Condition - Dental Finding", False),
        ("Condition - Genomics", False),
        ("Observation - Genomics", False),
        ("DocumentReference - Clinical Notes", False),
    ],
)
def test_subtype_decides_failure(subtype, is_failure, severity):
    message = describe_outcome(build_suppression(subtype, severity))
    assert (subtype in message) if is_failure else message is None


@pytest.mark.parametrize(
    "issue",
    [
        {"code": "suppressed", "diagnostics": "Ann Lee is restricted"},
        {"details": fhir_builders.build_concept("urn:x", "59204")},
    ],
)
def test_unnamed_subtype_fails_without_quoting_text(issue):
    message = describe_outcome({"resourceType": "OperationOutcome", "issue": [{"severity": "warning"} | issue]})
    assert "an unnamed sub-type" in message
    assert "Ann" not in message


def test_withheld_prefetch_is_refetched_or_refused(client):
    partial_page = build_searchset([T1D, build_suppression("Condition - Encounter Diagnosis")])
    assert fetch_timeline(client, build_prefetch(conditions=partial_page)) == fhir_builders.build_timeline(CHART)
    assert "Condition - Encounter Diagnosis" in str(fetch_error(None, build_prefetch(conditions=partial_page)))


def test_withheld_later_page_leaves_chart_incomplete(server, client):
    server.add_responses("Condition", build_searchset([T1D], "page/2"))
    server.add_responses("page/2", build_searchset([DKA, build_suppression("Condition - Encounter Diagnosis")]))
    error = fetch_error(client, build_prefetch(conditions=ABSENT)).missing["conditions"]
    assert [item.resource_type for item in error.withheld] == ["Condition"]


def check_saved_pages(indexes, total):
    pages = SavedPageTracker()
    for index in indexes:
        page = build_searchset([RESULTS[index]], f"x?session={index}" if index < 2 else None, total)
        page.setdefault("link", []).append({"relation": "self", "url": "x?patient=p1"})
        worker_pages = SavedPageTracker()
        worker_pages.add(read_document(json.dumps(page).encode()), Path(f"{index}.json"))
        pages.merge(worker_pages)
    pages.check()


@pytest.mark.parametrize("total", [3, None])
def test_saved_pages_may_repeat_self_link(total):
    check_saved_pages([2, 0, 1], total)


@pytest.mark.parametrize(("indexes", "total"), [([0, 1], None), ([0, 2], 3), ([0, 0, 2], 3)])
def test_missing_saved_page_is_refused(indexes, total):
    with pytest.raises(SourceError, match="one page of a search"):
        check_saved_pages(indexes, total)
