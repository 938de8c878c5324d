"""Unpack a Bundle's entries into resources that reference each other by type and id."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, Generic, Literal, TypeVar

import msgspec
from msgspec import Raw
from xxhash import xxh3_64_hexdigest

from fhir_mapping.caching import cache_by_size
from fhir_mapping.errors import SourceError
from fhir_mapping.parsing.references import normalize_server
from fhir_mapping.parsing.resources import NULL, Element, Issue, Meta, OperationOutcome, Resource, UnparsedResource

R = TypeVar("R")

MAX_EMPTY_ENTRIES = 100_000


@cache_by_size
def _parse_server(type_url: str) -> str:
    """Return the server of a resource URL without its last segment; "" if the URL is not a RESTful one."""
    if type_url.endswith("/_history"):
        type_url = type_url.rsplit("/", 2)[0]
    base_url, _, resource_type = type_url.rpartition("/")
    return normalize_server(base_url) if resource_type[:1].isupper() else ""


class _BundleLink(Element):
    relation: str | None = None
    url: str | None = None


class _EntryRequest(Element):
    method: str | None = None
    url: str | None = None


class _EntryResponse(Element):
    status: str | None = None
    etag: str | None = None
    last_modified: str | None = None


class BundleEntry(Element, Generic[R]):
    resource: R | None = None
    full_url: str | None = None
    request: Raw = NULL
    response: Raw = NULL


class Bundle(Element, Generic[R], tag_field="resourceType", tag="Bundle"):
    entry: list[BundleEntry[R]] | None = None
    link: list[_BundleLink] | None = None
    total: int | None = None


class RawEntry(Element):
    resource: Raw = NULL
    full_url: str | None = None
    request: Raw = NULL
    response: Raw = NULL


class RawBundle(Element):
    resource_type: Literal["Bundle"]
    entry: list[RawEntry] | None = None
    link: list[_BundleLink] | None = None
    total: int | None = None


def check_empty_entries(entries: Sequence[BundleEntry[Any] | RawEntry]) -> None:
    """Raise SourceError if more than MAX_EMPTY_ENTRIES entries have no resource."""
    if len(entries) > MAX_EMPTY_ENTRIES:
        empty_entries = (entry for entry in entries if entry.resource is None or entry.resource == NULL)
        if next(islice(empty_entries, MAX_EMPTY_ENTRIES, None), None):
            raise SourceError(f"the Bundle holds more than the limit of {MAX_EMPTY_ENTRIES:,} entries with no resource")


def unpack_bundle(bundle: Bundle[Resource]) -> list[Resource]:
    check_empty_entries(bundle.entry or ())
    resources = []
    aliases = {}
    empty_entries = []
    for entry in bundle.entry or ():
        resource, url = entry.resource, entry.full_url
        if resource is None:
            empty_entries.append(entry)
            continue
        resources.append(resource if resource.id else assign_id(resource, url))
        if url and url[0] == "u":
            aliases[url] = f"{resource.resource_type}/{resource.id}"
        elif url:
            resource.server = _parse_server(url.rpartition("/")[0])
    if aliases:
        _resolve_aliases(resources, aliases)
    if empty_entries:
        servers = {resource.server for resource in resources}
        bundle_server = servers.pop() if len(servers) == 1 else ""
        resources += [resource for entry in empty_entries for resource in _read_empty_entry(entry, bundle_server)]
    return resources


def _read_empty_entry(entry: BundleEntry[Resource], bundle_server: str) -> list[Resource]:
    """Return the deletion or the failed batch request that an entry with no resource records, if any."""
    request = msgspec.json.decode(entry.request, type=_EntryRequest | None) or _EntryRequest()
    response = msgspec.json.decode(entry.response, type=_EntryResponse | None) or _EntryResponse()
    if (response.status or "").startswith(("4", "5")):
        return [OperationOutcome(issue=[Issue("error", "exception", diagnostics="a request in the Bundle failed")])]
    path, _, name = (request.url or "").partition("/_history/")[0].rpartition("/")
    resource_type = path.rpartition("/")[2]
    if request.method != "DELETE" or not resource_type:
        return []
    # With no version of its own, a deletion comes after every version.
    version = (response.etag or "").removeprefix("W/").strip('"') or None
    meta = Meta(version, response.last_modified or "9999-01-01")
    server = _parse_server((entry.full_url or request.url or "").rpartition("/")[0]) or bundle_server
    return [UnparsedResource(id=name, meta=meta, server=server, status="entered-in-error", named_type=resource_type)]


def _resolve_aliases(resources: Sequence[Resource], aliases: dict[str, str]) -> None:
    """Replace each `urn:` reference with the type and id of the entry that has it as its fullUrl."""
    for resource in resources:
        for reference in resource.get_references():
            if reference and reference.reference in aliases:
                reference.reference = aliases[reference.reference]


def assign_id(resource: Resource, url: str | None) -> Resource:
    """Give a resource with no id, as in a transaction, one from its fullUrl or else from a hash of its content."""
    if not resource.id:
        tail = url and url.rpartition("/")[2].rpartition(":")[2]
        resource.id = tail or f"unnamed-{xxh3_64_hexdigest(msgspec.json.encode(resource))}"
    return resource
