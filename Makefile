PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
# A PYTHON that was asked for, else the project's environment if it is ready, else the one on the PATH.
CHECK_PYTHON := $(if $(and $(filter file,$(origin PYTHON)),$(wildcard $(READY))),$(BIN)/python,$(PYTHON))

.PHONY: demo test lint sweep benchmarks gpu-check

demo: $(READY)
	$(BIN)/python examples/long_document.py

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sweep: $(READY)
	$(BIN)/python -m tests.sweep

benchmarks: $(READY)
	$(BIN)/python -m benchmarks

# Installs nothing, since a GPU machine may have no network.
gpu-check:
	$(CHECK_PYTHON) -m benchmarks.gpu_check $(ARGS)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[dev,plots]'
	touch $@
