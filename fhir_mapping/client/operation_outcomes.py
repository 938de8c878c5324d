"""Errors that a server reports in an OperationOutcome."""

from collections.abc import Collection

from fhir_mapping.client.http import FetchError
from fhir_mapping.errors import SourceError
from fhir_mapping.parsing.documents import read_document
from fhir_mapping.parsing.resources import Issue

#: Statuses for a forbidden or unsupported request, which a retry cannot fix.
REFUSAL_STATUSES = frozenset({400, 403, 404, 405, 422, 501})


class AccessRefusedError(SourceError):
    """The server refuses part of the request. `types` holds the resource types known or likely to be refused."""

    def __init__(self, message: str, types: Collection[str] = ()) -> None:
        super().__init__(message)
        self.types = types


def parse_issues(json: bytes) -> list[Issue]:
    try:
        return list(read_document(json).issues)
    except SourceError:
        return []


def describe_fetch_error(error: FetchError) -> str:
    """Return the message with the server's diagnostics. These may name a patient, so it must not be logged."""
    diagnostics = "; ".join(issue.text for issue in parse_issues(error.body) if issue.text)
    return f"{error} ({diagnostics[:300]!r})" if diagnostics and not error.reason else str(error)
