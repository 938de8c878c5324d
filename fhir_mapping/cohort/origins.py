"""The server that a directory of FHIR files was exported from. NDJSON does not state it."""

from contextlib import suppress
from pathlib import Path

import msgspec

from fhir_mapping.parsing.references import normalize_server

_MAX_METADATA_BYTES = 16 << 20


class _ExportRequest(msgspec.Struct):
    server: str


class _Metadata(msgspec.Struct):
    request: _ExportRequest | str  # in the state file of `export`, or the kick-off URL in a Bulk Data manifest


def read_export_server(directory: Path) -> str:
    """Return the normalized base URL, or "" if `directory` has no export state and no Bulk Data manifest."""
    for path in (directory / ".export" / "state", directory / "manifest.json"):
        with suppress(OSError, msgspec.DecodeError, RecursionError), path.open("rb") as file:
            request = msgspec.json.decode(file.read(_MAX_METADATA_BYTES), type=_Metadata).request
            if isinstance(request, _ExportRequest):
                return normalize_server(request.server)
            operation_url = request.partition("?")[0].rpartition("/")[0]
            return normalize_server(operation_url.partition("/Group/")[0].removesuffix("/Patient"))
    return ""
