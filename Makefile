PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
# The lower bound in pyproject.toml, and the torchvision that was released with it.
OLDEST_TORCH := 'torch==2.11.*' 'torchvision==0.26.*'

.PHONY: setup demo test test-oldest-torch lint benchmark

setup: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]' $(PINS)
	touch $@

demo: $(READY)
	$(BIN)/python -m models.demo

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --quiet --numprocesses auto --maxprocesses 8 --dist loadfile

test-oldest-torch:
	$(MAKE) test VENV=.venv-oldest-torch PINS="$(OLDEST_TORCH)"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32 onnxtrt
	$(BIN)/lint-imports --no-cache

benchmark: $(READY)
	$(BIN)/python -m benchmarks.compare
