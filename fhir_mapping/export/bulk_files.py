"""Download the files that a Bulk Data manifest lists, checking every line."""

import hashlib
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

import msgspec

from fhir_mapping.client import server_urls
from fhir_mapping.client.http import Deadline, FetchError, FhirClient
from fhir_mapping.client.operation_outcomes import parse_issues
from fhir_mapping.client.rest import decode_response
from fhir_mapping.errors import SourceError
from fhir_mapping.export.bulk_job import BulkManifest, ManifestFile, ManifestOutput
from fhir_mapping.export.directory import ExportDirectory
from fhir_mapping.parsing.input_limits import EmptyLineCounter, LimitError, check_line_length
from fhir_mapping.parsing.resources import Issue
from fhir_mapping.parsing.withheld import describe_failure

_DOWNLOAD_TIMEOUT_SECONDS = 6 * 3600

T = TypeVar("T")


class _ResourceKey(msgspec.Struct, rename="camel", gc=False):
    resource_type: str
    id: str | int | None = None


class _DeleteRequest(msgspec.Struct):
    method: str
    url: str


class _Deletion(msgspec.Struct):
    request: _DeleteRequest


class _DeletionBundle(msgspec.Struct):
    entry: list[_Deletion] = []


_decode_resource_key = msgspec.json.Decoder(_ResourceKey).decode


class BulkFiles:
    def __init__(self, client: FhirClient, manifest: BulkManifest, types: Collection[str]) -> None:
        self._client, self._manifest, self._types = client, manifest, types

    def get_parts(self) -> dict[str, ManifestOutput]:
        """Return the outputs by a name that omits the URL's query, which may be a signature that the server renews."""
        files = {file.url: file for file in self._manifest.output}
        paths = [url.partition("?")[0] for url in files]
        names = paths if len(set(paths)) == len(paths) else list(files)
        digests = [hashlib.sha256(f"{self._manifest.transaction_time} {name}".encode()).hexdigest() for name in names]
        return dict(zip(digests, files.values(), strict=True))

    def fetch_issues(self) -> list[Issue]:
        issues: list[Issue] = []
        for file in (*self._manifest.error, *self._manifest.outcome):
            for line in self._download_file(file, list):
                if not (line_issues := parse_issues(line)):
                    raise FetchError("the export's list of errors cannot be read")
                issues += line_issues
        return issues

    def fetch_deletions(self) -> set[tuple[str, str]]:
        """Return the type and id of each resource that the manifest lists as deleted."""
        lines = (line for file in self._manifest.deleted for line in self._download_file(file, list))
        requests = (entry.request for line in lines for entry in decode_response(line, _DeletionBundle).entry)
        paths = (item.url.partition("/_history/")[0].split("/") for item in requests if item.method == "DELETE")
        return {(segments[-2], segments[-1]) for segments in paths if len(segments) > 1}

    def save_part(
        self, file: ManifestFile, directory: ExportDirectory, name: str, deleted: Collection[tuple[str, str]]
    ) -> None:
        def write_lines(lines: Iterator[bytes]) -> None:
            with directory.open_part(name) as part:
                count = 0
                for count, line in enumerate(lines, 1):
                    record = _parse_record(line, count, self._types, self._client.accepted_withheld)
                    if record.resource_type != "OperationOutcome" and (record.resource_type, record.id) not in deleted:
                        part.write(line + b"\n")
                if file.count is not None and count < file.count:
                    raise FetchError(f"expected {file.count:,} records, found {count:,}", is_transient=True)

        self._download_file(file, write_lines)

    def _download_file(self, file: ManifestFile, consume: Callable[[Iterator[bytes]], T]) -> T:
        send_token = self._manifest.requires_access_token
        if send_token:
            require_trust(self._client, file.url)
        deadline = Deadline.after(_DOWNLOAD_TIMEOUT_SECONDS)
        try:
            return self._client.download(
                file.url, deadline, lambda chunks: consume(_split_lines(chunks)), send_token=send_token
            )
        except LimitError as error:
            raise FetchError(str(error)) from None


def require_trust(client: FhirClient, url: str) -> None:
    if not client.owns_url(url := client.resolve_url(url)):
        origin = server_urls.get_origin(url)
        raise SourceError(f"the export lies on another host; if that one is the server's own, add --trust {origin}")


def _parse_record(
    line: bytes, line_number: int, types: Collection[str], accepted_withheld: Collection[str]
) -> _ResourceKey:
    try:
        record = _decode_resource_key(line)
    except (ValueError, RecursionError):
        # Usually a truncated download that had no Content-Length.
        raise FetchError(f"line {line_number:,} is not a FHIR resource", is_transient=True) from None
    if record.resource_type == "OperationOutcome" and (
        failure := describe_failure(parse_issues(line), types, accepted_withheld)
    ):
        raise FetchError(f"the file holds an OperationOutcome instead of records: {failure}", body=line)
    return record


def _split_lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    partial_line = bytearray()
    empty_lines = EmptyLineCounter()
    for chunk in chunks:
        if len(chunk) > len(b"\r\n\r\n"):  # a server may send each line's terminator as a chunk of its own
            empty_lines.add_chunk(chunk)
        complete_lines, newline, rest = chunk.rpartition(b"\n")
        if newline:
            yield from filter(None, map(bytes.strip, (bytes(partial_line) + complete_lines).split(b"\n")))
            partial_line.clear()
        partial_line += rest
        check_line_length(len(partial_line))
    if last := bytes(partial_line).strip():
        yield last
