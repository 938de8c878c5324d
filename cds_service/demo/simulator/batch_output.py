"""Write a simulated clinic's files in batches of patients. The bytes do not depend on the worker count."""

import gzip
from collections import Counter
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from functools import partial
from pathlib import Path

from cds_service.demo.simulator.chart.writer import Resource
from cds_service.demo.simulator.clinic import Clinic
from cds_service.output_paths import write_directory_atomically
from fhir_mapping.cohort.workers import start_workers
from fhir_mapping.progress import Progress

_BATCH_SIZE = 25
# Below this count, starting worker processes takes longer than the work.
_MIN_PARALLEL_PATIENTS = 500

#: Record count and bytes, by file name without its suffix.
Lines = dict[str, tuple[int, bytes]]
#: Must be a module-level function, so that it can be pickled for worker processes.
ChartEncoder = Callable[[Iterable[list[Resource]]], Lines]
#: Patient numbers and their encoded records.
_EncodedBatch = tuple[range, Lines]


def write_batches(
    clinic: Clinic,
    patient_count: int,
    out: Path,
    *,
    first_lines: Lines,
    encode_charts: ChartEncoder,
    suffix: str,
    compress: bool,
    progress: Progress,
) -> Counter[str]:
    """Write `first_lines`, and then patients 0 to `patient_count` − 1. Return the record count of each file."""
    batches = [range(patient_count)[start : start + _BATCH_SIZE] for start in range(0, patient_count, _BATCH_SIZE)]
    encode_batch = partial(_encode_batch, clinic, encode_charts, compress)
    results = (
        _map_in_processes(encode_batch, batches)
        if patient_count >= _MIN_PARALLEL_PATIENTS
        else (encode_batch(batch) for batch in batches)
    )
    counts: Counter[str] = Counter()
    with write_directory_atomically(out) as output_directory, closing(results):

        def append_lines(lines: Lines) -> None:
            for name, (count, data) in lines.items():
                counts[name] += count
                with (output_directory / f"{name}{suffix}{'.gz' if compress else ''}").open("ab") as file:
                    file.write(data)

        append_lines(_compress_lines(first_lines) if compress else first_lines)
        for batch, lines in results:
            append_lines(lines)
            progress("Simulating children", batch.stop, patient_count)
    return +counts


def _map_in_processes(
    encode_batch: Callable[[range], _EncodedBatch], batches: list[range]
) -> Generator[_EncodedBatch, None, None]:
    """Yield the results of worker processes in the order of `batches`."""
    with start_workers() as workers:
        finished = workers.map(encode_batch, batches)
        pending: dict[range, Lines] = {}
        for batch in batches:
            while batch not in pending:
                pending.update([next(finished)])
            yield batch, pending.pop(batch)


def _encode_batch(clinic: Clinic, encode_charts: ChartEncoder, compress: bool, numbers: range) -> _EncodedBatch:
    lines = encode_charts(clinic.child(number).build_chart() for number in numbers)
    return numbers, _compress_lines(lines) if compress else lines


def _compress_lines(lines: Lines) -> Lines:
    # A gzip file may be a run of separately compressed members (RFC 1952, 2.2).
    return {name: (count, gzip.compress(data, compresslevel=2, mtime=0)) for name, (count, data) in lines.items()}
