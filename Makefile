PYTHON ?= python3
BIN := .venv/bin
SEEDS ?= 0-999

.PHONY: demo test lint bench drill simulate

demo: .venv/ready
	$(BIN)/bookcast demo

test: .venv/ready
	$(BIN)/pytest -n auto

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/ready
	$(BIN)/python -m bookcast_ops.bench $(ONLY)

drill: .venv/ready
	$(BIN)/bookcast drill

simulate: .venv/ready
	PYTHONPATH=tests $(BIN)/python -m simulator $(SEEDS)

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
