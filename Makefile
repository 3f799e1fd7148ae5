PYTHON ?= python3
BIN := .venv/bin
# The checkout itself is installed as plain Python. This is a second copy, compiled if there is a C compiler.
BUILD := $(CURDIR)/.venv/compiled
SOURCE := $(shell find broker adapters gateway -type f -not -name '*.pyc')
INSTALLER ?= $(BIN)/pip
PIP := $(INSTALLER) install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest -n 6 --dist loadgroup
QUICK := tests/broker tests/gateway/routes tests/system/pairs tests/gateway/links/test_main_job.py tests/system/store/test_confirms.py tests/test_docs.py tests/manual/test_tables.py
LINKS := tests/adapters/link tests/adapters/*/remote tests/system/federation
# The tests start hundreds of processes, which must not each compile the source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run build test quick peers lint docs bench soak fuzz

run: .venv/has-product build
	PYTHONPATH="$(BUILD)" $(BIN)/crossdock run routes.yaml

build: .venv/has-build

# First the sites are compiled and what runs inside the tests is plain; then, for a part, the other way round.
test: .venv/has-bytecode build
	CROSSDOCK_BUILD="$(BUILD)" $(PYTEST)
	$(PYTEST) -n 2 -o 'pythonpath="$(BUILD)" .' tests/broker tests/system/pairs tests/adapters/*/test_codec.py tests/adapters/*/test_convert.py tests/fuzz/test_codec.py

quick: .venv/has-tools
	$(PYTEST) -n 2 -m "not slow" $(or $(ARGS),$(QUICK))

# Links against the oldest and the newest version of each other broker.
peers: .venv/has-tools build
	CROSSDOCK_BUILD="$(BUILD)" CROSSDOCK_PEERS=oldest $(PYTEST) $(or $(ARGS),$(LINKS))
	CROSSDOCK_BUILD="$(BUILD)" CROSSDOCK_PEERS=newest $(PYTEST) $(or $(ARGS),$(LINKS))

lint: .venv/has-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual's tables of keys and of kinds of remote, from their descriptions in the source.
docs: .venv/has-product
	$(BIN)/python -m tests.manual.tables

bench: .venv/has-tools build
	$(PIP) --editable '.[bench]'
	CROSSDOCK_BUILD="$(BUILD)" $(BIN)/python -m benchmarks.compare $(ARGS)

soak: .venv/has-tools build
	CROSSDOCK_BUILD="$(BUILD)" $(BIN)/python -m tests.soak --minutes 20 $(ARGS)

fuzz: .venv/has-tools build
	$(BIN)/python -m tests.fuzz $(ARGS)
	CROSSDOCK_BUILD="$(BUILD)" $(BIN)/python -m tests.fuzz $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-product: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) --editable .
	touch $@

# Qpid Proton comes as C source, and optimising it takes longer than all its tests.
.venv/has-tools: pyproject.toml constraints.txt | $(BIN)/pip
	CFLAGS=-O0 $(PIP) --editable '.[dev]'
	touch $@ .venv/has-product

# So that the tests are compiled once, and not in each process.
.venv/has-bytecode: .venv/has-tools
	$(BIN)/pytest --collect-only -qq >/dev/null || true
	touch $@

.venv/has-build: setup.py pyproject.toml $(SOURCE) | $(BIN)/pip
	@[ "$$CROSSDOCK_COMPILE" = 0 ] || echo "Compiling, which takes a minute or two. CROSSDOCK_COMPILE=0 skips that."
	rm -rf build "$(BUILD)"
	$(PIP) --no-deps --target "$(BUILD)" .
	touch $@
