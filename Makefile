# `make train` and `make test` each do all the set-up that they need.
PYTHON ?= python3
VENV ?= .venv
# Handed to pip first, to choose a build of PyTorch. For example: make train TORCH=torch==2.13.0
TORCH ?=
# Kernels are tested on the Triton that pip picks, and again on the oldest that is supported.
OLDEST_TRITON = 3.6.0
# Above 0, this share of each sweep's cases runs, and half of each `long` test's or more. Which turns with the commit.
SAMPLE ?= 0
BIN = $(VENV)/bin
PYTEST = $(BIN)/pytest -q -n auto --maxprocesses 8 --sample $(SAMPLE)

.PHONY: train test test-oldest-triton test-all lint

train: $(VENV)/.installed
	$(BIN)/halfstep train

test: lint
	$(PYTEST)

test-oldest-triton: $(VENV)/.installed-dev
	if [ -d $(VENV)/oldest-triton ]; then \
		PYTHONPATH=$(abspath $(VENV))/oldest-triton $(PYTEST) -m "kernel or compile"; fi

test-all:
	$(MAKE) test test-oldest-triton SAMPLE=1

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(if $(TORCH),$(BIN)/pip install $(TORCH))
	$(BIN)/pip install -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install -e ".[dev]"
	if [ "$$(uname)" = Linux ]; then \
		$(BIN)/pip install --no-deps --upgrade --target $(VENV)/oldest-triton triton==$(OLDEST_TRITON); fi
	touch $@
