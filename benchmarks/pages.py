"""The child's page, with the chart at hand and with the chart read from the demo EHR on loopback."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import date, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import msgspec
import requests

from benchmarks.harness import BenchmarkRun
from cds_service.config.settings import build_sandbox_settings
from cds_service.demo.ehr import DemoEhr, RegisteredClient, ResourceStore, create_ehr_app
from cds_service.demo.ehr.records import Resource
from cds_service.demo.loopback_server import get_listener_origin, open_listener, serve_on_listener
from cds_service.demo.simulator import Clinic
from cds_service.web.app import create_app
from cds_service.web.components import Components, get_components
from fhir_mapping.client.paging import read_page
from fhir_mapping.client.search import FetchedChart

GOAL_SECONDS = 0.150


def run_benchmark(bench: BenchmarkRun) -> None:
    chart = _select_longest_chart(bench.seed)
    for size in (len(chart), 4_000) if bench.quick else (len(chart), 4_000, 50_000):
        _time_page(bench, _pad_chart(chart, size), is_typical=size <= 4_000)


def _time_page(bench: BenchmarkRun, resources: list[Resource], *, is_typical: bool) -> None:
    patient, input_label = resources[0]["id"], f"{len(resources):,} resources"
    with _serve_apps(resources) as (ehr, components), requests.Session() as browser:
        bundle = {"resourceType": "Bundle", "entry": [{"resource": item} for item in resources]}
        chart = FetchedChart([read_page(msgspec.json.encode(bundle))])

        def get_page() -> None:
            assert 'id="risk"' in browser.get(page.url).text

        def post_what_if() -> None:
            assert "With your answers" in browser.post(page.url, answers).text

        with patch.object(components.gateway, "fetch_chart", return_value=chart):
            page = browser.get(
                f"{components.settings.get_public_url()}/smart/launch", params=ehr.create_launch_parameters(patient)
            )
            answers = {"csrf": re.findall(r'name="csrf" value="(.+?)"', page.text)[0], "hba1c": "7.5"}
            cached_timing, what_if_timing = bench.time_calls(get_page, post_what_if, repeat=40)
        bench.record_timing("child's page, chart at hand", input_label, cached_timing)
        bench.record_timing("what-if, chart at hand", input_label, what_if_timing)
        # On the largest chart, a fetch would time little but the demo EHR's own paging.
        if is_typical:
            bench.record_timing(
                "child's page, chart fetched",
                input_label,
                bench.time_calls(get_page, repeat=20)[0],
                "with the demo EHR's time",
            )
            measured = f"{cached_timing.seconds * 1000:.0f} ms"
            bench.record_goal(
                f"child's page within 150 ms at {input_label}", measured, cached_timing.seconds <= GOAL_SECONDS
            )


def _select_longest_chart(seed: int) -> list[Resource]:
    """The longest chart of the first children who are under 18, followed to today, and have had DKA."""
    today = date.today()
    children = map(Clinic(seed=seed, end=today).child, range(1, 200))
    followed = [
        item for item in children if item.trajectory.last >= item.trajectory.end and item.trajectory.diabetes == "type1"
    ]
    return max((item.resources() for item in followed if item.admissions and item.view(today).age < 18), key=len)


def _pad_chart(resources: list[Resource], size: int) -> list[Resource]:
    """Charts grow by vital signs: here, heart rates spread over five years."""
    heart_rate = next(item for item in resources if "8867-4" in str(item.get("code")))
    days = [(date.today() - timedelta(n % 1826)).isoformat() for n in range(size - len(resources))]
    return resources + [
        heart_rate | {"id": f"beat{n}", "effectiveDateTime": day, "issued": None} for n, day in enumerate(days)
    ]


@contextmanager
def _serve_apps(resources: list[Resource]) -> Iterator[tuple[DemoEhr, Components]]:
    with ExitStack() as stack:
        service_listener, ehr_listener = stack.enter_context(open_listener(0)), stack.enter_context(open_listener(0))
        client = RegisteredClient(redirect_uri=f"{get_listener_origin(service_listener)}/smart/callback")
        ehr = DemoEhr(origin=get_listener_origin(ehr_listener), records=ResourceStore(resources), clients=[client])
        directory = Path(stack.enter_context(TemporaryDirectory()))
        app = create_app(
            build_sandbox_settings(
                get_listener_origin(service_listener), [ehr.fhir_url], directory, deadline_seconds=60
            )
        )
        components = get_components(app)
        stack.callback(components.close)
        stack.enter_context(serve_on_listener(ehr_listener, create_ehr_app(ehr)))
        stack.enter_context(serve_on_listener(service_listener, app))
        yield ehr, components
