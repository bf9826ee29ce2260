.PHONY: test-trainers test-buckets test-hosts

# Each gets .venv's interpreter: Triton needs that, and so does a fair benchmark.
.PRECIOUS: .cache/env-%/installed
.cache/env-%/installed: requirements/%.txt | $(BIN)/python
	$(BIN)/python -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -r $<
	touch $@

test-trainers: install .cache/env-trainers/installed
	$(PYTEST) -m trainers

# The stores' clients would ask a metadata service, so they get a network of loopback alone.
test-buckets: install .cache/env-emulators/installed
	unshare --net --map-root-user sh -c 'ip link set lo up && $(PYTEST) -m buckets $(TESTS)'

# Each host gets a network namespace, and all of them lie within one that leads nowhere.
test-hosts: install .cache/env-trainers/installed
	unshare --net --map-root-user sh -c 'ip link set lo up && $(PYTEST) -m hosts $(TESTS)'
