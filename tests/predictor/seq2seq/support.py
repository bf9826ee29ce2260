"""A generator for each of the small models that transformers has answered for."""

import contextlib
import json
import types

import pytest

from predictor.backends.cpu import CpuBackend
from predictor.engines.pjrt.runtime import runtimes
from predictor.generation.settings import LanguageSettings
from predictor.models.base import Capability, ModelOptions
from predictor.models.open import open_model
from predictor.seq2seq.capacity import Capacity
from tests.language import support
from tests.processes import PATIENCE

SMALL = "--batch_size=8", "--cache_mib=2"


def made():
    return support.made("seq2seq", "case_seq2seq")


def configured(source, target, **fields):
    """A copy of a folder, with these fields in its generation config."""
    path = support.edited(source, target) / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    return target


def model_at(path, **settings):
    options = ModelOptions(language=LanguageSettings(**settings))
    return open_model(path, Capability.SCORE, options)


@contextlib.contextmanager
def running(path, rows=8, most_waiting=1024, **settings):
    """Nothing is compiled until it is needed."""
    device = types.SimpleNamespace(runtimes=runtimes("cpu", 1, 1))
    plan = model_at(path, **{"cache_mib": 2} | settings).plan(rows)
    generator = plan.open(device, support.supervision(most_waiting=most_waiting))
    with contextlib.closing(generator):
        generator.restore(str(path))
        yield generator


def completed(generator, requests):
    completions = generator.submit(requests)
    for each in completions:
        each.ended.result(PATIENCE)
    return completions


def loss_of(completion):
    return -sum(each.logprob for each in completion.prompt_tokens) / len(completion.prompt_tokens)


@pytest.fixture(scope="module", autouse=True)
def few_sizes():
    """The tests of pretrained models use the real sizes, each of which costs a compile."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CpuBackend, "pack_sizes", (256,))
        patch.setattr(Capacity, "step_sizes", property(lambda capacity: [capacity.rows]))
        yield
