"""Options and argument checks that several commands share."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cds_service.errors import ServiceError
from fhir_mapping.errors import SourceError
from models.errors import ModelError

if TYPE_CHECKING:
    from cds_service.config.settings import Settings

PATHS_HELP = "FHIR Bundles, resources or NDJSON, optionally gzipped, or directories of these."

Paths = Annotated[list[Path], typer.Argument(metavar="PATH", help=PATHS_HELP)]
Config = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="The settings file.")]
Model = Annotated[str | None, typer.Option("--model", metavar="DIR|starter", help="A model pack.")]
Seed = Annotated[int, typer.Option("--seed", min=0, metavar="N", help="The same seed gives the same result.")]
Scheduler = Annotated[
    str | None, typer.Option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster, not on this machine.")
]


def parse_date_option(text: str) -> date:
    with suppress(ValueError):
        if 1900 <= (parsed := date.fromisoformat(text)).year < 2500:
            return parsed
    raise typer.BadParameter(f"expected a date such as 2027-01-31, found {text!r}")


AsOf = Annotated[
    date | None,
    typer.Option("--as-of", parser=parse_date_option, metavar="DATE", help="Use only what was available on this date."),
]
DataEnd = Annotated[
    date | None,
    typer.Option(
        "--data-end",
        parser=parse_date_option,
        metavar="DATE",
        help="The last date with complete records. Default: detected from the records.",
    ),
]


def require_inputs(paths: Iterable[Path], model: str | None = None) -> None:
    """Raise unless each path exists and `model` is None, "starter" or an existing path."""
    for path in paths:
        if not path.exists():
            raise SourceError(f"{path} does not exist")
    if model not in (None, "starter") and not Path(model).exists():
        raise ModelError(f"--model {model} does not exist; expected a pack directory or 'starter'")


def read_settings(config: Path | None) -> "Settings":
    if config and not config.exists():
        raise ServiceError(f"cannot read the settings file {config}: it does not exist")
    from cds_service.config.settings import load_settings  # too slow to import for --help or a wrong path

    return load_settings(config)
