PYTHON ?= python3
BIN := .venv/bin
DEV := --editable ".[dev,fusion,math,mcp,openenv,postgres,ray,train]"
IN_PARALLEL := --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
PYTEST := $(BIN)/pytest $(IN_PARALLEL)

# The development install compiles nothing, since most of it is never imported. What is imported
# must then be allowed to keep its bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo check test test-lowest lint bench

demo: .venv/.demo
	$(BIN)/rollbook demo

# Before each commit: the linters, and the tests that need no server, browser or model.
check: lint
	$(PYTEST) -m "not slow"

test: .venv/.dev .venv/trl-0.24.0/.installed .venv/verl/.installed .venv/miles/.installed
	$(PYTEST)

# The quick tests on the lowest versions of the core dependencies. Those that import an extra's
# packages are left out, since the extras may need newer versions.
test-lowest: .venv/lowest/.installed
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 .venv/lowest/bin/python -m pytest -p xdist $(IN_PARALLEL) \
		-m "not slow" -k "not hugging_face" -W ignore --ignore tests/tracking/training \
		--ignore tests/fusion_lab --ignore-glob "*/test_hf*" --ignore-glob "*/test_openenv*"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# For some rows only, or a quick trial: make bench BENCH="write help --scale 0.1"
bench: .venv/.dev .venv/inspect/.installed .venv/trackio/.installed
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

# Installs into the environment that a rule makes: with uv, or with pip where uv cannot.
INSTALL = $(BIN)/uv pip install --quiet --python $(@D)/bin/python $(1) \
	|| $(BIN)/pip --python $(@D)/bin/python install --quiet --no-compile $(1)

# Lets the environment that a rule makes import what it lacks from .venv.
SHARE_PACKAGES = $(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
	> $$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/shared.pth

# An older TRL with a Transformers of its time. The rest, PyTorch above all, is shared with .venv.
# Once another has been made, as by `make .venv/trl-1.0.0/.installed`, the tests train on it too.
TRANSFORMERS_FOR_0.24.0 := transformers==4.57.6 "huggingface-hub<1" "tokenizers==0.22.*" "peft==0.17.*"
TRANSFORMERS_FOR_0.29.0 := transformers==5.2.0 "huggingface-hub<2" "tokenizers==0.22.*" "peft==0.18.*"
TRANSFORMERS_FOR_1.0.0 := transformers==5.5.4 "huggingface-hub<2" "tokenizers==0.22.*" "peft==0.18.*"
.venv/trl-%/.installed: .venv/.dev
	$(BIN)/python -m venv --without-pip $(@D)
	$(call INSTALL,--no-deps trl==$* $(TRANSFORMERS_FOR_$*) "datasets==4.7.*" \
		"accelerate==1.12.*" "kernels==0.12.*")
	$(SHARE_PACKAGES)
	touch $@

# verl and miles, with only what their trainers and logging import. The tests run those on a CPU.
TRAINER_verl := verl==0.9.1 TransferQueue==0.1.11 transformers==5.9.0 "huggingface-hub<2" \
	"tokenizers==0.22.*" "kernels==0.12.*" "peft==0.18.*" tensordict==0.10.0 pyvers torchdata==0.11.0 \
	hydra-core==1.3.8 omegaconf==2.4.0 "antlr4-python3-runtime==4.9.*" codetiming orjson msgspec pylatexenc
TRAINER_miles := miles-rl==0.0.2
.venv/verl/.installed .venv/miles/.installed: .venv/%/.installed: .venv/.dev
	$(BIN)/python -m venv --without-pip $(@D)
	$(call INSTALL,--no-deps $(TRAINER_$*))
	$(SHARE_PACKAGES)
	touch $@

# The lowest version of each core dependency that pyproject.toml allows. The rest is from .venv.
.venv/lowest/.installed: .venv/.dev
	$(BIN)/python -m venv --without-pip $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --resolution lowest-direct --editable .
	$(SHARE_PACKAGES)
	touch $@

# The peers of the speed table, kept apart so that their packages do not change ours.
PEER_inspect := inspect-ai==0.3.299 openai
PEER_trackio := trackio==0.47.1 psutil
.venv/inspect/.installed .venv/trackio/.installed: .venv/%/.installed: | $(BIN)/pip
	$(BIN)/python -m venv $(@D)
	$(@D)/bin/pip install --quiet $(PEER_$*)
	touch $@
