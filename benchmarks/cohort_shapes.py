"""Simulated cohorts in the shapes that other producers write. Each is created once and then reused."""

import gzip
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import msgspec

from benchmarks.harness import CLINIC_END, BenchmarkRun
from cds_service.demo.simulator import Clinic
from cds_service.demo.simulator.chart.medications import build_shared_medications
from cds_service.output_paths import write_directory_atomically
from fhir_mapping.cohort.workers import start_workers

SHORT_CHART_SIZE = 50
_ONSET_RESOURCE_COUNT = 25
_BATCH_SIZE = 50
_LINES_PER_FILE = 1000
_DATE = re.compile(rb'"(\d{4}-\d\d-\d\d)')
_PATIENT_ID = re.compile(rb'"id":"(sim\d+-\d+)|$')


def write_short_charts(bench: BenchmarkRun, patient_count: int) -> Path:
    """Return a directory with one file, which holds the first and the last resources of each simulated chart."""
    out = bench.directory / f"short-{patient_count}-{bench.seed}"
    if not out.exists():
        numbers = range(patient_count)
        batches = [numbers[start : start + _BATCH_SIZE] for start in numbers[::_BATCH_SIZE]]
        with (
            write_directory_atomically(out) as directory,
            (directory / "all.ndjson").open("wb") as file,
            start_workers() as workers,
        ):
            file.write(msgspec.json.Encoder().encode_lines(build_shared_medications()))
            file.writelines(
                workers.map(partial(_encode_short_charts, Clinic(seed=bench.seed, end=CLINIC_END)), batches)
            )
    return out


def _encode_short_charts(clinic: Clinic, numbers: range) -> bytes:
    lines = []
    for number in numbers:
        chart = sorted(map(msgspec.json.encode, clinic.child(number).build_chart()), key=_find_first_date)
        del chart[_ONSET_RESOURCE_COUNT : _ONSET_RESOURCE_COUNT - SHORT_CHART_SIZE]
        lines += chart
    return b"\n".join([*lines, b""])


def _find_first_date(line: bytes) -> bytes:
    return match[1] if (match := _DATE.search(line)) else b""


def reshape_clinic(clinic: Path, shape: str) -> Path:
    """Return a directory with the records of `clinic` in `shape`, a key of `SHAPES`."""
    out = clinic.with_name(f"{clinic.name}-{shape.replace(' ', '-')}")
    if not out.exists():
        with write_directory_atomically(out) as directory:
            for name, data in SHAPES[shape](sorted(clinic.glob("*.ndjson"))):
                (directory / name).write_bytes(data)
    return out


def _sort_by_date(paths: list[Path]) -> Iterator[tuple[str, bytes]]:
    for path in paths:
        with path.open("rb") as lines:
            yield path.name, b"".join(sorted(lines, key=_find_first_date))


def _compress_files(paths: list[Path]) -> Iterator[tuple[str, bytes]]:
    return ((f"{path.name}.gz", gzip.compress(path.read_bytes(), compresslevel=6)) for path in paths)


def _split_files(paths: list[Path]) -> Iterator[tuple[str, bytes]]:
    for path in paths:
        with path.open("rb") as lines:
            for index, data in enumerate(iter(lambda lines=lines: b"".join(islice(lines, _LINES_PER_FILE)), b"")):
                yield f"{path.stem}.{index}.ndjson", data


def _build_bundles(paths: list[Path]) -> Iterator[tuple[str, bytes]]:
    entries_by_patient = defaultdict(list)
    for path in paths:
        for line in path.read_bytes().splitlines():
            entries_by_patient[_PATIENT_ID.search(line)[1] or b"shared"].append(b'{"resource":%b}' % line)
    for patient_id, entries in entries_by_patient.items():
        bundle = b'{"resourceType":"Bundle","type":"collection","entry":[%b]}' % b",".join(entries)
        yield f"{patient_id.decode()}.json", bundle


#: Functions from a clinic's files to the names and contents of new files.
SHAPES: dict[str, Callable[[list[Path]], Iterator[tuple[str, bytes]]]] = {
    "sorted by date": _sort_by_date,
    "gzipped": _compress_files,
    "in many files": _split_files,
    "as one Bundle each": _build_bundles,
}
