"""FHIR read, search and create interactions on plain JSON."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar
from urllib.parse import urlencode

import msgspec

from fhir_mapping.client.http import FHIR_JSON, Deadline, FetchError, FhirClient
from fhir_mapping.client.paging import SearchPage, fetch_page, search_pages
from fhir_mapping.client.server_urls import escape_id
from fhir_mapping.parsing.documents import decode_bundle_entries, get_resource_type

T = TypeVar("T")


class CreateResult(msgspec.Struct, frozen=True):
    location: str | None
    is_new: bool  # False if If-None-Exist matched an existing resource


def read_resource(client: FhirClient, resource_type: str, resource_id: str, deadline: Deadline) -> dict[str, Any]:
    page = fetch_page(client, f"{resource_type}/{escape_id(resource_id)}", deadline)
    if page.document.resource_type != resource_type:
        raise FetchError("the response holds another resource type")
    return decode_response(page.json, dict[str, Any])


def search_resources(
    client: FhirClient, resource_type: str, parameters: Mapping[str, str], deadline: Deadline
) -> list[dict[str, Any]]:
    """Return each match once. Callers must verify matches, because a server may ignore an unknown parameter."""
    pages = search_pages(client, f"{resource_type}?{urlencode(parameters)}", deadline)
    entries = [decode_response(json, dict[str, Any]) for page in pages for json in get_page_entries(page)]
    return list({str(item.get("id")): item for item in entries if item.get("resourceType") == resource_type}.values())


def create_resource(
    client: FhirClient, resource_type: str, json: bytes, deadline: Deadline, *, if_none_exist: str | None = None
) -> CreateResult:
    """After a FetchError with a 4xx status nothing was written; after any other, the outcome is unknown."""
    headers = {"Content-Type": FHIR_JSON} | ({"If-None-Exist": if_none_exist} if if_none_exist else {})
    response = client.request("POST", resource_type, deadline, headers=headers, body=json, is_idempotent=False)
    return CreateResult(response.headers.get("Location"), is_new=response.status == 201)


def get_page_entries(page: SearchPage) -> list[bytes | msgspec.Raw]:
    """Return the undecoded JSON of each resource in `page`."""
    if page.document.resource_type != "Bundle":
        return [page.json]
    return [entry.resource for entry in decode_bundle_entries(page.json)]


def encode_ndjson(pages: Iterable[SearchPage]) -> bytes:
    """Return the distinct resources as NDJSON. Decimals keep their original precision."""
    lines = (msgspec.json.format(bytes(json), indent=-1) for page in pages for json in get_page_entries(page))
    records = (line for line in dict.fromkeys(lines) if get_resource_type(line) != "OperationOutcome")
    return b"".join(line + b"\n" for line in records)


def decode_response(json: bytes | msgspec.Raw, response_type: type[T]) -> T:
    try:
        return msgspec.json.decode(json, type=response_type, strict=False)
    except (ValueError, RecursionError):
        raise FetchError("the response does not have the expected JSON structure") from None
