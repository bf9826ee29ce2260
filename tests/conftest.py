import functools
import threading

import pytest
from hypothesis import HealthCheck, settings

import predictor  # noqa: F401  Makes Lingvo importable.
import tests.runs  # noqa: F401  Sets the environment that the test models read.
from tests.processes import wait_for

# Neither chance nor a slow machine decides whether a property test passes.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture
def lazy_programs(monkeypatch):
    """Compiles each program when it first runs. A model that one test uses runs few of its own."""
    from predictor.engines.pjrt.runtime import Runtime

    real = Runtime.compile_jax

    def later(*arguments):
        compiled = functools.cache(lambda: real(*arguments))
        return lambda *inputs: compiled()(*inputs)

    monkeypatch.setattr(Runtime, "compile_jax", later)


@pytest.fixture
def few_programs(monkeypatch, lazy_programs):
    """For a language model that no other test compiles. A CPU tiles one size, and not the other."""
    from predictor.backends import CpuBackend, XlaBackend

    for backend in (CpuBackend, XlaBackend):
        monkeypatch.setattr(backend, "prompt_sizes", (8, 128))


@pytest.fixture
def gate(monkeypatch):
    """The generation engine's steps wait while it is clear. They fail if it has an `error`."""
    from predictor.generation.model_runner import ModelRunner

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
