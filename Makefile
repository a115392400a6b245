PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PIP := "$(BIN)/python" -m pip install --quiet --constraint envs/constraints.txt
export PATH := $(BIN):$(PATH)

.PHONY: install install-dev demo test test-cluster lint dry-run wheel-check benchmark

install: $(VENV)/.installed
install-dev: $(VENV)/.installed-dev

$(VENV)/.installed: pyproject.toml envs/constraints.txt
	test -x "$(BIN)/python" || $(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(PIP) --editable ".[dev,torch,hub,slurm]"
	touch $@

demo: install
	snakemake --cores all

dry-run: install
	snakemake --dry-run --quiet rules

test: install-dev
	pytest --numprocesses 2 --dist worksteal

test-cluster: install-dev
	bash tests/cluster/run.sh

lint: install-dev
	ruff check .
	ruff format --check .
	mypy
	lint-imports
	snakefmt --check Snakefile workflow
	snakemake --lint

wheel-check: install-dev
	bash tests/install/check.sh

benchmark: install
	python -m benchmarks
