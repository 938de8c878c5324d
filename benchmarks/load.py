"""32 clients make 10,000 calls about different children: throughput, latency, correct cards and flat memory."""

import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPException
from itertools import islice
from typing import NamedTuple

from benchmarks.harness import BenchmarkRun, Timing
from benchmarks.hook_support import calls, servers
from benchmarks.hook_support.servers import DKA_PATH, Server, start_server

CLIENT_COUNT, WORKER_COUNT = 32, 2
BURST_CLIENT_COUNT = 300
MAX_MEMORY_GROWTH = 0.05
MIN_CALLS_PER_SECOND, MAX_P99_SECONDS = 600, 0.1


class HookCall(NamedTuple):
    body: bytes
    risk: float  # the expected value, computed outside the service
    headers: dict[str, str]


class CallResult(NamedTuple):
    seconds: float
    outcome: str


def run_benchmark(bench: BenchmarkRun) -> None:
    total, patient_count = (320, 20) if bench.quick else (10_000, 500)
    # Risks must be unique, because they identify the patient of a card.
    charts = {risk: chart for chart, risk in islice(calls.iter_assessed_charts(bench.seed), patient_count)}
    bodies = [(calls.build_call_body(chart), risk) for risk, chart in charts.items()]
    key = servers.generate_key()
    hook_calls = [
        HookCall(*bodies[n % len(bodies)], servers.build_auth_header(key, DKA_PATH))
        for n in range(total + BURST_CLIENT_COUNT)
    ]
    listed_ids = [chart[0]["id"] for chart in charts.values()]
    command = servers.build_production_command(bench, key, "--workers", WORKER_COUNT, listed_ids=listed_ids)
    with start_server(bench, command) as server:
        input_label = (
            f"{CLIENT_COUNT} clients, {total:,} calls, {len(bodies)} children, with JWT, audit and a saved list"
        )
        _run_load_test(bench, server, hook_calls[:total], input_label)
        burst_results = _run_clients(server, hook_calls[total:], BURST_CLIENT_COUNT)
        _record_failures(bench, burst_results, f"a burst of {BURST_CLIENT_COUNT} calls")


def _run_load_test(bench: BenchmarkRun, server: Server, hook_calls: list[HookCall], input_label: str) -> None:
    results, memory, quarter = [], [], len(hook_calls) // 4
    start_time = time.perf_counter()
    for start in range(0, len(hook_calls), quarter):
        results += _run_clients(server, hook_calls[start : start + quarter], CLIENT_COUNT)
        memory.append(server.measure_worker_mb())
    rate = len(hook_calls) / (time.perf_counter() - start_time)
    percentiles = statistics.quantiles([result.seconds for result in results], n=100)
    timing = Timing(percentiles[49], max(memory), percentiles[98])
    bench.record_timing(
        "load",
        input_label,
        timing,
        f"p99 {percentiles[98] * 1000:.0f} ms, {rate:.0f} calls a second, {WORKER_COUNT} workers",
    )
    bench.record_goal(f"{MIN_CALLS_PER_SECOND} calls a second", f"{rate:.0f}", rate >= MIN_CALLS_PER_SECOND)
    bench.record_goal(
        f"p99 under {MAX_P99_SECONDS * 1000:.0f} ms",
        f"{percentiles[98] * 1000:.0f} ms",
        percentiles[98] < MAX_P99_SECONDS,
    )
    _record_failures(bench, results, input_label)
    steps = ", ".join(f"{mb:.0f}" for mb in memory)
    bench.record_goal(
        f"flat memory ({input_label})",
        f"{steps} MB after each quarter",
        memory[-1] <= max(memory[:2]) * (1 + MAX_MEMORY_GROWTH),
    )


def _record_failures(bench: BenchmarkRun, results: list[CallResult], input_label: str) -> None:
    failed, foreign = (sum(result.outcome == kind for result in results) for kind in ("failed", "foreign"))
    bench.record_goal(
        f"no failed call and no other child's card ({input_label})",
        f"{failed} and {foreign}",
        not failed and not foreign,
    )


def _run_clients(server: Server, hook_calls: list[HookCall], client_count: int) -> list[CallResult]:
    """Each client takes the next call from one queue as soon as it has a response."""
    run_client = partial(_run_client, server, iter(hook_calls))
    with ThreadPoolExecutor(client_count) as clients:
        futures = [clients.submit(run_client) for _ in range(client_count)]
    return [result for future in futures for result in future.result()]


def _run_client(server: Server, queue: Iterator[HookCall]) -> list[CallResult]:
    post, results = server.connect(), []
    for call in queue:
        start_time = time.perf_counter()
        try:
            (card,) = post(DKA_PATH, call.body, call.headers)["cards"]
            outcome = "own" if card["extension"]["t1d-cds"]["risk"] == call.risk else "foreign"
        except (RuntimeError, OSError, HTTPException, ValueError, KeyError):
            post, outcome = server.connect(), "failed"
        results.append(CallResult(time.perf_counter() - start_time, outcome))
    return results
