"""Llama with random weights, in plain NumPy, as the reference for the engine on any device."""

import functools
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

_OFFSETS = 1 << 16


class PlainLlama:
    """The config is Hugging Face's, and so are the names and layouts of the tensors."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config

    @functools.cached_property
    def _pool(self) -> np.ndarray:
        width = self.config["hidden_size"]
        most = width * max(self.config["vocab_size"], self.config["intermediate_size"])
        values = np.random.default_rng(0).standard_normal(most + _OFFSETS, np.float32)
        values *= width**-0.5
        return values.astype(ml_dtypes.bfloat16)

    def tensor(self, name: str, shape: Sequence[int]) -> np.ndarray:
        """Each is a view of one pool, since billions of random numbers would take minutes."""
        values = self._pool[zlib.crc32(name.encode()) % _OFFSETS :][: math.prod(shape)]
        return values.reshape(shape) if len(shape) > 1 else 1 + values.astype(np.float32)

    def logprobs(self, tokens: Sequence[int]) -> np.ndarray:
        """For each token but the first, its log-probability after those before it."""
        width, vocabulary = self.config["hidden_size"], self.config["vocab_size"]
        x = self.tensor("model.embed_tokens.weight", (vocabulary, width))[list(tokens[:-1])]
        x = x.astype(np.float32)
        for number in range(self.config["num_hidden_layers"]):
            at = f"model.layers.{number}"
            x += self._attention(f"{at}.self_attn", self._norm(f"{at}.input_layernorm", x))
            x += self._mlp(f"{at}.mlp", self._norm(f"{at}.post_attention_layernorm", x))
        logits = self._linear("lm_head", self._norm("model.norm", x), vocabulary)
        return _log_softmax(logits)[np.arange(len(x)), tokens[1:]]

    def _linear(self, name: str, x: np.ndarray, outputs: int) -> np.ndarray:
        return x @ self.tensor(f"{name}.weight", (outputs, x.shape[1])).astype(np.float32).T

    def _norm(self, name: str, x: np.ndarray) -> np.ndarray:
        size = np.sqrt((x * x).mean(1, keepdims=True) + self.config["rms_norm_eps"])
        return x / size * self.tensor(f"{name}.weight", x.shape[1:])

    def _mlp(self, name: str, x: np.ndarray) -> np.ndarray:
        size = self.config["intermediate_size"]
        gate, up = (self._linear(f"{name}.{each}_proj", x, size) for each in ("gate", "up"))
        return self._linear(f"{name}.down_proj", gate / (1 + np.exp(-gate)) * up, x.shape[1])

    def _attention(self, name: str, x: np.ndarray) -> np.ndarray:
        heads, kv_heads = self.config["num_attention_heads"], self.config["num_key_value_heads"]
        size, positions = x.shape[1] // heads, np.arange(len(x))
        angles = positions[:, None] * self.config["rope_theta"] ** -(np.arange(0, size, 2) / size)
        cos, sin = np.cos(angles, dtype=np.float32), np.sin(angles, dtype=np.float32)

        def by_head(kind: str, count: int) -> np.ndarray:
            found = self._linear(f"{name}.{kind}_proj", x, count * size)
            return found.reshape(len(x), count, size).swapaxes(0, 1).repeat(heads // count, 0)

        def turned(vectors: np.ndarray) -> np.ndarray:
            first, second = np.split(vectors, 2, -1)
            return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

        scores = turned(by_head("q", heads)) @ turned(by_head("k", kv_heads)).swapaxes(1, 2)
        distances = positions[:, None] - positions
        is_seen = (distances >= 0) & (distances < (self.config.get("sliding_window") or len(x)))
        shares = np.exp(_log_softmax(np.where(is_seen, scores * size**-0.5, -np.inf)))
        mixed = (shares @ by_head("v", kv_heads)).swapaxes(0, 1).reshape(x.shape)
        return self._linear(f"{name}.o_proj", mixed, x.shape[1])


def _log_softmax(x: np.ndarray) -> np.ndarray:
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))
