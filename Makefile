PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# The versions that the tests and the figures in docs/ were run with.
TORCH := torch==2.14.1 torchvision==0.29.1

.PHONY: demo test test-pretrained test-browser test-gpu benchmark lint

demo: $(VENV)/.installed
	$(BIN)/samerun demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-pretrained: $(VENV)/.installed-dev
	$(BIN)/pytest -m pretrained

test-browser: $(VENV)/.installed-dev
	$(BIN)/pytest -m browser

test-gpu: $(VENV)/.installed-dev
	SAMERUN_TEST_GPU=1 $(BIN)/pytest

benchmark: $(VENV)/.installed
	$(BIN)/pip install --quiet $(TORCH) --editable '.[benchmarks]'
	$(BIN)/python -m benchmarks.speed

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH) --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet $(TORCH) --editable '.[dev]'
	touch $@
