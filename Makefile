# TORCH picks the build: a requirement, with pip options if it needs them, such as
#   make demo TORCH="torch --index-url https://download.pytorch.org/whl/cpu"
TORCH ?= torch
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST := $(VENV)/oldest
OLDEST_TRITON := $(VENV)/triton-3.6
PYTEST := -m pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-slow test-simulated test-all test-oldest lint bench bench-full

demo: $(VENV)/.installed
	$(BIN)/tsfast demo

test test-slow test-simulated test-oldest: export OMP_NUM_THREADS := 1

# $(call simulate,GPU,FILES,KEYWORDS): these tests pose as a GPU, so they need a process of their
# own, with Triton's interpreter off. Triton exists for Linux only.
ifeq ($(shell uname),Linux)
simulate = TSFAST_SIMULATED_GPU=$(1) TRITON_INTERPRET=0 CUDA_VISIBLE_DEVICES= $(BIN)/python \
  $(PYTEST) --confcutdir=tests/simulated $(patsubst %,tests/simulated/%.py,$(2)) -k "$(3)"
endif

test: $(VENV)/.installed-dev
	$(BIN)/python $(PYTEST) -m "not slow" $(ARGS)
	$(if $(ARGS),,$(call simulate,sm_90,instruments))

test-slow: $(VENV)/.installed-dev
	$(BIN)/python $(PYTEST) -m slow $(ARGS)
	$(if $(ARGS),,$(BIN)/python $(PYTEST) --other-width)

test-simulated: $(OLDEST_TRITON)
	$(call simulate,sm_90,parity models counts)
	$(call simulate,sm_80,parity,usual and fp32)
	$(call simulate,gfx942,parity,usual and bf16)
	PYTHONPATH=$< $(call simulate,sm_86,parity,usual and bf16)
	PYTHONPATH=$< $(call simulate,sm_90,instruments counts,instruments or (96 and bfloat16))

test-all: test test-slow $(if $(simulate),test-simulated)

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
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" \
	  > "$$($(OLDEST)/bin/python $(SITE))/main.pth"
	$(OLDEST)/bin/pip install --quiet $$($(BIN)/python .ci/oldest.py)
	touch $@

$(OLDEST_TRITON): | $(VENV)/.installed-dev
	$(BIN)/pip install --quiet --no-deps --target $@ "triton==3.6.*"
