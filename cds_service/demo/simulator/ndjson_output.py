"""Write a simulated clinic as one NDJSON file per resource type."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

import msgspec

from cds_service.demo.simulator.batch_output import Lines, write_batches
from cds_service.demo.simulator.chart.medications import build_shared_medications
from cds_service.demo.simulator.chart.writer import Resource
from cds_service.demo.simulator.clinic import Clinic
from fhir_mapping.progress import Progress, ignore_progress


def write_clinic(
    clinic: Clinic, patients: int, out: Path, *, compress: bool = False, progress: Progress = ignore_progress
) -> Counter[str]:
    """Write patients 0 to `patients` − 1 and return the resource counts by type."""
    return write_batches(
        clinic, patients, out, first_lines=_encode_charts([build_shared_medications()]), encode_charts=_encode_charts,
        suffix=".ndjson", compress=compress, progress=progress,
    )  # fmt: skip


def _encode_charts(charts: Iterable[list[Resource]]) -> Lines:
    encode_lines = msgspec.json.Encoder().encode_lines
    counts: Counter[str] = Counter()
    blocks: defaultdict[str, list[bytes]] = defaultdict(list)
    for chart in charts:
        by_type: defaultdict[str, list[Resource]] = defaultdict(list)
        for resource in chart:
            by_type[resource["resourceType"]].append(resource)
        for resource_type, resources in by_type.items():
            counts[resource_type] += len(resources)
            blocks[resource_type].append(encode_lines(resources))
    return {resource_type: (count, b"".join(blocks[resource_type])) for resource_type, count in counts.items()}
