"""The `monitor` command."""

from datetime import date
from pathlib import Path
from typing import Annotated

import typer

from cds_service.cli.options import Config, DataEnd, Paths, Scheduler, Seed, read_settings, require_inputs
from cds_service.cli.terminal import report_progress
from cds_service.output_paths import require_new_directory


def monitor_programme(
    paths: Paths,
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="A new directory for report.html and report.json.")],
    config: Config = None,
    ehr: Annotated[
        str | None, typer.Option("--ehr", metavar="URL", help="The EHR's fhir_server, if the settings have several.")
    ] = None,
    data_end: DataEnd = None,
    seed: Seed = 0,
    scheduler: Scheduler = None,
) -> None:
    """Report whether the served lists and cards predicted admissions, and whether outreach helped."""
    require_inputs(paths)
    require_new_directory(out)
    settings = read_settings(config)

    from cds_service.workflows.monitor import monitor_files

    with report_progress() as progress:
        report = monitor_files(
            paths,
            out,
            settings,
            today=date.today(),
            end=data_end,
            ehr=ehr,
            seed=seed,
            scheduler=scheduler,
            progress=progress,
        )
    for line in report.summary:
        typer.echo(line)
    typer.echo(f"Report: {out / 'report.html'}")
