import json

import pytest

from fhir_mapping.client.chart_warnings import filter_displayable_warnings
from fhir_mapping.client.paging import WithheldError, read_page
from fhir_mapping.client.search import FetchedChart
from tests.fhir_builders import build_bundle


def test_only_accepted_subtype_is_read_and_displayed():
    text = "Client not authorized for Condition - Outside Record. Search results of this type have not been included."
    issue = {"severity": "information", "code": "suppressed", "diagnostics": text}
    body = json.dumps(build_bundle([{"resourceType": "OperationOutcome", "issue": [issue]}], "searchset")).encode()
    assert filter_displayable_warnings(FetchedChart([read_page(body, ["Condition - Outside Record"])])) == [text]
    with pytest.raises(WithheldError):
        read_page(body, ["Condition - Encounter Diagnosis"])
