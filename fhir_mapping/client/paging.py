"""Read every page of a search, or raise FetchError if its completeness cannot be verified."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from urllib.parse import parse_qs

import msgspec

from fhir_mapping.client import server_urls
from fhir_mapping.client.http import Deadline, FetchError, FhirClient
from fhir_mapping.errors import SourceError
from fhir_mapping.parsing.documents import MAX_MESSAGE_VALUES, Document, check_value_count, read_document
from fhir_mapping.parsing.withheld import WithheldType, describe_failure, find_withheld

PAGE_SIZE = 200  # Oracle Health's maximum; HAPI's default is 20
MAX_PAGES = 5_000
MAX_IDLE_PAGES = 20  # consecutive, with no new match; a server that filters after paging sends a few
MAX_SEARCH_BYTES = 256 * 2**20

_INCLUDED_TYPES = {"MedicationRequest": "Medication"}


class WithheldError(FetchError):
    """The server answered 200 but suppressed records that can affect the result."""

    def __init__(self, message: str, withheld: list[WithheldType]) -> None:
        super().__init__(message)
        self.withheld = withheld


@dataclass(frozen=True, slots=True)
class SearchPage:
    json: bytes | msgspec.Raw
    document: Document


#: Receives the pages read so far, before each further page is fetched, and may raise to stop the search.
PageCheck = Callable[[Sequence[SearchPage]], None]


def read_page(json: bytes | msgspec.Raw, accepted_withheld: Collection[str] = ()) -> SearchPage:
    try:
        check_value_count(json)
    except SourceError:
        raise FetchError(f"a page holds more than the limit of {MAX_MESSAGE_VALUES:,} JSON values") from None
    try:
        document = read_document(json)
    except SourceError:
        raise FetchError("the response is not FHIR JSON") from None
    return build_page(document, json, accepted_withheld)


def build_page(
    document: Document, json: bytes | msgspec.Raw = b"", accepted_withheld: Collection[str] = ()
) -> SearchPage:
    """Raise FetchError if `document` reports a failure. `json` is empty for one decoded as part of a hook call."""
    failure = describe_failure(document.issues, accepted=accepted_withheld) if document.issues else None
    if failure and (withheld := find_withheld(document.issues, accepted=accepted_withheld)):
        raise WithheldError(failure, withheld)
    if document.resource_type == "OperationOutcome":
        raise FetchError("the response is an OperationOutcome", body=bytes(json))
    if failure:
        raise FetchError(failure)
    return SearchPage(json, document)


def fetch_page(client: FhirClient, url: str, deadline: Deadline) -> SearchPage:
    return read_page(client.request("GET", url, deadline).body, client.accepted_withheld)


def search_pages(
    client: FhirClient, url: str, deadline: Deadline, check_pages: PageCheck | None = None
) -> list[SearchPage]:
    """Return every page of a search such as `Condition?patient=7`."""
    first_page = fetch_page(client, f"{url}&_count={PAGE_SIZE}", deadline)
    return follow_next_links(first_page, url.partition("?")[0], client, deadline, check_pages)


def follow_next_links(
    first_page: SearchPage,
    resource_type: str,
    client: FhirClient | None,
    deadline: Deadline,
    check_pages: PageCheck | None = None,
) -> list[SearchPage]:
    """Return `first` and all later pages. Pages may overlap; the mapper deduplicates their resources."""
    match_ids = _get_match_ids(first_page, resource_type)
    # Only the first total is used: with paging by offset, a deletion lowers later totals just as it hides a record.
    total = first_page.document.total
    pages, visited_links, idle_page_count, byte_count = [first_page], set(), 0, len(first_page.json)
    while link := pages[-1].document.next_url:
        if link in visited_links or idle_page_count >= MAX_IDLE_PAGES:
            if total is None:
                raise FetchError("the pages run in a loop, and no total shows that all were read")
            break
        if check_pages:
            check_pages(pages)
        if client is None:
            raise FetchError("there are more pages")
        if len(pages) >= MAX_PAGES or byte_count > MAX_SEARCH_BYTES:
            raise FetchError(f"the search passes the limit of {MAX_PAGES:,} pages or {MAX_SEARCH_BYTES // 2**20} MB")
        visited_links.add(link)
        page = fetch_page(client, _rebase_link(client, link, resource_type), deadline)
        new_ids = _get_match_ids(page, resource_type) - match_ids
        match_ids |= new_ids
        idle_page_count = 0 if new_ids else idle_page_count + 1
        byte_count += len(page.json)
        total = page.document.total if total is None else total
        pages.append(page)
    if total is not None and len(match_ids) < total:
        raise FetchError("the search holds fewer records than its total")
    return pages


def _get_match_ids(page: SearchPage, resource_type: str) -> set[object]:
    if page.document.resource_type != "Bundle":
        raise FetchError("the response is not a search Bundle")
    resources = page.document.resources
    match_ids: set[object] = {item.id for item in resources if item.resource_type == resource_type}
    if not match_ids and any(
        item.resource_type not in ("Patient", _INCLUDED_TYPES.get(resource_type)) for item in resources
    ):
        raise FetchError("the response holds another resource type")
    return match_ids


def _rebase_link(client: FhirClient, link: str, resource_type: str) -> str:
    """Return `link` under the configured base URL. A server behind a proxy may use its internal host name."""
    url = client.resolve_url(link)
    if client.owns_url(url):
        return url
    parts = server_urls.split_url(url)
    if parts.query and (parts.path or "").rstrip("/").endswith(f"/{resource_type}"):
        return f"{resource_type}?{parts.query}"
    if "_getpages" in parse_qs(parts.query):  # HAPI's links sit on the base, with no type
        return f"?{parts.query}"
    raise FetchError("the link to the next page leads away from the server")
