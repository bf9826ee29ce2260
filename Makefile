PYTHON ?= python3.11
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest
# Apart from the rest, because some package indexes withhold it and only TPU work needs it.
INSTALL_LIBTPU := grep '^libtpu==' requirements/main.txt \
	| $(BIN)/uv pip install --quiet --python $(BIN)/python -r -

# Without this, libtpu asks the cloud metadata service about its host.
export TPU_SKIP_MDS_QUERY := true
# Each of the tests' many processes would compile the project again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install install-tpu demo test lint test-slow test-tpu-compiler soak bench lock

install: .venv/installed

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: requirements/main.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet "$$(grep '^uv==' requirements/main.txt)"
	grep -v '^libtpu==' requirements/main.txt \
		| $(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -r -
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --no-build-isolation --editable .
	$(INSTALL_LIBTPU) || echo "WARNING: no libtpu, so no TPU compiler: its tests will be skipped." >&2
	touch $@

install-tpu: install
	$(INSTALL_LIBTPU)

demo: install
	$(BIN)/decoder demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/import_cycles.py heartbeat predictor runner

test: lint .cache/env-trainers/installed .cache/clients/installed
	$(PYTEST) -n 2 --dist loadfile

test-slow: install
	$(PYTEST) -m slow

test-tpu-compiler: install-tpu
	$(PYTEST) -m 'not hardware' tests/predictor/engines/test_libtpu.py

soak: install
	$(PYTEST) -m soak --capture=no

# BENCH names some of the modules in benchmarks/. By default all run.
bench: install bench-peers pretrained .cache/clients/installed
	$(BIN)/python -m benchmarks $(BENCH)

# For the first 3.11, since distributions stay on early ones.
lock:
	$(BIN)/uv pip compile --quiet --no-header --no-annotate pyproject.toml --group dev \
		--extra tpu --extra s3 --extra orbax --python-version 3.11.0 -o requirements/main.txt

-include make/*.mk
