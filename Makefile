# Each target sets up the environment that it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# More for pip to install, such as jax==0.10.2.
PINS ?=
# Which tests, by their markers.
TESTS ?= not slow and not extras
BIN := $(VENV)/bin

.PHONY: demo test test-slow lint

# Without a TPU, the libtpu that the tests install must not look for a cloud metadata server.
NO_TPU := $(if $(wildcard /dev/accel* /dev/vfio/[0-9]*),,TPU_SKIP_MDS_QUERY=1)

demo: $(VENV)/.base
	$(NO_TPU) $(BIN)/python -m mla_jax demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal -m "$(TESTS)"

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e . $(PINS)
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[dev]' $(PINS)
	touch $@
