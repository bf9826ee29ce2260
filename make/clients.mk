.cache/clients/installed: requirements/clients.txt | install
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target $(@D) -r $<
	touch $@
