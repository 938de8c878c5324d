"""Assemble one patient's complete chart from prefetched data and server searches."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import msgspec

from fhir_mapping.client import linked_patients
from fhir_mapping.client.dense_search import MAX_INTERACTIVE_SECONDS, DenseSearch, DenseSearchError, check_density
from fhir_mapping.client.http import Deadline, FetchError, FhirClient
from fhir_mapping.client.medications import fetch_medication, get_medication_ids
from fhir_mapping.client.paging import (
    PageCheck,
    SearchPage,
    build_page,
    fetch_page,
    follow_next_links,
    read_page,
    search_pages,
)
from fhir_mapping.client.server_urls import escape_id
from fhir_mapping.client.threads import FetchResults, run_fetches, start_fetches
from fhir_mapping.errors import SourceError
from fhir_mapping.inputs import BEST_EFFORT_TYPES, Query
from fhir_mapping.mapping.mapper import Mapper
from fhir_mapping.parsing.documents import Document
from fhir_mapping.parsing.resources import Issue, Resource

__all__ = ["Deadline", "FetchError", "FetchedChart", "FhirClient", "IncompleteChartError", "fetch_complete_chart"]

MAX_MEDICATIONS = 2_000
MAX_LINKED_PATIENTS = 20
_LINK_KEY = "Patient.link"
#: Further requests depend on these types, so they are requested and awaited before the others.
_LEADING_TYPES = ("Patient", "Condition", "MedicationRequest")

Prefetch = Mapping[str, Document | bytes | msgspec.Raw | None]
#: Stands for a linked Patient that the server answers with 404, as opposed to 410.
_NOT_FOUND = read_page(b'{"resourceType":"Bundle"}')
_Job = Callable[[], list[SearchPage]]
_PagesByKey = dict[str, list[SearchPage]]
_Wait = Callable[[], FetchResults[list[SearchPage]]]


class IncompleteChartError(SourceError):
    """`missing` holds the error of each failed query, by prefetch key. The message can be logged."""

    def __init__(self, missing: Mapping[str, FetchError]) -> None:
        by_reason: dict[str, list[str]] = {}
        for key, error in missing.items():
            by_reason.setdefault(str(error), []).append(key)
        parts = "; ".join(f"{', '.join(keys)} ({reason})" for reason, keys in by_reason.items())
        super().__init__(f"the chart is incomplete; missing: {parts}")
        self.missing = dict(missing)
        self.statuses = {error.status for error in missing.values() if error.status}


@dataclass(frozen=True, slots=True)
class FetchedChart:
    pages: list[SearchPage]
    patient_ids: tuple[str, ...] = ()  # the requested id, then the linked ones
    searched_types: frozenset[str] = frozenset()  # the best-effort types whose search was complete

    @property
    def resources(self) -> list[Resource]:
        resources: list[Resource] = []
        for page in self.pages:
            resources += page.document.resources
        return resources

    @property
    def warnings(self) -> list[Issue]:
        """The OperationOutcome issues returned with the results. Their text may hold patient data."""
        return [issue for page in self.pages for issue in page.document.issues]


def fetch_complete_chart(
    patient_id: str,
    queries: Sequence[Query],
    mapper: Mapper,
    *,
    deadline: Deadline,
    client: FhirClient | None = None,
    prefetch: Prefetch | None = None,
    best_effort_seconds: float | None = None,
    before_wait: Callable[[FetchedChart], None] = lambda partial_chart: None,
) -> FetchedChart:
    """Return the records of `patient_id` and of all linked Patients, or raise IncompleteChartError.

    A best-effort search is abandoned after `best_effort_seconds`, or else at `deadline`. If the Patient and Conditions
    are read and a further round trip is needed, `before_wait` receives them, so that the caller can overlap requests.
    """
    client = client.with_accepted_withheld(mapper.site.accepted_withheld) if client else None
    reader = _ChartReader(queries, mapper, client, deadline, best_effort_seconds, before_wait)
    patient_ids, pages, optional_waits = [patient_id], [], []
    for current_id in patient_ids:  # grows as links are found
        is_linked = current_id != patient_id
        try:
            own_pages, linked_ids, wait_for_optional_pages = reader.read_patient(
                current_id, {} if is_linked else prefetch or {}, is_linked
            )
        except IncompleteChartError as error:
            if not is_linked:
                raise
            raise IncompleteChartError({f"linked {key}": cause for key, cause in error.missing.items()}) from None
        pages += own_pages
        optional_waits.append(wait_for_optional_pages)
        patient_ids += sorted(linked_ids.difference(patient_ids))
        if len(patient_ids) > MAX_LINKED_PATIENTS + 1:
            raise IncompleteChartError({_LINK_KEY: FetchError(f"more than {MAX_LINKED_PATIENTS} Patients are linked")})
    # Awaited last, so that a stalled best-effort search takes no time from a required one.
    optional_results = [wait_for_optional_pages() for wait_for_optional_pages in optional_waits]
    # The records under only some of the linked ids would give a low count.
    complete_queries = [query for query in queries if all(query.key in results for results in optional_results)]
    pages += [page for query in complete_queries for results in optional_results for page in results[query.key]]
    searched_types = frozenset(query.resource_type for query in complete_queries).intersection(BEST_EFFORT_TYPES)
    return FetchedChart(pages, tuple(patient_ids), searched_types)


@dataclass(frozen=True, slots=True)
class _ChartReader:
    queries: Sequence[Query]
    mapper: Mapper
    client: FhirClient | None
    deadline: Deadline
    best_effort_seconds: float | None
    before_wait: Callable[[FetchedChart], None]

    def read_patient(
        self, patient_id: str, prefetch: Prefetch, is_linked: bool
    ) -> tuple[list[SearchPage], set[str], Callable[[], _PagesByKey]]:
        """Return one Patient id's required pages, its linked ids, and a function that waits for the other pages."""
        required_queries = [query for query in self.queries if not query.is_best_effort]
        results, jobs, errors = self._read_prefetch(required_queries, patient_id, prefetch, is_linked)
        if errors:
            raise IncompleteChartError(errors)
        if self.client and jobs:
            jobs[_LINK_KEY] = partial(linked_patients.search_linking_patients, self.client, patient_id, self.deadline)
        wait_for_leading, wait_for_others = self._start_required_queries(jobs)
        wait_for_optional_pages, has_optional_jobs = self._start_optional_queries(patient_id, prefetch, is_linked)
        leading = wait_for_leading()
        results, errors, medication_pages = results | leading.results, leading.errors, []
        # No template can bring a Medication. With no server, the mapper excludes its prescription, as for files.
        if self.client and not errors:
            references = self.mapper.find_missing_medications(
                self._select_pages(results, "MedicationRequest").resources
            )
            if not is_linked and (references or (has_optional_jobs and not jobs)):
                self.before_wait(self._select_pages(results, "Patient", "Condition"))
            try:
                medication_pages = _fetch_medications(references, self.client, self.deadline) if references else []
            except FetchError as error:
                errors["Medication"] = error  # The key omits the id, which is patient data.
        try:
            results |= self._finish_required_queries(patient_id, errors, wait_for_others())
        except IncompleteChartError:
            wait_for_optional_pages()  # so that a caller who retries does not pile up requests
            raise
        patient_pages = results.get("patient", [])
        if is_linked and patient_pages and not any(_has_resources(results[query.key]) for query in required_queries):
            # A server may hide a Patient that the token does not cover behind 404 and empty searches.
            cause = FetchError("the server answered 404 and gave no records", status=404)
            if not any(map(_has_resources, wait_for_optional_pages().values())):
                raise IncompleteChartError({"patient": cause})
        try:
            linked_ids = linked_patients.resolve_links(patient_pages, self.client, self.deadline)
            if self.client:
                linked_ids |= {str(item.id) for item in linked_patients.list_patients(patient_pages)}
                linked_ids |= linked_patients.get_linking_ids(results.get(_LINK_KEY, ()), patient_id, self.client)
        except FetchError as error:
            raise IncompleteChartError({_LINK_KEY: error}) from None
        pages = [page for query in required_queries for page in results[query.key]]
        return [*pages, *medication_pages], linked_ids, wait_for_optional_pages

    def _select_pages(self, results: _PagesByKey, *types: str) -> FetchedChart:
        return FetchedChart(
            [page for query in self.queries if query.resource_type in types for page in results[query.key]]
        )

    def _read_prefetch(
        self, queries: Sequence[Query], patient_id: str, prefetch: Prefetch, is_linked: bool
    ) -> tuple[_PagesByKey, dict[str, _Job], dict[str, FetchError]]:
        """Return the complete prefetched pages, and for each other query a job, or an error if there is no server."""
        results: _PagesByKey = {}
        jobs: dict[str, _Job] = {}
        errors: dict[str, FetchError] = {}
        for query in queries:
            first_page = None
            try:
                first_page = read_prefetched_page(query, prefetch, self.mapper.site.accepted_withheld)
                results[query.key] = self._complete_search(query, patient_id, first_page, None) if first_page else []
            except FetchError as error:
                if self.client:
                    jobs[query.key] = partial(self._fetch_query, self.client, query, patient_id, first_page, is_linked)
                else:
                    errors[query.key] = FetchError(f"{error}, and there is no server to ask")
        return results, jobs, errors

    def _start_optional_queries(
        self, patient_id: str, prefetch: Prefetch, is_linked: bool
    ) -> tuple[Callable[[], _PagesByKey], bool]:
        """Return a function that waits for the best-effort pages, omitting failed keys, and whether any is fetched."""
        seconds = min(self.deadline.remaining_seconds, self.best_effort_seconds or math.inf)
        reader = replace(self, deadline=Deadline.after(seconds))
        queries = [query for query in self.queries if query.is_best_effort]
        results, jobs, _ = reader._read_prefetch(queries, patient_id, prefetch, is_linked)
        if not (self.client and jobs):
            return lambda: results, False
        wait_for_results = start_fetches(jobs, self.client, reader.deadline)
        return lambda: results | wait_for_results().results, True

    def _start_required_queries(self, jobs: Mapping[str, _Job]) -> tuple[_Wait, _Wait]:
        """Return the functions that wait for the `jobs` of _LEADING_TYPES, and for the others."""

        def start_jobs(keys: Collection[str]) -> _Wait:
            if not (self.client and keys):
                return lambda: FetchResults({}, {})
            return start_fetches({key: jobs[key] for key in keys}, self.client, self.deadline)

        leading_keys = [item.key for item in self.queries if item.resource_type in _LEADING_TYPES and item.key in jobs]
        return start_jobs(leading_keys), start_jobs([key for key in jobs if key not in leading_keys])

    def _finish_required_queries(
        self, patient_id: str, earlier_errors: dict[str, FetchError], fetches: FetchResults[list[SearchPage]]
    ) -> _PagesByKey:
        """Raise IncompleteChartError if any query failed, and read the searches that stopped at dense readings."""
        errors = {key: error for key, error in fetches.errors.items() if not isinstance(error, DenseSearchError)}
        if errors := errors | earlier_errors:
            if len(errors) > 1:
                errors.pop(_LINK_KEY, None)  # It is no prefetch key, and adds nothing to the message.
            query_errors = {query.key: errors[query.key] for query in self.queries if query.key in errors}
            raise IncompleteChartError(query_errors | errors)
        for query in self.queries:
            if self.client and isinstance(start := fetches.errors.get(query.key), DenseSearchError):
                url = query.build_url(escape_id(patient_id))
                search = DenseSearch(self.client, query, url, self.mapper, self.deadline)
                try:
                    fetches.results[query.key] = search.read_pages(start)
                except FetchError as error:
                    raise IncompleteChartError({query.key: error}) from None
        return fetches.results

    def _fetch_query(
        self, client: FhirClient, query: Query, patient_id: str, first_page: SearchPage | None, is_linked: bool
    ) -> list[SearchPage]:
        try:
            if first_page and (link := first_page.document.next_url) and client.owns_url(client.resolve_url(link)):
                return self._complete_search(query, patient_id, first_page, client)
        except DenseSearchError:
            raise
        except FetchError:
            pass  # A prefetch's links may belong to the EHR's own session or network; a new search has new ones.
        url = query.build_url(escape_id(patient_id))
        if query.resource_type != "Patient":
            return search_pages(client, url, self.deadline, self._get_page_check(query))
        try:
            page = fetch_page(client, url, self.deadline)
        except FetchError as error:
            # A retired Patient may be deleted while records still refer to it.
            if is_linked and error.status in (404, 410):
                return [_NOT_FOUND] if error.status == 404 else []
            raise
        return self._complete_search(query, patient_id, page, client)

    def _complete_search(
        self, query: Query, patient_id: str, first_page: SearchPage, client: FhirClient | None
    ) -> list[SearchPage]:
        if query.resource_type != "Patient":
            return follow_next_links(
                first_page, query.resource_type, client, self.deadline, self._get_page_check(query)
            )
        has_id = any(
            item.resource_type == "Patient" and str(item.id) == patient_id for item in first_page.document.resources
        )
        # A server may answer the read of a retired id with the surviving Patient.
        patients = linked_patients.list_patients([first_page])
        if not has_id and not any(linked_patients.has_link_to(patient, patient_id) for patient in patients):
            raise FetchError("the response is not the Patient that was asked for")
        return [first_page]

    def _get_page_check(self, query: Query) -> PageCheck | None:
        is_interactive = (
            query.resource_type == "Observation" and self.deadline.remaining_seconds <= MAX_INTERACTIVE_SECONDS
        )
        return partial(check_density, self.mapper) if is_interactive else None


def _has_resources(pages: Sequence[SearchPage]) -> bool:
    return any(page.document.resources for page in pages)


def _fetch_medications(references: Sequence[str], client: FhirClient, deadline: Deadline) -> list[SearchPage]:
    ids = get_medication_ids(client, references)
    if len(ids) > MAX_MEDICATIONS:
        raise FetchError(f"more than the limit of {MAX_MEDICATIONS:,} are named")
    jobs = {medication_id: partial(fetch_medication, client, medication_id, deadline) for medication_id in sorted(ids)}
    return [page for pages in run_fetches(jobs, client, deadline).require_all().values() for page in pages]


def read_prefetched_page(query: Query, prefetch: Prefetch, accepted_withheld: Sequence[str] = ()) -> SearchPage | None:
    """Return the prefetched page, or None if the CDS client sent null to state that there are no matches."""
    if query.key not in prefetch:
        raise FetchError("not prefetched")
    json = prefetch[query.key]
    if isinstance(json, Document):
        return build_page(json, accepted_withheld=accepted_withheld)
    if json is not None and (len(json) != 4 or bytes(json) != b"null"):
        return read_page(json, accepted_withheld)
    if query.resource_type == "Patient":
        raise FetchError("prefetched as null")
    return None
