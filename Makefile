# Each target sets up the environment that it needs.
PYTHON ?= python3
VENV ?= .venv
# `PINS=` leaves the pins out, so that a new environment takes the newest JAX that it can.
PINS ?= -c .ci/pins/default.txt
ENGINE_PINS := $(if $(PINS),-c .ci/pins/engines.txt)
# Which tests, by their markers.
TESTS ?= not slow and not long and not extras and not engines and not gpu_kernels
BIN := $(VENV)/bin

# The GPU kernels need a JAX that needs Python 3.12, so these environments find their own.
NEWEST := .venv-newest
OLDEST_FOR_GPU := .venv-gpu
# The engines trail JAX's releases, and must not hold the other tests back.
ENGINES := .venv-engines
# Only these two have libtpu, the TPU compiler.
TPU := .venv-tpu
TPU_ENGINES := .venv-tpu-engines

REQUIREMENTS := pyproject.toml $(wildcard .ci/pins/*.txt)
PYTEST := -m pytest -q -n auto --maxprocesses 8 --dist worksteal
INSTALL := -m pip install -q --no-compile

.PHONY: demo test test-long test-extras test-engines test-gpu test-slow test-tpu lint

demo: $(VENV)/.base
	$(BIN)/python -m mla_jax demo

test: $(VENV)/.dev
	$(BIN)/python $(PYTEST) -m "($(TESTS)) and not tpu_compiler"

test-long: $(VENV)/.dev
	$(BIN)/python $(PYTEST) \
		-m "long and not slow and not extras and not engines and not gpu_kernels and not tpu_compiler"

test-extras: $(NEWEST)/.extras
	REQUIRE_EXTRAS=1 $(NEWEST)/bin/python $(PYTEST) \
		-m "(long or extras or gpu_kernels) and not slow and not engines and not tpu_compiler"

test-engines: $(ENGINES)/.dev
	REQUIRE_EXTRAS=1 $(ENGINES)/bin/python $(PYTEST) -m "engines and not tpu_compiler" \
		--ignore tests/parity

test-gpu: $(OLDEST_FOR_GPU)/.dev
	REQUIRE_EXTRAS=1 $(OLDEST_FOR_GPU)/bin/python $(PYTEST) -m "gpu_kernels and not slow" \
		--ignore tests/parity

test-slow: $(NEWEST)/.dev
	$(NEWEST)/bin/python $(PYTEST) -m "slow and not tpu_compiler"

test-tpu: $(TPU)/.dev $(TPU_ENGINES)/.dev
	$(TPU)/bin/python $(PYTEST) -m "tpu_compiler and not engines"
	REQUIRE_EXTRAS=1 $(TPU_ENGINES)/bin/python $(PYTEST) -m "tpu_compiler and engines" \
		--ignore tests/parity

lint: $(NEWEST)/.dev
	$(NEWEST)/bin/ruff check .
	$(NEWEST)/bin/ruff format --check .
	$(NEWEST)/bin/mypy

$(BIN)/python $(TPU)/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

$(NEWEST)/bin/python $(ENGINES)/bin/python $(OLDEST_FOR_GPU)/bin/python $(TPU_ENGINES)/bin/python:
	"$$(.ci/find-python 3.12)" -m venv $(@:/bin/python=)

$(VENV)/.base: $(REQUIREMENTS) | $(BIN)/python
	$(BIN)/python -m pip install -q -e . $(PINS)
	touch $@

$(VENV)/.dev: $(REQUIREMENTS) | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[dev]' $(PINS)
	touch $@

$(NEWEST)/.dev: $(REQUIREMENTS) | $(NEWEST)/bin/python
	$(NEWEST)/bin/python $(INSTALL) -e '.[dev,gpu-compiler,examples]' $(PINS)
	touch $@

$(NEWEST)/.extras: $(NEWEST)/.dev
	$(NEWEST)/bin/python $(INSTALL) -e '.[dev,gpu-compiler,examples,notebooks,parity]' $(PINS)
	touch $@

$(OLDEST_FOR_GPU)/.dev: $(REQUIREMENTS) | $(OLDEST_FOR_GPU)/bin/python
	$(OLDEST_FOR_GPU)/bin/python $(INSTALL) -e '.[dev,gpu-compiler,examples]' -c .ci/pins/gpu.txt
	touch $@

$(ENGINES)/.dev: EXTRAS := dev,engines
$(TPU_ENGINES)/.dev: EXTRAS := dev,engines,tpu
$(ENGINES)/.dev $(TPU_ENGINES)/.dev: %/.dev: $(REQUIREMENTS) | %/bin/python
	$*/bin/python $(INSTALL) -e '.[$(EXTRAS)]' $(ENGINE_PINS)
	$*/bin/python $(INSTALL) --no-deps tpu-inference==0.32.0
	touch $@

# libtpu comes first, so that nothing else is installed in vain.
$(TPU)/.dev: $(REQUIREMENTS) | $(TPU)/bin/python
	@$(TPU)/bin/python $(INSTALL) -e '.[tpu]' $(PINS) || { \
		echo "make test-tpu needs libtpu, the TPU compiler, and pip could not install it: see above." \
		"It is built for Linux on x86-64 only, and your package index must serve it." >&2; exit 1; }
	$(TPU)/bin/python $(INSTALL) -e '.[dev,tpu]' $(PINS)
	touch $@
