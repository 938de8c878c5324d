"""Read the records of an export, and index them by patient and search."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import msgspec

from fhir_mapping.caching import cache_by_size
from fhir_mapping.inputs import Query
from fhir_mapping.mapping.patients import decode_list, get_linked_patient_ids
from fhir_mapping.parsing.documents import DECODE_ERRORS, get_resource_type, read_document, read_lines
from fhir_mapping.parsing.references import get_owner_key, parse_owner
from fhir_mapping.parsing.resources import (
    Appointment,
    ClinicalResource,
    CodeableConcept,
    Observation,
    Patient,
    Resource,
)

#: A resource's type and id.
RecordKey = tuple[str, str]
#: A resource's type and owner ids.
_Label = tuple[str, tuple[str, ...]]

_BLOCK_BYTES = 1 << 18
_EARLIEST_INSTANT = datetime(1900, 1, 1, tzinfo=UTC)


class ExportRecord(msgspec.Struct, gc=False):
    key: RecordKey
    owner_ids: tuple[str, ...]  # Patient ids; empty for a Medication, or where no literal reference names the patient
    resource: Resource | None  # None for a type that is not read


def read_records(paths: Iterable[Path]) -> Iterator[ExportRecord]:
    """Yield one record for each line."""
    for path in paths:
        with path.open("rb", buffering=_BLOCK_BYTES) as file:
            while lines := file.readlines(_BLOCK_BYTES):
                for line, resource in zip(lines, _decode_lines(lines), strict=True):
                    if resource:
                        key = (resource.resource_type, str(resource.id))
                        yield ExportRecord(key, list_owner_ids(resource), resource)
                    else:
                        # The line stands for the id, so that a record that is sent again is not stored twice.
                        yield ExportRecord((get_resource_type(line), line.hex()), (), None)


def _decode_lines(lines: list[bytes]) -> Sequence[Resource | None]:
    if (resources := read_lines(b"".join(lines))) and len(resources) == len(lines):
        return resources
    return [next(iter(read_document(line).resources), None) for line in lines]


def list_owner_ids(resource: Resource) -> tuple[str, ...]:
    if resource.resource_type == "Patient":
        return (str(resource.id),)
    if isinstance(resource, Appointment):
        keys = map(get_owner_key, resource.list_patients())
        return tuple(owner_id for key in keys for owner_id in _list_literal_ids(key))
    return _list_literal_ids(get_owner_key(resource.subject)) if isinstance(resource, ClinicalResource) else ()


@cache_by_size
def _list_literal_ids(owner_key: str) -> tuple[str, ...]:
    return (owner_id,) if (owner_id := parse_owner(owner_key).id) else ()


class RecordCatalogue:
    """Remembers the owners and key of each line that it reads, so that lines can be selected without decoding again."""

    def __init__(self) -> None:
        # For each line, its label, or None if it was dropped; and the hash of its key.
        self._files: list[tuple[Path, list[_Label | None], array[int]]] = []

    def read_records(
        self, paths: Iterable[Path], is_kept: Callable[[ExportRecord], bool] = lambda _: True
    ) -> Iterator[ExportRecord]:
        shared_labels: dict[_Label, _Label] = {}
        for path in paths:
            labels: list[_Label | None] = []
            self._files.append((path, labels, key_hashes := array("q")))
            for record in read_records([path]):
                key_hashes.append(hash(record.key))
                if is_kept(record):
                    label = (record.key[0], record.owner_ids)
                    labels.append(shared_labels.setdefault(label, label))
                    yield record
                else:
                    labels.append(None)

    def select_lines(self, patient_ids: set[str], excluded_keys: Iterable[RecordKey]) -> Iterator[tuple[str, bytes]]:
        """Yield the type and line of each kept record that has no owner, or one in `patient_ids`."""
        excluded_hashes = set(map(hash, excluded_keys))
        for path, labels, key_hashes in self._files:
            with path.open("rb", buffering=_BLOCK_BYTES) as lines:
                for line, label, key_hash in zip(lines, labels, key_hashes, strict=True):
                    if label and key_hash not in excluded_hashes:
                        resource_type, owner_ids = label
                        if not owner_ids or not patient_ids.isdisjoint(owner_ids):
                            yield resource_type, line


class RecordIndex:
    """The Patients of an export with their links, and the number of records that each search should find."""

    def __init__(self, records: Iterable[ExportRecord], queries: Sequence[Query]) -> None:
        self.links: dict[str, list[str]] = {}  # by Patient id, the ids that its `link` names
        # Hashes, because a record can be in two files and the ids of a large cohort would not fit in memory.
        self._id_hashes: dict[tuple[str, str], array[int]] = defaultdict(lambda: array("q"))
        self._last_updated, self._has_undated_record = _EARLIEST_INSTANT, False
        keys_by_type: dict[str, list[str]] = defaultdict(list)
        for query in queries:
            keys_by_type[query.resource_type].append(query.key)
        observation_queries = [query for query in queries if query.resource_type == "Observation"]
        match_observation = cache_by_size(partial(_match_queries, observation_queries))
        for record in records:
            self.add_links(record)
            self._add_update_time(record)
            if isinstance(resource := record.resource, Observation):
                query_keys = match_observation(bytes(resource.category), bytes(resource.code))
            else:
                query_keys = keys_by_type[record.key[0]]
            for key in query_keys:
                for owner_id in record.owner_ids:
                    self._id_hashes[key, owner_id].append(hash(record.key))

    @property
    def last_updated(self) -> datetime | None:
        """The latest `meta.lastUpdated` of a patient's record; None unless every such record has one."""
        return None if self._has_undated_record else self._last_updated

    def _add_update_time(self, record: ExportRecord) -> None:
        if record.resource and record.owner_ids and not self._has_undated_record:
            meta = record.resource.meta
            try:
                self._last_updated = max(self._last_updated, datetime.fromisoformat((meta and meta.last_updated) or ""))
            except (TypeError, ValueError):  # TypeError: it has no time zone
                self._has_undated_record = True

    def add_links(self, record: ExportRecord) -> None:
        if record.key[0] == "Patient":
            self.links[record.key[1]] = []
            if isinstance(record.resource, Patient):
                with suppress(*DECODE_ERRORS):  # the mapper reports a malformed link
                    self.links[record.key[1]] = get_linked_patient_ids(record.resource)

    def count_matches(self, query: Query, patient_ids: Iterable[str]) -> int:
        return len({item for patient_id in patient_ids for item in self._id_hashes.get((query.key, patient_id), ())})

    def find_connected(self, patient_ids: Collection[str]) -> set[str]:
        """Return `patient_ids` and every id that a chain of links, in either direction, joins to them."""
        neighbours: dict[str, set[str]] = defaultdict(set)
        for patient_id, linked_ids in self.links.items():
            for linked_id in linked_ids:
                neighbours[patient_id].add(linked_id)
                neighbours[linked_id].add(patient_id)
        connected, pending = set(patient_ids), list(patient_ids)
        while pending:
            new_ids = neighbours[pending.pop()] - connected
            connected |= new_ids
            pending += new_ids
        return connected


def _match_queries(queries: Sequence[Query], category: bytes, code: bytes) -> list[str]:
    """Return the keys of the searches that find an Observation with these elements."""
    keys = []
    for query in queries:
        name, _, values = query.filter.partition("=")
        if not _list_tokens(category if name == "category" else code).isdisjoint(map(unquote, values.split(","))):
            keys.append(query.key)
    return keys


@cache_by_size
def _list_tokens(concepts: bytes) -> frozenset[str]:
    codings = (coding for concept in decode_list(concepts, CodeableConcept) for coding in concept.coding or ())
    return frozenset(
        token for item in codings if item.code for token in (item.code, f"{item.system or ''}|{item.code}")
    )
