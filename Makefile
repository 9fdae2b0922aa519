PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: install demo test lint docs pins bench

install: $(READY)

$(READY): setup.py requirements.txt requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python .venv --compile-bytecode -r requirements-dev.txt -e .
	touch $@

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/pytest -q -n auto --dist worksteal

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites the files that are generated from the settings.
docs: $(READY)
	$(BIN)/python -m tests.generated

pins: $(READY)
	$(BIN)/uv pip compile --quiet --python-version 3.11 --no-header --no-annotate setup.py -o requirements.txt

bench: $(READY)
	$(BIN)/python -m benchmarks $(SUITES)

include $(wildcard mk/*.mk)
