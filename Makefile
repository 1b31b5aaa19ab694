# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal
NOT_SCRIPTS := $(addprefix benchmarks/,harness.py peaks.py everyday.py fluorescence.py calibration.py coverage_table.py)

.PHONY: demo test test-slow test-all lint docs bench package

demo: $(VENV)/.examples
	$(BIN)/python examples/co2.py

test: $(VENV)/.test
	$(PYTEST) -m 'not slow'

test-slow: $(VENV)/.test
	$(PYTEST) -m slow

test-all: $(VENV)/.test
	$(PYTEST)

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mypy tests/typed_usage.py
	$(BIN)/pyright --pythonpath $(BIN)/python tests/typed_usage.py

docs: $(VENV)/.lint
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.bench
	set -e; for script in $(filter-out $(NOT_SCRIPTS),$(wildcard benchmarks/*.py)); do \
		echo "== $$script"; $(BIN)/python $$script; done

package: $(VENV)/.package
	rm -rf dist
	$(BIN)/python -m build
	$(BIN)/python tests/installed.py dist/*.whl

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

.PRECIOUS: $(VENV)/.%
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	$(BIN)/python -m compileall -q src
	touch $@
