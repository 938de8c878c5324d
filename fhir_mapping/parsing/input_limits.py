"""Limits on files and Bulk Data downloads, checked while streaming so that memory use stays bounded."""

import zlib
from collections.abc import Iterable, Iterator

from fhir_mapping.errors import SourceError

MAX_LINE_BYTES = 128 << 20
MAX_DOCUMENT_BYTES = 256 << 20
MAX_EMPTY_LINES = 100_000
#: Applies past _GZIP_ALLOWANCE_BYTES of output. Deflate's own maximum is about 1,000.
MAX_GZIP_RATIO = 200

_GZIP_ALLOWANCE_BYTES = 32 << 20
_MIN_RESOURCE_BYTES = 16  # less than `"resourceType":""`
_CHUNK_BYTES = 256 << 10


class LimitError(SourceError):
    """The input exceeds a limit. The caller adds the file's name."""


def check_line_length(byte_count: int) -> None:
    if byte_count > MAX_LINE_BYTES:
        raise LimitError(f"a line is longer than the limit of {MAX_LINE_BYTES >> 20} MB")


def check_gzip_ratio(compressed_bytes: int, decompressed_bytes: int) -> None:
    if decompressed_bytes > max(MAX_GZIP_RATIO * compressed_bytes, _GZIP_ALLOWANCE_BYTES):
        raise LimitError(f"the gzip data expands past the limit of {MAX_GZIP_RATIO} times its size")


class EmptyLineCounter:
    """Counts lines in chunks whose mean line is too short for a resource, so double-spaced NDJSON never counts."""

    def __init__(self) -> None:
        self._line_count = 0

    def add_chunk(self, chunk: bytes) -> None:
        line_count = chunk.count(b"\n")
        if line_count * _MIN_RESOURCE_BYTES > len(chunk) or chunk.isspace():
            self._line_count += line_count
        if self._line_count > MAX_EMPTY_LINES:
            raise LimitError(f"more than the limit of {MAX_EMPTY_LINES:,} empty lines or entries")


def decompress_gzip(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Raise zlib.error unless every member ends with a valid trailer. urllib3's decoder accepts a truncated one."""
    decompressor = zlib.decompressobj(wbits=31)
    compressed_bytes = decompressed_bytes = 0
    for chunk in chunks:
        compressed_bytes += len(chunk)
        remainder = chunk
        while remainder:
            if decompressor.eof:
                decompressor = zlib.decompressobj(wbits=31)
            output = decompressor.decompress(remainder, _CHUNK_BYTES)
            remainder = decompressor.unused_data if decompressor.eof else decompressor.unconsumed_tail
            decompressed_bytes += len(output)
            check_gzip_ratio(compressed_bytes, decompressed_bytes)
            yield output
    if not decompressor.eof:
        raise zlib.error("the gzip trailer is missing")
