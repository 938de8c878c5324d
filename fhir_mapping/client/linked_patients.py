"""Find the Patients on a server that `Patient.link` joins to a given one."""

from collections.abc import Iterable

from fhir_mapping.client.http import OUTAGE_STATUSES, Deadline, FetchError, FhirClient
from fhir_mapping.client.paging import PAGE_SIZE, SearchPage, fetch_page, follow_next_links, search_pages
from fhir_mapping.client.server_urls import escape_id
from fhir_mapping.mapping.patients import PatientLink, decode_list, read_links
from fhir_mapping.parsing.documents import DECODE_ERRORS
from fhir_mapping.parsing.references import list_tokens
from fhir_mapping.parsing.resources import Identifier, Patient


def list_patients(pages: Iterable[SearchPage]) -> list[Patient]:
    return [resource for page in pages for resource in page.document.resources if isinstance(resource, Patient)]


def list_links(patient: Patient) -> list[PatientLink]:
    try:
        return read_links(patient)
    except DECODE_ERRORS:
        raise FetchError("Patient.link is not valid") from None


def has_link_to(patient: Patient, patient_id: str) -> bool:
    return any(link.other.id == patient_id for link in list_links(patient))


def resolve_links(pages: Iterable[SearchPage], client: FhirClient | None, deadline: Deadline) -> set[str]:
    """Return the ids that the Patients in `pages` link to. Raise FetchError if a merged record cannot be reached."""
    patient_ids: set[str] = set()
    for link in (link for patient in list_patients(pages) for link in list_links(patient)):
        if client is None:
            raise FetchError("the Patient links to another Patient, and there is no server to ask")
        matches = _resolve_link(link, client, deadline)
        # `seealso` also points to registries and other organizations, whose records are never part of a chart.
        if len(matches) != 1 and (matches or link.type != "seealso"):
            raise FetchError("Patient.link does not identify exactly one Patient on this server")
        patient_ids |= matches
    return patient_ids


def _resolve_link(link: PatientLink, client: FhirClient, deadline: Deadline) -> set[str]:
    if link.other.server and not client.owns_url(link.reference):
        return set()
    if link.other.id:
        return {link.other.id} if link.other.id.strip(".") else set()
    pages = search_pages(client, f"Patient?{link.reference.partition('?')[2]}", deadline)
    # Matched again here, because a server may ignore the parameter.
    return {
        str(patient.id)
        for patient in list_patients(pages)
        if link.other.token in list_tokens(decode_list(patient.identifier, Identifier))
    }


def search_linking_patients(client: FhirClient, patient_id: str, deadline: Deadline) -> list[SearchPage]:
    """Search for Patients that link to `patient_id`: a merge may be recorded on the retired Patient only.

    The `link` parameter is optional. A server that refuses or ignores it gives no pages, or pages with other Patients.
    """
    try:
        first = fetch_page(client, f"Patient?link=Patient/{escape_id(patient_id)}&_count={PAGE_SIZE}", deadline)
    except FetchError as error:
        if error.status in OUTAGE_STATUSES or error.kind not in ("status", "invalid"):
            raise
        return []
    patients = list_patients([first])
    if first.document.next_url and all(has_link_to(patient, patient_id) for patient in patients):
        return follow_next_links(first, "Patient", client, deadline)
    return [first]


def get_linking_ids(pages: Iterable[SearchPage], patient_id: str, client: FhirClient) -> set[str]:
    """Return the ids of the Patients in `pages` that link to `patient_id` on this server."""
    return {
        str(patient.id)
        for patient in list_patients(pages)
        for link in list_links(patient)
        if link.other.id == patient_id and (not link.other.server or client.owns_url(link.reference))
    }
