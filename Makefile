# Each target builds the environment that it needs, under $(ENVS).
PYTHON ?= python3
ENVS ?= .venvs
DEVICE ?= gpu
MODEL ?= distilbert/distilgpt2
TORCH := torch==2.13.0

DEV := $(ENVS)/main
STACKS := $(filter-out common no-torch,$(basename $(notdir $(wildcard tests/stacks/*.txt))))
export UV_SYSTEM_CERTS := 1
export PYTHONDONTWRITEBYTECODE :=
export DS_ACCELERATOR := cpu
export STACKS_DIR := $(abspath $(ENVS))
USERS_PATH := $(PATH)
export PATH := $(abspath $(DEV))/bin:$(PATH)

.PHONY: demo check test lint bench chaos gpu-test stacks

demo: $(ENVS)/demo/.ready
	$(ENVS)/demo/bin/python -m demo --model '$(MODEL)'

check: lint
	$(DEV)/bin/python -m pytest -q -n 2 --dist worksteal -m 'not slow or quick' $(ARGS)

# One process runs all tests that need a cluster, and two more share the rest.
test: $(DEV)/.ready stacks
	$(DEV)/bin/python -m pytest -n 3 --dist loadgroup $(ARGS)

lint: $(DEV)/.ready
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

bench: $(DEV)/.ready
	$(DEV)/bin/python -m benchmarks $(ARGS)

chaos: $(DEV)/.ready
	$(DEV)/bin/python -m harness.chaos $(ARGS)

# This one builds nothing: it runs in the environment of $(PYTHON).
gpu-test: PATH := $(USERS_PATH)
gpu-test:
	$(PYTHON) -m harness.gpu --device '$(DEVICE)'

stacks: $(STACKS:%=$(ENVS)/%/.ready)

# $(1) is the dependency group.
define build
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(TORCH) uv
	$(@D)/bin/uv pip install --quiet --compile-bytecode --python $(@D)/bin/python $(TORCH) --editable . --group $(1)
	touch $@
endef

$(ENVS)/demo/.ready: pyproject.toml
	$(call build,demo)

$(DEV)/.ready: pyproject.toml
	$(call build,dev)

$(ENVS)/%/.ready: tests/stacks/%.txt tests/stacks/common.txt | $(DEV)/.ready
	tests/stacks/create $(DEV) $* $(@D)
	touch $@
