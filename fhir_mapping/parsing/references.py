"""Reference parsing. A reference may be relative, absolute, versioned, a `urn:`, conditional or logical."""

from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote

from msgspec import Struct

from fhir_mapping.caching import cache_by_size
from fhir_mapping.parsing.resources import Identifier, Reference

#: Separates the resource type from the identifier token in a conditional reference.
IDENTIFIER_QUERY = "?identifier="
#: The types that a logical or conditional reference is resolved to within one patient's chart.
IDENTIFIED_TYPES = ("Encounter", "Condition")


class ParsedReference(Struct, frozen=True, gc=False, array_like=True):
    resource_type: str | None = None  # None if the reference does not state it
    id: str | None = None
    token: str | None = None  # an identifier as "system|value", "|value" for no system, or "value" for any system
    server: str = ""  # see normalize_server


def normalize_server(base_url: str) -> str:
    """Return `base_url` without scheme and trailing slash and with a lowercase host; "" if it is not absolute."""
    host, slash, path = base_url.partition("://")[2].rstrip("/").partition("/")
    return host.lower() + slash + path


@cache_by_size
def _parse_type_url(type_url: str) -> tuple[str | None, str]:
    """Return the resource type and the server."""
    base_url, _, resource_type = type_url.rpartition("/")
    return resource_type or None, normalize_server(base_url)


def _parse_reference(text: str | None) -> ParsedReference:
    # The result is not cached, because most ids occur only a few times.
    text = text and text.strip()
    if not text or text[0] == "#":
        return ParsedReference()
    if text.startswith("urn:"):
        # No Bundle entry has this fullUrl. Producers of such files use the same UUID as the id.
        return ParsedReference(id=text.rpartition(":")[2], token=text)
    resource_id = token = None
    if "?" in text and "=" in text.partition("?")[2]:
        type_url, _, query = text.partition("?")
        parameters = {name: unquote(value) for name, _, value in (pair.partition("=") for pair in query.split("&"))}
        resource_id, token = parameters.get("_id"), parameters.get("identifier")
    else:
        type_url, _, resource_id = text.partition("/_history/")[0].rpartition("/")
    resource_type, server = _parse_type_url(type_url)
    return ParsedReference(resource_type, resource_id or None, token or None, server)


def parse_reference(reference: Reference | None, resource_type: str) -> ParsedReference | None:
    """Return None if `reference` points to another type than `resource_type`, or has neither id nor identifier."""
    if reference is None:
        return None
    parsed, identifier = _parse_reference(reference.reference), reference.identifier
    if identifier and identifier.value:
        token = f"{identifier.system}|{identifier.value}" if identifier.system else identifier.value
        resource_type_hint = reference.type and reference.type.rpartition("/")[2]
        parsed = ParsedReference(parsed.resource_type or resource_type_hint, parsed.id, token, parsed.server)
    if not (parsed.id or parsed.token):
        return None
    return parsed if parsed.resource_type in (None, resource_type) else None


def list_tokens(identifiers: list[Identifier]) -> list[str]:
    """Return every token that matches one of `identifiers`."""
    return [token for item in identifiers if item.value for token in (f"{item.system or ''}|{item.value}", item.value)]


def get_target_id(reference: str | None, resource_type: str) -> str | None:
    parsed = _parse_reference(reference)
    return parsed.id if parsed.resource_type in (None, resource_type) else None


def get_target(reference: Reference | None, resource_type: str) -> str | None:
    """Return the source, such as "Encounter/e7" or "Encounter?identifier=system|value"; None if there is none."""
    parsed = parse_reference(reference, resource_type)
    if parsed and parsed.id:
        return f"{resource_type}/{parsed.id}"
    return f"{resource_type}{IDENTIFIER_QUERY}{parsed.token}" if parsed and resource_type in IDENTIFIED_TYPES else None


class Owner(NamedTuple):
    """A record's subject as written, with the server that the record came from."""

    server: str = ""
    subject_server: str = ""  # from an absolute reference
    token: str = ""  # used if `id` is empty or names no Patient
    id: str = ""  # SHARED_OWNER for a Medication

    @property
    def source_server(self) -> str:
        return self.server or self.subject_server

    @property
    def key(self) -> str:
        """`server` comes first, so the key for a server is that server followed by the key for none."""
        return "\0".join(self)


def parse_owner(key: str) -> Owner:
    return Owner(*key.split("\0", 3))


def get_owner_key(subject: Reference | None) -> str:
    """Return the key, with no `server`, of the Patient that `subject` names."""
    if subject is not None and subject.identifier is None:
        return _get_literal_owner_key(subject.reference)
    return _build_owner_key(subject)


def _build_owner_key(subject: Reference | None) -> str:
    parsed = parse_reference(subject, "Patient") or ParsedReference()
    return Owner("", parsed.server, parsed.token or "", parsed.id or "").key


@cache_by_size
def _get_literal_owner_key(reference: str | None) -> str:
    return _build_owner_key(Reference(reference))


def has_logical_reference(references: Iterable[Reference | None]) -> bool:
    """True if a reference has no literal id, so that only its identifier can resolve it."""
    for reference in references:
        if reference is None or not (reference.identifier or "?" in (reference.reference or "")):
            continue
        if _parse_reference(reference.reference).id is None:
            return True
    return False
