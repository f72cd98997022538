PYTHON ?= python3
PYTHON38 ?= python3.8
WORKERS ?= 2
VENV ?= .venv
# The pair that vitedge is built on. `make TORCH=` lets pip choose.
TORCH ?= torch==2.14.1 torchvision==0.29.1
BIN := $(VENV)/bin

.PHONY: install demo test lint python38

install: $(VENV)/.installed

demo: $(VENV)/.installed
	$(BIN)/vitedge demo

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n $(WORKERS) --dist worksteal $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# What a JetPack 5 board has, for the tests that run a bundle there. They skip without it.
python38:
	$(PYTHON38) -m venv $(VENV)/python38
	$(VENV)/python38/bin/python -m pip install numpy pillow==7.0.0 onnxruntime av

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install $(TORCH) -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install $(TORCH) -e '.[dev]'
	touch $(VENV)/.installed $@
