"""The built wheel, run outside the checkout with only the dependencies that it declares."""

import os
import socket
import subprocess
import sys
import time
import tomllib
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from zipfile import ZipFile

import pytest
import requests
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PACKAGES = ("fhir_mapping", "models", "cds_service")
COMMAND = [sys.executable, "-m", "cds_service"]
# Setting sys.modules entries to None would break SciPy, which looks torch up there.
HIDE_MODULES = """
import sys
from importlib.machinery import PathFinder

class HidingFinder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in {names} else super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(PathFinder)] = HidingFinder
"""


def list_requirements(distribution, extras=()):
    """Return the names of the distribution and its transitive requirements."""
    names = {canonicalize_name(distribution.name)}
    for requirement in map(Requirement, distribution.requires or ()):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            names |= list_requirements(metadata.distribution(requirement.name), requirement.extras)
    return names


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """The unpacked wheel, and a sitecustomize module that hides every undeclared library."""
    directory = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", directory], cwd=ROOT, check=True)
    with ZipFile(next(directory.glob("*.whl"))) as wheel:
        wheel.extractall(directory)
    required = list_requirements(metadata.Distribution.at(next(directory.glob("*.dist-info"))))
    hidden = {
        module
        for module, names in metadata.packages_distributions().items()
        if required.isdisjoint(map(canonicalize_name, names)) and module not in sys.stdlib_module_names
    }
    assert {"torch", "xgboost", "sklearn", "psycopg", "distributed"} <= hidden
    (directory / "sitecustomize.py").write_text(HIDE_MODULES.format(names=hidden - set(PACKAGES)))
    return directory


@pytest.fixture(scope="module")
def process_options(site_directory, tmp_path_factory):
    """Subprocess options that run the wheel in a directory with a small clinic."""
    options = {
        "cwd": tmp_path_factory.mktemp("user"),
        "env": {**os.environ, "PYTHONPATH": str(site_directory)},
        "text": True,
    }
    subprocess.run([*COMMAND, "simulate", "--patients", "3", "--out", "clinic"], check=True, **options)
    (options["cwd"] / "postgres.toml").write_text('database = "postgresql://127.0.0.1/none"')
    return options


def run_command(process_options, arguments):
    return subprocess.run([*COMMAND, *arguments.split()], capture_output=True, timeout=120, **process_options)


@contextmanager
def start_server(process_options, arguments):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with subprocess.Popen([*COMMAND, *arguments.split(), "--port", str(port)], **process_options) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def test_wheel_includes_all_package_files(site_directory):
    def list_files(root):
        paths = (path.relative_to(root) for package in PACKAGES for path in (root / package).rglob("[!.]*.*"))
        return {path for path in paths if "__pycache__" not in path.parts}

    assert {".py", ".html", ".css", ".toml", ".json", ".onnx"} <= {path.suffix for path in list_files(site_directory)}
    assert list_files(site_directory) == list_files(ROOT)


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("--help", "evaluate"),
        ("assess clinic --model starter --json", '"lstm_risk"'),
        ("rank clinic --model starter --out list.html", "list.html"),
        ("check clinic", "HbA1c"),
    ],
)
def test_file_commands_need_no_extra(process_options, arguments, expected_text):
    result = run_command(process_options, arguments)
    assert result.returncode == 0, result.stderr
    assert expected_text in result.stdout


def test_sandbox_needs_no_extra(process_options):
    with start_server(process_options, "serve --sandbox") as origin:
        assert requests.get(f"{origin}/readyz", timeout=60).ok
        assert "dka-risk" in requests.get(f"{origin}/cds-services", timeout=60).text


def test_demo_needs_no_extra(process_options):
    with start_server(process_options, "demo") as origin:
        assert "DKA admission risk" in requests.get(f"{origin}/ehr/chart/sim960-000562", timeout=60).text


@pytest.mark.parametrize(
    ("arguments", "extra"),
    [
        ("train clinic --out new", "train"),
        ("evaluate clinic --model starter --out new", "train"),
        ("study clinic --out new", "train"),
        ("rank clinic --model starter --out new.csv --scheduler tcp://127.0.0.1:1", "dask"),
        ("records --config postgres.toml", "postgres"),
    ],
)
def test_missing_extra_is_named_in_one_line(process_options, arguments, extra):
    result = run_command(process_options, arguments)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1, result.stderr
    assert f"the '{extra}' extra" in result.stderr
    assert not list(process_options["cwd"].glob("*new*"))


def test_lower_bounds_equal_locked_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = project["dependencies"] + [line for lines in project["optional-dependencies"].values() for line in lines]
    bounds = {
        f"{canonicalize_name(requirement.name)}{requirement.specifier}".replace(">=", "==")
        for requirement in map(Requirement, declared)
        if requirement.name != project["name"]
    }
    pins = {line.split()[0] for line in (ROOT / "requirements.lock").read_text().splitlines()}
    assert bounds - pins == set()
