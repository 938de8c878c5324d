"""Scan files once for resource counts, validation errors and unmapped codes."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from fhir_mapping.caching import cache_by_size
from fhir_mapping.cohort.reader import Shard, split_into_shards
from fhir_mapping.cohort.workers import start_workers
from fhir_mapping.errors import SourceError
from fhir_mapping.inputs import add_referenced_types
from fhir_mapping.mapping.mapper import Mapper
from fhir_mapping.mapping.unmapped import UnmappedCode, UnmappedCodeCounter
from fhir_mapping.parsing.documents import get_resource_type, read_document, read_lines
from fhir_mapping.parsing.files import ALL_BLOCKS, FileBlock, InputFile, read_blocks, unpack_resources
from fhir_mapping.parsing.validation import get_validator
from fhir_mapping.progress import Progress

_MAX_EXAMPLE_COUNT = 3
_MIN_PARALLEL_BYTES = 8 << 20

#: A resource's type, its line and JSON, and the last two fields of its `FileLocation`.
_ScannedResource = tuple[str, tuple[int, bytes], tuple[int, str]]


class FileLocation(NamedTuple):
    path: Path
    offset: int | None  # of its block; None for a file that is one document
    line: int  # within the block
    entry_index: int = 0  # within the line
    entry: str = ""  # such as " entry 9" in a Bundle


@dataclass
class FileFindings:
    resources: Counter[str] = field(default_factory=Counter)
    unmapped_codes: Counter[UnmappedCode] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)
    line_counts: dict[tuple[Path, int], int] = field(default_factory=dict)  # by path and block offset
    _locations: dict[str, list[FileLocation]] = field(default_factory=dict)

    def format_locations(self, message: str) -> list[str]:
        """Return the first locations at which the error `message` occurs."""
        return [
            f"{location.path}{self._format_line_number(location)}{location.entry}"
            for location in self._locations[message]
        ]

    def add_error(self, message: str, locations: list[FileLocation], count: int = 1) -> None:
        self.errors[message] += count
        self._locations[message] = sorted([*self._locations.get(message, ()), *locations])[:_MAX_EXAMPLE_COUNT]

    def merge(self, other: "FileFindings") -> None:
        self.resources += other.resources
        self.unmapped_codes += other.unmapped_codes
        self.line_counts |= other.line_counts
        for message, count in other.errors.items():
            self.add_error(message, other._locations[message], count)

    def _format_line_number(self, location: FileLocation) -> str:
        if location.offset is None:
            return ""
        preceding_count = sum(
            count
            for (path, offset), count in self.line_counts.items()
            if path == location.path and offset < location.offset
        )
        return f" line {preceding_count + location.line + 1}"


def scan_files(
    files: Sequence[InputFile], mapper: Mapper, *, validate: bool, scheduler: str | None, progress: Progress
) -> FileFindings:
    scan = partial(_scan_shard, mapper, validate)
    if sum(file.size for file in files) < _MIN_PARALLEL_BYTES and not scheduler:
        return scan([(file, ALL_BLOCKS) for file in files])
    findings = FileFindings()
    with start_workers(scheduler) as workers:
        shards = split_into_shards(files, workers.count)
        progress("Checking resources", 0, len(shards))
        for completed_count, shard_findings in enumerate(workers.map(scan, shards), 1):
            findings.merge(shard_findings)
            progress("Checking resources", completed_count, len(shards))
    return findings


def _scan_shard(mapper: Mapper, validate: bool, shard: Shard) -> FileFindings:
    findings, unmapped = FileFindings(), UnmappedCodeCounter(mapper)
    mapped_types = add_referenced_types(mapper.types)

    @cache_by_size
    def get_type_validator(name: str) -> Callable[[bytes], str | None]:
        return get_validator(name, is_read=name in mapped_types)

    for block in (block for file, block_selection in shard for block in read_blocks(file, block_selection)):
        path, offset = block.file.path, block.offset
        if offset is not None:
            findings.line_counts[path, offset] = block.data.count(b"\n")
        entries = _scan_block(block, unmapped, findings)
        findings.resources.update(map(itemgetter(0), entries))
        for name, (line, text), entry in entries if validate else ():
            if message := get_type_validator(name)(text):
                findings.add_error(message, [FileLocation(path, offset, line, *entry)])
    findings.unmapped_codes = unmapped.count_codes()
    return findings


def _scan_block(block: FileBlock, unmapped: UnmappedCodeCounter, findings: FileFindings) -> list[_ScannedResource]:
    """Count the codes, and record the documents that cannot be parsed."""
    documents = block.list_documents()
    if block.offset is not None and (resources := read_lines(block.data)) and len(resources) == len(documents):
        unmapped.add(resources)
        return list(zip([type(resource).__name__ for resource in resources], documents, repeat((0, ""))))
    scanned = []
    for line, text in documents:
        try:
            document = read_document(text)
            unmapped.add(document.resources)
            entries = unpack_resources("", text) if document.resource_type == "Bundle" else [("", text)]
            for entry_index, (entry, entry_text) in enumerate(entries):
                scanned.append((get_resource_type(entry_text), (line, entry_text), (entry_index, entry)))
        except SourceError as error:
            findings.add_error(str(error), [FileLocation(block.file.path, block.offset, line)])
    return scanned
