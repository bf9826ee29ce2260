.PHONY: test-trackers test-trainers test-jax-trainers test-buckets test-hosts

# Each gets .venv's interpreter: Triton needs that, and so does a fair benchmark.
.PRECIOUS: .cache/env-%/installed
.cache/env-%/installed: requirements/%.txt | $(BIN)/python
	$(BIN)/python -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -r $<
	touch $@

test-trainers: install .cache/env-trainers/installed
	$(PYTEST) -m trainers

# MaxText needs a newer Python than the project's.
JAX_TRAINERS_PYTHON ?= python3.12
.cache/env-jax-trainers/installed: requirements/jax-trainers.txt
	$(JAX_TRAINERS_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-deps -r $<
	touch $@

test-jax-trainers: install .cache/env-jax-trainers/installed
	$(PYTEST) -m jax_trainers

.cache/trackers/installed: requirements/trackers.txt | install
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $(@D) -r $<
	touch $@

test-trackers: .cache/trackers/installed
	$(PYTEST) -m trackers

# The stores' clients would ask a metadata service, so they get a network of loopback alone.
test-buckets: install .cache/env-emulators/installed
	unshare --net --map-root-user sh -c 'ip link set lo up && $(PYTEST) -m buckets $(TESTS)'

# Each host gets a network namespace, and all of them lie within one that leads nowhere.
test-hosts: install .cache/env-trainers/installed
	unshare --net --map-root-user sh -c 'ip link set lo up && $(PYTEST) -m hosts $(TESTS)'
