# TORCH picks the build: a requirement, with pip options if it needs them, such as
#   make demo TORCH="torch --index-url https://download.pytorch.org/whl/cpu"
TORCH ?= torch
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-all lint bench bench-full

demo: $(VENV)/.installed
	$(BIN)/tsfast demo

test: SELECT := -m "not slow"
test test-all: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal $(SELECT) $(ARGS)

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
