PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint requirements.lock

.PHONY: demo test test-hapi lint bench starter lock

demo: .venv/.serving
	@$(BIN)/t1d-cds demo $(if $(PORT),--port $(PORT))

test: .venv/.dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile $(PYTEST_ARGS)

test-hapi: .venv/.dev
	$(BIN)/pytest -m hapi tests/hapi

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(BENCH)

# Rebuilds the pack that ships in the package.
starter: .venv/.dev
	rm -rf build/starter
	$(BIN)/t1d-cds simulate --patients 2500 --seed 7301 --end 2026-12-31 --out build/starter/clinic
	$(BIN)/t1d-cds train build/starter/clinic --no-answers --out build/starter/pack
	cp build/starter/pack/* models/starter/
	rm -rf build/starter

# Keeps the existing pins where it can; LOCK_ARGS=--upgrade moves them to the newest releases.
lock: .venv/.dev
	$(BIN)/uv pip compile pyproject.toml --quiet --all-extras --universal --python-version 3.11 --no-annotate \
		--custom-compile-command "make lock" --output-file requirements.lock $(LOCK_ARGS)

$(BIN)/python:
	@$(PYTHON) -m venv .venv

.venv/.serving: pyproject.toml requirements.lock | $(BIN)/python
	@echo "Installing into .venv" >&2
	@$(INSTALL) --editable .
	@touch $@

.venv/.dev: pyproject.toml requirements.lock | $(BIN)/python
	@echo "Installing into .venv, with torch: the first time this is a download of gigabytes" >&2
	@$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/.serving
