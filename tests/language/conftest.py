import threading

import pytest

from predictor.language import settings
from predictor.language.model import LanguageModel
from tests.processes import wait_for


@pytest.fixture
def few_programs(monkeypatch):
    """For a model that no other test compiles. One chunk goes to the tiles and one to a library."""
    monkeypatch.setattr(settings, "_CHUNKS", (8, 64))


@pytest.fixture
def gate(monkeypatch):
    """Steps wait while it is clear. They fail if it has an `error`."""
    gate, real = threading.Event(), LanguageModel.step
    gate.set()
    gate.error, gate.passes = None, threading.Semaphore(0)

    def step(*arguments):
        wait_for(lambda: gate.is_set() or gate.passes.acquire(blocking=False))
        if gate.error:
            raise gate.error
        return real(*arguments)

    monkeypatch.setattr(LanguageModel, "step", step)
    yield gate
    gate.set()
