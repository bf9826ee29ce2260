"""Phi-3, Phi-3.5 and Phi-4: a Llama that stores its projections fused, and has its own rotation."""

import dataclasses
import functools
import logging
import math

import numpy as np

from heartbeat.errors import BadInputError
from predictor.layers.attention import SelfAttention
from predictor.layers.config import Config, not_implemented
from predictor.layers.mlp import ACTIVATIONS, GatedMLP, interleave
from predictor.layers.module import Parameter
from predictor.layers.rotary import Rotary
from predictor.models.families import llama

log = logging.getLogger(__name__)

_ORIGINAL = "original_max_position_embeddings"

DEFAULTS = llama.DEFAULTS | {"max_position_embeddings": 4096, _ORIGINAL: 4096, "rms_norm_eps": 1e-5}

# The first models called longrope by the other two names.
_LONGROPE = "longrope", "su", "yarn"
_ROPE_FIELDS = {"type", "rope_type", "rope_theta", "partial_rotary_factor", _ORIGINAL}
_ROPE_FIELDS |= {"short_factor", "long_factor", "factor", "attention_factor"}


@dataclasses.dataclass(frozen=True)
class Phi3Attention(SelfAttention):
    """`qkv_proj` is stored as all queries, then all keys, then all values."""

    def parameters(self) -> dict[str, Parameter]:
        found, name = super().parameters(), "qkv_proj.weight"
        return found | {name: found[name].made_of({name: found[name].shape}, self._regrouped)}

    def _regrouped(self, stored: np.ndarray) -> np.ndarray:
        c = self.attention.config
        ends = np.cumsum([c.num_heads, c.num_kv_heads]) * c.head_dim
        return self.attention.fuse(*np.split(stored, ends))


@dataclasses.dataclass(frozen=True)
class Phi3MLP(GatedMLP):
    """`gate_up_proj` is stored as all gates, and then the rest."""

    def parameters(self) -> dict[str, Parameter]:
        found, name = super().parameters(), "gate_up_proj.weight"
        return found | {name: found[name].made_of({name: found[name].shape}, _interleaved)}


def _interleaved(stored: np.ndarray) -> np.ndarray:
    return interleave(*np.split(stored, 2))


def from_config(config: Config) -> llama.LlamaForCausalLM:
    # The published folders name code of their own, which transformers has since taken in.
    config.get("auto_map")
    rotary, context = _rotary(config)
    plain = config.replaced(rope_parameters={}, rope_scaling={}, max_position_embeddings=context)
    window = config.count("sliding_window") if config.get("sliding_window") else None
    usual = llama.self_attention(plain, window)
    attention = Phi3Attention(usual.attention, usual.qkv_proj, usual.o_proj, rotary)
    sizes = config.count("hidden_size"), config.count("intermediate_size")
    mlp = Phi3MLP.of(*sizes, config.choice("hidden_act", ACTIVATIONS))
    return llama.build(plain, [attention for _ in config.layers()], mlp=mlp)


def _rotary(config: Config) -> tuple[Rotary, int]:
    """The rotation, and the longest context in which it is that of transformers.

    Once a text outgrows the original context, transformers reads all of it again with longrope's
    `long_factor`. A cache that streams share cannot follow that, so the context ends there.
    """
    field = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given = config.get(field) or {}
    kind = isinstance(given, dict) and given.get("rope_type", given.get("type", "default"))
    if kind not in ("default", *_LONGROPE):
        raise not_implemented(field, given, "; the types are default, longrope")
    for name in given.keys() - _ROPE_FIELDS:
        raise not_implemented(f"{field}.{name}", given[name])
    rope = Config(
        given, {each: config.get(each) for each in ("rope_theta", "partial_rotary_factor")}
    )
    head_dim = llama.head_dim_of(config)
    size = int(head_dim * rope.number("partial_rotary_factor", 1))
    if size % 2 or not 0 < size <= head_dim:
        raise BadInputError("partial_rotary_factor must leave an even part of head_dim")
    frequencies, scale = rope.number("rope_theta", 1e4) ** (-np.arange(0, size, 2) / size), 1.0
    context, original = config.count("max_position_embeddings"), config.count(_ORIGINAL)
    if kind in _LONGROPE:
        frequencies /= rope.numbers("short_factor", size // 2)
        stretch = math.log(max(rope.number("factor", context / original), 1))
        scale = rope.number("attention_factor", math.sqrt(1 + stretch / math.log(max(original, 2))))
        if context > original and rope.get("long_factor") != rope.get("short_factor"):
            context = original
            _warn_of_the_context(field, context)
    return Rotary(tuple(frequencies.astype(np.float32).tolist()), scale), context


@functools.lru_cache(maxsize=8)
def _warn_of_the_context(field: str, context: int) -> None:
    """Once, and not for each checkpoint."""
    log.warning(
        "%s.long_factor is not implemented, so a text is refused if it is longer than %s, %d",
        *(field, _ORIGINAL, context),
    )
