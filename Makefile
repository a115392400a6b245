PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PIP_OPTIONS := --quiet --constraint envs/constraints.txt
PIP := "$(BIN)/python" -m pip install $(PIP_OPTIONS)
CREATE_VENV := test -x "$(BIN)/python" || $(PYTHON) -m venv $(VENV)
export PATH := $(BIN):$(PATH)

.PHONY: install install-cuda install-dev demo test test-cluster lint dry-run wheel-check floors-check benchmark

install: $(VENV)/.installed
install-dev: $(VENV)/.installed-dev

$(VENV)/.installed: pyproject.toml envs/constraints.txt
	$(CREATE_VENV)
	$(PIP) --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(PIP) --editable ".[dev,data,torch,hub,openvino,slurm]"
	touch $@

install-cuda:
	$(CREATE_VENV)
	"$(BIN)/python" install_cuda.py --editable $(PIP_OPTIONS)
	touch $(VENV)/.installed

demo: install
	snakemake --cores all

dry-run: install
	snakemake --dry-run --quiet rules

test: install-dev
	python -m compileall -q src  # with PYTHONDONTWRITEBYTECODE, each process would compile it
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

floors-check:
	bash tests/install/floors.sh

benchmark: install-dev
	python -m benchmarks
