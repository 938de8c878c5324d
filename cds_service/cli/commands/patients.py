"""The `assess`, `rank`, `refresh` and `check` commands."""

import sys
from datetime import UTC, date, datetime
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from cds_service.cli.options import PATHS_HELP, AsOf, Config, Model, Paths, Scheduler, read_settings, require_inputs
from cds_service.cli.terminal import report_progress
from cds_service.errors import ServiceError
from cds_service.workflows.safe_output import escape_control_characters
from fhir_mapping.errors import SourceError
from models.errors import ModelError

Force = Annotated[bool, typer.Option("--force", help="Save even if the records seem worse than the last run's.")]


def assess_patients(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="PATH", help=PATHS_HELP),
    ] = None,
    as_of: AsOf = None,
    model: Model = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON per Patient.")] = False,
    fhir: Annotated[str | None, typer.Option(metavar="URL", help="Read from this FHIR server, not from files.")] = None,
    patient: Annotated[str | None, typer.Option(metavar="ID", help="Only this Patient.")] = None,
    config: Config = None,
    scheduler: Scheduler = None,
) -> None:
    """Assess every patient in the files, or one on a FHIR server, as of today or --as-of."""
    if bool(paths) == bool(fhir) or (fhir and not patient):
        raise ServiceError("give either files to read, or --fhir URL with --patient ID")
    require_inputs(paths or (), model)
    settings = read_settings(config)

    from cds_service.cli.assessment_text import format_assessment, format_json_line
    from cds_service.config.site import load_site_config
    from cds_service.workflows.cohorts import assess_cohort, read_assessable_cohort

    site = load_site_config(settings, model, settings.find_ehr(fhir) if fhir else None)
    if site.notice:
        typer.echo(site.notice, err=True)
    formatter = partial(format_json_line if as_json else format_assessment, target=settings.hba1c_target)
    assess = partial(
        assess_cohort, as_of=as_of or date.today(), pack=site.pack, transform=formatter,
        options=settings.assessment_options, live=not as_of,
    )  # fmt: skip
    if fhir and patient:
        from cds_service.workflows.fhir_connection import fetch_patient_cohort

        outputs = assess(fetch_patient_cohort(fhir, patient, settings, site, on_warning=_print_server_warning))
    else:
        with (
            report_progress() as progress,
            read_assessable_cohort(paths or (), site, as_of=as_of, scheduler=scheduler, progress=progress) as cohort,
        ):
            outputs = assess(cohort, patient_id=patient and cohort.index.resolve_id(patient), progress=progress)
    sys.stdout.writelines(outputs if as_json else ("\n" * bool(index) + text for index, text in enumerate(outputs)))


def _print_server_warning(text: str) -> None:
    typer.echo(f"The server warns: {escape_control_characters(text)}", err=True)


def rank_patients(
    paths: Paths,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="The list, as FILE.csv or FILE.html.")] = None,
    model: Model = None,
    as_of: AsOf = None,
    top: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Write only the N highest risks, plus all unranked patients.")
    ] = None,
    previous: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="An earlier list, to show each child's change.")
    ] = None,
    save: Annotated[
        bool, typer.Option("--save", help="Save the run for the web list, and show changes since the last one saved.")
    ] = False,
    force: Force = False,
    ehr: Annotated[
        str | None, typer.Option(metavar="URL", help="The fhir_server that the files came from, if there are several.")
    ] = None,
    config: Config = None,
    scheduler: Scheduler = None,
) -> None:
    """Rank a clinic's children by their risk of admission for DKA, or with no model by published risk factors."""
    if out is None and not save:
        raise ServiceError("give --out FILE.csv, --out FILE.html or --save")
    require_inputs([*paths, previous] if previous else paths, model)
    settings = read_settings(config)

    from cds_service.workflows.rank.formatting import summarize_run
    from cds_service.workflows.rank.job import rank_files

    with report_progress() as progress:
        run = rank_files(
            paths,
            settings,
            now=datetime.now(UTC),
            out=out,
            model=model,
            as_of=as_of,
            top=top,
            previous=previous,
            save=save,
            force=force,
            ehr=ehr,
            scheduler=scheduler,
            progress=progress,
        )
    typer.echo("\n".join(map(escape_control_characters, summarize_run(run, top))))
    if out:
        typer.echo(f"Wrote {out}")
    if save:
        typer.echo("Saved for the web list")


def refresh_lists(
    config: Annotated[Path, typer.Option("--config", metavar="FILE", help="The settings file.")],
    ehr: Annotated[
        str | None, typer.Option(metavar="URL", help="Only this fhir_server.", show_default="every [[ehr]]")
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Export everything, not only the changes.")] = False,
    restart: Annotated[bool, typer.Option("--restart", help="Discard an incomplete export and restart.")] = False,
    force: Force = False,
) -> None:
    """Update the export, check it, rank the children and save the list. Run it every night."""
    settings = read_settings(config)

    from cds_service.workflows.rank.formatting import summarize_run
    from cds_service.workflows.refresh import refresh_ehr

    urls = [ehr] if ehr or not settings.ehr else [table.fhir_server for table in settings.ehr]
    failures = []
    for url in urls:
        try:
            with report_progress() as progress:
                result = refresh_ehr(
                    settings, now=datetime.now(UTC), ehr=url, full=full, restart=restart, force=force, progress=progress
                )
        except (ServiceError, SourceError, ModelError) as error:
            # One EHR's outage must not leave the other lists stale.
            failures.append(f"{url}: {error}" if len(urls) > 1 else str(error))
            continue
        export = result.export
        lines = [
            f"{url}: {'incremental' if export.is_incremental else 'full'} export of"
            f" {export.patients:,} patient{'s' * (export.patients != 1)} in {result.directory}.",
            *([f"The server's remarks are in {export.messages}."] if export.messages else []),
            *summarize_run(result.run, None),
            *(f"Wrote {path}" for path in result.lists),
            "Saved for the web list",
        ]
        typer.echo("\n".join(map(escape_control_characters, lines)))
    if failures:
        raise ServiceError("; ".join(failures))


def check_records(
    paths: Paths,
    as_of: AsOf = None,
    validate: Annotated[bool, typer.Option(help="Validate each resource of a mapped type against FHIR R4.")] = True,
    config: Config = None,
    scheduler: Scheduler = None,
) -> None:
    """Report data quality and unmapped codes, suggest mapping settings, and check the sample size for training."""
    require_inputs(paths)
    settings = read_settings(config)

    from cds_service.cli.check_text import format_findings
    from cds_service.workflows.check.findings import check_files

    with report_progress() as progress:
        findings = check_files(
            paths, settings, today=date.today(), as_of=as_of, validate=validate, scheduler=scheduler, progress=progress
        )
    typer.echo(format_findings(findings, validated=validate), nl=False)
    if findings.stopped_by:
        raise ServiceError(findings.stopped_by)
