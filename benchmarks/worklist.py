"""The worklist, with an earlier run and outreach events. The demo EHR shares the process, so its time is counted."""

import tempfile
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import requests
from flask import Flask
from msgspec.structs import replace

from benchmarks.harness import BenchmarkRun
from cds_service.config.settings import Settings
from cds_service.demo.ehr import DemoEhr, EhrUser, RegisteredClient, ResourceStore, create_ehr_app
from cds_service.demo.loopback_server import serve_app
from cds_service.store import Store
from cds_service.store.outreach import OutreachEvent
from cds_service.web.app import create_app
from cds_service.web.components import get_components
from cds_service.workflows.rank.job import rank_files
from cds_service.workflows.rank.rows import OutreachRow, RunMetadata

NOW = datetime.now(UTC)
_SIMULATED_COUNT, _ASSIGNED_COUNT = 200, 20
# A tenth of the children have this many weekly contact attempts.
_ATTEMPT_COUNT = 10
_VIEWS = {
    "ranked": {},
    "due today": {"group": "due"},
    "sorted by name": {"sort": "name"},
    "search": {"search": "p199"},
}


def run_benchmark(bench: BenchmarkRun) -> None:
    run = rank_files([bench.simulate_clinic(_SIMULATED_COUNT)], Settings(), now=NOW, model="starter")
    for size in (200,) if bench.quick else (200, 2_000, 20_000):
        with tempfile.TemporaryDirectory(dir=bench.directory) as directory:
            _time_worklist(bench, Path(directory), run.metadata, _repeat_rows(run.rows, size))


def _repeat_rows(rows: list[OutreachRow], size: int) -> list[OutreachRow]:
    """Return `size` copies of `rows` under new ids, in the same order."""
    return [replace(rows[number * len(rows) // size], patient=f"p{number}") for number in range(size)]


def _fill_store(store: Store, ehr: str, metadata: RunMetadata, rows: list[OutreachRow]) -> None:
    earlier_date = NOW.date() - timedelta(days=14)
    store.runs.save_run(ehr, earlier_date, replace(metadata, as_of=earlier_date), rows, now=NOW)
    store.runs.save_run(ehr, NOW.date(), replace(metadata, compared_with=earlier_date), rows, now=NOW)
    user = EhrUser().reference
    create_event = partial(OutreachEvent, ehr=ehr, user=user, at=NOW, kind="assignment", assignee=user)
    store.outreach.add_events(create_event(patient=row.patient) for row in rows[:_ASSIGNED_COUNT])
    create_attempt = partial(OutreachEvent, ehr=ehr, user=user, kind="attempt", method="phone", result="reached")
    store.outreach.add_events(
        create_attempt(patient=row.patient, at=at, attempt_date=at.date())
        for row in rows[::10]
        for at in (NOW - timedelta(weeks=week) for week in range(_ATTEMPT_COUNT))
    )


def _time_worklist(bench: BenchmarkRun, directory: Path, metadata: RunMetadata, rows: list[OutreachRow]) -> None:
    patients = ResourceStore({"resourceType": "Patient", "id": row.patient} for row in rows)
    ehr = DemoEhr(origin="", records=patients, clients=[])

    def build_ehr_app(origin: str) -> Flask:
        ehr.origin = origin
        return create_ehr_app(ehr)

    def build_service_app(origin: str) -> Flask:
        table = {"fhir_server": ehr.fhir_url, "outreach_users": [EhrUser().reference]}
        app = create_app(Settings.model_validate({"public_url": origin, "ehr": [table]}, context=directory))
        stack.callback((components := get_components(app)).close)
        _fill_store(components.store, ehr.fhir_url, metadata, rows)
        ehr.clients = [RegisteredClient(redirect_uri=f"{origin}/smart/callback")]
        return app

    with ExitStack() as stack, requests.Session() as browser:
        stack.enter_context(serve_app(build_ehr_app))
        origin = stack.enter_context(serve_app(build_service_app))
        page = browser.get(f"{origin}/smart/launch/clinic", params=ehr.create_launch_parameters())
        assert 'id="row-25"' in page.text, page.text

        def get_view(parameters: dict[str, str]) -> None:
            browser.get(page.url, params=parameters).raise_for_status()

        timings = bench.time_calls(*(partial(get_view, parameters) for parameters in _VIEWS.values()), repeat=10)
    for name, timing in zip(_VIEWS, timings, strict=True):
        bench.record_timing(f"worklist: {name}", f"a run of {len(rows):,} simulated children", timing)
