"""Read a cohort from files: in memory if it is small, otherwise in parallel through on-disk partitions."""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from fhir_mapping.clinical.facts import DKA_CONCEPTS, Measurement
from fhir_mapping.clinical.scope import ChartScope
from fhir_mapping.clinical.timeline import InMemoryCohort, Timeline
from fhir_mapping.cohort.data_end import RecordDates
from fhir_mapping.cohort.origins import read_export_server
from fhir_mapping.cohort.workers import WorkerPool, start_workers
from fhir_mapping.errors import SourceError
from fhir_mapping.mapping.extract_periods import SignalCounts
from fhir_mapping.mapping.mapper import Mapper, build_timelines, list_resource_types
from fhir_mapping.mapping.merging import (
    Ownership,
    PatientGroup,
    build_timeline,
    check_absent_subjects,
    exclude_unowned,
    group_owners,
    log_omitted_patients,
)
from fhir_mapping.mapping.patient_index import PatientConflictError, PatientIndex
from fhir_mapping.mapping.record_columns import PatientIdentity, RecordColumns, RecordsByOwner
from fhir_mapping.mapping.records import ConditionRecord, EncounterRecord
from fhir_mapping.mapping.versions import Superseded, drop_sources, is_withdrawn
from fhir_mapping.parsing.files import ALL_BLOCKS, BLOCK_BYTES, FileBlock, InputFile, find_files, read_blocks
from fhir_mapping.parsing.references import Owner
from fhir_mapping.parsing.saved_pages import SavedPageTracker
from fhir_mapping.progress import Progress, ignore_progress
from fhir_mapping.temp_directory import create_temp_directory

if TYPE_CHECKING:  # imported on use, because it loads numpy
    from fhir_mapping.cohort.partitions import PartitionStore

T = TypeVar("T")
#: One worker task: files, each with the indexes of the blocks to read.
Shard = list[tuple[InputFile, range]]
#: By absolute directory, the server of the resources that state none.
_Servers = Mapping[Path, str]

#: Below this, starting processes costs more than it saves.
IN_MEMORY_BYTES = 48 << 20
_BUCKET_BYTES = 384 << 20  # of input. Every shard writes to every bucket, so smaller buckets multiply files
_MAX_SHARD_BYTES = 256 << 20
# Each reader decompresses the whole gzip file, so more readers gain little.
_MAX_GZIP_READERS = 4
_BATCH_PATIENT_COUNT = 32

_log = logging.getLogger(__name__)


@dataclass
class _CohortSummary:
    patients: list[PatientIdentity] = field(default_factory=list)
    owner_keys: set[str] = field(default_factory=set)
    dates: RecordDates = field(default_factory=RecordDates)
    signals: SignalCounts = field(default_factory=SignalCounts)
    types: set[str] = field(default_factory=set)
    pages: SavedPageTracker = field(default_factory=SavedPageTracker)

    def map_block(self, block: FileBlock, mapper: Mapper, server: str) -> RecordsByOwner:
        resources = block.parse_resources(self.pages, mapper.site.accepted_withheld)
        self.types |= list_resource_types(resources)
        charts = mapper.map_resources(resources, server)
        self.owner_keys.update(charts)
        self.signals.add(charts)
        for key, chart in charts.items():
            self.patients += chart.patients
            dates = set()
            for part in chart.parts:
                if type(part) is Measurement:
                    dates.add(part.event_date)
                elif type(part) is EncounterRecord and part.start and not part.withdrawn:
                    dates.add(part.start)
                elif type(part) is ConditionRecord and not DKA_CONCEPTS.isdisjoint(part.classification.diagnoses):
                    dates.update(filter(None, (part.recorded_date, part.onset and part.onset[0])))
            self.dates.add(key, dates)
        return charts

    def add(self, other: "_CohortSummary") -> None:
        self.patients += other.patients
        self.owner_keys |= other.owner_keys
        self.dates.merge(other.dates)
        self.signals.merge(other.signals)
        self.types |= other.types
        self.pages.merge(other.pages)

    def resolve_patients(self) -> tuple[PatientIndex, Ownership]:
        self.pages.check()
        index = PatientIndex(self.patients)
        ownership = group_owners(index, self.owner_keys)
        log_omitted_patients(index, ownership)
        if not index.survivors:
            raise SourceError("the files hold no Patient")
        return index, ownership


@dataclass(frozen=True)
class FileCohort:
    index: PatientIndex
    types: set[str]  # of the resources in the files
    _dates: RecordDates
    _signals: SignalCounts
    _map: Callable[[Callable[[Iterable[Timeline]], object]], Iterator[object]]
    scope: ChartScope = field(default_factory=ChartScope)

    @property
    def size(self) -> int:
        return len(self.index.survivors)

    @property
    def merges(self) -> dict[str, tuple[str, ...]]:
        """By surviving id, the ids merged into it."""
        return self.index.merges

    @property
    def missing_survivors(self) -> dict[str, str]:
        """By retired id, the surviving id whose Patient is not in the files. Their DKA history is unknown."""
        return self.index.missing_survivors

    def map(self, function: Callable[[Iterable[Timeline]], T]) -> Iterator[T]:
        return self._map(partial(_apply_scope, self.scope, function))  # type: ignore[return-value]

    def get_data_end(self, not_after: date) -> date:
        """Return the date of the latest encounter, measurement or DKA diagnosis up to `not_after`, except outliers."""
        return self._dates.get_end_date(not_after, self.size)


def _apply_scope(scope: ChartScope, function: Callable[[Iterable[Timeline]], T], timelines: Iterable[Timeline]) -> T:
    return function(replace(timeline, scope=scope) for timeline in timelines)


@contextmanager
def read_cohort(
    paths: Iterable[Path | str],
    mapper: Mapper,
    *,
    as_of: date | None = None,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
) -> Iterator[FileCohort]:
    """The cohort's scope ignores records after `as_of`.

    With a Dask `scheduler`, the files and TMPDIR must be on a file system that its workers share.
    """
    files = find_files(paths)
    directories = {file.path.parent for file in files}
    servers = {directory.absolute(): read_export_server(directory) for directory in directories}
    with ExitStack() as stack:
        read_files: Callable[[_Servers], FileCohort] = partial(_read_in_memory, files, mapper)
        if scheduler or sum(file.size for file in files) >= IN_MEMORY_BYTES:
            temp_directory = stack.enter_context(create_temp_directory())
            workers = stack.enter_context(start_workers(scheduler))
            read_files = partial(_read_partitioned, files, mapper, temp_directory, workers, progress)
        try:
            cohort = read_files(servers)
        except PatientConflictError:
            if len(directories) == 1:
                raise
            # Two patients with one id show that the directories are from different servers.
            cohort = read_files({path.absolute(): servers[path.absolute()] or str(path) for path in directories})
        scope = cohort._signals.restrict_scope(mapper.get_scope(cohort.types), cohort.get_data_end(as_of or date.max))
        yield replace(cohort, scope=scope)


def _read_in_memory(files: Sequence[InputFile], mapper: Mapper, servers: _Servers) -> FileCohort:
    summary, charts = _CohortSummary(), RecordsByOwner(RecordColumns)
    for batch in _read_shard([(file, ALL_BLOCKS) for file in files], mapper, servers, summary):
        for key, chart in batch.items():
            charts[key].extend(chart)
    index, ownership = summary.resolve_patients()
    cohort = InMemoryCohort(build_timelines(charts, ownership))
    _log_unowned(charts[key] for key in ownership.unowned_keys)
    return FileCohort(index, summary.types, summary.dates, summary.signals, cohort.map)


def _read_partitioned(
    files: Sequence[InputFile],
    mapper: Mapper,
    directory: Path,
    workers: WorkerPool,
    progress: Progress,
    servers: _Servers,
) -> FileCohort:
    from fhir_mapping.cohort.partitions import MAX_PARTITIONS, PartitionStore

    bucket_count = min(max(sum(file.size for file in files) // _BUCKET_BYTES, 12 * workers.count), MAX_PARTITIONS)
    store = PartitionStore(Path(tempfile.mkdtemp(dir=directory)), bucket_count)
    summary, shards = _CohortSummary(), split_into_shards(files, workers.count)
    progress("Reading records", 0, len(shards))
    for done_count, shard_summary in enumerate(
        workers.map(partial(_partition_shard, mapper, servers, store), shards), 1
    ):
        summary.add(shard_summary)
        progress("Reading records", done_count, len(shards))
    index, ownership = summary.resolve_patients()
    superseded = store.find_superseded(summary.owner_keys)
    unowned = drop_sources(dict(store.read_owners(ownership.unowned_keys)), superseded).values()
    exclude_unowned(unowned)
    check_absent_subjects(ownership, store.read_owners)
    _log_unowned(unowned)
    tasks = _assign_buckets(store, workers, ownership.groups.values(), superseded)
    return FileCohort(
        index, summary.types, summary.dates, summary.signals, partial(_map_buckets, workers, store, tasks)
    )


def _log_unowned(charts: Iterable[RecordColumns]) -> None:
    if record_count := sum(not is_withdrawn(record) for chart in charts for record in chart.to_records("")):
        _log.warning("Left out: %d records that name no patient", record_count)


@dataclass
class _BucketTask:
    bucket: int
    groups: list[PatientGroup] = field(default_factory=list)
    superseded: dict[str, set[str]] = field(default_factory=dict)


def _assign_buckets(
    store: "PartitionStore", workers: WorkerPool, groups: Iterable[PatientGroup], superseded: Superseded
) -> list[_BucketTask]:
    """Gather each patient's records in one bucket: retired ids and identifiers hash to others."""
    tasks = [_BucketTask(bucket) for bucket in range(store.bucket_count)]
    moves_by_bucket: dict[int, dict[str, int]] = defaultdict(dict)
    for group in groups:
        task = tasks[store.get_bucket(Owner(id=group.survivor.id).key)]
        task.groups.append(group)
        for key in group.owner_keys:
            if (bucket := store.get_bucket(key)) != task.bucket:
                moves_by_bucket[bucket][key] = task.bucket
            if key in superseded:
                task.superseded[key] = superseded[key]
    list(workers.map(store.relocate, list(moves_by_bucket.values())))
    return [task for task in tasks if task.groups]


def split_into_shards(files: Sequence[InputFile], worker_count: int) -> list[Shard]:
    """Split large files and combine small ones into shards of similar size, largest first."""
    total_bytes = sum(file.size for file in files)
    shard_bytes = min(max(total_bytes // (8 * worker_count), BLOCK_BYTES), _MAX_SHARD_BYTES)
    pieces: list[tuple[int, InputFile, range]] = []
    for input_file in files:
        file = replace(input_file, path=input_file.path.absolute())
        count = -(-file.size // shard_bytes) or 1
        if file.is_gzipped:
            count = min(count, worker_count, _MAX_GZIP_READERS)
            pieces += [(file.size // count, file, ALL_BLOCKS[index::count]) for index in range(count)]
        else:
            step = -(-file.size // BLOCK_BYTES // count) or 1
            pieces += [(file.size // count, file, range(index * step, (index + 1) * step)) for index in range(count)]
    shards: list[Shard] = []
    free_bytes = 0
    for size, file, block_indexes in sorted(pieces, key=lambda piece: -piece[0]):
        if size > free_bytes or not shards:
            shards.append([])
            free_bytes = shard_bytes
        shards[-1].append((file, block_indexes))
        free_bytes -= size
    return shards


def _read_shard(shard: Shard, mapper: Mapper, servers: _Servers, summary: _CohortSummary) -> Iterator[RecordsByOwner]:
    for file, block_indexes in shard:
        server = servers[file.path.parent.absolute()]
        for block in read_blocks(file, block_indexes):
            yield summary.map_block(block, mapper, server)


def _partition_shard(mapper: Mapper, servers: _Servers, store: "PartitionStore", shard: Shard) -> _CohortSummary:
    summary = _CohortSummary()
    store.write(_read_shard(shard, mapper, servers, summary))
    return summary


def _map_buckets(
    workers: WorkerPool, store: "PartitionStore", tasks: list[_BucketTask], function: Callable[[Iterable[Timeline]], T]
) -> Iterator[T]:
    for results in workers.map(partial(_process_bucket, store, function), tasks):
        yield from results


def _process_bucket(store: "PartitionStore", function: Callable[[Iterable[Timeline]], T], task: _BucketTask) -> list[T]:
    # Timelines are built lazily, so each is processed while it is in the CPU cache.
    medications = store.read_medications(task.bucket)
    patient_charts = store.read_patients(task.bucket, (group.owner_keys for group in task.groups))
    timelines = (
        build_timeline(group, drop_sources(charts, task.superseded), medications)
        for group, charts in zip(task.groups, patient_charts, strict=True)
    )
    return [function(chain([first], islice(timelines, _BATCH_PATIENT_COUNT - 1))) for first in timelines]
