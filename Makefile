PYTHON ?= python3
BIN := .venv/bin

.PHONY: quickstart test test-slow test-gpu test-lowest lint docs bench

quickstart: .venv/has-examples
	$(BIN)/python examples/quickstart.py

test: .venv/has-dev
	$(BIN)/python -m pytest --numprocesses=logical --maxprocesses=4 --dist=worksteal -m "not slow"

test-slow: .venv/has-dev
	$(BIN)/python -m pytest -m slow

# With the torch that is there, since a GPU machine has its own.
test-gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch finds no GPU'"
	$(PYTHON) -m pytest -m gpu

test-lowest:
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/python -m pip install --quiet --constraint lowest-versions.txt --editable ".[dev]"
	.venv-lowest/bin/python -m pytest --numprocesses=logical --maxprocesses=4 --dist=worksteal

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/has-docs
	$(BIN)/python docs/site/api.py
	$(BIN)/mkdocs build

bench: .venv/has-benchmarks
	$(BIN)/python -m benchmarks.defaults
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.own_steps
	$(BIN)/python -m benchmarks.lora
	$(BIN)/python -m benchmarks.sharding

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml locked-versions.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --constraint locked-versions.txt --editable ".[$*]"
	touch $@

# Nothing is byte-compiled on installation, so each module must be able to cache itself.
unexport PYTHONDONTWRITEBYTECODE
