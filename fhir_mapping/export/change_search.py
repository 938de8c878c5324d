"""Find by search the patients whose charts have changed: `_lastUpdated` shows updates, and counts show deletions."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from urllib.parse import quote

from fhir_mapping.client.http import Deadline, FetchError, FhirClient
from fhir_mapping.client.linked_patients import list_links, list_patients
from fhir_mapping.client.operation_outcomes import REFUSAL_STATUSES
from fhir_mapping.client.paging import SearchPage, fetch_page, search_pages
from fhir_mapping.client.server_urls import escape_id
from fhir_mapping.client.threads import map_in_threads
from fhir_mapping.errors import SourceError
from fhir_mapping.export.record_index import RecordIndex, list_owner_ids
from fhir_mapping.inputs import Query

_BATCH_SIZE = 40  # ids of 64 characters then fit in a URL of 4 kB
_TIMEOUT_SECONDS = 900
_FUTURE_BOUND = "ge2999-01-01T00:00:00Z"


class IncrementalUnsupportedError(SourceError):
    """The changes since the last export cannot be determined, so a full export is needed."""


def read_server_time(client: FhirClient, patient_id: str) -> str:
    """Return the current instant by the server's clock, which also sets `meta.lastUpdated`; else by the local one."""
    now = datetime.now(UTC)
    with suppress(FetchError, KeyError, ValueError):
        url = f"Patient?_id={escape_id(patient_id)}&_summary=count&_count=1"
        now = parsedate_to_datetime(client.request("GET", url, Deadline.after(_TIMEOUT_SECONDS)).headers["Date"])
    return f"{now:%Y-%m-%dT%H:%M:%S}Z"


class ChangeSearch:
    """Servers differ in what they support and may ignore a parameter, so each is tested on `patient_ids` first."""

    def __init__(
        self,
        client: FhirClient,
        queries: Sequence[Query],
        index: RecordIndex,
        patient_ids: Collection[str],
        workers: int,
    ) -> None:
        self._client, self._queries, self._index, self._workers = client, queries, index, workers
        self._probe_queries = [query for query in queries if query.resource_type in ("Patient", "Condition")]
        self._probe_ids = [
            patient_id
            for patient_id in sorted(patient_ids)
            if all(index.count_matches(query, [patient_id]) for query in self._probe_queries)
        ][:2]
        patient_counts, condition_counts = (
            [self._count_matches(query, [patient_id]) or 0 for patient_id in self._probe_ids]
            for query in self._probe_queries
        )
        self.supports_counts = set(patient_counts) == {1} and all(condition_counts)
        self.supports_id_lists = (
            self.supports_counts
            and len(self._probe_ids) == 2
            and [self._count_matches(query, self._probe_ids) for query in self._probe_queries]
            == [2, sum(condition_counts)]
        )

    def find_updated(self, patient_ids: Collection[str], since: str) -> set[str]:
        """Return those of `patient_ids` with a record, or a Patient that links to them, written at or after `since`."""
        probes = (self._search_updated(query, self._probe_ids[:1], _FUTURE_BOUND) for query in self._probe_queries)
        if not self._probe_ids or any(probes):
            raise IncrementalUnsupportedError("the server does not filter by _lastUpdated")

        bound = f"ge{since}"
        # An earlier bound also finds a write that was stamped before `since` and became visible after it.
        if (last_updated := self._index.last_updated) and last_updated < datetime.fromisoformat(since):
            bound = f"gt{last_updated.isoformat()}"

        def search_batch(batch: Sequence[str]) -> set[str]:
            updated_ids = self._search_new_links(batch, bound)
            return updated_ids.union(*(self._search_updated(query, batch, bound) for query in self._queries))

        return self._map_batches(search_batch, patient_ids) & set(patient_ids)

    def find_miscounted(self, patient_ids: Collection[str]) -> set[str]:
        """Return those of `patient_ids` for whom the server counts more or fewer records than the index."""
        if not self.supports_counts:
            return set()
        return self._map_batches(
            lambda batch: {patient_id for query in self._queries for patient_id in self._bisect_batch(query, batch)},
            patient_ids,
        )

    def _map_batches(self, search: Callable[[Sequence[str]], set[str]], patient_ids: Collection[str]) -> set[str]:
        ordered, size = sorted(patient_ids), _BATCH_SIZE if self.supports_id_lists else 1
        batches = [ordered[start : start + size] for start in range(0, len(ordered), size)]
        return {patient_id for found_ids in map_in_threads(search, batches, self._workers) for patient_id in found_ids}

    def _bisect_batch(self, query: Query, batch: Sequence[str]) -> list[str]:
        if self._count_matches(query, batch) in (None, self._index.count_matches(query, batch)):
            return []
        if (middle := len(batch) // 2) == 0:
            return list(batch)
        return self._bisect_batch(query, batch[:middle]) + self._bisect_batch(query, batch[middle:])

    def _count_matches(self, query: Query, patient_ids: Sequence[str]) -> int | None:
        """Return None if the server refuses the search or gives no total."""
        # `_count` limits the response of a server that ignores `_summary`.
        url = f"{_build_search_url(query, patient_ids)}&_summary=count&_count=1"
        try:
            return fetch_page(self._client, url, Deadline.after(_TIMEOUT_SECONDS)).document.total
        except FetchError as error:
            _raise_unless_refused(error)
            return None

    def _search_updated(self, query: Query, patient_ids: Sequence[str], bound: str) -> set[str]:
        try:
            pages = self._search_since(_build_search_url(query, patient_ids), bound)
        except FetchError as error:
            _raise_unless_refused(error)
            raise IncrementalUnsupportedError(f"the server refuses _lastUpdated for {query.resource_type}") from None
        resources = (item for page in pages for item in page.document.resources)
        matches = (item for item in resources if item.resource_type == query.resource_type)
        # A record that names its patient by identifier may belong to any patient of the search.
        return {patient_id for item in matches for patient_id in list_owner_ids(item) or patient_ids}

    def _search_new_links(self, patient_ids: Sequence[str], bound: str) -> set[str]:
        """A merge may be recorded only on a retired Patient outside the cohort. The `link` parameter is optional."""
        references = ",".join(f"Patient/{escape_id(patient_id)}" for patient_id in patient_ids)
        try:
            patients = list_patients(self._search_since(f"Patient?link={references}", bound))
        except FetchError as error:
            _raise_unless_refused(error)
            return set()
        return {link.other.id for patient in patients for link in list_links(patient) if link.other.id}

    def _search_since(self, url: str, bound: str) -> list[SearchPage]:
        """`bound` is an instant with its search prefix."""
        return search_pages(self._client, f"{url}&_lastUpdated={quote(bound)}", Deadline.after(_TIMEOUT_SECONDS))


def _build_search_url(query: Query, patient_ids: Sequence[str]) -> str:
    id_list = ",".join(map(escape_id, patient_ids))
    return f"Patient?_id={id_list}" if query.resource_type == "Patient" else query.build_url(id_list)


def _raise_unless_refused(error: FetchError) -> None:
    if error.status not in REFUSAL_STATUSES and (error.kind != "invalid" or error.is_transient):
        raise SourceError(f"the search for changes failed: {error}") from None
