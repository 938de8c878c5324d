"""Shared benchmark inputs, timers and results."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from datetime import date
from pathlib import Path

import psutil

#: The command under test, from the environment that runs the benchmarks.
COMMAND = str(Path(sys.executable).with_name("t1d-cds"))
#: Simulated clinics end here, so that runs on different days read the same records.
CLINIC_END = date(2026, 12, 31)


@dataclass
class Timing:
    seconds: float  # the median, where something was repeated
    peak_mb: float | None = None
    p99_seconds: float | None = None


@dataclass
class BenchmarkRun:
    directory: Path  # for inputs and outputs; simulated clinics in it are reused
    quick: bool = False  # small inputs only, to see that everything runs
    seed: int = 2718
    rows: list[dict[str, object]] = field(default_factory=list)
    missed_goals: list[str] = field(default_factory=list)

    def simulate_clinic(self, patients: int, *options: str, seed: int | None = None) -> Path:
        """Return the directory of a simulated clinic, and create it if it is absent."""
        seed = self.seed if seed is None else seed
        out = self.directory / f"clinic-{patients}-{seed}{''.join(options)}"
        if not out.exists():
            self.time_command(
                "simulate", "--patients", patients, "--seed", seed, "--end", CLINIC_END, *options, "--out", out
            )
        return out

    def time_command(self, *arguments: object) -> Timing:
        """Run `t1d-cds` once."""
        return self.time_process([COMMAND, *map(str, arguments)])

    def time_process(self, command: Sequence[str]) -> Timing:
        """Return the wall time and the peak resident memory of the whole process tree."""
        log = self.directory / "last-command.log"
        peak, start = 0.0, time.perf_counter()
        with log.open("wb") as errors, subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors) as process:
            while process.poll() is None:
                peak = max(peak, measure_resident_mb(process.pid))
                try:
                    process.wait(0.1)
                except subprocess.TimeoutExpired:
                    continue
            seconds = time.perf_counter() - start
        if process.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{log.read_text()[-2000:]}")
        return Timing(seconds, peak)

    def time_calls(self, *calls: Callable[[], object], repeat: int = 200) -> list[Timing]:
        """Time the calls interleaved, after a warm-up, so that their timings are comparable."""
        repeat = min(repeat, 5) if self.quick else repeat
        times: list[list[float]] = [[] for _ in calls]
        for _ in range(repeat + repeat // 10 + 1):
            for call, durations in zip(calls, times, strict=True):
                start = time.perf_counter()
                call()
                durations.append(time.perf_counter() - start)
        samples = [sorted(durations[-repeat:]) for durations in times]
        return [
            Timing(statistics.median(durations), p99_seconds=durations[int(0.99 * (repeat - 1))])
            for durations in samples
        ]

    def record_timing(self, interface: str, input_label: str, timing: Timing, note: str = "") -> None:
        self.rows.append({"interface": interface, "input": input_label, **asdict(timing), "note": note})
        duration = f"{timing.seconds * 1000:.1f} ms" if timing.seconds < 1 else f"{timing.seconds:.1f} s"
        memory = f"{timing.peak_mb:.0f} MB" if timing.peak_mb else ""
        print(f"| {interface} | {input_label} | {duration} | {memory} | {note} |", flush=True)

    def record_goal(self, name: str, measured: str, is_met: bool) -> None:
        """A goal that is missed fails the run, unless it is a quick one."""
        self.rows.append({"goal": name, "measured": measured, "holds": is_met})
        if not is_met:
            self.missed_goals.append(name)
        print(f"{'holds ' if is_met else 'MISSED'}  {name}: {measured}", flush=True)

    def save_results(self, path: Path) -> None:
        path.write_text(json.dumps(self.rows, indent=1))


def measure_resident_mb(pid: int) -> float:
    """Return the resident memory of a process and all its descendants."""
    try:
        parent = psutil.Process(pid)
        return sum(process.memory_info().rss for process in (parent, *parent.children(recursive=True))) / 1e6
    except psutil.NoSuchProcess:
        return 0
