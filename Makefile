PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all lint benchmark gpu

demo: .venv/installed
	$(BIN)/autotp train HuggingFaceTB/SmolLM2-135M --tp 2

test: .venv/installed
	$(BIN)/pytest -m "not slow"

test-all: .venv/installed
	$(BIN)/pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/installed
	$(BIN)/pip install --quiet -c requirements-dev.txt -e ".[peers]"
	$(BIN)/python benchmarks/tensor_parallel.py

# With the torch, Triton, transformers, pytest and hypothesis that $(PYTHON) already has. It needs no network.
gpu: export PYTHONPATH := $(CURDIR)
gpu:
	$(PYTHON) -c "import torch; print(torch.cuda.get_device_name())"
	$(PYTHON) setup.py -q build_ext --inplace
	$(PYTHON) -m pytest -m gpu
	$(PYTHON) benchmarks/optimizers.py --device cuda --parameters 1e9
	$(PYTHON) benchmarks/zenflow.py --random --steps 24

.venv/installed: pyproject.toml setup.py requirements-dev.txt $(wildcard autotp/csrc/*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt
	$(BIN)/pip install --quiet -e .
	touch $@
