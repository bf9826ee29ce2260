"""peft's own adapters and answers, and runs that are made of them."""

import json
import shutil

import numpy as np

from predictor.generation.stepped import SteppedGenerator
from tests.language.support import made


def saved(name):
    return made("adapters", "case_lora")[0] / name


def answers(name):
    return made("adapters", "case_lora")[1][name]


def with_settings(name, target, **settings):
    """A copy of an adapter that appears whole, as a Trainer's, and finds its base from anywhere."""
    staging = shutil.copytree(saved(name), target.with_name(f".{target.name}"))
    path = staging / "adapter_config.json"
    config = json.loads(path.read_text())
    config["base_model_name_or_path"] = str(saved(config["base_model_name_or_path"]))
    path.write_text(json.dumps(config | settings))
    (staging / "trainer_state.json").write_text("{}")
    return str(staging.rename(target))


def run_of(directory, *names):
    """The adapters as steps 1, 2 and so on."""
    directory.mkdir()
    for step, name in enumerate(names, 1):
        with_settings(name, directory / f"checkpoint-{step}")
    return directory


def restored(running, path):
    """The checkpoint at `path`, loaded on a `Running` engine as a job would load it."""
    model = running.model
    generator = SteppedGenerator(
        running.engine, model.weights_at, model.tokenizer_at, adapter_at=model.adapter_at
    )
    generator.restore(str(path))
    return generator


def assert_as_in_peft(name, logprobs):
    np.testing.assert_allclose(logprobs, answers(name)["logprobs"], atol=2e-4, err_msg=name)
