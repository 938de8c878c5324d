"""Filter the worklist to the patients whom the EHR lets the user read."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

from cds_service.workflows.rank.rows import OutreachRow
from fhir_mapping.client.http import Deadline, FetchError, FhirClient
from fhir_mapping.client.paging import fetch_page
from fhir_mapping.client.server_urls import escape_id
from fhir_mapping.clinical.facts import Demographics
from fhir_mapping.errors import SourceError
from fhir_mapping.mapping.mapper import Mapper
from fhir_mapping.mapping.patients import read_links, read_patient
from fhir_mapping.parsing.resources import Patient

#: After this timeout the page shows the rows found so far, with a notice.
SEARCH_TIMEOUT_SECONDS = 15
_MAX_CONCURRENT_READS = 16
# Some servers report a forbidden patient as missing.
_ACCESS_DENIED_STATUSES = (403, 404, 410)


@dataclass(frozen=True)
class CurrentPatient:
    """The current state of a Patient in the EHR."""

    demographics: Demographics
    is_retired: bool  # merged into another Patient


def fetch_demographics(
    client: FhirClient, mapper: Mapper, timeout_seconds: float, patient: str
) -> CurrentPatient | None:
    """Return None if access is denied. Other failures are raised, so that no patient is dropped silently.

    This uses a read instead of an `_id` search: Epic accepts one id per search, and the patient page needs the read.
    """
    try:
        page = fetch_page(client, f"Patient/{escape_id(patient)}", Deadline.after(timeout_seconds))
    except FetchError as error:
        if error.status in _ACCESS_DENIED_STATUSES:
            return None
        raise
    for resource in page.document.resources:
        if isinstance(resource, Patient):
            [demographics] = read_patient(mapper.terms, resource, f"Patient/{patient}")
            # Some servers answer a read of a retired id with the surviving Patient.
            is_retired = demographics.id != patient or any(link.type == "replaced-by" for link in read_links(resource))
            return CurrentPatient(demographics, is_retired)
    raise SourceError("the response to a Patient read holds no readable Patient")


class PatientAccess:
    """The Patients that one request has read. Access is checked again on every request."""

    def __init__(self, fetch_patient: Callable[[str], CurrentPatient | None]) -> None:
        self._fetch_patient = fetch_patient
        self._deadline = Deadline.after(SEARCH_TIMEOUT_SECONDS)
        self._denied_ids: set[str] = set()
        self.patients: dict[str, CurrentPatient] = {}  # the readable ones, by id
        self.timed_out = False

    def iter_readable(self, rows: Iterable[OutreachRow]) -> Iterator[OutreachRow]:
        """Yield the readable rows in order, reading in concurrent batches. Stop early after the timeout."""
        pending_rows = iter(rows)
        while batch := list(islice(pending_rows, _MAX_CONCURRENT_READS)):
            unread_ids = [
                row.patient for row in batch if row.patient not in self.patients and row.patient not in self._denied_ids
            ]
            if unread_ids and self._deadline.remaining_seconds <= 0:
                self.timed_out = True
                return
            with ThreadPoolExecutor(_MAX_CONCURRENT_READS) as executor:
                for patient_id, patient in zip(unread_ids, executor.map(self._fetch_patient, unread_ids), strict=True):
                    if patient:
                        self.patients[patient_id] = patient
                    else:
                        self._denied_ids.add(patient_id)
            yield from (row for row in batch if row.patient in self.patients)


def get_withdrawal_reason(row: OutreachRow, patient: CurrentPatient) -> str | None:
    """Return how the EHR now contradicts the saved `row`, if it does."""
    demographics = patient.demographics
    if demographics.death_date:
        return "the EHR records that this child has died"
    if patient.is_retired:
        return "this record has since been merged into another; open the child's page for the current risk"
    # An export saved under the wrong EHR would attach one patient's risk to another's id.
    if row.birth_date and demographics.birth_date and row.birth_date != demographics.birth_date:
        return "the list gave this id another birth date, so it may describe another child"
    return None
