"""From an encoder's hidden states to an embedding, and from a classifier's logits to scores.

This is little work, so it is done on the host, and each checkpoint may do it in its own way.
"""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

Step = Callable[[np.ndarray], np.ndarray]
"""A function of [text, feature]."""

POOLINGS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "cls": lambda x, places: x[:, 0],
    "max": lambda x, places: x.max(1),
    "mean": lambda x, places: x.mean(1),
    "mean_sqrt_len_tokens": lambda x, places: x.sum(1) / len(places) ** 0.5,
    "weightedmean": lambda x, places: (x * places).sum(1) / places.sum(),
    "lasttoken": lambda x, places: x[:, -1],
}
"""Each takes the [feature, token] of a text, and its tokens' places counted from 1."""


def sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def log_softmax(x: np.ndarray) -> np.ndarray:
    return x - np.logaddexp.reduce(x, -1, keepdims=True)


def normalized(x: np.ndarray) -> np.ndarray:
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12)


@dataclasses.dataclass(frozen=True)
class Pooling:
    modes: Sequence[str] = ("mean",)
    includes_prompt: bool = True

    def __call__(self, hidden: np.ndarray, prompt_length: int) -> np.ndarray:
        length = hidden.shape[1]
        skipped = 0 if self.includes_prompt else min(prompt_length, length - 1)
        kept, places = hidden[:, skipped:], np.arange(skipped + 1, length + 1, dtype=np.float32)
        return np.concatenate([POOLINGS[mode](kept, places) for mode in self.modes])


@dataclasses.dataclass(frozen=True)
class Dense:
    weight: np.ndarray
    bias: np.ndarray | float
    activation: Step

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.activation(x @ self.weight.T + self.bias)
