.PHONY: bench-peers

bench-peers: .cache/bench-peers/installed .cache/env-triton/installed

.cache/bench-peers/installed: requirements/bench.txt | install
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --compile-bytecode \
		--target $(@D) -r $<
	touch $@
