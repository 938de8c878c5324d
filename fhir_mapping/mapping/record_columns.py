"""One patient's records, held as columns. A cohort is shuffled between processes in this form."""

from collections import defaultdict
from collections.abc import Container
from datetime import date
from itertools import accumulate, compress, count

from msgspec import Struct

from fhir_mapping.mapping.patients import PatientLink
from fhir_mapping.mapping.records import MappedRecord, RecordPart


class PatientIdentity(Struct, frozen=True, gc=False, array_like=True):
    """The fields of one Patient resource that decide which patient it is."""

    id: str
    server: str
    version: str | int | None
    updated: str | None
    birth_date: date | None = None
    name: str | None = None
    tokens: tuple[str, ...] = ()  # those that match its identifiers
    links: tuple[PatientLink, ...] = ()
    is_active: bool = True
    is_deleted: bool = False
    sex: str | None = None
    birth_order: str | None = None  # multipleBirthInteger


class RecordColumns(Struct, gc=False, array_like=True):
    """Parallel lists with one item per record. One object per record would add a tenth to the time of `rank`."""

    sources: list[str] = []
    versions: list[str | int | None] = []
    updated: list[str | None] = []
    sizes: list[int] = []  # number of `parts` of each record
    parts: list[RecordPart] = []
    patients: list[PatientIdentity] = []
    # A source and its `identifier` JSON, which is decoded only to resolve a logical reference.
    identifiers: list[tuple[str, bytes]] = []
    has_logical_references: bool = False

    def add(self, source: str, version: str | int | None, updated: str | None, parts: list[RecordPart]) -> None:
        self.sources.append(source)
        self.versions.append(version)
        self.updated.append(updated)
        self.sizes.append(len(parts))
        self.parts += parts

    def extend(self, other: "RecordColumns") -> None:
        self.sources += other.sources
        self.versions += other.versions
        self.updated += other.updated
        self.sizes += other.sizes
        self.parts += other.parts
        self.patients += other.patients
        self.identifiers += other.identifiers
        self.has_logical_references |= other.has_logical_references

    def to_records(self, owner: str) -> list[MappedRecord]:
        return self.split(owner, set(self.sources))[0]

    def split(self, owner: str, sources: Container[str]) -> tuple[list[MappedRecord], "RecordColumns"]:
        """Return the records whose source is in `sources`, and the remaining columns."""
        records, record_mask, part_mask = [], [True] * len(self.sources), [True] * len(self.parts)
        starts = [0, *accumulate(self.sizes)]
        for index in compress(count(), map(sources.__contains__, self.sources)):
            part_slice = slice(starts[index], starts[index + 1])
            records.append(
                MappedRecord(
                    self.sources[index], owner, self.versions[index], self.updated[index], self.parts[part_slice]
                )
            )
            record_mask[index], part_mask[part_slice] = False, [False] * self.sizes[index]
        return records, RecordColumns(
            list(compress(self.sources, record_mask)),
            list(compress(self.versions, record_mask)),
            list(compress(self.updated, record_mask)),
            list(compress(self.sizes, record_mask)),
            list(compress(self.parts, part_mask)),
            list(self.patients),
            list(self.identifiers),
            self.has_logical_references,
        )


#: By owner key (see `Owner`). An owner who has no records has an empty chart.
RecordsByOwner = defaultdict[str, RecordColumns]
