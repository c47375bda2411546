PYTHON ?= python3
BIN := .venv/bin
ON_GPU := import torch; assert torch.cuda.is_available(), 'torch finds no GPU'

.PHONY: quickstart test test-slow test-gpu test-lowest lint docs bench bench-gpu bench-cpu

quickstart: .venv/has-examples
	$(BIN)/python examples/quickstart.py

test: .venv/has-dev
	$(BIN)/python -m pytest --numprocesses=logical --maxprocesses=4 --dist=worksteal -m "not slow"

test-slow: .venv/has-dev
	$(BIN)/python -m pytest -m slow

# With the torch that is there, since a GPU machine has its own.
test-gpu:
	$(PYTHON) -c "$(ON_GPU)"
	$(PYTHON) -m pytest -m gpu

test-lowest:
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/python -m pip install --quiet --constraint lowest-versions.txt --editable ".[dev]"
	.venv-lowest/bin/python -m pytest --numprocesses=logical --maxprocesses=4 --dist=worksteal -m "not slow"

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/has-docs
	$(BIN)/python docs/site/api.py
	$(BIN)/mkdocs build

bench:
	$(MAKE) bench-$(shell $(PYTHON) -c "$(ON_GPU)" 2>/dev/null && echo gpu || echo cpu)

# About an hour and a half, in commands that each stop within eight minutes.
GPU_MODELS := mlp minilm resnet18 resnet50 distilgpt2
bench-gpu:
	for model in $(GPU_MODELS); do $(PYTHON) -m benchmarks.gpu $$model; done
	for model in $(GPU_MODELS) llama-lora; do $(PYTHON) -m benchmarks.gpu $$model --half; done
	for model in $(GPU_MODELS); do $(PYTHON) -m benchmarks.gpu_techniques $$model; done
	for model in minilm llama-lora; do $(PYTHON) -m benchmarks.gpu_techniques $$model --half; done
	$(PYTHON) -m benchmarks.gpu_products
	$(PYTHON) -m benchmarks.gpu

# About four hours on two cores: over two for the table, and one for its long runs.
bench-cpu: .venv/has-benchmarks
	$(BIN)/python -m benchmarks.table --rounds 2
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.memory limit
	$(BIN)/python -m benchmarks.own_steps
	$(BIN)/python -m benchmarks.lora
	$(BIN)/python -m benchmarks.sharding
	$(BIN)/python -m benchmarks.parallel --jit-compile
	$(BIN)/python -m benchmarks.table --kinds encoder decoder residual --sizes large --methods fit \
		--seconds 300 --rounds 1 --cold --against torch.compile trainer

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml locked-versions.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --constraint locked-versions.txt --editable ".[$*]"
	touch $@

# Nothing is byte-compiled on installation, so each module must be able to cache itself.
unexport PYTHONDONTWRITEBYTECODE
