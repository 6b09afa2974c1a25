PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# The versions that the tests and the figures in docs/ were run with.
TORCH := torch==2.14.1 torchvision==0.29.1

# The oldest that samerun supports, which many GPU machines have.
OLDEST_PYTHON ?= python3.12
OLDEST_VENV := .venv-oldest
OLDEST := torch==2.11.0 torchvision==0.26.0 transformers==5.17.0

WHEELS := $(wildcard wheels/*.whl)
GPU_SITE := build/gpu-site
WITH_WHEELS := PYTHONPATH="$(CURDIR)/$(GPU_SITE)$${PYTHONPATH:+:$$PYTHONPATH}"

.PHONY: demo test test-slow test-slow-core test-all test-oldest test-pretrained test-browser test-gpu
.PHONY: gpu-wheels benchmark benchmark-gpu benchmark-gpu-small lint

demo: $(VENV)/.installed
	$(BIN)/samerun demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not slow and not pretrained and not browser'

test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'slow and not pretrained and not browser'

# The slow tests of the promise itself, and of the manual. With all the others, .ci/run can take over an hour on two cores.
test-slow-core: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'slow and not pretrained and not browser' \
		tests/test_same_run.py tests/layouts/test_exact.py tests/checkpoint tests/data tests/tasks/test_chats.py \
		tests/docs tests/hooks tests/gpu tests/draws/test_operators.py tests/test_threads.py tests/test_releases.py \
		--deselect tests/layouts/test_exact.py::test_layout_gives_identical_bits \
		--deselect tests/docs/test_pages.py::test_table_of_features_by_layout

test-all: test test-slow

test-pretrained: $(VENV)/.installed-dev
	$(BIN)/pytest -m pretrained

test-browser: $(VENV)/.installed-dev
	$(BIN)/pytest -m browser

test-oldest: $(OLDEST_VENV)/.installed
	$(OLDEST_VENV)/bin/pytest --numprocesses 2 --dist loadfile -m 'not slow and not pretrained and not browser' \
		tests/layouts tests/checkpoint tests/data tests/gpu tests/test_same_run.py tests/test_internals.py tests/draws/test_operators.py tests/test_releases.py \
		tests/tasks/test_hugging_face.py tests/tasks/test_chats.py tests/tasks/test_large_models.py
	$(OLDEST_VENV)/bin/pytest --numprocesses 2 -m slow tests/draws/test_operators.py
	$(OLDEST_VENV)/bin/pytest -m pretrained -k smollm

# For a GPU machine without a network. The next two unpack what this has gathered, and use the Python at hand.
gpu-wheels: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.wheels $(ARGS)

test-gpu: $(GPU_SITE)
	$(WITH_WHEELS) SAMERUN_TEST_GPU=1 $(PYTHON) -m pytest tests/gpu -m 'not h100' --numprocesses 8 --timeout 400 \
		--show-capture no --durations 5 $(ARGS)

benchmark-gpu: $(GPU_SITE)
	$(WITH_WHEELS) $(PYTHON) -m benchmarks.gpu $(ARGS)

$(GPU_SITE): $(WHEELS)
	rm -rf $@ && mkdir -p $@
	$(if $(WHEELS),@$(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --target $@ $(WHEELS))

benchmark-gpu-small: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.gpu --small --minutes 20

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

$(OLDEST_VENV)/.installed: pyproject.toml
	$(OLDEST_PYTHON) -m venv $(OLDEST_VENV)
	$(OLDEST_VENV)/bin/pip install --quiet $(OLDEST) --editable '.[dev]'
	touch $@
