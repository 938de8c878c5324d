"""The `train`, `pool`, `evaluate` and `study` commands."""

from datetime import date
from pathlib import Path
from typing import Annotated, Literal

import typer

from cds_service.cli.options import (
    AsOf,
    Config,
    DataEnd,
    Model,
    Paths,
    Scheduler,
    Seed,
    parse_date_option,
    read_settings,
    require_inputs,
)
from cds_service.cli.terminal import report_progress
from cds_service.output_paths import require_new_directory
from models.study.options import OUTCOME, Options

AlertPercent = Annotated[
    float, typer.Option(min=0.1, max=50, metavar="N", help="The top N% of today's children get a warning card.")
]
UnpooledReport = Annotated[
    Path | None,
    typer.Option(
        "--unpooled-report",
        metavar="FILE",
        help="Also write an HTML report with small groups shown, for internal review.",
    ),
]


def train_model(
    paths: Paths,
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="A new directory for the pack and its report.")],
    seed: Seed = 0,
    answers: Annotated[
        bool, typer.Option(help="Read intake answers (QuestionnaireResponse), if there are any.")
    ] = True,
    notes: Annotated[
        bool, typer.Option("--notes", help="Read notes (DocumentReference). The service must then be granted them.")
    ] = False,
    use_race: Annotated[
        bool, typer.Option("--use-race", help="Use race and ethnicity as model inputs, not only in the audit.")
    ] = False,
    alert_percent: AlertPercent = 5,
    prior: Annotated[
        Path | None,
        typer.Option("--prior", metavar="DIR", help="Start from other sites' statistics: the output of pool or train."),
    ] = None,
    data_end: DataEnd = None,
    unpooled_report: UnpooledReport = None,
    config: Config = None,
    scheduler: Scheduler = None,
) -> None:
    """Train a model pack on a clinic's records, and validate it."""
    require_inputs(paths)
    require_new_directory(out)
    settings = read_settings(config)

    from cds_service.workflows.train import train_pack

    with report_progress() as progress:
        result = train_pack(
            paths,
            out,
            settings,
            today=date.today(),
            end=data_end,
            prior=prior,
            seed=seed,
            answers=answers,
            notes=notes,
            use_race=use_race,
            alert_share=alert_percent / 100,
            unpooled_report=unpooled_report,
            scheduler=scheduler,
            progress=progress,
        )
    for line in result.report.summary:
        typer.echo(line)
    typer.echo(f"Wrote the pack {result.pack.id} to {out}. It reads {', '.join(result.pack.inputs)}.")
    typer.echo(f"Report: {out / 'report.html'}")


def pool_models(
    directories: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Each site's output directory of train, or an earlier pool.")
    ],
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="A new directory for the pack and its report.")],
    alert_percent: AlertPercent = 5,
    config: Config = None,
) -> None:
    """Make one model pack from several sites' aggregate statistics."""
    require_new_directory(out)

    from cds_service.workflows.pool import pool_directories
    from models.pooling.report import list_summary_lines

    result = pool_directories(directories, out, read_settings(config), alert_share=alert_percent / 100)
    for line in list_summary_lines(result.results):
        typer.echo(line)
    typer.echo(f"Wrote the pack {result.pack.id} to {out}. It reads {', '.join(result.pack.inputs)}.")
    typer.echo(f"Report: {out / 'report.html'}")


def evaluate_model(
    paths: Paths,
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="A new directory for the report.")],
    model: Model = None,
    recalibrate: Annotated[
        bool, typer.Option("--recalibrate", help="Make --out a new pack, with its risks recalibrated to these records.")
    ] = False,
    since: Annotated[
        date | None,
        typer.Option(
            "--since",
            parser=parse_date_option,
            metavar="DATE",
            help="The first date to test. Default: all dates; at the training clinic, those after its data.",
        ),
    ] = None,
    data_end: DataEnd = None,
    seed: Seed = 0,
    unpooled_report: UnpooledReport = None,
    config: Config = None,
    scheduler: Scheduler = None,
) -> None:
    """Validate a model pack on later records or another clinic's."""
    require_inputs(paths, model)
    require_new_directory(out)
    settings = read_settings(config)

    from cds_service.workflows.evaluate import evaluate_files

    with report_progress() as progress:
        result = evaluate_files(
            paths,
            out,
            settings,
            today=date.today(),
            model=model,
            recalibrate=recalibrate,
            since=since,
            end=data_end,
            seed=seed,
            unpooled_report=unpooled_report,
            scheduler=scheduler,
            progress=progress,
        )
    for line in result.report.summary:
        typer.echo(line)
    if recalibrate:
        typer.echo(f"Wrote the recalibrated pack {result.pack.id} to {out}")
    typer.echo(f"Report: {out / 'report.html'}")


def run_cohort_study(
    paths: Annotated[
        list[Path], typer.Argument(metavar="TABLE", help="A CSV or xlsx table, or the FHIR files of a cohort.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new directory for report.html and report.json.")],
    outcome: Annotated[str, typer.Option(metavar="COLUMN", help="The outcome's column.")] = OUTCOME,
    positive: Annotated[
        list[str] | None, typer.Option(metavar="VALUE", help="A value that counts as the outcome. May be repeated.")
    ] = None,
    cut_off: Annotated[
        float | None, typer.Option(metavar="NUMBER", help="The outcome is this number or more, such as 7.5.")
    ] = None,
    group: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The patient id column, for repeated measures.")
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="A column to exclude. May be repeated.")
    ] = None,
    categorical: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="A column of numeric codes. May be repeated.")
    ] = None,
    most_missing: Annotated[
        int, typer.Option(min=0, max=100, metavar="PERCENT", help="Exclude columns with more missing values.")
    ] = 30,
    criterion: Annotated[Literal["aic", "bic"], typer.Option(help="Selects the cluster count.")] = "aic",
    clusters: Annotated[int | None, typer.Option(min=2, max=15, metavar="N", help="A fixed cluster count.")] = None,
    resamples: Annotated[
        int, typer.Option(min=200, max=100_000, metavar="N", help="Bootstrap samples for the BCa intervals.")
    ] = 10_000,
    seed: Seed = 0,
    save_table: Annotated[
        bool, typer.Option("--save-table", help="Also write table.csv, a row for each child of a FHIR cohort.")
    ] = False,
    as_of: AsOf = None,
    config: Config = None,
) -> None:
    """Analyse a small cohort: bivariate tests, logistic regression, two-step clusters and a classification tree."""
    require_inputs(paths)
    require_new_directory(out)
    settings = read_settings(config)

    from cds_service.workflows.study import study_files

    options = Options(
        outcome=outcome,
        positive=positive or (),
        cut_off=cut_off,
        group=group,
        ignore=ignore or (),
        categorical=categorical or (),
        most_missing=most_missing / 100,
        criterion=criterion,
        clusters=clusters,
        resamples=resamples,
        seed=seed,
    )
    with report_progress() as progress:
        result = study_files(
            paths, out, settings, options, today=date.today(), as_of=as_of, save_table=save_table, progress=progress
        )

    excluded_columns = result.study.data.left_out
    lines = [*result.findings, *(f"Caution: {line}" for line in result.cautions)]
    if excluded_columns:
        lines.append(f"Columns left out (the report says why): {', '.join(excluded_columns)}.")
    lines += [f"Outcome: {result.outcome_definition}", f"Conclusion: {result.conclusion}"]
    typer.echo("\n".join(lines))
    typer.echo(f"Wrote {out / 'report.html'} and report.json", err=True)
