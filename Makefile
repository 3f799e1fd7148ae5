PYTHON ?= python3
BIN := .venv/bin
# The tests start hundreds of processes, which must not each compile the source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test quick lint

run: .venv/has-product
	$(BIN)/crossdock run routes.yaml

test: .venv/has-tools
	$(BIN)/pytest --collect-only -qq >/dev/null || true  # compiles the tests once, and not in each process
	$(BIN)/pytest -n 6 --dist loadgroup

quick: .venv/has-tools
	$(BIN)/pytest -n 6 --dist loadgroup -m "not slow"

lint: .venv/has-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-product: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/has-tools: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@ .venv/has-product
