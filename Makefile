PYTHON ?= python3
PYTHON38 ?= python3.8
WORKERS ?= 2
VENV ?= .venv
# The pair that vitedge is built on. `make TORCH=` lets pip choose.
TORCH ?= torch==2.14.1 torchvision==0.29.1
BIN := $(VENV)/bin

.PHONY: install demo docs test quick lint python38 arm64 cpp

install: $(VENV)/.installed

demo: $(VENV)/.installed
	$(BIN)/vitedge demo

docs: $(VENV)/.installed-docs
	$(BIN)/python scripts/command_reference.py
	$(BIN)/zensical build --clean --strict
	@echo "To read it with its search: python3 -m http.server --bind 127.0.0.1 -d build/site"

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n $(WORKERS) --dist worksteal $(ARGS)

quick:
	$(MAKE) test ARGS="-m 'not slow and not pretrained' $(ARGS)"

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# What a JetPack 5 board has, for the tests that run a bundle there. They skip without it.
python38:
	$(PYTHON38) -m venv $(VENV)/python38
	$(VENV)/python38/bin/python -m pip install numpy pillow==7.0.0 onnxruntime av

# ONNX Runtime's aarch64 build and a Python for it, which the tests run under qemu-aarch64-static.
arm64: | $(BIN)/python
	rm -rf $(VENV)/arm64
	mmdebstrap --quiet --variant=extract --arch=arm64 \
	    --include=python3,libpython3-stdlib,libstdc++6 bookworm $(VENV)/arm64
	$(BIN)/python -m pip install --target $(VENV)/arm64/site --only-binary=:all: \
	    --python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
	    onnxruntime numpy pillow

# ONNX Runtime for C++, which the tests build a pack against.
cpp: | $(BIN)/python
	micromamba create --yes --quiet --prefix $(abspath $(VENV))/cpp --channel conda-forge \
	    'onnxruntime-cpp=*=*cpu'

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install $(TORCH) -e .
	touch $@

$(VENV)/.installed-docs: $(VENV)/.installed
	$(BIN)/python -m pip install -e '.[docs]'
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install $(TORCH) -e '.[dev]'
	touch $(VENV)/.installed $@
