"""`t1d-cds rank` and `check`, against programs that only read the same files."""

import sys
from pathlib import Path

from benchmarks.cohort_shapes import SHAPES, SHORT_CHART_SIZE, reshape_clinic, write_short_charts
from benchmarks.harness import BenchmarkRun, Timing

PARSE_ONLY = """
import json, pathlib, sys
for path in pathlib.Path(sys.argv[1]).glob("*.ndjson"):
    with path.open(encoding="utf-8") as lines:
        for line in lines:
            json.loads(line)
"""
DUCKDB_GROUP_BY = """
import duckdb, sys
columns = {
    "resourceType": "VARCHAR", "id": "VARCHAR", "status": "VARCHAR", "subject": "STRUCT(reference VARCHAR)",
    "code": "STRUCT(coding STRUCT(system VARCHAR, code VARCHAR)[])", "effectiveDateTime": "VARCHAR",
    "valueQuantity": "STRUCT(value DOUBLE, unit VARCHAR)",
}
duckdb.sql(f'''
    CREATE TABLE groups AS
    SELECT subject.reference, code.coding[1].code, count(*), max(effectiveDateTime), avg(valueQuantity.value)
    FROM read_ndjson($files, columns = {columns}) GROUP BY ALL
''', params={"files": sys.argv[1] + "/*.ndjson"})
"""


def run_benchmark(bench: BenchmarkRun) -> None:
    for suffix in ("csv", "html"):
        timing = _time_rank(bench, bench.simulate_clinic(200), suffix)
        bench.record_timing(f"rank to {suffix}", "200 simulated children", timing)

    patient_count = 400 if bench.quick else 10_000
    label = f"{patient_count:,} children of {SHORT_CHART_SIZE} resources in one file"
    compare_with_parser(bench, write_short_charts(bench, patient_count), label, max_ratio=1)

    patient_count = 200 if bench.quick else 4_000
    clinic, label = bench.simulate_clinic(patient_count), f"{patient_count:,} simulated children"
    rank = compare_with_parser(bench, clinic, label, max_ratio=1)
    duckdb = bench.time_process([sys.executable, "-c", DUCKDB_GROUP_BY, str(clinic)])
    bench.record_timing("DuckDB, grouping by patient and code", label, duckdb)
    _record_ratio(bench, f"rank on {label} takes at most 2× DuckDB", rank.seconds / duckdb.seconds, 2)
    check = bench.time_command("check", clinic)
    bench.record_timing("check", label, check)
    _record_ratio(bench, f"check on {label} takes at most 1.5× rank", check.seconds / rank.seconds, 1.5)

    for shape in SHAPES:
        timing = _time_rank(bench, reshape_clinic(clinic, shape))
        note = f"{timing.seconds / rank.seconds:.2f}× the simulator's layout"
        bench.record_timing("rank to csv", f"{label}, {shape}", timing, note)


def compare_with_parser(bench: BenchmarkRun, clinic: Path, label: str, *, max_ratio: float) -> Timing:
    """Record the goal that `rank` takes at most `max_ratio` times as long as `json.loads`, and return its timing."""
    parse, rank = bench.time_process([sys.executable, "-c", PARSE_ONLY, str(clinic)]), _time_rank(bench, clinic)
    input_label = f"{label}, {sum(path.stat().st_size for path in clinic.glob('*.ndjson')) / 1e9:.1f} GB"
    bench.record_timing("json.loads on each line", input_label, parse)
    bench.record_timing("rank to csv", input_label, rank)
    goal = f"rank on {label} takes at most {max_ratio}× json.loads"
    _record_ratio(bench, goal, rank.seconds / parse.seconds, max_ratio)
    return rank


def _time_rank(bench: BenchmarkRun, clinic: Path, suffix: str = "csv") -> Timing:
    return bench.time_command("rank", clinic, "--model", "starter", "--out", bench.directory / f"rank.{suffix}")


def _record_ratio(bench: BenchmarkRun, goal: str, ratio: float, max_ratio: float) -> None:
    bench.record_goal(goal, f"{ratio:.2f}×", ratio <= max_ratio)
