"""Importing warehouse tables."""

import csv
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from benchmarks.harness import BenchmarkRun
from fhir_mapping.tables.schema import TABLES

Frames = dict[str, pd.DataFrame]

_GOAL_ROW_COUNT = 5_000_000
_ID_COLUMNS = ("patient_id", "encounter_id")


def run_benchmark(bench: BenchmarkRun) -> None:
    template = bench.simulate_clinic(20 if bench.quick else 1_000, "--format", "tables")
    for min_row_count in (10_000,) if bench.quick else (_GOAL_ROW_COUNT // 5, _GOAL_ROW_COUNT):
        with TemporaryDirectory(dir=bench.directory) as directory:
            tables, out = Path(directory, "tables"), Path(directory, "out")
            row_count = replicate_tables(template, tables, min_row_count)
            timing = bench.time_command("import", tables, "--out", out)
        bench.record_timing("import", f"{row_count:,} CSV rows", timing, f"{row_count / timing.seconds:,.0f} rows/s")
    if not bench.quick:
        measured = f"{timing.seconds:.0f} s, {timing.peak_mb:.0f} MB"
        bench.record_goal(
            "5 million rows in a minute and 1 GB", measured, timing.seconds < 60 and timing.peak_mb < 1000
        )
    _time_conversion(bench, "Parquet", template, _convert_to_parquet)
    _time_conversion(
        bench, "Excel", bench.simulate_clinic(20 if bench.quick else 100, "--format", "tables"), _convert_to_workbook
    )


def _time_conversion(bench: BenchmarkRun, name: str, template: Path, convert: Callable[[Frames, Path], None]) -> None:
    """Time the import of `template` in another file format, with typed dates."""
    frames = {path.stem: pd.read_csv(path, dtype=str) for path in template.glob("*.csv")}
    for table, frame in frames.items():
        for column in (column for column, spec in TABLES[table].columns.items() if spec.kind == "date"):
            frame[column] = pd.to_datetime(frame[column], format="ISO8601")
    with TemporaryDirectory(dir=bench.directory) as directory:
        convert(frames, Path(directory))
        timing = bench.time_command("import", directory, "--out", Path(directory, "out"))
    row_count = sum(map(len, frames.values()))
    bench.record_timing("import", f"{row_count:,} {name} rows", timing, f"{row_count / timing.seconds:,.0f} rows/s")


def _convert_to_parquet(frames: Frames, directory: Path) -> None:
    for name, frame in frames.items():
        frame.to_parquet(directory / f"{name}.parquet")


def _convert_to_workbook(frames: Frames, directory: Path) -> None:
    with pd.ExcelWriter(directory / "extract.xlsx") as writer:
        for name, frame in frames.items():
            frame.to_excel(writer, sheet_name=name, index=False)


def replicate_tables(template: Path, out: Path, min_row_count: int) -> int:
    """Repeat the clinic under new ids, and return the row count. `row_id` is dropped, as in most extracts."""
    out.mkdir()
    tables = {path.name: list(csv.DictReader(path.read_text().splitlines())) for path in template.glob("*.csv")}
    template_row_count = sum(map(len, tables.values()))
    copy_count = -(-min_row_count // template_row_count)
    for name, rows in tables.items():
        if not rows:
            continue
        with (out / name).open("w", newline="") as file:
            columns = [column for column in rows[0] if column != "row_id"]
            writer = csv.writer(file)
            writer.writerow(columns)
            for copy in range(copy_count):
                writer.writerows(
                    [f"{copy}-{row[key]}" if key in _ID_COLUMNS and row[key] else row[key] for key in columns]
                    for row in rows
                )
    return copy_count * template_row_count
