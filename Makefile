# TORCH picks the build: a requirement, with pip options if it needs them, such as
#   make demo TORCH="torch --index-url https://download.pytorch.org/whl/cpu"
TORCH ?= torch
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST := $(VENV)/oldest
PYTEST := -m pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-slow test-all test-oldest lint bench bench-full

demo: $(VENV)/.installed
	$(BIN)/tsfast demo

test test-slow test-oldest: export OMP_NUM_THREADS := 1

test: $(VENV)/.installed-dev
	$(BIN)/python $(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/.installed-dev
	$(BIN)/python $(PYTEST) -m slow $(ARGS)
	$(BIN)/python $(PYTEST) --other-width

test-all: test test-slow

# Numba's versions would overwrite each other's cache. Triton's kernels use none of these packages.
test-oldest: $(OLDEST)/.installed
	NUMBA_CACHE_DIR=$(abspath $(OLDEST))/numba \
	  $(OLDEST)/bin/python $(PYTEST) -m "not slow" -k "not triton and not test_gpu" $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench-full: MODE := --full
bench bench-full: $(VENV)/.installed-dev
	$(BIN)/pytest -q bench $(MODE) --benchmark-columns=median,iqr $(ARGS)
	$(BIN)/python -m bench tables runs/bench/rows.jsonl

$(VENV)/.installed: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# The oldest declared versions, in front of the main environment, which supplies all else.
SITE := -c "import site; print(site.getsitepackages()[0])"
$(OLDEST)/.installed: $(VENV)/.installed-dev
	$(PYTHON) -m venv --clear $(OLDEST)
	$(BIN)/python $(SITE) > "$$($(OLDEST)/bin/python $(SITE))/main.pth"
	$(OLDEST)/bin/pip install --quiet $$($(BIN)/python .ci/oldest.py)
	touch $@
