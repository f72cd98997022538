PYTHON ?= python3
VENV ?= .venv
# The pair that vitedge is built on. `make TORCH=` lets pip choose.
TORCH ?= torch==2.14.1 torchvision==0.29.1
BIN := $(VENV)/bin

.PHONY: install demo test lint

install: $(VENV)/.installed

demo: $(VENV)/.installed
	$(BIN)/vitedge demo

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install $(TORCH) -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install $(TORCH) -e '.[dev]'
	touch $(VENV)/.installed $@
