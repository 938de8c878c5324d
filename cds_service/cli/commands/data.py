"""The `export`, `import`, `simulate` and `seed` commands."""

from datetime import date
from pathlib import Path
from typing import Annotated, Literal

import typer

from cds_service.cli.options import Config, Model, Paths, Seed, parse_date_option, read_settings, require_inputs
from cds_service.cli.terminal import report_progress
from cds_service.output_paths import require_new_directory
from cds_service.workflows.safe_output import escape_control_characters


def export_records(
    fhir: Annotated[str, typer.Option(metavar="URL", help="The FHIR server's base URL.")],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="A new directory, or an earlier export to resume or replace.")
    ],
    config: Config = None,
    group: Annotated[str | None, typer.Option(metavar="ID", help="Only the members of this Group.")] = None,
    patients: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, metavar="FILE", help="Only these ids, one per line.")
    ] = None,
    method: Annotated[
        Literal["auto", "bulk", "crawl"], typer.Option(help="auto: Bulk Data if offered, else patient by patient.")
    ] = "auto",
    answers: Annotated[
        bool, typer.Option(help="Fetch intake answers (QuestionnaireResponse), as `train` reads them.")
    ] = True,
    notes: Annotated[bool, typer.Option("--notes", help="Also fetch notes (DocumentReference).")] = False,
    model: Model = None,
    restart: Annotated[bool, typer.Option("--restart", help="Discard an incomplete export and restart.")] = False,
    workers: Annotated[int, typer.Option(min=1, max=16, help="Concurrent downloads.")] = 2,
    poll: Annotated[
        float | None, typer.Option(min=0.1, metavar="SECONDS", help="The maximum Bulk Data polling interval.")
    ] = None,
    trust: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="Another base URL that may receive the access token.")
    ] = None,
) -> None:
    """Fetch a cohort from a FHIR server, by Bulk Data or patient by patient."""
    require_inputs((), model)
    settings = read_settings(config)

    from cds_service.workflows.export import export_from_server, read_patient_ids

    patient_ids = read_patient_ids(patients) if patients else []
    with report_progress() as progress:
        result = export_from_server(
            fhir, out, settings, today=date.today(), model=model, group=group, patient_ids=patient_ids, method=method,
            answers=answers, notes=notes, restart=restart, workers=workers, poll=poll, trusted_urls=trust or (),
            progress=progress,
        )  # fmt: skip
    method_text = "by Bulk Data" if result.method == "bulk" else "one by one"
    typer.echo(f"Exported {result.patients:,} patient{'s' * (result.patients != 1)} to {out}, {method_text}.")
    if result.messages:
        typer.echo(f"The server's remarks are in {result.messages}.")


def import_records(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH", help="CSV, Excel or Parquet tables, or directories of these.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new directory, or an earlier import to replace.")],
    config: Config = None,
) -> None:
    """Convert warehouse tables to the FHIR NDJSON that the other commands read."""
    require_inputs(paths)
    settings = read_settings(config)

    from cds_service.workflows.table_import import import_tables
    from fhir_mapping.tables.suggestions import UnrecognizedNamesError

    try:
        with report_progress() as progress:
            result = import_tables(paths, out, settings, today=date.today(), progress=progress)
    except UnrecognizedNamesError as error:
        if error.settings_text:
            typer.echo(f"# Review these lines, add them to the settings, and pass --config.\n{error.settings_text}")
        raise
    counts_text = ", ".join(f"{name} {count:,}" for name, count in result.row_counts.items())
    typer.echo(f"Imported {sum(result.row_counts.values()):,} rows to {out}: {counts_text}.")
    for note in result.notes:
        typer.echo(escape_control_characters(note))


def simulate_clinic(
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new directory, for one file per resource type or table.")],
    patients: Annotated[int, typer.Option(min=1, max=1_000_000, metavar="N", help="The number of patients.")] = 100,
    seed: Seed = 0,
    end: Annotated[
        date | None,
        typer.Option(parser=parse_date_option, metavar="DATE", help="The last date of the data.", show_default="today"),
    ] = None,
    notes: Annotated[bool, typer.Option("--notes", help="Add clinic notes, as DocumentReferences.")] = False,
    compress: Annotated[bool, typer.Option("--gzip", help="Compress the files.")] = False,
    output_format: Annotated[
        Literal["fhir", "tables"], typer.Option("--format", help="FHIR NDJSON, or the CSV tables that `import` reads.")
    ] = "fhir",
) -> None:
    """Write a clinic of simulated children as FHIR NDJSON or as tables."""
    if notes and output_format == "tables":
        raise typer.BadParameter("--notes needs --format fhir, because no table holds notes")
    require_new_directory(out)

    from cds_service.demo.simulator import Clinic, write_clinic

    clinic = Clinic(seed=seed, end=end or date.today(), notes=notes)
    write_files, unit = write_clinic, "resources"
    if output_format == "tables":
        from cds_service.demo.simulator.table_output import write_clinic_tables

        write_files, unit = write_clinic_tables, "rows"
    with report_progress() as progress:
        counts = write_files(clinic, patients, out, compress=compress, progress=progress)
    print(f"Wrote {patients:,} simulated children ({counts.total():,} {unit}, up to {clinic.end}) to {out}")


def seed_test_server(
    paths: Paths,
    fhir: Annotated[str, typer.Option(metavar="URL", help="The test server's base URL.")],
    config: Config = None,
) -> None:
    """Load simulated children into a test server. Records that are not tagged as simulated are refused."""
    require_inputs(paths)
    settings = read_settings(config)

    from cds_service.demo.seed import seed_server
    from cds_service.workflows.fhir_connection import connect_to_server

    client = connect_to_server(fhir, settings, (), writing=True)
    with report_progress() as progress:
        result = seed_server(paths, client, progress)
    count_text = f"{len(result.patient_ids):,} simulated {'child' if len(result.patient_ids) == 1 else 'children'}"
    typer.echo(
        f"Loaded {count_text} ({result.resource_count:,} records) into {client.base_url}. "
        f"First id: {result.patient_ids[0]}"
    )
