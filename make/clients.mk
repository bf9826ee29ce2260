.cache/clients/installed: requirements/clients.txt | install
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --compile-bytecode \
		--target $(@D) -r $<
	touch $@
