"""FHIR files: a Bundle, a resource or NDJSON, gzipped or not, or a directory of these.

NDJSON is read in blocks of whole lines, so that processes can share a large file and memory use is bounded.
"""

import gzip
import logging
import os
import re
import sys
import zlib
from codecs import BOM_UTF8, getincrementaldecoder
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from io import BufferedIOBase, BufferedReader, FileIO, RawIOBase
from pathlib import Path
from typing import Any

import msgspec

from fhir_mapping.errors import SourceError
from fhir_mapping.parsing import input_limits
from fhir_mapping.parsing.documents import (
    DECODE_ERRORS,
    build_parse_error,
    decode_bundle_entries,
    get_resource_type,
    read_document,
    read_lines,
)
from fhir_mapping.parsing.input_limits import EmptyLineCounter, LimitError
from fhir_mapping.parsing.resources import Resource
from fhir_mapping.parsing.saved_pages import SavedPageTracker
from fhir_mapping.parsing.withheld import describe_failure

#: Small enough that a block and its decoded resources fit in the CPU cache.
BLOCK_BYTES = 128 << 10
ALL_BLOCKS = range(sys.maxsize)
#: An export keeps a file of this name in its directory until it is complete.
INCOMPLETE_MARKER = "INCOMPLETE"

_HEAD_BYTES = 1 << 20
_TYPE_KEY = b'"resourceType"'
_FHIR_NAME = re.compile(r"\.(json|ndjson|jsonl)(\.gz)?$", re.IGNORECASE)
_log = logging.getLogger(__name__)


class _LimitedGzipStream(RawIOBase):
    """A gzip file that raises LimitError as soon as it exceeds MAX_GZIP_RATIO."""

    def __init__(self, path: Path) -> None:
        self._compressed = path.open("rb")
        self._decompressed = gzip.GzipFile(fileobj=self._compressed)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._decompressed.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        byte_count = self._decompressed.readinto(buffer)
        input_limits.check_gzip_ratio(self._compressed.tell(), self._decompressed.tell())
        return byte_count

    def close(self) -> None:
        self._compressed.close()
        super().close()


@dataclass(frozen=True, slots=True)
class InputFile:
    path: Path
    is_explicit: bool  # named by the user, not found in a directory

    @property
    def is_gzipped(self) -> bool:
        return self.path.suffix.lower() == ".gz"

    @property
    def size(self) -> int:
        """The estimated size in bytes after decompression."""
        byte_count = self.path.stat().st_size
        if not self.is_gzipped:
            return byte_count
        with self.path.open("rb") as stream:
            stream.seek(max(byte_count - 4, 0))
            declared_bytes = int.from_bytes(stream.read(), "little")  # ISIZE: the last member's size, modulo 4 GB
        return min(max(declared_bytes, 15 * byte_count), input_limits.MAX_GZIP_RATIO * byte_count)

    def open(self) -> BufferedIOBase:
        # The default buffer would take a system call for every 8 kB of a one-line Bundle.
        return BufferedReader(_LimitedGzipStream(self.path) if self.is_gzipped else FileIO(self.path), BLOCK_BYTES)


@dataclass(frozen=True, slots=True)
class FileBlock:
    file: InputFile
    offset: int | None  # None for a file that is one document, whatever its line breaks
    data: bytes

    def list_documents(self) -> list[tuple[int, bytes]]:
        """Return each JSON document with its line index within the block."""
        lines = [self.data] if self.offset is None else self.data.split(b"\n")
        # Joining files leaves a byte-order mark at the start of each.
        return [(index, text) for index, line in enumerate(lines) if (text := line.removeprefix(BOM_UTF8).strip())]

    def format_location(self, line: int) -> str:
        """Return the path and line number for an error message. This rereads the file up to the block."""
        if self.offset is None:
            return str(self.file.path)
        with self.file.open() as stream:
            for start in range(0, self.offset, BLOCK_BYTES):
                line += stream.read(min(BLOCK_BYTES, self.offset - start)).count(b"\n")
        return f"{self.file.path} line {line + 1}"

    def parse_resources(self, pages: SavedPageTracker, accepted_withheld: Collection[str] = ()) -> list[Resource]:
        # msgspec does not look inside the fields that it skips or keeps raw.
        if not self.data.isascii() and (decode_error := _find_invalid_utf8(self.data)):
            line = self.data.count(b"\n", 0, decode_error.start)
            raise SourceError(f"{self.format_location(line)}: {build_parse_error(decode_error)}")
        if self.offset is not None and (resources := read_lines(self.data)) is not None:
            return resources
        resources = []
        for line, text in self.list_documents():
            try:
                document = read_document(text)
            except SourceError as error:
                raise SourceError(f"{self.format_location(line)}: {error}") from None
            if document.issues and (failure := describe_failure(document.issues, accepted=accepted_withheld)):
                raise SourceError(
                    f"{self.format_location(line)}: holds a server's error, so records may be missing: {failure};"
                    " fetch them again, or remove it if none are"
                )
            pages.add(document, self.file.path)
            resources += document.resources
        return resources


def find_files(paths: Iterable[Path | str]) -> list[InputFile]:
    files_by_path: dict[Path, InputFile] = {}
    for path in map(Path, [paths] if isinstance(paths, str | Path) else paths):
        if not path.exists():
            raise SourceError(f"{path} does not exist")
        files = (
            [InputFile(inner, False) for inner in _walk_directory(path)] if path.is_dir() else [InputFile(path, True)]
        )
        if not files:
            raise SourceError(f"{path} holds no .json or .ndjson files")
        for file in files:
            if not file.path.is_file():
                raise SourceError(f"{file.path} is not a regular file; save it first")
            if (file.path.parent / INCOMPLETE_MARKER).exists():
                raise SourceError(
                    f"{file.path.parent} holds an unfinished export; run the same export again to finish it"
                )
            files_by_path[file.path.resolve()] = file
    return list(files_by_path.values())


def _walk_directory(directory: Path) -> Iterator[Path]:
    for path in sorted(directory.iterdir()):
        if path.name.startswith("."):
            continue
        if path.name == INCOMPLETE_MARKER:
            yield path
        elif path.is_dir():
            yield from _walk_directory(path)
        elif _FHIR_NAME.search(path.name):
            yield path
        elif "json" in path.name.lower().partition(".")[2]:
            _log.warning("%s is not read: only .json, .ndjson and .jsonl files and their .gz are", path)


def read_blocks(file: InputFile, block_indexes: range = ALL_BLOCKS) -> Iterator[FileBlock]:
    """Yield the blocks at `block_indexes`. Block n holds the lines that start in the nth range of BLOCK_BYTES."""
    try:
        with file.open() as stream:
            first_line = _read_first_line(stream)
            lacks_resource_type = not (
                file.is_explicit or _TYPE_KEY in first_line or _TYPE_KEY in stream.read(_HEAD_BYTES)
            )
            if lacks_resource_type and (not first_line or _is_json(first_line) or _is_json(_read_whole_file(stream))):
                return  # a manifest or a log beside the records
            stream.seek(0)
            is_ndjson = _is_json(first_line)
            del first_line  # up to MAX_LINE_BYTES
            if is_ndjson or _is_damaged_ndjson(stream):
                stream.seek(0)
                yield from _read_line_blocks(file, stream, block_indexes)
            elif 0 in block_indexes:
                yield FileBlock(file, None, _read_whole_file(stream))
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise SourceError(f"{file.path}: damaged or cut short ({error})") from None
    except LimitError as error:
        raise SourceError(f"{file.path}: {error}") from None


def _read_line(stream: BufferedIOBase, prefix_bytes: int = 0) -> bytes:
    """Read to the end of a line of which `prefix_bytes` have been read."""
    line = stream.readline(input_limits.MAX_LINE_BYTES + 1)
    input_limits.check_line_length(prefix_bytes + len(line))
    return line


def _read_first_line(stream: BufferedIOBase) -> bytes:
    """Return the first line that is not blank, or b"" if there is none."""
    empty_lines = EmptyLineCounter()
    while line := _read_line(stream):
        if (line := line.removeprefix(BOM_UTF8)).strip():
            return line
        empty_lines.add_chunk(line)
    return b""


def _find_invalid_utf8(data: bytes) -> UnicodeDecodeError | None:
    """Decode in chunks, because a str can take four times the memory. The error's `start` is an index into `data`."""
    decoder = getincrementaldecoder("utf-8")()
    for start in range(0, len(data), _HEAD_BYTES):
        try:
            decoder.decode(data[start : start + _HEAD_BYTES], final=start + _HEAD_BYTES >= len(data))
        except UnicodeDecodeError as error:
            error.start += start
            return error
    return None


def _read_whole_file(stream: BufferedIOBase) -> bytes:
    stream.seek(0)
    data = bytearray()
    while chunk := stream.read(_HEAD_BYTES):
        data += chunk
        if len(data) > input_limits.MAX_DOCUMENT_BYTES:
            raise LimitError(
                f"a JSON document is larger than the limit of {input_limits.MAX_DOCUMENT_BYTES >> 20} MB;"
                " use NDJSON with one resource per line"
            )
    return bytes(memoryview(data)[len(BOM_UTF8) * data.startswith(BOM_UTF8) :])


def _is_json(text: bytes) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except DECODE_ERRORS:
        return False
    return True


def _is_damaged_ndjson(stream: BufferedIOBase) -> bool:
    """Detect NDJSON with a malformed first line, which would otherwise be read as one large document."""
    first_line, second_line = _read_line(stream), _read_line(stream)
    return not first_line.rstrip().endswith((b"[", b",")) and second_line.startswith(b"{") and _is_json(second_line)


def _read_line_blocks(file: InputFile, stream: BufferedIOBase, block_indexes: range) -> Iterator[FileBlock]:
    empty_lines = EmptyLineCounter()
    for index in block_indexes:
        start, stop = index * BLOCK_BYTES, (index + 1) * BLOCK_BYTES
        if stream.tell() < start:
            stream.seek(start - 1)
            _read_line(stream)
        offset = stream.tell()
        if offset >= stop:
            continue
        data = stream.read(stop - offset)
        if not data:
            return
        empty_lines.add_chunk(data)
        if partial_line_bytes := len(data) - data.rfind(b"\n") - 1:
            data += _read_line(stream, partial_line_bytes)
        yield FileBlock(file, offset, data)


def read_raw_resources(paths: Iterable[Path | str]) -> Iterator[tuple[str, bytes]]:
    """Yield the location and undecoded JSON of every resource, with Bundles unpacked."""
    for file in find_files(paths):
        line_offset = 0
        for block in read_blocks(file):
            for line, text in block.list_documents():
                line_suffix = "" if block.offset is None else f" line {line_offset + line + 1}"
                yield from unpack_resources(f"{file.path}{line_suffix}", text)
            line_offset += block.data.count(b"\n")


def unpack_resources(location: str, text: bytes) -> Iterator[tuple[str, bytes]]:
    try:
        entries = decode_bundle_entries(text) if get_resource_type(text) == "Bundle" else None
    except SourceError as error:
        raise SourceError(f"{location}: {error}") from None
    if entries is None:
        yield location, text
    for number, entry in enumerate(entries or (), 1):
        yield from unpack_resources(f"{location} entry {number}", bytes(entry.resource))
