LEGACY_PYTHON ?= python3.10
NEWER_PYTHON ?= python3.13
LEGACY := .venv-legacy
# Decoding and Predictor. The compiled engines need the current stack.
LEGACY_TESTS ?= $(wildcard tests/runner/decode/test_*.py tests/predictor/test_*.py)

.PHONY: test-install test-legacy lock-legacy

test-install: install .cache/env-trainers/installed
	NEWER_PYTHON=$(NEWER_PYTHON) $(PYTEST) -m install

$(LEGACY)/installed: requirements/legacy.txt pyproject.toml | install
	test -x $(LEGACY)/bin/python || $(LEGACY_PYTHON) -m venv --without-pip $(LEGACY)
	$(BIN)/uv pip install --quiet --python $(LEGACY)/bin/python --compile-bytecode -r $<
	$(BIN)/uv pip install --quiet --python $(LEGACY)/bin/python --editable .
	touch $@

test-legacy: $(LEGACY)/installed
	$(LEGACY)/bin/python -m pytest $(LEGACY_TESTS)

lock-legacy: install
	$(BIN)/uv pip compile --quiet --no-header --no-annotate --python $(LEGACY_PYTHON) \
		pyproject.toml requirements/legacy.in -o requirements/legacy.txt
