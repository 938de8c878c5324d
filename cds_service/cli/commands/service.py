"""The `demo`, `serve`, `queries` and `doctor` commands."""

import json
import logging
import os
import signal
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from datetime import date
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cds_service.cli.options import Config, Model, read_settings, require_inputs
from cds_service.cli.terminal import format_fields
from cds_service.errors import ServiceError

if TYPE_CHECKING:
    from flask import Flask

    from cds_service.config.settings import Settings
    from cds_service.web.components import Components
    from cds_service.web.doctor import DiagnosticResult

_DIAGNOSTIC_LABEL_WIDTH = 38
_log = logging.getLogger(__name__)


def start_demo(
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="The port; 0 selects a free one.")] = 8000,
) -> None:
    """Run the service with a demo EHR of simulated children, on loopback only."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # SIGTERM then cleans up like Ctrl-C
    with suppress(KeyboardInterrupt):
        from cds_service.demo.loopback_server import configure_text_logging
        from cds_service.demo.runner import run_demo

        configure_text_logging()
        with run_demo(date.today(), port) as (ehr, _):
            print(f"The demo is at {ehr.origin}/ (Ctrl-C stops it)", flush=True)
            while True:
                time.sleep(3600)


def run_service(
    config: Config = None,
    sandbox: Annotated[
        bool,
        typer.Option(
            "--sandbox",
            help="For test data: starter model, callers unauthenticated, loopback only. --config adds settings.",
        ),
    ] = False,
    fhir: Annotated[
        list[str] | None,
        typer.Option("--fhir", metavar="URL", help="With --sandbox, a FHIR server that may be called."),
    ] = None,
    host: Annotated[str, typer.Option("--host", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option("--port", min=1, max=65535, metavar="N", help="The port to listen on.")] = 8000,
    workers: Annotated[int, typer.Option("--workers", min=1, max=256, help="Worker processes; use one per core.")] = 1,
) -> None:
    """Run the CDS Hooks service and the SMART app."""
    if not sandbox and config is None:
        raise ServiceError("give either --config FILE or, for test data, --sandbox")
    if fhir and not sandbox:
        raise ServiceError("--fhir goes with --sandbox; in production, name each server in an [[ehr]] table")

    from cds_service.config.settings import PUBLIC_FHIR_SANDBOXES, build_sandbox_settings, load_sandbox_settings
    from cds_service.web import server
    from fhir_mapping.client.server_urls import is_loopback, normalize_base_url
    from fhir_mapping.temp_directory import create_temp_directory

    base_url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    if sandbox and not is_loopback(base_url):
        raise ServiceError("--sandbox authenticates nobody, so it listens on loopback alone; leave out --host")
    with ExitStack() as stack:
        if sandbox:
            for url in fhir or ():
                normalize_base_url(url)
            directory = stack.enter_context(create_temp_directory())
            defaults = base_url, [*PUBLIC_FHIR_SANDBOXES, *(fhir or ())], directory
            settings: Settings = (
                load_sandbox_settings(config, *defaults) if config else build_sandbox_settings(*defaults)
            )
        else:
            settings = read_settings(config)
        log_fields = {"sandbox": sandbox, "model": settings.model, "silent": settings.silent}
        get_app = cache(partial(_create_app, settings))
        server.run_server(
            get_app,
            host=host,
            port=port,
            workers=workers,
            log_level=settings.log_level,
            on_ready=lambda: _log.info("discovery is at %s/cds-services", base_url, extra={"fields": log_fields}),
            on_worker_start=lambda: _get_components(get_app()).start(),
            on_exit=lambda: _get_components(get_app()).close(),
        )


def _create_app(settings: "Settings") -> "Flask":
    # Imported last because it is slow, so that invalid options and settings are reported at once.
    from cds_service.web.app import create_app

    return create_app(settings)


def _get_components(app: "Flask") -> "Components":
    from cds_service.web.components import get_components

    return get_components(app)


def print_queries(
    config: Config = None,
    model: Model = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON per EHR.")] = False,
) -> None:
    """Print the URLs, prefetch queries and scopes that an EHR's staff must enter."""
    require_inputs((), model)
    settings = read_settings(config)

    from cds_service.config.site import load_site_config
    from cds_service.web.hooks.registration import build_registration, format_registration

    registrations = [
        build_registration(settings, load_site_config(settings, model, ehr), ehr)
        for ehr in tuple(settings.ehr) or (None,)
    ]
    print(
        "\n".join(map(json.dumps, registrations)) if as_json else "\n\n".join(map(format_registration, registrations))
    )


def diagnose_connections(
    config: Annotated[Path, typer.Option("--config", metavar="FILE", help="The settings file.")],
    patient: Annotated[
        str | None, typer.Option("--patient", metavar="ID", help="Run each query for this FHIR Patient id.")
    ] = None,
    fhir: Annotated[str | None, typer.Option("--fhir", metavar="URL", help="Check only this configured EHR.")] = None,
) -> None:
    """Test keys, SMART discovery, the token, scopes and each query against the configured EHRs."""
    settings = read_settings(config)

    from cds_service.web.doctor import check_ehr, check_settings
    from cds_service.workflows.fhir_connection import TOKEN_VARIABLE

    ehrs = settings.ehr
    if fhir:
        if (selected_ehr := settings.find_ehr(fhir)) is None:
            raise ServiceError(f"--fhir {fhir} is not the fhir_server of an [[ehr]] table in {config}")
        ehrs = [selected_ehr]
    access_token = os.environ.get(TOKEN_VARIABLE, "").strip() or None
    if access_token and patient and len(ehrs) > 1:
        raise ServiceError(f"{TOKEN_VARIABLE} must not be sent to several EHRs; select its EHR with --fhir")
    status_counts = _print_results(f"Settings {config}", check_settings(settings))
    for ehr in ehrs:
        status_counts += _print_results(f"EHR {ehr.fhir_server}", check_ehr(settings, ehr, patient, access_token))
    summary = ", ".join(f"{status_counts[status]} {status}" for status in ("failed", "warning", "skipped", "ok"))
    if status_counts["failed"]:
        raise ServiceError(f"checks: {summary}")
    print(f"Checks: {summary}")


def _print_results(heading: str, results: Iterable["DiagnosticResult"]) -> Counter[str]:
    """Print each result as it arrives, and return the number with each status."""
    print(heading, flush=True)
    status_counts: Counter[str] = Counter()
    for result in results:
        status_counts[result.status] += 1
        status = result.status.upper() if result.status == "failed" else result.status
        duration = "" if result.seconds is None else f"{result.seconds * 1000:,.0f} ms"
        values = [result.detail, *([f"-> {result.remedy}"] if result.remedy else [])]
        print(
            *format_fields([(f"{status:<8}{result.name:<21}{duration:>9}", values)], _DIAGNOSTIC_LABEL_WIDTH),
            sep="\n",
            flush=True,
        )
    print(flush=True)
    return status_counts
