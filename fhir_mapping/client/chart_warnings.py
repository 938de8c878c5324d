"""Warnings that a FHIR server returns with search results, such as that the user may not see some records."""

from fhir_mapping.client.search import FetchedChart
from fhir_mapping.parsing.withheld import find_withheld

_NO_RESULTS = "4101"  # Epic's warning on every empty search


def filter_displayable_warnings(chart: FetchedChart) -> list[str]:
    # A fetched chart holds a relevant withheld sub-type only if the site accepts it. It is shown at any severity.
    warnings = (
        issue
        for issue in chart.warnings
        if (issue.severity == "warning" and issue.code != "not-found") or find_withheld([issue])
    )
    return sorted(
        {issue.text for issue in warnings if not (issue.details and _NO_RESULTS in issue.details.get_codes())} - {""}
    )
