PYTHON ?= python3
FIRST_SEED ?= 0
BIN := .venv/bin

export NO_GCE_CHECK := true
# The tests start many Pythons, which would all compile the package afresh.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test pytest lint reference soak bench alerts

demo: .venv/.run
	@$(BIN)/tpu-pools demo

test: .venv/.dev
	@$(MAKE) --no-print-directory --jobs=2 lint pytest

# The tests often wait for servers, so they use more workers than a small machine has cores.
pytest: .venv/.compiled
	$(BIN)/pytest -n 4 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: .venv/.dev
	$(BIN)/python docs/make_reference.py

soak: .venv/.dev
	$(BIN)/python -W ignore::FutureWarning -m tests.simulation --first $(FIRST_SEED)
	$(BIN)/python -m tests.soak

alerts: .venv/.dev
	$(BIN)/python -m tests.examples.alerts

bench: .venv/.bench
	$(BIN)/python -W ignore::FutureWarning -m benchmarks $(if $(TRACES),--traces '$(TRACES)')

# Pulumi runs `pip list` before each program, and the pip that comes with Python can take twice as long.
$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip

# Most of the SDKs' modules are never imported, so Python compiles each one on first use instead.
.venv/.run: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable .
	@touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	@touch $@ .venv/.run

# Otherwise each of pytest's workers would compile the same modules. Errors are left to that run.
.venv/.compiled: .venv/.dev
	-@$(BIN)/pytest --collect-only >/dev/null
	@touch $@

.venv/.bench: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable '.[dev,bench]'
	@touch $@ .venv/.run
