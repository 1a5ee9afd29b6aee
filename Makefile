PYTHON ?= python3
BIN := .venv/bin
DEV := --editable ".[dev,fusion,math,openenv,postgres,ray,train]"
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

# The development install compiles nothing, since most of it is never imported. What is imported
# must then be allowed to keep its bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo check test lint bench

demo: .venv/.demo
	$(BIN)/rollbook demo

# Before each commit: the linters, and the tests that need no server, browser or model.
check: lint
	$(PYTEST) -m "not slow"

test: .venv/.dev
	$(PYTEST)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# For some rows only, or a quick trial: make bench BENCH="write help --scale 0.1"
bench: .venv/.demo .venv/inspect/.installed
	$(BIN)/python -m benchmarks.speed $(BENCH)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Rollbook needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[fusion]"
	touch $@

# uv is several times as quick as pip, but does not read pip's settings. So pip chooses the build
# of PyTorch, and does the rest too where uv cannot. Left alone, uv would hold back graphene, which
# MLflow needs, for a newer dateutil than pip gives to users.
.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --no-deps uv $(shell grep -o 'torch==[0-9.]*' $<)
	$(BIN)/uv pip install --quiet --python $(BIN)/python $(DEV) "graphene>=3.4.3" \
		|| $(BIN)/pip install --quiet --no-compile $(DEV)
	touch $@

# The reference of the speed table, kept apart so that neither's packages change the other's.
.venv/inspect/.installed: | $(BIN)/pip
	$(BIN)/python -m venv $(@D)
	$(@D)/bin/pip install --quiet inspect-ai==0.3.298
	touch $@
