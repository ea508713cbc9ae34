PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all lint reference benchmark gpu

demo: .venv/installed
	$(BIN)/autotp train HuggingFaceTB/SmolLM2-135M --tp 2

test: .venv/tests-installed
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-all: .venv/tests-installed
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes docs/reference.md from the docstrings of the public names.
reference: .venv/installed
	$(BIN)/python docs/make_reference.py

# Takes several hours on 2 cores, and rewrites every figure in the README and the manual.
benchmark: .venv/installed
	$(BIN)/pip install --quiet -c requirements-dev.txt -e ".[peers]"
	PYTHON=$(BIN)/python benchmarks/all.sh

# These use the torch, Triton, transformers, pytest and hypothesis that $(PYTHON) already has, and no network.
# Each part takes under 9 minutes on an H100. With REHEARSE=1 they run on a CPU, at tiny sizes.
GPU_PARTS := gpu-ranks gpu-peers gpu-axes gpu-data gpu-float8 gpu-kernels
$(GPU_PARTS) gpu-build: export PYTHONPATH := $(CURDIR):$(PYTHONPATH)
$(GPU_PARTS): export PYTHONUNBUFFERED := 1
$(GPU_PARTS): export HF_HUB_OFFLINE := 1
.PHONY: $(GPU_PARTS) gpu-build
ifdef REHEARSE
PEERS := --model tiny --tokens 64 autotp:tp=4 transformers:tp=4 dtensor:tp=4 floor:tp=4 autotp:zero=3:dp=64 fsdp2:dp=64
CP := --model tiny --tokens 64 autotp:cp=4 ulysses:cp=4
EP := --model tiny-mixture --tokens 64
FLOAT8 := --model tiny --tokens 64
DATA := --layers 1 --hidden 64 --mlp 128 --shrink 8 --rounds 3
else
DATA := --layers 8 --hidden 4096 --mlp 14336 --heads 32 --kv-heads 8 --vocab 32000 --shrink 1 --rounds 9
CP := --model llama-8b-short --tokens 32768 autotp:cp=4 ulysses:cp=4 ring:cp=4
EP := --model qwen3-30b-short
endif

gpu:
	$(MAKE) --keep-going --jobs 1 $(GPU_PARTS)

gpu-build:
	$(if $(REHEARSE),,$(PYTHON) -c "import torch; print(torch.cuda.get_device_name())")
	$(PYTHON) setup.py -q build_ext --inplace

gpu-ranks: gpu-build
	$(PYTHON) -m pytest -v --rehearse tests/api/test_gpu_ranks.py

gpu-peers: gpu-build
	$(PYTHON) benchmarks/one_rank.py $(PEERS)

gpu-axes: gpu-build
	status=0; $(PYTHON) benchmarks/one_rank.py $(CP) || status=1; \
	$(PYTHON) benchmarks/one_rank.py $(EP) autotp:ep=8 transformers:ep=8 && exit $$status

gpu-data: gpu-build
	$(PYTHON) benchmarks/real_data.py --tp 1 $(DATA)

gpu-float8: gpu-build
	$(PYTHON) benchmarks/one_rank.py $(FLOAT8) autotp:zero=3:dp=64 $(addprefix autotp:zero=3:dp=64:float8=,tensorwise rowwise)

gpu-kernels: gpu-build
	$(PYTHON) benchmarks/optimizers.py --parameters $(if $(REHEARSE),1e6,1e9)
	$(PYTHON) benchmarks/loss.py
	$(PYTHON) -m pytest -v -m gpu --ignore tests/api/test_gpu_ranks.py

.venv/installed: pyproject.toml setup.py requirements-dev.txt $(wildcard autotp/csrc/*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/tests-installed: .venv/installed requirements-test.txt
	$(BIN)/pip install --quiet -r requirements-test.txt
	touch $@
