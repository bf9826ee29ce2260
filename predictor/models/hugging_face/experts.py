"""Gives one set of names to the three forms in which experts are stored."""

import dataclasses
import math
import re
from collections.abc import Mapping

from predictor.checkpoints.layouts.tensors import StoredTensor

_OF_MIXTRAL = {
    ".block_sparse_moe.": ".mlp.",
    ".w1.": ".gate_proj.",
    ".w2.": ".down_proj.",
    ".w3.": ".up_proj.",
}
_FUSED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")
_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def one_by_one(stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The same tensors, with each matrix of an expert called as in `mlp.experts.0.up_proj.weight`.

    Mixtral's files have names of their own, and transformers 5 may save all experts as one tensor.
    """
    found = {}
    for name, tensor in stored.items():
        if ".block_sparse_moe." in name:
            for old, new in _OF_MIXTRAL.items():
                name = name.replace(old, new)
        fused = _FUSED.fullmatch(name)
        if not fused or len(tensor.shape) != 3 or not math.prod(tensor.shape):
            found[name] = tensor
            continue
        (experts, rows, columns), parts = tensor.shape, _PARTS[fused[2]]
        shape = rows // len(parts), columns
        names = (
            f"{fused[1]}.{number}.{part}.weight" for number in range(experts) for part in parts
        )
        for nth, own in enumerate(names):
            offset = tensor.offset + nth * math.prod(shape) * tensor.dtype.itemsize
            found[own] = dataclasses.replace(tensor, offset=offset, shape=shape)
    return found
