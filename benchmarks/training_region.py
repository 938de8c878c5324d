"""`train`, `evaluate` and `load_features` on ten times the typical clinic. It needs 6 GB of disk."""

import tempfile
from pathlib import Path

from benchmarks.harness import BenchmarkRun
from benchmarks.training import TYPICAL_SIZE, time_clinic_commands

#: Half the time of the first release.
_MAX_TRAINING_SECONDS = 144
_MAX_PEAK_MB = 2000


def run_benchmark(bench: BenchmarkRun) -> None:
    if bench.quick:  # `training` runs the same commands
        return
    size = 10 * TYPICAL_SIZE
    with tempfile.TemporaryDirectory(dir=bench.directory) as directory:
        typical_timings = time_clinic_commands(bench, TYPICAL_SIZE, Path(directory))
    with tempfile.TemporaryDirectory(dir=bench.directory) as directory:
        timings = time_clinic_commands(bench, size, Path(directory))
    seconds = timings["train"].seconds
    goal = f"train on {size:,} children in {_MAX_TRAINING_SECONDS} s"
    bench.record_goal(goal, f"{seconds:.1f} s", seconds <= _MAX_TRAINING_SECONDS)
    for interface, timing in timings.items():
        goal = f"{interface} on {size:,} children in under {_MAX_PEAK_MB:,} MB"
        bench.record_goal(
            goal, f"{timing.peak_mb:.0f} MB", timing.peak_mb is not None and timing.peak_mb < _MAX_PEAK_MB
        )
        growth = timing.seconds / typical_timings[interface].seconds
        bench.record_goal(f"{interface} grows no faster than its input", f"{growth:.1f}× for 10×", growth <= 10)
