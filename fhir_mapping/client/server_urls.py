"""URL checks. They use urllib3's parser, so that the URL checked is the URL requested."""

import ipaddress
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from fhir_mapping.errors import SourceError

if TYPE_CHECKING:
    from urllib3.util import Url

_DEFAULT_PORTS = {"http": 80, "https": 443}


def split_url(url: str) -> "Url":
    """Return an empty Url, which matches no server, if `url` is malformed."""
    import urllib3  # here, because every command imports this module through the settings

    try:
        return urllib3.util.parse_url(url)
    except urllib3.exceptions.LocationParseError:
        return urllib3.util.Url()


def get_origin(url: str) -> str:
    return _format_origin(split_url(url))


def _format_origin(parts: "Url") -> str:
    return f"{parts.scheme}://{parts.host}:{parts.port or _DEFAULT_PORTS.get(parts.scheme or '')}"


def is_loopback(url: str) -> bool:
    host = split_url(url).host or ""
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def is_secure_transport(url: str) -> bool:
    """Return whether `url` is https, or http on loopback."""
    parts = split_url(url)
    return bool(parts.host) and (parts.scheme == "https" or (parts.scheme == "http" and is_loopback(url)))


def normalize_base_url(url: str) -> str:
    parts = split_url(url)
    if parts.auth or parts.query or parts.fragment:
        raise SourceError("a FHIR server's address cannot hold a password, a query or a fragment")
    if not is_secure_transport(url):
        raise SourceError(f"expected a FHIR server's https address (http is for loopback alone), found {url!r}")
    return parts.url.rstrip("/")


def is_under_base(base: str, url: str) -> bool:
    """Compare origin and path, because one host may serve many tenants."""
    parts, base_parts = split_url(url), split_url(base)
    path, base_path = parts.path or "", (base_parts.path or "").rstrip("/")
    # Some servers decode a path, or drop what follows a semicolon, before they resolve it.
    has_traversal = any(segment.partition(";")[0] == ".." for segment in unquote(path).replace("\\", "/").split("/"))
    is_same_origin = _format_origin(parts) == _format_origin(base_parts)
    return is_same_origin and f"{path}/".startswith(f"{base_path}/") and not has_traversal


def escape_id(resource_id: str) -> str:
    # A dot segment is resolved as path traversal even when it is percent-encoded.
    if not resource_id.strip("."):
        raise SourceError("an id cannot be empty or all dots")
    return quote(resource_id, safe="", errors="replace")
