"""Mapped records in MessagePack files, hash-partitioned by patient so that input order does not matter."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from uuid import uuid4

import msgspec

from fhir_mapping.cohort.ownership_conflicts import OwnershipIndex, find_ownership_conflicts, hash_text
from fhir_mapping.mapping.merging import MedicationIndex
from fhir_mapping.mapping.record_columns import RecordColumns, RecordsByOwner
from fhir_mapping.mapping.records import SHARED_OWNER, MappedRecord, PrescriptionRecord
from fhir_mapping.mapping.versions import Superseded, find_superseded
from fhir_mapping.parsing.references import parse_owner

MAX_PARTITIONS = 1024
_BUFFER_BYTES = 48 << 20

_encode = msgspec.msgpack.Encoder().encode
_decode_chart = msgspec.msgpack.Decoder(RecordColumns).decode
_decode_record = msgspec.msgpack.Decoder(MappedRecord).decode
_decode_rows = msgspec.msgpack.Decoder(list[tuple[str, bytes]]).decode
_decode_sources = msgspec.msgpack.Decoder(list[str]).decode
_decode_extents = msgspec.json.Decoder(dict[str, tuple[int, int]]).decode

#: File suffixes. A relocated record is a copy in its surviving patient's bucket.
_ORIGINAL, _RELOCATED = ".original", ".relocated"


@dataclass
class _WriteBuffer:
    """Unwritten rows by bucket. A row is an owner key and encoded records, so rows are grouped without decoding."""

    rows: dict[int, list[tuple[str, bytes]]] = field(default_factory=lambda: defaultdict(list))
    medication_sources: dict[int, set[str]] = field(default_factory=lambda: defaultdict(set))
    shared_records: list[MappedRecord] = field(default_factory=list)
    ownership: OwnershipIndex = field(default_factory=OwnershipIndex)
    byte_count: int = 0

    def add(self, owner: str, chart: RecordColumns, bucket: int) -> None:
        if parse_owner(owner).id == SHARED_OWNER:
            self.shared_records += chart.to_records(owner)
            self.byte_count += 300 * len(chart.sources)
            return
        piece = _encode(chart)
        self.rows[bucket].append((owner, piece))
        self.byte_count += len(piece) + 200
        self.ownership.add(hash_text(owner), chart.sources)
        for part in chart.parts:
            if type(part) is PrescriptionRecord and part.medication:
                self.medication_sources[bucket].add(part.medication)

    def encode_tables(self) -> dict[str, bytes]:
        tables: dict[str, object] = {str(bucket): rows for bucket, rows in self.rows.items()}
        tables |= {f"{bucket}-medications": sources for bucket, sources in self.medication_sources.items()}
        tables["shared"] = [(record.source, _encode(record)) for record in self.shared_records]
        return {name: _encode(rows) for name, rows in tables.items()}


@dataclass(frozen=True)
class PartitionStore:
    directory: Path
    bucket_count: int

    def get_bucket(self, owner_key: str) -> int:
        """The server is ignored, so that all literal references to one id share a bucket."""
        owner = parse_owner(owner_key)
        return hash_text(owner.id or owner.token) % self.bucket_count

    def write(self, batches: Iterable[RecordsByOwner]) -> None:
        self._write_charts((key, chart, self.get_bucket(key)) for charts in batches for key, chart in charts.items())

    def relocate(self, target_buckets: Mapping[str, int]) -> None:
        """Copy the records of each owner key to its target bucket."""
        charts = self.read_owners(target_buckets)
        self._write_charts(((key, chart, target_buckets[key]) for key, chart in charts), _RELOCATED)

    def _write_charts(self, charts: Iterable[tuple[str, RecordColumns, int]], suffix: str = _ORIGINAL) -> None:
        buffer = _WriteBuffer()
        for key, chart, bucket in charts:
            buffer.add(key, chart, bucket)
            if buffer.byte_count > _BUFFER_BYTES:
                self._write_segment(buffer, suffix)
                buffer = _WriteBuffer()
        self._write_segment(buffer, suffix)

    def _write_segment(self, buffer: _WriteBuffer, suffix: str) -> None:
        """Write a new file, so that writers need no lock. Its first line gives the offset and size of each table."""
        tables = buffer.encode_tables()
        sizes = [len(table) for table in tables.values()]
        extents = dict(zip(tables, zip(accumulate(sizes, initial=0), sizes, strict=False), strict=True))
        with (self.directory / f"{uuid4().hex}{suffix}").open("wb") as file:
            file.writelines([msgspec.json.encode(extents), b"\n", *tables.values()])
        buffer.ownership.save(self.directory)

    def _read_table(self, name: str, suffixes: Iterable[str] = (_ORIGINAL, _RELOCATED)) -> Iterator[bytes]:
        for path in (path for suffix in suffixes for path in self.directory.glob(f"*{suffix}")):
            with path.open("rb") as file:
                if extent := _decode_extents(file.readline()).get(name):
                    file.seek(extent[0], os.SEEK_CUR)
                    yield file.read(extent[1])

    def read_owners(self, owner_keys: Iterable[str]) -> Iterator[tuple[str, RecordColumns]]:
        """Yield each owner's whole chart from the bucket it was first written to."""
        keys_by_bucket = defaultdict(list)
        for key in owner_keys:
            keys_by_bucket[self.get_bucket(key)].append(key)
        for bucket, keys in keys_by_bucket.items():
            pieces = self._read_pieces(bucket, _ORIGINAL)
            yield from ((key, _decode_pieces(pieces.pop(key))) for key in keys)

    def read_patients(self, bucket: int, key_groups: Iterable[list[str]]) -> Iterator[dict[str, RecordColumns]]:
        """Yield the charts of each group of owner keys, decoded only when it is reached."""
        pieces = self._read_pieces(bucket, _ORIGINAL) | self._read_pieces(bucket, _RELOCATED)
        return ({key: _decode_pieces(pieces.pop(key)) for key in keys} for keys in key_groups)

    def _read_pieces(self, bucket: int, suffix: str) -> dict[str, list[bytes]]:
        pieces = defaultdict(list)
        for data in self._read_table(str(bucket), [suffix]):
            for key, piece in _decode_rows(data):
                pieces[key].append(piece)
        return pieces

    def read_medications(self, bucket: int) -> MedicationIndex:
        """Return only the Medications that `bucket` references. Some EHRs write one per order, which exceeds memory."""
        sources = {source for data in self._read_table(f"{bucket}-medications") for source in _decode_sources(data)}
        if not sources:
            return MedicationIndex([])
        rows = (row for data in self._read_table("shared") for row in _decode_rows(data))
        return MedicationIndex([_decode_record(record) for source, record in rows if source in sources])

    def find_superseded(self, owner_keys: Iterable[str]) -> Superseded:
        source_hashes, copies = find_ownership_conflicts(self.directory), list[MappedRecord]()
        for key, chart in self.read_owners(key for key in owner_keys if hash_text(key) in source_hashes):
            hashes = source_hashes[hash_text(key)]
            copies += chart.split(key, {source for source in chart.sources if hash_text(source) in hashes})[0]
        return find_superseded(copies)


def _decode_pieces(pieces: list[bytes]) -> RecordColumns:
    chart, *others = map(_decode_chart, pieces)
    for other in others:
        chart.extend(other)
    return chart
