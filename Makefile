PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# With a GPU, the packages are those of the GPU image.
CUDA := $(shell nvidia-smi --list-gpus 2>/dev/null | grep -m1 -o ^GPU)
LOCK := $(if $(CUDA),ops/container/constraints-gpu.txt,constraints.txt)
INSTALL := $(BIN)/pip install --constraint $(LOCK)
INSTALL_CUDA := $(if $(CUDA),$(BIN)/pip install --no-deps --requirement $(LOCK))
WORKERS := --numprocesses=auto --maxprocesses=4 --dist=loadfile

.PHONY: serve test programs test-stack test-long fuzz lint format generate lock bytecode

serve: $(VENV)/.serve
	$(BIN)/appliance serve $(ARGS)

# Threads that spin are many times slower on a core that they share.
test: bytecode
	OMP_NUM_THREADS=1 $(BIN)/pytest $(if $(CUDA),,$(WORKERS)) $(ARGS)

programs:
	tests/stack/install-programs

test-stack: $(VENV)/.clients bytecode programs
	OMP_NUM_THREADS=1 $(BIN)/pytest -m 'stack and not long' $(WORKERS) $(ARGS)

test-long: $(VENV)/.clients bytecode
	tests/stack/install-programs long
	$(BIN)/pytest -m long $(ARGS)

# Each run tries other inputs, and its commands show the seed that repeats it.
SEED := $(shell date +%s)
fuzz: bytecode
	$(BIN)/python -m tests.fuzz.parsers -seed=$(SEED) -max_total_time=60
	FUZZ_SEED=$(SEED) FUZZ_EXAMPLES=100 $(BIN)/pytest --timeout=0 -m long tests/fuzz/test_openapi.py

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

generate: $(VENV)/.dev
	$(BIN)/python ops/grafana/generate.py
	$(BIN)/python -m appliance.cli.reference > docs/flags.md
	$(BIN)/python -m tests.compat.surface

# It needs only uv, so that it works when the pins are too stale to install.
lock: | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt uv
	$(BIN)/python ops/lock.py $(ARGS)

# Tests start hundreds of processes, and Python may have been told to keep no bytecode itself.
bytecode: $(VENV)/.dev
	$(BIN)/python -m compileall -q appliance admin migrations

$(BIN)/pip:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.serve: pyproject.toml $(LOCK) | $(BIN)/pip
	$(INSTALL_CUDA)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml $(LOCK) | $(BIN)/pip
	$(INSTALL_CUDA)
	$(INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/.serve

$(VENV)/.clients: $(VENV)/.dev
	$(INSTALL) --editable '.[clients]'
	touch $@
