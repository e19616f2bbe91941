# `make demo` and `make test` do all of their own set-up, in .venv.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

NATIVE := $(wildcard csrc/*.* csrc/include/*/*.h)
CXX_FILES := $(NATIVE) $(wildcard tests/native/*.cpp tests/native/*.h tests/native/*/*.h benchmarks/*.cpp benchmarks/*/*/*.cpp)

.PHONY: demo test lint format setup gpu clean

demo: .venv/built
	$(BIN)/python examples/demo.py

test: setup
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder \
	  -m "not torchrun"
	$(BIN)/python -m pytest -m torchrun
	PYTHONPATH=.venv/tokenizers-1 $(BIN)/python -m pytest tests/tokenizers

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
	PATH="$(subst $(BIN):,,$(PATH))" PYTHON=$(PYTHON) bash tests/gpu.sh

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

.venv/built: .venv/base setup.py pyproject.toml $(NATIVE)
	$(BIN)/pip install --quiet --no-build-isolation --editable .
	touch $@
