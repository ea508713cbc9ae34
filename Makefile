PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint benchmark

demo: .venv/installed
	$(BIN)/autotp train HuggingFaceTB/SmolLM2-135M --tp 2

test: .venv/installed
	$(BIN)/pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/installed
	$(BIN)/pip install --quiet -c requirements-dev.txt -e ".[peers]"
	$(BIN)/python benchmarks/tensor_parallel.py

.venv/installed: pyproject.toml setup.py requirements-dev.txt $(wildcard autotp/csrc/*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt
	$(BIN)/pip install --quiet -e .
	touch $@
