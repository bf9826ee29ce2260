"""Merges adapters into their base. The mean is that of their updates, and not of their factors."""

import dataclasses
import functools
import json
import math
import os
import shutil
from collections.abc import Sequence

import numpy as np

from heartbeat.errors import BadInputError, listed
from predictor import files
from predictor.checkpoints.layouts.adapter import Tensors
from predictor.checkpoints.layouts.hugging_face import STATE_FILE, descriptions_in
from predictor.checkpoints.layouts.tensors import safetensors_type
from predictor.checkpoints.layouts.weight_files import CONFIG_FILE
from predictor.models.hugging_face.base_model import base_of, config_of, tensors_of
from runner.average.mean import Mean

# These make the result a whole checkpoint, which is scored by its trainer's rules.
_OF_THE_TRAINER = STATE_FILE, "training_args.bin"


def merge_adapters(base_model: str, sources: Sequence[str], target: str, mean: Mean) -> None:
    """What the adapters change is written in float32, since a narrow type would round it away."""
    base = base_of(sources[-1], base_model)
    each_ones = [tensors_of(source, base) for source in sources]
    for source, tensors in zip(sources, each_ones, strict=True):
        if odd := sorted(tensors.keys() ^ each_ones[-1].keys()):
            one, other = map(os.path.basename, (source, sources[-1]))
            raise BadInputError(f"only one of {one} and {other} has {listed(odd, 3)}")
    newest = each_ones[-1]
    differing = {name for name in newest if any(each[name] != newest[name] for each in each_ones)}
    os.mkdir(target)
    with open(os.path.join(target, "model.safetensors"), "wb") as file:
        wide = np.dtype(np.float32)
        written = dict(newest) | {n: dataclasses.replace(newest[n], dtype=wide) for n in differing}
        file.write(_header(written))
        for name, tensor in written.items():
            read = functools.partial(_read, each_ones, name)
            is_averaged = mean.takes(name, tensor.dtype.name, False, read) and name in differing
            value = mean.of(name, read) if is_averaged else newest[name].read()
            file.write(np.ascontiguousarray(value, tensor.dtype).reshape(-1).view(np.uint8).data)
    if base:
        base.require_unchanged()
    for name, path in descriptions_in(sources[-1], base.folder if base else "").items():
        files.make_directory(os.path.dirname(copy := os.path.join(target, name)))
        files.copy(path, copy)
    for name in set(_OF_THE_TRAINER) & set(os.listdir(sources[-1])):
        shutil.copyfile(os.path.join(sources[-1], name), os.path.join(target, name))
    config = json.dumps(config_of(sources[-1], base), indent=2)
    files.write_atomically(os.path.join(target, CONFIG_FILE), config + "\n")


def _header(tensors: Tensors) -> bytes:
    described: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, tensor in tensors.items():
        end = start + math.prod(tensor.shape) * tensor.dtype.itemsize
        kind = safetensors_type(tensor.dtype)
        described[name] = {"dtype": kind, "shape": tensor.shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(described).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _read(each_ones: Sequence[Tensors], name: str, index: int) -> np.ndarray:
    return each_ones[index][name].read().astype(np.float32, copy=False)
