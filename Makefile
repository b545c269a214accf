PYTHON ?= python3
BIN := .venv/bin
SEEDS ?= 0-999
SECONDS ?= 600
STATIC := relay/bookcast_relay/gateway/static
VENDOR := $(STATIC)/vendor

.PHONY: demo test lint bench drill simulate fuzz vendor

demo: .venv/ready
	$(BIN)/bookcast demo

test: .venv/ready
	$(BIN)/pytest -n auto

lint: .venv/ready node_modules/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	node_modules/.bin/tsc --strict --checkJs --noEmit
	node_modules/.bin/prettier --check $(STATIC) '!$(VENDOR)' 'tests/**/*.js'

bench: .venv/ready
	$(BIN)/python -m bookcast_ops.bench $(ONLY)

drill: .venv/ready
	$(BIN)/bookcast drill

simulate: .venv/ready
	PYTHONPATH=tests $(BIN)/python -m simulator $(SEEDS)

# Each parser in turn, or those in ONLY. Where atheris has no wheel, it needs a C++ compiler and clang's libFuzzer.
fuzz: .venv/fuzz
	PYTHONPATH=tests $(BIN)/python -m fuzz --seconds $(SECONDS) $(ONLY)

# The page's libraries, unmodified, at the versions in package.json. Each .d.mts points tsc at the library's own types.
vendor: node_modules/ready
	rm -rf $(VENDOR)/msgpack $(VENDOR)/lightweight-charts
	mkdir -p $(VENDOR)/msgpack/utils $(VENDOR)/lightweight-charts
	cp $(addprefix node_modules/@msgpack/msgpack/,LICENSE dist.esm/*.mjs) $(VENDOR)/msgpack
	cp node_modules/@msgpack/msgpack/dist.esm/utils/*.mjs $(VENDOR)/msgpack/utils
	echo 'export * from "@msgpack/msgpack";' > $(VENDOR)/msgpack/index.d.mts
	cp node_modules/lightweight-charts/LICENSE $(VENDOR)/lightweight-charts
	cp node_modules/lightweight-charts/dist/lightweight-charts.standalone.production.mjs $(VENDOR)/lightweight-charts/index.mjs
	echo 'export * from "lightweight-charts";' > $(VENDOR)/lightweight-charts/index.d.mts

node_modules/ready: package-lock.json
	npm ci --silent --ignore-scripts
	touch $@

.venv/fuzz: .venv/ready
	$(BIN)/pip install --quiet --editable '.[fuzz]'
	touch $@

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
