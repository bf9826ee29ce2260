"""The reference backend, with attention by our own kernel for TPUs."""

import dataclasses
from typing import Any

from predictor.backends import paged_attention
from predictor.backends.base import Array, AttentionConfig, KVCache
from predictor.backends.xla import XlaBackend


@dataclasses.dataclass(frozen=True)
class PallasBackend(XlaBackend):
    """Its weights, cache and sizes are those of `XlaBackend`, so either can take over."""

    name = "pallas"
    interpret: Any = False
    """As for `pallas_call`. Any device but a TPU needs an interpreter."""

    def attention(
        self,
        config: AttentionConfig,
        plan: paged_attention.Plan,
        cache: KVCache,
        layer: Array,
        qkv: tuple[Array, Array, Array],
        distance_bias: Array | None,
    ) -> tuple[KVCache, Array]:
        if distance_bias is not None:
            # The kernel has no look-up by distance.
            return super().attention(config, plan, cache, layer, qkv, distance_bias)
        # Importing Pallas would slow the start of every job that has no use for it.
        from predictor.backends.pallas_attention import attend

        queries, keys, values = qkv
        cache = self.store(cache, layer, plan, keys[:, :, 0], values[:, :, 0])
        return cache, attend(config, plan.batch, cache, layer, queries, self.interpret)
