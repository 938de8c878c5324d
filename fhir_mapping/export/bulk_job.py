"""The lifecycle of a Bulk Data job: kick-off, status polling and deletion."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from time import sleep
from typing import Annotated
from urllib.parse import quote, urlencode

import msgspec

from fhir_mapping.client.http import FHIR_JSON, Deadline, FetchError, FhirClient, HttpResponse, parse_retry_after
from fhir_mapping.client.operation_outcomes import (
    REFUSAL_STATUSES,
    AccessRefusedError,
    describe_fetch_error,
    parse_issues,
)
from fhir_mapping.client.paging import MAX_PAGES
from fhir_mapping.client.rest import decode_response
from fhir_mapping.client.server_urls import escape_id
from fhir_mapping.errors import SourceError
from fhir_mapping.inputs import BEST_EFFORT_TYPES, EXTRA_TYPES, REQUIRED_TYPES, Query, add_referenced_types

MAX_WAIT_DAYS = 30  # Epic's jobs can take weeks
REQUEST_TIMEOUT_SECONDS = 900  # longer than the outage that BATCH_RETRY covers
MAX_RETRY_AFTER_SECONDS = 3600

_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.25, 60.0
# FHIR's issue type `transient` and its children, less `exception`, which servers also use for a job that failed.
_TRANSIENT_ISSUE_CODES = frozenset({"transient", "lock-error", "no-store", "timeout", "incomplete", "throttled"})
# Oracle Health refuses these in `_type`, and serves them by search.
_SEARCH_ONLY_TYPES = ("Coverage", "QuestionnaireResponse")
_OFTEN_FORBIDDEN_TYPES = (*EXTRA_TYPES, *BEST_EFFORT_TYPES)
_JSON_HEADERS = {"Accept": "application/json"}


class BulkDataUnsupportedError(AccessRefusedError):
    """The server does not offer this export."""


class JobLostError(SourceError):
    """The job failed or expired, and cannot be resumed."""


class PartialExportError(JobLostError, AccessRefusedError):
    """The job omitted records."""


class ManifestFile(msgspec.Struct):
    url: str
    count: int | None = None


class ManifestOutput(ManifestFile, kw_only=True):
    type: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z]{1,64}\Z")]  # it becomes part of a file's name


class _ManifestLink(msgspec.Struct):
    relation: str
    url: str


class BulkManifest(msgspec.Struct, rename="camel"):
    transaction_time: str
    requires_access_token: bool
    output: list[ManifestOutput] = []
    deleted: list[ManifestFile] = []
    error: list[ManifestFile] = []
    outcome: list[ManifestFile] = []  # the name of `error` from version 4
    link: list[_ManifestLink] = []


@dataclass(frozen=True, slots=True)
class BulkJob:
    status_url: str
    omitted_types: list[str]  # refused in `_type`
    uses_filters: bool


def start_job(
    client: FhirClient, group: str | None, queries: Sequence[Query], *, use_filters: bool, since: str | None = None
) -> BulkJob:
    url = f"Group/{escape_id(group)}/$export" if group else "Patient/$export"
    all_types = list(dict.fromkeys(query.resource_type for query in queries))
    refusals: list[FetchError] = []
    forbidden: FetchError | None = None
    forbidden_type_sets: list[set[str]] = []
    for method in ("GET", "POST"):  # version 4 takes POST alone, and versions before 2 GET alone
        for types, filters in _generate_parameters(all_types, queries if use_filters else ()):
            # After a 403, only a request for fewer of the types that often lack a scope can succeed.
            uncertain_types = set(types).intersection(_OFTEN_FORBIDDEN_TYPES)
            if any(uncertain_types >= refused_types for refused_types in forbidden_type_sets):
                continue
            try:
                response = _send_kick_off(client, method, url, types, filters, since)
            except FetchError as error:
                if error.status not in REFUSAL_STATUSES:
                    raise SourceError(f"the export could not be started: {describe_fetch_error(error)}") from None
                refusals.append(error)
                if error.status == 403:
                    forbidden = error
                    forbidden_type_sets.append(uncertain_types)
                elif error.status not in (400, 422):
                    break
            else:
                if response.status != 202 or "Content-Location" not in response.headers:
                    raise BulkDataUnsupportedError(
                        f"the server answered {response.status} to $export, and started no job"
                    )
                omitted_types = [name for name in all_types if name not in types]
                return BulkJob(client.resolve_url(response.headers["Content-Location"]), omitted_types, bool(filters))
        if forbidden:  # not BulkDataUnsupportedError: the fallback must not bypass a denial of access
            raise AccessRefusedError(f"the export is not permitted: {describe_fetch_error(forbidden)}")
    # The last 400 answers the simplest request, so its reason is not about a parameter that was optional.
    refusal = next(error for error in reversed(refusals) if error.status == refusals[0].status)
    raise BulkDataUnsupportedError(f"$export was refused: {describe_fetch_error(refusal)}")


def _generate_parameters(types: list[str], queries: Sequence[Query]) -> Iterator[tuple[list[str], list[str]]]:
    """Yield `_type` and `_typeFilter` values, best first. Oracle Health takes no Medication and one filter per type."""
    filters = []
    for query in (query for query in queries if query.resource_type == "Observation"):
        name, _, values = query.filter.partition("=")
        # One value per filter, because servers disagree on whether a comma separates values or filters.
        filters += [f"{query.resource_type}?{name}={value}" for value in values.split(",") if value]
    type_lists = (
        add_referenced_types(types),
        types,
        [name for name in types if name not in EXTRA_TYPES],
        [name for name in types if name not in _SEARCH_ONLY_TYPES],
        [name for name in types if name not in BEST_EFFORT_TYPES],
        [name for name in types if name not in _OFTEN_FORBIDDEN_TYPES],
        [name for name in types if name not in (*_SEARCH_ONLY_TYPES, *BEST_EFFORT_TYPES)],
        [name for name in types if name in REQUIRED_TYPES],
    )
    for filter_list in (filters, []) if filters else ([],):
        for type_list in dict.fromkeys(map(tuple, type_lists)):
            yield list(type_list), filter_list


def _send_kick_off(
    client: FhirClient, method: str, url: str, types: list[str], filters: list[str], since: str | None
) -> HttpResponse:
    headers, deadline = {"Prefer": "respond-async"}, Deadline.after(REQUEST_TIMEOUT_SECONDS)
    filter_parameters = [("_typeFilter", item) for item in filters] + ([("_since", since)] if since else [])
    if method == "GET":
        query = urlencode([("_type", ",".join(types)), *filter_parameters], safe=",", quote_via=quote)
        return client.request("GET", f"{url}?{query}", deadline, headers=headers)
    pairs = [*(("_type", item) for item in types), *filter_parameters]
    parameters = [{"name": name, "valueInstant" if name == "_since" else "valueString": value} for name, value in pairs]
    body = msgspec.json.encode({"resourceType": "Parameters", "parameter": parameters})
    return client.request("POST", url, deadline, headers=headers | {"Content-Type": FHIR_JSON}, body=body)


def await_manifest(
    client: FhirClient, status_url: str, max_poll_interval: float | None, on_wait: Callable[[float], None]
) -> BulkManifest:
    """Poll until the job completes. `on_wait` receives the delay, in seconds, after each in-progress status."""
    deadline, interval = Deadline.after(MAX_WAIT_DAYS * 86_400), _MIN_POLL_SECONDS
    while deadline.remaining_seconds > 0:
        try:
            response = client.request("GET", status_url, Deadline.after(REQUEST_TIMEOUT_SECONDS), headers=_JSON_HEADERS)
        except FetchError as error:
            _raise_unless_transient(error)
            delay = max(error.retry_after_seconds, interval)
        else:
            if response.status != 202:
                return _read_manifest_pages(client, response)
            delay = min(max(parse_retry_after(response), interval), max_poll_interval or deadline.remaining_seconds)
        on_wait(delay)
        sleep(max(min(delay, deadline.remaining_seconds), 0))
        interval = min(interval * 1.5, _MAX_POLL_SECONDS)
    raise SourceError(f"the server has not finished the export in {MAX_WAIT_DAYS} days")


def _raise_unless_transient(error: FetchError) -> None:
    issues = parse_issues(error.body)
    is_transient = error.is_transient and (
        error.retry_after_seconds > 0 or any(issue.code in _TRANSIENT_ISSUE_CODES for issue in issues)
    )
    if (error.status == 429 or is_transient) and error.retry_after_seconds <= MAX_RETRY_AFTER_SECONDS:
        return
    if error.status in (404, 410) or (error.status in (400, 422, 500) and issues and not is_transient):
        raise JobLostError(f"the server's export job failed or is gone: {describe_fetch_error(error)}")
    raise SourceError(f"the export's status request failed: {describe_fetch_error(error)}")


def _read_manifest_pages(client: FhirClient, response: HttpResponse) -> BulkManifest:
    manifest = page = decode_response(response.body, BulkManifest)
    visited: set[str] = set()
    while url := next((link.url for link in page.link if link.relation == "next"), None):
        if url in visited or len(visited) >= MAX_PAGES:
            raise JobLostError("the pages of the export's manifest never end")
        visited.add(url)
        page = decode_response(
            client.request("GET", url, Deadline.after(REQUEST_TIMEOUT_SECONDS), headers=_JSON_HEADERS).body,
            BulkManifest,
        )
        manifest.output += page.output
        manifest.deleted += page.deleted
        manifest.error += page.error
        manifest.outcome += page.outcome
    return manifest


def delete_job(client: FhirClient, status_url: str, timeout: float = 10) -> FetchError | None:
    """Cancel the job and release its files. Return the error if the job may still exist."""
    try:
        client.request("DELETE", status_url, Deadline.after(timeout))
    except FetchError as error:
        return None if error.status in (404, 410) else error
    return None
