# Each target sets up the environment that it needs.
PYTHON ?= python3
VENV ?= .venv
# More for pip to install, such as jax==0.10.2.
PINS ?=
# Which tests, by their markers.
TESTS ?= not slow and not long and not extras and not engines and not gpu_kernels
BIN := $(VENV)/bin

# The GPU kernels need a JAX that needs Python 3.12, so these environments find their own.
NEWEST := .venv-newest
OLDEST_FOR_GPU := .venv-gpu
# The engines trail JAX's releases, and must not hold the other tests back.
ENGINES := .venv-engines

PYTEST := -m pytest -q -n auto --maxprocesses 8 --dist worksteal
INSTALL := -m pip install -q --no-compile

.PHONY: demo test test-long test-extras test-engines test-gpu test-slow lint

# Without a TPU, the libtpu that the tests install must not look for a cloud metadata server.
NO_TPU := $(if $(wildcard /dev/accel* /dev/vfio/[0-9]*),,TPU_SKIP_MDS_QUERY=1)

demo: $(VENV)/.base
	$(NO_TPU) $(BIN)/python -m mla_jax demo

test: $(VENV)/.dev
	$(BIN)/python $(PYTEST) -m "$(TESTS)"

test-long: $(VENV)/.dev
	$(BIN)/python $(PYTEST) -m "long and not slow and not extras and not engines and not gpu_kernels"

test-extras: $(NEWEST)/.extras
	REQUIRE_EXTRAS=1 $(NEWEST)/bin/python $(PYTEST) \
		-m "(long or extras or gpu_kernels) and not slow and not engines"

test-engines: $(ENGINES)/.dev
	REQUIRE_EXTRAS=1 $(ENGINES)/bin/python $(PYTEST) -m engines --ignore tests/parity

test-gpu: $(OLDEST_FOR_GPU)/.dev
	REQUIRE_EXTRAS=1 $(OLDEST_FOR_GPU)/bin/python $(PYTEST) -m "gpu_kernels and not slow" \
		--ignore tests/parity

test-slow: $(NEWEST)/.dev
	$(NEWEST)/bin/python $(PYTEST) -m slow

lint: $(NEWEST)/.dev
	$(NEWEST)/bin/ruff check .
	$(NEWEST)/bin/ruff format --check .
	$(NEWEST)/bin/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e . $(PINS)
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[dev]' $(PINS)
	touch $@

$(NEWEST)/bin/python $(ENGINES)/bin/python $(OLDEST_FOR_GPU)/bin/python:
	"$$(.ci/find-python 3.12)" -m venv $(@:/bin/python=)

$(NEWEST)/.dev: pyproject.toml | $(NEWEST)/bin/python
	$(NEWEST)/bin/python $(INSTALL) -e '.[dev,gpu-compiler,examples]'
	touch $@

$(NEWEST)/.extras: $(NEWEST)/.dev
	$(NEWEST)/bin/python $(INSTALL) -e '.[dev,gpu-compiler,examples,notebooks,parity]'
	touch $@

$(ENGINES)/.dev: pyproject.toml | $(ENGINES)/bin/python
	$(ENGINES)/bin/python $(INSTALL) -e '.[dev,engines]'
	$(ENGINES)/bin/python $(INSTALL) --no-deps tpu-inference==0.32.0
	touch $@

$(OLDEST_FOR_GPU)/.dev: pyproject.toml | $(OLDEST_FOR_GPU)/bin/python
	$(OLDEST_FOR_GPU)/bin/python $(INSTALL) -e '.[dev,gpu-compiler,examples]' \
		jax==0.11.2 jax-cuda13-plugin==0.11.2
	touch $@
