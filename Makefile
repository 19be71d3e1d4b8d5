# A folder of tests chooses its environment, and each target sets up those that it needs.
PYTHON ?= python3
VENV ?= .venv
# `PINS=` leaves the pins out, so that a new environment takes the newest JAX that it can.
PINS ?= -c .ci/pins/default.txt
ENGINE_PINS := $(if $(PINS),-c .ci/pins/engines.txt)

# The GPU kernels need a JAX that needs Python 3.12, so these environments find their own.
NEWEST := .venv-newest
OLDEST_FOR_GPU := .venv-gpu
# The engines trail JAX's releases, and must not hold the other tests back.
ENGINES := .venv-engines
# Only these two have libtpu, the TPU compiler.
TPU := .venv-tpu
TPU_ENGINES := .venv-tpu-engines

REQUIREMENTS := pyproject.toml $(wildcard .ci/pins/*.txt)
PYTEST := bin/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal
INSTALL := bin/python -m pip install -q --no-compile
QUICK := tests/unit tests/ops
OTHERS := tests/integration tests/families tests/mesh tests/interpret/tpu --ignore tests/integration/engines

.PHONY: demo faults lint test test-all test-slow test-tpu

demo: $(VENV)/.base
	$(VENV)/bin/python -m mla_jax demo

lint: $(NEWEST)/.dev
	$(NEWEST)/bin/ruff check .
	$(NEWEST)/bin/ruff format --check .
	$(NEWEST)/bin/mypy

test: $(VENV)/.dev
	$(VENV)/$(PYTEST) $(QUICK)

test-all: test $(VENV)/.all $(NEWEST)/.dev $(OLDEST_FOR_GPU)/.dev $(ENGINES)/.dev
	$(VENV)/$(PYTEST) $(OTHERS)
	$(NEWEST)/$(PYTEST) tests/interpret/gpu tests/interpret/tpu/test_fingerprints.py
	$(OLDEST_FOR_GPU)/$(PYTEST) tests/compile/gpu
	$(ENGINES)/$(PYTEST) tests/integration/engines

# These compile with the newest JAX, so that between the two targets both ends are tried.
test-slow: $(VENV)/.all $(NEWEST)/.compiler
	$(VENV)/$(PYTEST) -m slow $(QUICK) $(OTHERS)
	$(NEWEST)/$(PYTEST) -m slow tests/interpret/gpu tests/compile/gpu

test-tpu: $(TPU)/.dev $(TPU_ENGINES)/.dev
	$(TPU)/$(PYTEST) -m "" tests/compile/tpu --ignore tests/compile/tpu/engines
	$(TPU_ENGINES)/$(PYTEST) -m "" tests/compile/tpu/engines

faults: $(VENV)/.dev $(NEWEST)/.dev
	$(VENV)/bin/python -m tests.faults --gpu-python $(NEWEST)/bin/python

$(VENV)/bin/python $(TPU)/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

$(NEWEST)/bin/python $(ENGINES)/bin/python $(OLDEST_FOR_GPU)/bin/python $(TPU_ENGINES)/bin/python:
	"$$(.ci/find-python 3.12)" -m venv $(@:/bin/python=)

$(VENV)/.base: $(REQUIREMENTS) | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install -q -e . $(PINS)
	touch $@

$(VENV)/.dev: $(REQUIREMENTS) | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install -q -e '.[dev]' $(PINS)
	touch $@

$(VENV)/.all: $(VENV)/.dev
	$(VENV)/$(INSTALL) -e '.[dev,examples,notebooks,parity]' $(PINS)
	touch $@

$(NEWEST)/.dev: $(REQUIREMENTS) | $(NEWEST)/bin/python
	$(NEWEST)/$(INSTALL) -e '.[dev,examples]' $(PINS)
	touch $@

$(NEWEST)/.compiler: $(NEWEST)/.dev
	$(NEWEST)/$(INSTALL) -e '.[dev,examples,gpu-compiler]' $(PINS)
	touch $@

$(OLDEST_FOR_GPU)/.dev: $(REQUIREMENTS) | $(OLDEST_FOR_GPU)/bin/python
	$(OLDEST_FOR_GPU)/$(INSTALL) -e '.[dev,examples,gpu-compiler]' -c .ci/pins/gpu.txt
	touch $@

$(ENGINES)/.dev: EXTRAS := dev,engines
$(TPU_ENGINES)/.dev: EXTRAS := dev,engines,tpu
$(ENGINES)/.dev $(TPU_ENGINES)/.dev: %/.dev: $(REQUIREMENTS) | %/bin/python
	$*/$(INSTALL) -e '.[$(EXTRAS)]' $(ENGINE_PINS)
	$*/$(INSTALL) --no-deps tpu-inference==0.32.0
	touch $@

# libtpu comes first, so that nothing else is installed in vain.
$(TPU)/.dev: $(REQUIREMENTS) | $(TPU)/bin/python
	@$(TPU)/$(INSTALL) -e '.[tpu]' $(PINS) || { \
		echo "make test-tpu needs libtpu, the TPU compiler, and pip could not install it: see above." \
		"It is built for Linux on x86-64 only, and your package index must serve it." >&2; exit 1; }
	$(TPU)/$(INSTALL) -e '.[dev,tpu]' $(PINS)
	touch $@
