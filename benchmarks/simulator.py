"""Simulating a clinic, and the demo."""

import subprocess
import time
from itertools import count
from tempfile import TemporaryDirectory

import urllib3

from benchmarks.harness import CLINIC_END, COMMAND, BenchmarkRun, Timing, measure_resident_mb
from cds_service.demo.examples import select_demo_patients
from cds_service.demo.simulator import Clinic


def run_benchmark(bench: BenchmarkRun) -> None:
    _time_patient(bench)
    for patients in (20,) if bench.quick else (200, 2_000):
        for options in ((), ("--gzip",), ("--format", "tables")):
            with TemporaryDirectory(dir=bench.directory) as out:
                timing = bench.time_command(
                    "simulate", "--patients", patients, "--seed", bench.seed, *options, "--out", out
                )
            bench.record_timing(" ".join(["simulate", *options]), f"{patients:,} children", timing)
    _time_demo(bench)


def _time_patient(bench: BenchmarkRun) -> None:
    clinic, numbers = Clinic(seed=bench.seed, end=CLINIC_END), count()
    [timing] = bench.time_calls(lambda: clinic.child(next(numbers)).resources())
    bench.record_timing("Clinic.child(n).resources()", "one child", timing)


def _time_demo(bench: BenchmarkRun) -> None:
    start = time.perf_counter()
    with subprocess.Popen([COMMAND, "demo", "--port", "0"], stdout=subprocess.PIPE, text=True) as demo:
        try:
            address = next(word for word in demo.stdout.readline().split() if word.startswith("http"))
            bench.record_timing(
                "demo, until it prints its address",
                "",
                Timing(time.perf_counter() - start, measure_resident_mb(demo.pid)),
            )
            sizes = sorted(
                (len(child.build_chart()), child.id)
                for child in select_demo_patients(CLINIC_END)[0]
                if child.admissions
            )
            for size, patient in (sizes[0], sizes[-1]):
                [timing] = bench.time_calls(
                    lambda patient=patient: _open_chart(f"{address}ehr/chart/{patient}"), repeat=30
                )
                bench.record_timing("demo, opening a chart (two hooks)", f"{size:,} resources", timing)
        finally:
            demo.terminate()


def _open_chart(url: str) -> None:
    page = urllib3.request("GET", url).data
    if page.count(b"<article") != 2:
        raise RuntimeError(f"expected two cards at {url}")
