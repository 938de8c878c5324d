"""`train`, `evaluate`, `pool` and `load_features` as an analyst runs them, with their reports."""

import sys
import tempfile
from pathlib import Path

from benchmarks.harness import COMMAND, BenchmarkRun, Timing

TYPICAL_SIZE = 1800
#: On `TYPICAL_SIZE` children: half the time of the first release.
_MAX_SECONDS = {"train": 19.5, "evaluate": 10}
#: `pool` reads only statistics, so the size of the second site does not affect its time.
_SECOND_SITE_SIZE = 150
_LOAD_FEATURES = """
import sys
from cds_service.api import load_features, load_settings
load_features(sys.argv[1], load_settings(None))
"""


def run_benchmark(bench: BenchmarkRun) -> None:
    patient_count = 300 if bench.quick else TYPICAL_SIZE
    with tempfile.TemporaryDirectory(dir=bench.directory) as name:
        directory, clinic = Path(name), bench.simulate_clinic(patient_count)
        timings = time_clinic_commands(bench, patient_count, directory)
        bench.time_command(
            "train", bench.simulate_clinic(_SECOND_SITE_SIZE, seed=bench.seed + 1), "--out", directory / "second"
        )
        for interface, arguments in {
            "evaluate --recalibrate": ("evaluate", clinic, "--model", "starter", "--recalibrate"),
            "pool": ("pool", directory / "pack", directory / "second"),
        }.items():
            timing = bench.time_command(*arguments, "--out", directory / arguments[0])
            bench.record_timing(interface, f"{patient_count:,} simulated children", timing)
    if not bench.quick:
        for interface, max_seconds in _MAX_SECONDS.items():
            seconds = timings[interface].seconds
            goal = f"{interface} on {TYPICAL_SIZE:,} children in {max_seconds} s"
            bench.record_goal(goal, f"{seconds:.1f} s", seconds <= max_seconds)


def time_clinic_commands(bench: BenchmarkRun, patient_count: int, output_directory: Path) -> dict[str, Timing]:
    """Time and record the interfaces that read one clinic. The pack is written to `output_directory`/pack."""
    clinic, timings = bench.simulate_clinic(patient_count), {}
    for interface, command in {
        "train": (COMMAND, "train", clinic, "--out", output_directory / "pack"),
        "evaluate": (COMMAND, "evaluate", clinic, "--model", "starter", "--out", output_directory / "report"),
        "load_features": (sys.executable, "-c", _LOAD_FEATURES, clinic),
    }.items():
        timings[interface] = bench.time_process(list(map(str, command)))
        bench.record_timing(interface, f"{patient_count:,} simulated children", timings[interface])
    return timings
