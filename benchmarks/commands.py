"""`assess`, `check` and the Python API."""

import json
import os
import sys
from pathlib import Path

from benchmarks.harness import CLINIC_END, BenchmarkRun
from cds_service.api import Assessor
from cds_service.demo.simulator import Clinic

_FRAME_SCRIPT = """
from datetime import UTC, datetime
from cds_service import api
path, as_of, settings = {path!r}, "{as_of}", api.load_settings(None)
assert len({expression})
"""
_FRAME_EXPRESSIONS = {
    "`Assessor.files().to_frame()`": "api.Assessor('starter').files(path, as_of).to_frame()",
    "`rank_files().to_frame()`": (
        "api.rank_files(path, settings, now=datetime.now(UTC), as_of=as_of, model='starter').to_frame()"
    ),
    "`load_features`": "api.load_features(path, settings)",
}


def run_benchmark(bench: BenchmarkRun) -> None:
    charts = (Clinic(seed=bench.seed, end=CLINIC_END).child(number).resources() for number in range(200))
    assessor = Assessor("starter")
    chart = next(
        candidate
        for candidate in charts
        if 380 < len(candidate) < 420 and assessor.bundle(_encode_bundle(candidate), CLINIC_END)[0].dka
    )
    results = [resource for resource in chart if resource["resourceType"] == "Observation"]
    large_chart = chart + [results[number % len(results)] | {"id": f"more-{number}"} for number in range(50_000)]
    for name, resources in (
        (f"one chart of {len(chart)} resources", chart),
        ("one chart of 50,000 Observations", large_chart),
    ):
        path = bench.directory / "chart.json"
        path.write_bytes(text := _encode_bundle(resources))
        [timing] = bench.time_calls(lambda text=text: assessor.bundle(text, CLINIC_END), repeat=30)
        bench.record_timing("`Assessor.bundle`", name, timing)
        _time_assess(bench, name, path)

    inputs = {f"{size:,} children": bench.simulate_clinic(size) for size in ((50,) if bench.quick else (180, 1_800))}
    for name, path in inputs.items():
        for interface, expression in _FRAME_EXPRESSIONS.items():
            script = _FRAME_SCRIPT.format(path=str(path), as_of=CLINIC_END, expression=expression)
            bench.record_timing(interface, name, bench.time_process([sys.executable, "-c", script]))
    if public_data := os.environ.get("T1D_CDS_TEST_DATA"):
        inputs |= {
            "Synthea, 13 charts": Path(public_data, "fhir-synthea"),
            "MIMIC demo": Path(public_data, "fhir-mimic-iv-demo"),
        }
    for name, path in inputs.items():
        _time_assess(bench, name, path)
        bench.record_timing("`check --no-validate`", name, bench.time_command("check", path, "--no-validate"))
        bench.record_timing("`check`", name, bench.time_command("check", path))


def _time_assess(bench: BenchmarkRun, name: str, path: Path) -> None:
    timing = bench.time_command("assess", path, "--model", "starter", "--as-of", CLINIC_END, "--json")
    bench.record_timing("`assess --json`", name, timing)


def _encode_bundle(resources: list[dict]) -> bytes:
    return json.dumps({"resourceType": "Bundle", "entry": [{"resource": resource} for resource in resources]}).encode()
