# Ray has no build for a later Python yet.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

DEMO ?= demo
# Steps and not minutes, so that a slow machine gets as good a model.
DEMO_TRAINING ?= --steps 450 --packs-per-step 2 --layers 3
NODES ?= 2

BUILTIN ?= build/builtin
# Not the default seed, so that the rooms of `gevlm generate` are held out.
BUILTIN_ROOMS ?= --rooms 1500 --descriptions 50 --seed 1000
BUILTIN_TRAINING ?= --steps 1200

.PHONY: install demo builtin head cluster test test-cluster test-rgbd lint

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/gevlm generate --store $(DEMO)/store --rooms 1000
	$(BIN)/gevlm annotate --store $(DEMO)/store --dataset generated/train --limit 2000
	$(BIN)/gevlm train --store $(DEMO)/store --out $(DEMO)/run $(DEMO_TRAINING)
	$(BIN)/gevlm evaluate $(DEMO)/run/model --store $(DEMO)/store --dataset generated/val
	$(BIN)/gevlm ground $(DEMO)/run/model examples/office.csv "the chair nearest the window" --picture $(DEMO)/answer.png
	@echo "The picture is $(DEMO)/answer.png"

builtin: install
	$(BIN)/gevlm generate --store $(BUILTIN)/store --no-frames $(BUILTIN_ROOMS)
	$(BIN)/gevlm train --store $(BUILTIN)/store --out $(BUILTIN)/run $(BUILTIN_TRAINING)
	$(BIN)/python -m gevlm.train.builtin_export $(BUILTIN)/run

head: install
	PATH="$(abspath $(BIN)):$$PATH" cluster/head.sh

cluster: install
	PATH="$(abspath $(BIN)):$$PATH" cluster/local.sh $(NODES)

test: install
	$(BIN)/python -m pytest

test-cluster: install
	$(BIN)/python -m pytest -m cluster

test-rgbd: install
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[rgbd]'
	$(BIN)/python -m pytest tests/perception/test_rgbd.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
