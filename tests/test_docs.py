"""The manual's examples run, and its links resolve. Blocks marked `console` need a server or a long time."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from cds_service.cli.main import build_app
from cds_service.config.settings import load_settings

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def extract_blocks(page, *languages):
    matches = re.findall(r"^ *```(\w+)\n(.*?)^ *```$", page.read_text(), re.MULTILINE | re.DOTALL)
    return [(language, code) for language, code in matches if language in languages]


def parametrize_pages(*languages):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if extract_blocks(page, *languages)], ids=lambda page: page.name
    )


@parametrize_pages("sh", "python")
def test_examples_run(page, tmp_path):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, code in extract_blocks(page, "sh", "python"):
        command = ["bash", "-euo", "pipefail", "-c", code] if language == "sh" else [sys.executable, "-c", code]
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300)
        assert result.returncode == 0, f"{code}\n{result.stderr}"


@parametrize_pages("toml")
def test_settings_load(page, tmp_path, monkeypatch):
    for _, text in extract_blocks(page, "toml"):
        for name in re.findall(r'env = "(\w+)"', text):
            monkeypatch.setenv(name, "postgresql://cds@localhost/cds")
        (tmp_path / "site.toml").write_text(text)
        assert load_settings(tmp_path / "site.toml").model_fields_set == set(tomllib.loads(text))


@parametrize_pages("console")
def test_console_examples_use_existing_options(page):
    from typer.main import get_command

    commands = get_command(build_app()).commands
    for _, text in extract_blocks(page, "console"):
        for name, arguments in re.findall(r"(?:^|\$ )t1d-cds (\w+)([^#|\n]*)", text.replace("\\\n", " "), re.MULTILINE):
            command = commands[name]
            for word in arguments.split()[:1]:
                command = getattr(command, "commands", {}).get(word, command)
            known = {option for parameter in command.params for option in (*parameter.opts, *parameter.secondary_opts)}
            assert set(re.findall(r"(?<!\S)--[a-z-]+", arguments)) <= known, f"t1d-cds {name}{arguments}"


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_resolve():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
