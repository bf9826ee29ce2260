"""Tiny Hugging Face folders, with their files' times under the test's control."""

import itertools
import json
import os
import time

import numpy as np
from safetensors.numpy import save_file

from predictor.checkpoints.find import Finder
from predictor.checkpoints.layouts.hugging_face import HUGGING_FACE

INDEX = "model.safetensors.index.json"
_ticks = itertools.count()


def weights(value=0.0):
    return {"a": np.full((4, 3), value, np.float32), "b": np.full(5, value, np.float32)}


def write(path, content, age=0.0):
    """Writes in place, as of `age` seconds ago. A dict of arrays becomes safetensors."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".safetensors":
        save_file(content, path)
    else:
        path.write_text(json.dumps(content))
    os.utime(path, ns=(when := time.time_ns() - int(age * 1e9) + next(_ticks), when))


def write_shards(folder, tensors, name="model-{:05}-of-00002.safetensors", age=0.0):
    homes = {key: name.format(number) for number, key in enumerate(tensors, 1)}
    for key, home in homes.items():
        write(folder / home, {key: tensors[key]}, age)
    write(folder / INDEX, {"metadata": {}, "weight_map": homes}, age)


def save(folder, tensors, step=None, age=0.0, sharded=False, tokenizer=True):
    """In the order of transformers' Trainer."""
    write(folder / "config.json", {"model_type": "llama"}, age)
    if sharded:
        write_shards(folder, tensors, age=age)
    else:
        write(folder / "model.safetensors", tensors, age)
    if tokenizer:
        write(folder / "tokenizer.json", {"version": "1.0"}, age)
    if step is not None:
        write(folder / "trainer_state.json", {"global_step": step, "max_steps": 1000}, age)
    return folder


def found_in(run, layout=HUGGING_FACE):
    return Finder(str(run), None, layout).scan()
