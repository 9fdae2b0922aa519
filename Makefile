PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

# The tests start many processes, and each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test lint docs pins bench

install: $(READY)

$(READY): setup.py requirements.txt requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python .venv -r requirements-dev.txt -e .
	touch $@

# The demo's environment holds the product and nothing else.
.venv-demo/ready: setup.py requirements.txt
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet uv
	.venv-demo/bin/uv pip install --quiet --python .venv-demo -r requirements.txt -e .
	touch $@

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py

test: $(READY)
	$(BIN)/pytest -q -n auto --dist worksteal

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites the files that are generated from the settings and the examples.
docs: $(READY)
	$(BIN)/python -m tests.generated

pins: $(READY)
	$(BIN)/uv pip compile --quiet --python-version 3.11 --no-header --no-annotate setup.py -o requirements.txt

bench: $(READY)
	$(BIN)/python -m benchmarks $(SUITES)

include $(wildcard mk/*.mk)
