"""Read the Medications that MedicationRequests reference, because not every server supports `_include`."""

from collections.abc import Iterable

from fhir_mapping.client.http import Deadline, FetchError, FhirClient
from fhir_mapping.client.paging import SearchPage, fetch_page
from fhir_mapping.client.server_urls import escape_id
from fhir_mapping.parsing.references import get_target_id


def get_medication_ids(client: FhirClient, references: Iterable[str]) -> set[str]:
    """Return the ids that `references` name on this server. The mapper excludes prescriptions that name others."""
    ids = (
        get_target_id(reference, "Medication")
        for reference in references
        if client.owns_url(client.resolve_url(reference))
    )
    return {item for item in ids if item and item.strip(".")}


def fetch_medication(client: FhirClient, medication_id: str, deadline: Deadline) -> list[SearchPage]:
    """Return no pages if the Medication does not exist. The mapper then excludes its prescriptions."""
    try:
        page = fetch_page(client, f"Medication/{escape_id(medication_id)}", deadline)
    except FetchError as error:
        if error.status in (404, 410):
            return []
        raise
    if page.document.resource_type != "Medication":
        raise FetchError("the response holds another resource type")
    return [page]
