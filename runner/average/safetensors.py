"""Averages safetensors files: one alone, or those of a folder such as Hugging Face's."""

import functools
import os
import re
import shutil
from collections.abc import Mapping, Sequence

import numpy as np

from heartbeat.errors import BadInputError, listed
from predictor import files
from predictor.checkpoints.layouts.tensors import StoredTensor, file_tensors
from predictor.checkpoints.layouts.weight_files import weight_files
from runner.average.mean import Mean

_SHARD = re.compile(r"-[0-9]{5}-of-[0-9]{5}")
_OF_THE_MODEL = re.compile(
    r"(pytorch_)?model((\.safetensors)?-[0-9]+-of-[0-9]+)?\.(safetensors|bin)(\.index\.json)?"
)


def safetensors_in(path: str) -> list[str]:
    found = [os.path.join(d, name) for d, _, names in os.walk(path) for name in names] or [path]
    return sorted(each for each in found if each.endswith(".safetensors"))


def average_safetensors(sources: Sequence[str], target: str, mean: Mean) -> None:
    """It overwrites a copy of the newest. The others may be sharded differently."""
    each_ones = list(map(_tensors, sources))
    for source, tensors in zip(sources, each_ones, strict=True):
        if extra := sorted(tensors.keys() - each_ones[-1].keys()):
            older, newest = map(os.path.basename, (source, sources[-1]))
            raise BadInputError(f"{older} has {listed(extra, 3)}, which {newest} lacks")
    if os.path.isdir(sources[-1]):
        shutil.copytree(sources[-1], target, copy_function=shutil.copyfile)
        # Another loader might prefer these, which are not averaged.
        for name in _divided(target)[1]:
            os.remove(os.path.join(target, name))
    else:
        shutil.copyfile(sources[-1], target)
    for name, tensor in _tensors(target).items():
        read = functools.partial(_read, each_ones, name)
        is_state = os.path.basename(tensor.path).startswith("optimizer")
        if mean.takes(name, tensor.dtype.name, is_state, read):
            value = mean.of(name, read)
            with open(tensor.path, "r+b") as file:
                file.seek(tensor.offset)
                file.write(value.reshape(-1).view(np.uint8).data)


def _divided(folder: str) -> tuple[list[str], list[str], list[str]]:
    """The files that `from_pretrained` reads, those that it passes over, and other safetensors."""
    paths = {name: os.path.join(folder, name) for name in sorted(files.stamps_under(folder))}
    chosen, index = weight_files(os.path.basename(folder), paths)
    for name in (*chosen, "adapter_model.bin"):
        if name.endswith(".bin") and name in paths:
            raise BadInputError(
                f"{os.path.basename(folder)} cannot be averaged: {name} is a pickle, and those are "
                "never opened"
            )
    rest = [name for name in paths if name not in (*chosen, index)]
    unused = [name for name in rest if chosen and _OF_THE_MODEL.fullmatch(name)]
    return chosen, unused, [n for n in rest if n.endswith(".safetensors") and n not in unused]


def _tensors(checkpoint: str) -> Mapping[str, StoredTensor]:
    if not os.path.isdir(checkpoint):
        return file_tensors(checkpoint)
    chosen, _, others = _divided(checkpoint)
    found = {}
    for name in (*chosen, *others):
        # Only the shards of one model share their names: another file may repeat them.
        owner = "" if name in chosen else f"{_SHARD.sub('', name)}: "
        for key, tensor in file_tensors(os.path.join(checkpoint, name)).items():
            found[owner + key] = tensor
    return found


def _read(each_ones: Sequence[Mapping[str, StoredTensor]], name: str, index: int) -> np.ndarray:
    return each_ones[index][name].read()
