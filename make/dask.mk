.PHONY: test-dask

.cache/dask/installed: requirements/dask.txt | install
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --compile-bytecode \
		--target $(@D) -r $<
	touch $@

test-slow: .cache/dask/installed

test-dask: .cache/dask/installed
	$(PYTEST) -m slow tests/runner/predict/test_dask.py
