"""The `records`, `backup` and `restore` commands."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cds_service.cli.options import Config, read_settings
from cds_service.errors import ServiceError
from cds_service.workflows.safe_output import escape_control_characters

if TYPE_CHECKING:
    from cds_service.store import Store
    from cds_service.store.audit_queries import AuditFilter

_DATE_FORMATS = ["%Y-%m-%d"]


def query_audit_records(
    config: Config = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Export: in full to FILE.ndjson, or as a table to FILE.csv.")
    ] = None,
    card: Annotated[str | None, typer.Option(metavar="UUID", help="Explain one past card.")] = None,
    since: Annotated[
        datetime | None, typer.Option(formats=_DATE_FORMATS, metavar="DATE", help="The first date, in UTC.")
    ] = None,
    until: Annotated[
        datetime | None, typer.Option(formats=_DATE_FORMATS, metavar="DATE", help="The last date, in UTC.")
    ] = None,
    ehr: Annotated[str | None, typer.Option(metavar="URL", help="Only the EHR with this fhir_server.")] = None,
    patient: Annotated[str | None, typer.Option(metavar="ID", help="Only this child, under any merged id.")] = None,
    runs: Annotated[bool, typer.Option("--runs", help="Export the saved outreach lists instead.")] = False,
    contacts: Annotated[bool, typer.Option("--contacts", help="Export the outreach log instead.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, one object per line.")] = False,
) -> None:
    """Summarize firing and override rates, explain a past card, or export assessments, runs or contacts."""
    if runs + contacts + (card is not None) > 1:
        raise ServiceError("give only one of --runs, --contacts and --card")
    if (runs or contacts) and not (out or as_json):
        raise ServiceError("--runs and --contacts need --out FILE or --json")
    if out and out.suffix.lower() not in (".ndjson", ".csv"):
        raise ServiceError(f"--out must end in .ndjson or .csv, found {out.name}")
    if since and until and since > until:
        raise ServiceError("--since is after --until")
    if not f"{card}{ehr}{patient}".isprintable():
        raise ServiceError("--card, --ehr and --patient must be plain text")
    settings = read_settings(config)
    if patient is not None and ehr is None and len(settings.ehr) > 1:
        raise ServiceError("the same id is another child at another EHR; give --ehr with --patient")

    from cds_service.cli import audit_format
    from cds_service.store import open_store
    from cds_service.store.audit_queries import AuditFilter, iter_audit_records
    from cds_service.store.merges import list_patient_ids
    from cds_service.store.rates import compute_card_rates
    from cds_service.store.tables import encode_json
    from cds_service.workflows.audit_export import export_audit_records

    selection = AuditFilter(
        since=since and since.replace(tzinfo=UTC),
        before=until and min(until, datetime(9999, 1, 1)).replace(tzinfo=UTC) + timedelta(days=1),
        ehr=ehr and ehr.rstrip("/"),
        card=card,
    )
    with closing(open_store(settings.database_url, create=False)) as store:
        if patient is not None:
            patient_ids = list_patient_ids(store.database, selection.ehr, patient.removeprefix("Patient/"))
            selection = replace(selection, patient_ids=patient_ids)
        if runs or contacts:
            _export_outreach(store, selection, out, is_runs=runs)
            return
        records = iter_audit_records(store.database, selection)
        if (first := next(records, None)) is None:
            if card is not None:
                raise ServiceError(f"no card {card!r} is on record")
            typer.echo("No assessments are on record for this selection.", err=True)
        if out:
            export_audit_records(chain([first] if first else [], records), out)
            typer.echo(f"Wrote {out}", err=True)
        elif first and card is not None:
            _print_lines([encode_json(first)] if as_json else audit_format.describe_card(first, card), as_json)
        elif first:
            for rates in compute_card_rates(store.database, selection):
                _print_lines([encode_json(rates)] if as_json else [*audit_format.describe_rates(rates), ""], as_json)


def _export_outreach(store: "Store", selection: "AuditFilter", out: Path | None, *, is_runs: bool) -> None:
    from cds_service.store.tables import encode_json
    from cds_service.workflows import outreach_export
    from cds_service.workflows.audit_export import write_records

    if is_runs:
        records = outreach_export.iter_run_records(store, selection, is_csv=bool(out and out.suffix.lower() == ".csv"))
    else:
        records = outreach_export.iter_contact_records(store, selection)
    if (first := next(records, None)) is None:
        typer.echo(f"No {'runs' if is_runs else 'contacts'} are on record for this selection.", err=True)
    all_records = chain([first] if first else [], records)
    if out:
        write_records(out, outreach_export.RUN_COLUMNS if is_runs else outreach_export.CONTACT_COLUMNS, all_records)
        typer.echo(f"Wrote {out}", err=True)
    else:
        _print_lines(map(encode_json, all_records), as_json=True)


def _print_lines(lines: Iterable[str], as_json: bool) -> None:
    for line in lines:
        typer.echo(line if as_json else escape_control_characters(line))


def create_backup(
    out: Annotated[Path, typer.Option(metavar="FILE", help="The backup to write. An earlier backup is replaced.")],
    config: Config = None,
) -> None:
    """Write an integrity-checked copy of the SQLite database. The service may be running."""
    from cds_service.store.backups import back_up_database

    back_up_database(read_settings(config).database_url, out)
    typer.echo(f"Wrote {out}", err=True)


def restore_backup(
    backup_path: Annotated[Path, typer.Argument(metavar="FILE", help="A file that `t1d-cds backup` wrote.")],
    config: Config = None,
) -> None:
    """Replace the SQLite database with a backup, and keep the replaced file. Stop the service first."""
    from cds_service.store.backups import restore_database

    archive_path = restore_database(read_settings(config).database_url, backup_path, datetime.now(UTC))
    typer.echo(f"Restored {backup_path}", err=True)
    if archive_path:
        typer.echo(f"The replaced database is kept as {archive_path}. It holds patient data.", err=True)
