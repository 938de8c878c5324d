"""The `t1d-cds` command. Errors become one line and an exit code here, and nowhere else."""

import atexit
import gc
import sys
from collections.abc import Iterable
from io import TextIOWrapper
from typing import Annotated

import typer

from cds_service.cli.commands import COMMANDS
from cds_service.errors import ServiceError
from cds_service.workflows.safe_output import escape_control_characters
from fhir_mapping.errors import SourceError
from fhir_mapping.signals import install_exit_handlers
from fhir_mapping.temp_directory import remove_abandoned_directories
from models.errors import ModelError

_MODULES_BY_EXTRA = {
    "train": {
        "cycler", "firthmodels", "matplotlib", "onnx", "shap", "sklearn", "statsmodels", "threadpoolctl",
        "torch", "xgboost",
    },
    "postgres": {"psycopg"},
    "dask": {"dask", "distributed"},
}  # fmt: skip


def build_app(names: Iterable[str] = COMMANDS) -> typer.Typer:
    # Plain help, because the rich layout prints a type after each flag and truncates long words.
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_parse_global_options)
    for name in names:
        app.command(name, short_help=COMMANDS[name].__doc__)(COMMANDS[name])
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"t1d-cds {version('t1d-cds')}")
        raise typer.Exit


def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Explained risk of ketoacidosis for children with type 1 diabetes, from FHIR records."""


def main() -> None:
    # Building only the selected command shortens start-up.
    selected = tuple(name for name in sys.argv[1:2] if name in COMMANDS)
    install_exit_handlers()
    atexit.register(gc.freeze)  # the interpreter's last collections take a seventh of a short command
    if selected not in (("serve",), ("demo",)):
        gc.set_threshold(200_000)  # imports and records create many objects and few cycles
    remove_abandoned_directories()
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe on Windows cannot encode every character
    try:
        sys.exit(
            build_app(selected or COMMANDS)(sys.argv[1:] or ["--help"], prog_name="t1d-cds", standalone_mode=False)
        )
    except typer.TyperException as error:
        typer.echo(f"t1d-cds: {error.format_message()} (see: {' '.join(['t1d-cds', *selected])} --help)", err=True)
        sys.exit(2)
    except (ServiceError, SourceError, ModelError) as error:
        sys.exit(f"t1d-cds: {escape_control_characters(str(error))}")
    except OSError as error:
        message = ": ".join(str(part) for part in (error.filename, error.strerror) if part)
        sys.exit(f"t1d-cds: {escape_control_characters(message or str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)
    except typer.Abort:  # Typer raises this for an EOFError
        sys.exit("t1d-cds: an input ended early")
    except MemoryError:
        sys.exit("t1d-cds: out of memory")
    except ModuleNotFoundError as error:
        for extra, modules in _MODULES_BY_EXTRA.items():
            if (error.name or "").partition(".")[0] in modules:
                sys.exit(f"t1d-cds: this needs the '{extra}' extra; in a clone, run: pip install '.[{extra}]'")
        raise
