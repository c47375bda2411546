PYTHON ?= python3
BIN := .venv/bin

.PHONY: quickstart test lint bench

quickstart: .venv/has-examples
	$(BIN)/python examples/quickstart.py

test: .venv/has-dev
	$(BIN)/python -m pytest --numprocesses=logical --maxprocesses=4 --dist=worksteal

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/has-benchmarks
	$(BIN)/python -m benchmarks.defaults
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.own_steps
	$(BIN)/python -m benchmarks.lora
	$(BIN)/python -m benchmarks.sharding

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@

# Nothing is byte-compiled on installation, so each module must be able to cache itself.
unexport PYTHONDONTWRITEBYTECODE
