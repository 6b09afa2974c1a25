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

# A file's tests go to one worker, as they share reference runs.
PYTEST := pytest --numprocesses 2 --dist loadfile
OFFLINE := not pretrained and not browser and not install

.PHONY: demo test test-slow test-slow-ci test-all test-oldest test-pretrained test-browser test-install test-gpu
.PHONY: test-pretrained-ci test-oldest-offline test-oldest-pretrained
.PHONY: gpu-wheels benchmark benchmark-gpu benchmark-gpu-small lint

demo: $(VENV)/.installed
	$(BIN)/samerun demo

test: $(VENV)/.installed-dev
	$(BIN)/$(PYTEST) -m 'not slow and $(OFFLINE)'

test-slow: $(VENV)/.installed-dev
	$(BIN)/$(PYTEST) -m 'slow and $(OFFLINE)'

test-slow-ci: $(VENV)/.installed-dev
	$(BIN)/$(PYTEST) -m 'slow and not lengthy and $(OFFLINE)'

test-all: $(VENV)/.installed-dev
	$(BIN)/$(PYTEST) -m '$(OFFLINE)'

test-pretrained: $(VENV)/.installed-dev
	$(BIN)/pytest -m pretrained

test-pretrained-ci: $(VENV)/.installed-dev
	$(BIN)/pytest -m 'pretrained and not lengthy'

test-browser: $(VENV)/.installed-dev
	$(BIN)/pytest -m browser

test-install: $(VENV)/.installed-dev
	$(BIN)/pytest -m install

# What depends on the releases of PyTorch and Transformers.
test-oldest: test-oldest-offline test-oldest-pretrained

test-oldest-pretrained: $(OLDEST_VENV)/.installed
	$(OLDEST_VENV)/bin/pytest -m pretrained -k in_bf16 tests/tasks/test_hugging_face_hub.py

test-oldest-offline: $(OLDEST_VENV)/.installed
	$(OLDEST_VENV)/bin/$(PYTEST) -m '(not slow or oldest) and $(OFFLINE)' \
		$(patsubst %,tests/parallel/test_%.py,fsdp uneven_calls exact tp cp ep pp editing meta model operations) \
		tests/gpu/test_matrix.py tests/gpu/test_half_gather.py tests/test_internals.py tests/test_releases.py \
		tests/checkpoint/test_resume.py tests/checkpoint/test_stored_run.py tests/randomness/test_operators.py \
		tests/data/test_batches.py tests/tasks/test_hugging_face.py tests/tasks/test_chats.py tests/tasks/test_large_models.py \
		tests/tasks/test_every_model.py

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
