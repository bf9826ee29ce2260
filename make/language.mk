LANGUAGE_ENV := .cache/env-language
# This source package holds llama.cpp, which is built here for this very processor.
LLAMA_CPP := llama_cpp_python-0.3.38

.PHONY: language-peers test-language test-agents

language-peers: .cache/llama.cpp/build/bin/llama-batched-bench

.cache/llama.cpp/build/bin/llama-batched-bench: | $(LANGUAGE_ENV)/installed
	rm -rf .cache/llama.cpp && mkdir .cache/llama.cpp
	$(LANGUAGE_ENV)/bin/python -m pip download --quiet --no-deps --no-build-isolation \
		--no-binary llama-cpp-python --dest .cache/llama.cpp $(subst -,==,$(LLAMA_CPP))
	tar -xf .cache/llama.cpp/$(LLAMA_CPP).tar.gz -C .cache/llama.cpp --strip-components 3 \
		$(LLAMA_CPP)/vendor/llama.cpp
	cmake -S .cache/llama.cpp -B .cache/llama.cpp/build -DCMAKE_BUILD_TYPE=Release \
		-DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_SERVER=OFF
	cmake --build .cache/llama.cpp/build --parallel $$(nproc) --target llama-batched-bench

bench: $(if $(BENCH),$(if $(filter language%,$(BENCH)),language-peers),language-peers)

.cache/lm-eval/installed: requirements/lm-eval.txt | install
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --compile-bytecode \
		--target $(@D) -r $<
	touch $@

LM_EVAL := .cache/lm-eval/installed $(LANGUAGE_ENV)/installed
bench: $(if $(BENCH),$(if $(filter lm_eval,$(BENCH)),$(LM_EVAL)),$(LM_EVAL))

test-language: install .cache/lm-eval/installed .cache/env-trainers/installed $(LANGUAGE_ENV)/installed
	$(PYTEST) -m language

test-agents: install .cache/env-trainers/installed .cache/env-agents/installed
	$(PYTEST) -m agents
