"""Help, version and argument checks, none of which may wait for slow imports."""

import re
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

from cds_service.cli.commands import COMMANDS
from cds_service.cli.main import build_app

SLOW_MODULES = {"numpy", "pandas", "torch", "onnxruntime", "sqlalchemy", "flask", "pyarrow"}


@pytest.fixture
def run_with_import_log(run_command, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")

    def run_with_import_log(*arguments):
        result = run_command(*arguments)
        modules = set(re.findall(r"^import time:.*\| +(\w+)", result.stderr, re.MULTILINE))
        assert "typer" in modules
        return result, modules

    return run_with_import_log


def test_version_matches_pyproject(run_command):
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    result = run_command("--version")
    assert (result.returncode, result.stdout) == (0, f"t1d-cds {project['version']}\n")


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_no_type_after_flags(name):
    output = CliRunner().invoke(build_app([name]), [name, "--help"]).stdout
    assert re.search(r"--help +Show this message", output)
    assert "<bool" not in output


def test_help_lists_commands_without_slow_imports(run_with_import_log):
    result, modules = run_with_import_log("--help")
    assert re.findall(r"^  (\w+) ", result.stdout.partition("Commands:")[2], re.MULTILINE) == list(COMMANDS)
    assert not modules & {*SLOW_MODULES, "pydantic"}


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("train absent --out new", "absent does not exist"),
        ("train chart.ndjson --out .", "already exists"),
        ("train chart.ndjson --out new --config absent.toml", "absent.toml"),
        ("evaluate chart.ndjson --out new --model absent", "--model absent does not exist"),
        ("study chart.ndjson --out .", "already exists"),
        ("simulate --out .", "already exists"),
        ("check absent", "absent does not exist"),
        ("rank chart.ndjson --out list.csv --previous absent.csv", "absent.csv does not exist"),
    ],
)
def test_invalid_argument_is_reported_before_slow_imports(run_with_import_log, write_chart, command_line, message):
    write_chart([])
    result, modules = run_with_import_log(*command_line.split())
    assert result.returncode == 1
    assert message in result.stderr.splitlines()[-1]
    assert not modules & SLOW_MODULES
