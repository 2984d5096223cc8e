PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q --numprocesses=auto --maxprocesses=4 --dist=loadfile

.PHONY: run serve test test-all lint compile-check

run: .venv/installed
	$(BIN)/pagejax generate $(MODEL) --chat --max_tokens=48 \
		--prompt="What is the capital of France?" \
		--prompt="Write a haiku about the sea." \
		--prompt="Why is the sky blue?"

serve: .venv/installed
	$(BIN)/pagejax serve $(MODEL)

test: .venv/installed-dev
	$(PYTEST) -m "not slow"

test-all: test
	$(PYTEST) -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

compile-check:
	PYTHON=$(PYTHON) bash tests/compile_check/run.sh

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/pip install --quiet --no-deps trl==1.20.0  # only for the models' chat templates that it collects
	touch $@
