"""Decode JSON into resource views. A malformed resource does not invalidate the rest of its Bundle."""

from dataclasses import dataclass, field
from typing import Any, TypeVar, get_args

import msgspec
from msgspec import Raw

from fhir_mapping.errors import SourceError
from fhir_mapping.parsing.bundles import (
    Bundle,
    BundleEntry,
    RawBundle,
    RawEntry,
    assign_id,
    check_empty_entries,
    unpack_bundle,
)
from fhir_mapping.parsing.resources import (
    Element,
    Issue,
    Meta,
    OperationOutcome,
    Recorded,
    Reference,
    Resource,
    ResourceView,
    UnparsedResource,
)

R = TypeVar("R")

#: What msgspec raises for bytes that are not JSON, not UTF-8, or nested too deeply.
DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

#: For a hook body or a fetched page. Size alone bounds little: `{},` decodes to many times its bytes.
MAX_MESSAGE_VALUES = 2_500_000
#: For one document in a file: about 230,000 resources.
MAX_DOCUMENT_VALUES = 8_000_000


class _ResourceHeader(Element):
    resource_type: str
    id: Any = None


@dataclass(slots=True)
class Document:
    resource_type: str
    resources: list[Resource]
    issues: list[Issue] = field(default_factory=list)
    links: dict[str | None, str] = field(default_factory=dict)  # by relation
    total: int | None = None

    @property
    def next_url(self) -> str | None:
        return self.links.get("next")


#: A document in which every resource fits its view, as most do. It may be decoded as part of a larger message.
WellFormedDocument = ResourceView | Bundle[ResourceView]

_DOCUMENT_DECODER: msgspec.json.Decoder[Any] = msgspec.json.Decoder(WellFormedDocument)
_RESOURCE_DECODER: msgspec.json.Decoder[Any] = msgspec.json.Decoder(Recorded)
_HEADER_DECODER = msgspec.json.Decoder(_ResourceHeader)
_RAW_BUNDLE_DECODER = msgspec.json.Decoder(RawBundle)
_READ_TYPES = {view.__name__.lower(): view.__name__ for view in get_args(ResourceView)}


def count_json_values(data: bytes | Raw) -> int:
    """Return an upper bound without decoding: a value follows a comma or an opening bracket."""
    return sum(map(bytes(data).count, (b",", b"[", b"{")))


def check_value_count(data: bytes | Raw, max_value_count: int = MAX_MESSAGE_VALUES) -> None:
    """Raise SourceError if `data` holds more than `max_value_count` JSON values."""
    if len(data) > max_value_count and count_json_values(data) > max_value_count:
        raise SourceError(
            f"the document holds more than the limit of {max_value_count:,} JSON values;"
            " use NDJSON with one resource per line, or smaller Bundles"
        )


def read_document(data: bytes | Raw) -> Document:
    """Decode one resource or Bundle."""
    check_value_count(data, MAX_DOCUMENT_VALUES)
    try:
        return build_document(_decode_document(data))
    except DECODE_ERRORS as error:
        raise build_parse_error(error) from None


def build_document(decoded: Resource | Bundle[Any]) -> Document:
    """Raise one of DECODE_ERRORS if a lazily decoded field is malformed."""
    if not isinstance(decoded, Bundle):
        return _separate_issues(decoded.resource_type, [assign_id(decoded, None)])
    document = _separate_issues("Bundle", unpack_bundle(decoded))
    document.links = {link.relation: link.url for link in reversed(decoded.link or ()) if link.url}
    document.total = decoded.total
    return document


def read_lines(block: bytes) -> list[Resource] | None:
    """Decode NDJSON in one call. Return None if any line must be decoded by `read_document`."""
    if len(block) > MAX_DOCUMENT_VALUES:
        return None
    try:
        resources = _RESOURCE_DECODER.decode_lines(block)
    except DECODE_ERRORS:
        return None
    return [resource if resource.id else assign_id(resource, None) for resource in resources]


def get_resource_type(data: bytes | Raw) -> str:
    try:
        return _HEADER_DECODER.decode(data).resource_type
    except DECODE_ERRORS as error:
        raise build_parse_error(error) from None


def decode_bundle_entries(data: bytes | Raw) -> list[RawEntry]:
    check_value_count(data, MAX_DOCUMENT_VALUES)
    try:
        return [entry for entry in _decode_raw_bundle(data).entry or () if bytes(entry.resource) != b"null"]
    except DECODE_ERRORS as error:
        raise build_parse_error(error) from None


def build_parse_error(error: Exception) -> SourceError:
    if isinstance(error, UnicodeDecodeError) or str(error).endswith("(byte 0)"):
        return SourceError("not FHIR JSON in UTF-8")
    if isinstance(error, RecursionError):
        return SourceError("nested too deeply to be FHIR")
    return SourceError(f"not FHIR JSON ({error})")


def _decode_raw_bundle(data: bytes | Raw) -> RawBundle:
    bundle = _RAW_BUNDLE_DECODER.decode(data)
    check_empty_entries(bundle.entry or ())
    return bundle


def _decode_document(data: bytes | Raw) -> Resource | Bundle[Any]:
    try:
        decoded: Resource | Bundle[Any] = _DOCUMENT_DECODER.decode(data)
        return decoded
    except msgspec.ValidationError as error:
        header = _HEADER_DECODER.decode(data)
        if header.resource_type != "Bundle":
            return _build_unparsed_resource(header, data, str(error))
    bundle = _decode_raw_bundle(data)
    entries: list[BundleEntry[Any]] = []
    links = bundle.link or []
    for entry in bundle.entry or ():
        inner = None if bytes(entry.resource) == b"null" else _decode_document(entry.resource)
        if isinstance(inner, Bundle):
            entries += inner.entry or ()
            links += inner.link or ()
        else:
            entries.append(BundleEntry(inner, entry.full_url, entry.request, entry.response))
    return Bundle(entries, links, bundle.total)


def _build_unparsed_resource(header: _ResourceHeader, data: bytes | Raw, error_message: str) -> UnparsedResource:
    resource_type = _READ_TYPES.get(header.resource_type.strip().lower(), header.resource_type)
    if resource_type.lower() not in _READ_TYPES:
        # Paging counts distinct ids against the search's total.
        return UnparsedResource(id=_convert_or_none(header.id, str) or "unread", named_type=resource_type)
    resource = UnparsedResource(
        named_type=resource_type, fault=error_message, fields=msgspec.json.decode(data, type=dict[str, Raw])
    )
    owner = resource.get_field("subject") or resource.get_field("patient") or resource.get_field("beneficiary")
    resource.subject = _convert_or_none(owner, Reference) or Reference(_convert_or_none(owner, str))
    resource.id = _convert_or_none(resource.get_field("id"), str)
    resource.status = _convert_or_none(resource.get_field("status"), str)
    resource.meta = _convert_or_none(resource.get_field("meta"), Meta)
    return resource


def _convert_or_none(value: Any, target_type: type[R]) -> R | None:
    try:
        return msgspec.convert(value, target_type)
    except msgspec.ValidationError:
        return None


def _separate_issues(resource_type: str, resources: list[Resource]) -> Document:
    issues: list[Issue] = []
    if not {OperationOutcome, UnparsedResource}.isdisjoint(map(type, resources)):
        for resource in resources:
            if isinstance(resource, OperationOutcome):
                issues += resource.issue or ()
            elif resource.resource_type == "OperationOutcome":
                issues.append(Issue("error", "structure", diagnostics="an OperationOutcome that cannot be read"))
        resources = [resource for resource in resources if resource.resource_type != "OperationOutcome"]
    return Document(resource_type, resources, issues)
