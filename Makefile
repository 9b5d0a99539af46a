PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: setup demo test test-gpu lint accuracy field cost

setup: $(VENV)/.ready

# torch goes in first, so that no other package picks a release for it.
$(VENV)/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$$(grep '^torch==' constraints.txt)"
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[test,lint]'
	touch $@

demo: setup
	$(BIN)/python examples/demo.py

test: setup
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4

test-gpu: setup
	$(BIN)/python -m pytest -m gpu -rs

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

accuracy: setup
	$(BIN)/python benchmarks/corpus/score.py $(addprefix benchmarks/corpus/,leaks healthy more_leaks more_healthy)

field: setup
	$(BIN)/python benchmarks/field/score.py benchmarks/field/leaks benchmarks/field/healthy

cost: setup
	$(BIN)/python benchmarks/cost.py
