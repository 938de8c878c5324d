"""The hooks over HTTP, one worker each, beside a HealthChain service and a route that only parses the body."""

import json
from datetime import UTC, datetime
from functools import partial

from benchmarks.harness import BenchmarkRun, Timing
from benchmarks.hook_support import calls, servers
from benchmarks.hook_support.delayed_fhir_server import ROUND_TRIP_SECONDS
from benchmarks.hook_support.servers import DKA_PATH, Server, start_server
from cds_service.web.hooks.earlier_requests import REQUEST_QUERIES

GLYCAEMIC_PATH = "/cds-services/glycaemic-control"
# Resources: (times faster than HealthChain with calls alternating, at least; times the parse-only route, at most).
GOALS = {400: (40, 2), 4000: (100, 0.8)}


def run_benchmark(bench: BenchmarkRun) -> None:
    with start_server(bench, servers.build_sandbox_command()) as service:
        _compare_services(bench, service)
        memory, ready = service.measure_worker_mb(), service.ready_seconds
        bench.record_timing(
            "serve", "from the command to the first answer", Timing(ready, memory), "memory after the calls"
        )
        bench.record_goal(
            "a worker is ready in 2 s, under 250 MB", f"{ready:.2f} s, {memory:.0f} MB", ready < 2 and memory < 250
        )
        _time_feedback(bench, service)
        if not bench.quick:
            _time_large_chart(bench, service)
    _time_jwt_calls(bench)
    _time_incomplete_prefetch(bench)


def _require_risk(response: dict) -> None:
    (card,) = response["cards"]
    if not 0 < card["extension"]["t1d-cds"]["risk"] < 1:
        raise RuntimeError("the card has no risk")


def _compare_services(bench: BenchmarkRun, service: Server) -> None:
    with (
        start_server(bench, servers.build_module_command("parse_only")) as baseline_server,
        start_server(bench, servers.build_healthchain_command(), cwd=bench.directory) as healthchain_server,
    ):
        for size, (min_speedup, max_ratio) in GOALS.items():
            body, input_label = calls.build_call_body(calls.build_chart(size, bench.seed)), f"{size:,} resources"
            post = service.connect()
            dka, glycaemic = partial(post, DKA_PATH, body), partial(post, GLYCAEMIC_PATH, body)
            parse, healthchain = (
                partial(baseline_server.connect(), DKA_PATH, body),
                partial(healthchain_server.connect(), f"/cds{DKA_PATH}", body),
            )
            _require_risk(dka())
            # HealthChain answers a crash with 200 and no cards.
            if not (healthchain()["cards"] and glycaemic()["cards"]):
                raise RuntimeError("a service returned no card")
            interleaved_timing, healthchain_timing = bench.time_calls(dka, healthchain, repeat=20_000 // size + 10)
            dka_timing, baseline_timing, glycaemic_timing = bench.time_calls(dka, parse, glycaemic)
            bench.record_timing("dka-risk hook", input_label, dka_timing, f"{len(body) / 1e6:.2f} MB")
            bench.record_timing("glycaemic-control hook", input_label, glycaemic_timing)
            bench.record_timing("Flask, json.loads alone", input_label, baseline_timing)
            bench.record_timing("dka-risk hook, straight after a HealthChain call", input_label, interleaved_timing)
            bench.record_timing("HealthChain, one XGBoost model", input_label, healthchain_timing)
            speedup, ratio = (
                healthchain_timing.seconds / interleaved_timing.seconds,
                dka_timing.seconds / baseline_timing.seconds,
            )
            bench.record_goal(
                f"{min_speedup}× faster than HealthChain at {input_label}, calls alternating",
                # A call that follows HealthChain's finds the processor's caches cold.
                f"{speedup:.0f}× ({healthchain_timing.seconds / dka_timing.seconds:.0f}× with warm caches)",
                speedup >= min_speedup,
            )
            bench.record_goal(
                f"at most {max_ratio}× the parse-only route at {input_label}", f"{ratio:.2f}×", ratio <= max_ratio
            )


def _time_feedback(bench: BenchmarkRun, service: Server) -> None:
    post, body = service.connect(), calls.build_call_body(calls.build_chart(400, bench.seed))
    cards = [post(DKA_PATH, body)["cards"][0]["uuid"] for _ in range(100)]

    def send_feedback(count: int) -> None:
        # A new time makes each item new, so that each is really written.
        item = {"outcome": "overridden", "outcomeTimestamp": datetime.now(UTC).isoformat()}
        post(
            f"{DKA_PATH}/feedback", json.dumps({"feedback": [item | {"card": card} for card in cards[:count]]}).encode()
        )

    one, many = bench.time_calls(partial(send_feedback, 1), partial(send_feedback, 100), repeat=50)
    bench.record_timing("feedback", "1 item", one)
    bench.record_timing("feedback", "100 items", many)


def _time_large_chart(bench: BenchmarkRun, service: Server) -> None:
    chart = calls.build_chart(50_400, bench.seed)
    post, body = service.connect(), calls.build_call_body(chart)
    (timing,) = bench.time_calls(lambda: _require_risk(post(DKA_PATH, body)), repeat=5)
    timing.peak_mb = service.measure_worker_mb()
    observations = sum(resource["resourceType"] == "Observation" for resource in chart)
    bench.record_timing(
        "dka-risk hook", f"{observations:,} Observations", timing, f"{len(body) / 1e6:.0f} MB; memory after"
    )


def _time_jwt_calls(bench: BenchmarkRun) -> None:
    key, body = servers.generate_key(), calls.build_call_body(calls.build_chart(400, bench.seed))
    tokens = [servers.build_auth_header(key, DKA_PATH) for _ in range(250)]
    with start_server(bench, servers.build_production_command(bench, key)) as service:
        post = service.connect()
        (timing,) = bench.time_calls(lambda: _require_risk(post(DKA_PATH, body, tokens.pop())))
    bench.record_timing("dka-risk hook", "400 resources, RS384 token", timing)


def _time_incomplete_prefetch(bench: BenchmarkRun) -> None:
    chart, file = calls.select_chart_with_suggestion(bench.seed), bench.directory / "pages.json"
    file.write_text(json.dumps(calls.build_pages(chart)))
    optional_keys = {
        query.key for query in (*REQUEST_QUERIES, *(query for query in calls.QUERIES if query.is_best_effort))
    }
    prefetch = calls.build_prefetch(chart, with_medications=False)
    cases = {
        "nothing prefetched": ({}, 3),
        "no optional key prefetched": ({key: page for key, page in prefetch.items() if key not in optional_keys}, 2),
    }
    with start_server(bench, servers.build_module_command("delayed_fhir_server", file)) as fhir:
        url = f"http://127.0.0.1:{fhir.port}"
        with start_server(bench, servers.build_sandbox_command("--fhir", url)) as service:
            for name, (pages, max_round_trips) in cases.items():
                call = partial(
                    service.connect(), DKA_PATH, calls.build_call_body(chart, prefetch=pages, fhirServer=url)
                )
                if not call()["cards"][0].get("suggestions"):
                    raise RuntimeError("the card has no suggestion")
                (timing,) = bench.time_calls(call, repeat=30)
                round_trip_count = timing.seconds / ROUND_TRIP_SECONDS
                bench.record_timing("dka-risk hook", f"{name}, server 50 ms away", timing)
                bench.record_goal(
                    f"under {max_round_trips} round trips with {name}",
                    f"{round_trip_count:.1f}",
                    round_trip_count < max_round_trips,
                )
