"""Reads a folder's tensors as an architecture's parts."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from heartbeat.errors import BadCheckpointError, WrongCheckpointError
from predictor.checkpoints.layouts.tensors import are_untied, model_tensors, select
from predictor.language.architecture import Architecture
from predictor.language.family import Parts

_NAMES = {
    "embedding": ["model.embed_tokens"],
    "final_norm": ["model.norm"],
    "head": ["lm_head"],
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "query_norm": ["self_attn.q_norm"],
    "key_norm": ["self_attn.k_norm"],
    "out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}
_BASE_PREFIX = "model"
_TIED = {"lm_head.weight": "model.embed_tokens.weight"}
# Older writers stored a table that follows from the config.
_IGNORED = r".*\.inv_freq"


def read(architecture: Architecture, folder: str) -> Parts:
    """Every name and shape is checked before any weight is read."""
    sources = {part: _sources(architecture, part) for part in architecture.parts}
    wanted = {key: shape for each in sources.values() for key, shape in each.items()}
    stored, tied = model_tensors(folder), _TIED if architecture.is_tied else {}
    try:
        tensors = select(stored, wanted, _BASE_PREFIX, tied, _IGNORED)
    except WrongCheckpointError as error:
        name = os.path.basename(folder)
        raise WrongCheckpointError(f"{name} does not go with its config.json: {error}") from error
    joins: Mapping[int, Callable[..., np.ndarray]] = {
        1: lambda whole: whole,
        2: architecture.gated,
        3: architecture.fused,
    }
    for part, keys in sources.items():
        yield part, joins[len(keys)](*(tensors[key].read() for key in keys))


def config_overrides(folder: str) -> dict[str, Any]:
    """The fields of the config that the stored tensors overrule, as they do in transformers."""
    # A folder may be described before it has weights. `read` says what is wrong with those.
    with contextlib.suppress(BadCheckpointError, FileNotFoundError):
        if are_untied(model_tensors(folder), _TIED, _BASE_PREFIX):
            return {"tie_word_embeddings": False}
    return {}


def _sources(architecture: Architecture, part: str) -> dict[str, tuple[int, ...]]:
    """The names and shapes of the tensors that make up a part."""
    layer, _, name = part.rpartition("/")
    stem, kind = name.removesuffix("_bias"), "bias" if name.endswith("_bias") else "weight"
    rows, *rest = architecture.parts[part].shape
    a, names = architecture, _NAMES[stem]
    sizes: Sequence[int] = [rows // len(names)] * len(names)
    if stem == "qkv":
        sizes = [heads * a.head_width for heads in (a.heads, a.memory_heads, a.memory_heads)]
    start = f"model.layers.{layer}." if layer else ""
    return {f"{start}{n}.{kind}": (size, *rest) for n, size in zip(names, sizes, strict=True)}
