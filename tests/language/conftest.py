import threading

import pytest

from predictor.backends import CpuBackend, XlaBackend
from predictor.generation.model_runner import ModelRunner
from tests.processes import wait_for


@pytest.fixture
def few_programs(monkeypatch):
    """For a model that no other test compiles. On a CPU, one size is tiled and one is not."""
    for backend in (CpuBackend, XlaBackend):
        monkeypatch.setattr(backend, "prompt_sizes", (8, 128))


@pytest.fixture
def gate(monkeypatch):
    """Steps wait while it is clear. They fail if it has an `error`."""
    gate, real = threading.Event(), ModelRunner.forward
    gate.set()
    gate.error, gate.passes = None, threading.Semaphore(0)

    def step(*arguments):
        wait_for(lambda: gate.is_set() or gate.passes.acquire(blocking=False))
        if gate.error:
            raise gate.error
        return real(*arguments)

    monkeypatch.setattr(ModelRunner, "forward", step)
    yield gate
    gate.set()
