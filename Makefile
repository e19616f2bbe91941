# `make demo`, `make quick` and the `make test` targets do all of their own set-up, in .venv.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

NATIVE := $(shell find csrc -type f)
CXX_FILES := $(NATIVE) $(shell find tests benchmarks -name '*.cpp' -o -name '*.h')
WITHOUT_VENV := PATH="$(subst $(BIN):,,$(PATH))"
PARALLEL_PYTEST := $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile \
  --no-loadscope-reorder

.PHONY: demo quick test test-trainers test-cuda docs lint format setup gpu clean

demo: .venv/built
	$(BIN)/python examples/demo.py

# Leaves out the tests that compile, start servers or processes, or search at length.
quick: setup
	$(PARALLEL_PYTEST) -m "not slow and not torchrun"

test: setup
	$(PARALLEL_PYTEST) -m "not torchrun"
	$(BIN)/python -m pytest -m torchrun --ignore tests/integrations
	PYTHONPATH=.venv/tokenizers-1 $(BIN)/python -m pytest tests/text/tokenizers

# Whole runs of real trainers, killed and resumed. torchtitan needs Python 3.11 or later, and 2 GB.
test-trainers: setup .venv/torchtitan-0.3.0/ready .venv/torchtitan-0.4.0/ready
	$(BIN)/python -m pytest -m torchrun tests/integrations

# The GPU tests on a simulated runtime. It needs nvcc from CUDA 13, and 5 GB for torch's CUDA build.
test-cuda: .venv/cuda/ready
	$(WITHOUT_VENV) bash tests/cuda_simulator/run.sh .venv/cuda

# The manual and the API reference, as a site in build/docs. Any warning is an error.
docs: setup
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: setup
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

setup: .venv/dev .venv/built

# For a GPU machine, with its own Python and no network.
gpu:
	$(WITHOUT_VENV) PYTHON=$(PYTHON) bash tests/gpu.sh

clean:
	rm -rf .venv build torchshards/*.so *.egg-info

.venv/base: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt
	touch $@

# tokenizers 1.x needs Python 3.11, and goes beside the 0.x that transformers pins.
.venv/dev: .venv/base requirements-dev.txt
	$(BIN)/pip install --quiet --no-compile -r requirements-dev.txt
	$(BIN)/python -c 'import sys; sys.exit(sys.version_info >= (3, 11))' || \
	  $(BIN)/pip install --quiet --no-deps --upgrade --target .venv/tokenizers-1 'tokenizers==1.*'
	touch $@

# torchtitan pins other versions of some packages, so each release has an environment over ours.
.venv/torchtitan-%/ready: .venv/dev
	$(BIN)/python -m venv $(@D)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
	  > $$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/development.pth
	$(@D)/bin/pip install --quiet --no-compile --no-warn-conflicts torchtitan==$*
	touch $@

# Like a bare GPU machine: only what gpu.sh needs is installed, and what it wants lies there as wheels.
packages = $(shell awk -F '[()]' '/^$(1)=/ { print $$2 }' tests/gpu.sh)
.venv/cuda/ready: tests/gpu.sh
	$(WITHOUT_VENV) $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile torch==2.11.0 $(call packages,needed)
	$(@D)/bin/pip download --quiet --dest $(@D)/wheels $(call packages,wanted)
	touch $@

.venv/built: .venv/base setup.py pyproject.toml $(NATIVE)
	$(BIN)/pip install --quiet --no-build-isolation --editable .
	touch $@
