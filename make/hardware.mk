# tpu, cuda, or cpu for a rehearsal.
DEVICE ?= $(if $(wildcard /dev/nvidiactl),cuda,tpu)
HARDWARE_ENV := .cache/env-hardware-$(DEVICE)
# JAX then fails if it cannot open that device, where it would quietly take the CPU.
ON_THE_DEVICE := JAX_PLATFORMS=$(DEVICE) $(HARDWARE_ENV)/bin/python

.PHONY: test-hardware bench-hardware test-hardware-lingvo

# It has neither TensorFlow nor Lingvo. The versions are those of the main environment.
$(HARDWARE_ENV)/installed: requirements/hardware.in requirements/main.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -c requirements/main.txt -r $< \
		'jax[$(subst cuda,cuda12,$(DEVICE))]'
	touch $@

# tests/conftest.py would keep JAX on the CPU.
test-hardware: $(HARDWARE_ENV)/installed
	$(ON_THE_DEVICE) -m pytest --confcutdir=tests/hardware -m hardware tests/hardware

bench-hardware: $(HARDWARE_ENV)/installed
	$(ON_THE_DEVICE) -m benchmarks accelerator

test-hardware-lingvo: install
	$(PYTEST) -m hardware tests/predictor/engines/test_libtpu.py
