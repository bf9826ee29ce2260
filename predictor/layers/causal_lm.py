"""What the generation engine needs of a decoder-only model, whatever its family."""

import dataclasses
import functools
from typing import Any, ClassVar

from predictor.backends.base import BLOCK_SIZE, Array, AttentionConfig
from predictor.layers.architecture import ITEM_SIZES, Architecture
from predictor.layers.attention import Attention
from predictor.layers.experts import SparseMoE
from predictor.layers.layer_groups import LayerGroups
from predictor.layers.lora import AdapterSlots
from predictor.layers.module import Parameter


@dataclasses.dataclass(frozen=True)
class CausalLM(Architecture):
    """The forward pass is `embed`, then each of `layers` on the hidden states, then `logits`.

    The engine compiles those parts apart. Layers may differ in their settings, but all have
    weights of the same names and shapes, and one `Attention` with the same heads.
    """

    layers: tuple[Any, ...]
    adapter_slots: AdapterSlots | None = dataclasses.field(default=None, kw_only=True)

    kind = "causal_lm"
    layers_name: ClassVar[str] = "layers"

    def embed(self, tokens: Array, positions: Array) -> Array:
        raise NotImplementedError

    def logits(self, x: Array) -> Array:
        """[token of the vocabulary, token of the batch], and then any rows that pad a split."""
        raise NotImplementedError

    @functools.cached_property
    def all_parameters(self) -> dict[str, Parameter]:
        """With the full names of their stored tensors. A layer's are called `NUMBER/name`.

        `base_prefix` comes before the name of every stored tensor but those of `lm_head`.
        """
        found = {
            name: each.stored_under(
                "" if name.startswith("lm_head.") else f"{self.base_prefix}.", name
            )
            for name, each in self.parameters().items()
        }
        for number, layer in enumerate(self.layers):
            prefix = f"{self.base_prefix}.{self.layers_name}.{number}."
            for name, each in layer.parameters().items():
                found[f"{number}/{name}"] = each.stored_under(prefix, name)
        return found

    @property
    def attention(self) -> AttentionConfig:
        """The first layer's, which gives the size of the cache."""
        return self.attentions[0]

    @functools.cached_property
    def attentions(self) -> list[AttentionConfig]:
        """Each layer's."""
        modules = (each for layer in self.layers for each in layer.modules())
        return [each.config for each in modules if isinstance(each, Attention)]

    @functools.cached_property
    def layer_groups(self) -> LayerGroups:
        return LayerGroups.of([each.sliding_window for each in self.attentions], self.max_positions)

    @property
    def layer_matrices(self) -> list[tuple[int, ...]]:
        """The shapes of a layer's products. One with an expert takes that expert's rows alone."""
        return [
            (each.shape[0] // (self.num_experts if ".experts." in name else 1), each.shape[1])
            for name, each in self.layers[0].parameters().items()
            if each.is_matrix
        ]

    @property
    def num_experts(self) -> int:
        """In each layer. It is 0 for a dense model."""
        modules = self.layers[0].modules()
        return sum(each.num_experts for each in modules if isinstance(each, SparseMoE))

    @property
    def adapter_bytes(self) -> int:
        """What one adapter takes, on the host or in a slot."""
        slots = self.adapter_slots
        return slots.layer_bytes(self.layers[0]) * len(self.layers) if slots else 0

    @property
    def slot_bytes(self) -> int:
        """What all the slots for adapters take on each chip."""
        return self.adapter_slots.count * self.adapter_bytes if self.adapter_slots else 0

    def block_bytes(self, dtype: str, chips: int = 1) -> int:
        """What one block of the cache takes on each chip."""
        heads, head_dim = self.attention.on_each_of(chips).num_kv_heads, self.attention.head_dim
        return (
            2 * BLOCK_SIZE * self.layer_groups.size * heads * head_dim * max(ITEM_SIZES[dtype], 2)
        )
