"""transformers' own models and answers, made once, and the language engine around them."""

import contextlib
import functools
import json
import os
import shutil
import subprocess

import openai
import safetensors.numpy
from prometheus_client import CollectorRegistry

from heartbeat.monitor import Monitor
from predictor.engines.pjrt.runtime import runtimes
from predictor.generation.engine import GenerationEngine
from predictor.generation.generator import Supervision
from predictor.generation.settings import LanguageSettings
from predictor.models.base import Capability, ModelOptions
from predictor.models.open import open_model
from tests import runs
from tests.processes import PATIENCE

PYTHON = str(runs.ROOT / ".cache" / "env-trainers" / "bin" / "python")
# Every test server has these, so that all of them run the same compiled programs.
SMALL = "--batch_size=4", "--cache_mib=1"
ENDLESS = {"extra_body": {"ignore_eos": True}, "max_tokens": 400}


def in_transformers(*arguments, script="case_llama"):
    command = [PYTHON, runs.MODELS / f"{script}.py", *map(str, arguments)]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=PATIENCE, env=environment
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@functools.cache
def made(what, script="case_llama"):
    """The directory, which is shared, and transformers' answers."""
    path = runs.cached(what, script, lambda path: in_transformers(what, path, script=script))
    return path, json.loads((path / "answers.json").read_text())


def folder(family):
    return made("families")[0] / family


def checkpoint(step):
    return made("fine_tune")[0] / "run" / f"checkpoint-{step}"


def edited(source, target, weights=lambda tensors: None, **config):
    """A copy of a folder that appears whole, with changes to its config and its tensors."""
    staging = target.with_name(f".{target.name}")
    shutil.copytree(source, staging)
    path = staging / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    if (path := staging / "model.safetensors").exists():
        weights(tensors := safetensors.numpy.load_file(path))
        safetensors.numpy.save_file(tensors, path)
    # Or the folder would seem to be in the middle of a second save.
    for path in staging.glob("trainer_state.json"):
        path.touch()
    return staging.rename(target)


def overflow(tensors):
    """They stay finite, and what is computed from them does not."""
    for name in ("v_proj", "o_proj"):
        tensors[f"model.layers.0.self_attn.{name}.weight"] *= 1e30


def model_at(path, **settings):
    options = ModelOptions(language=LanguageSettings(**settings))
    return open_model(path, Capability.GENERATE, options)


def supervision(registry=None, most_waiting=1024):
    return Supervision(
        Monitor(registry), PATIENCE, PATIENCE, PATIENCE, lambda error: None, most_waiting
    )


class Running:
    def __init__(self, path, streams, chips, most_waiting, registry, settings, given=None):
        """`given` are named weights to use in place of the folder's."""
        self.registry = registry or CollectorRegistry()
        self.model = model_at(path, **settings)
        self.engine = GenerationEngine(
            *(self.model.architecture, runtimes("cpu", chips, 1)[0], self.model.options.language),
            *(supervision(self.registry, most_waiting), streams),
        )
        self.engine.start()
        self.weights = self.load(path, given)
        self.tokenizer = self.weights.tokenizer
        self.capacity = self.engine.capacity

    def load(self, path, given=None):
        weights = given or self.model.weights_at(str(path))
        return self.engine.load(self.model.tokenizer_at(str(path)), weights)

    def submit(self, *arguments, **options):
        return self.engine.submit(self.weights, *arguments, **options)

    def complete(self, *requests, weights=None):
        completions = self.engine.submit(weights or self.weights, requests)
        for completion in completions:
            completion.ended.result(PATIENCE)
        return completions

    def metric(self, name, **labels):
        return self.registry.get_sample_value(f"decoder_{name}", labels) or 0


@contextlib.contextmanager
def running(
    path, streams=4, chips=1, most_waiting=1024, cache_mib=1, registry=None, given=None, **settings
):
    settings["cache_mib"] = cache_mib
    engine = Running(path, streams, chips, most_waiting, registry, settings, given)
    with contextlib.closing(engine.engine):
        yield engine


def client_of(server, key="none", **options):
    url = f"{server.url}/v1"
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=PATIENCE, **options)
