"""The parts of a text encoder like BERT. A family says only what its checkpoints call them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from heartbeat.errors import BadInputError
from predictor.backends.base import Array
from predictor.layers.architecture import Architecture
from predictor.layers.config import Config, not_implemented
from predictor.layers.dense_attention import DenseAttention
from predictor.layers.linear import Embedding, Linear, PositionEmbedding
from predictor.layers.mlp import ACTIVATIONS
from predictor.layers.module import Module, ModuleList, Split
from predictor.layers.norms import LayerNorm

_PROBLEM_TYPES = "single_label_classification", "multi_label_classification", "regression"
_WITHOUT_A_HEAD = "Model", "ForMaskedLM", "ForPreTraining"
_MOST_LABELS = 1 << 16


class PostNorm(LayerNorm):
    """The same arithmetic, in the form that suits a batch of hundreds of tokens."""

    def __call__(self, x: Array) -> Array:
        backend = self.context.backend

        def mean(values: Array) -> Array:
            return backend.materialize(backend.reduce_rows(jnp.add, values) / self.size)

        x = backend.materialize(x)
        centred = x - mean(x)
        scale = backend.materialize(jax.lax.rsqrt(mean(jnp.square(centred)) + self.eps))
        normed = centred * scale * self.weights["weight"][:, None] + self.weights["bias"][:, None]
        return backend.materialize(normed)


@dataclasses.dataclass(frozen=True)
class EncoderEmbeddings(Module):
    word_embeddings: Embedding
    position_embeddings: PositionEmbedding
    token_type_embeddings: PositionEmbedding | None
    norm: PostNorm

    stored_as = {"norm": "LayerNorm"}  # noqa: RUF012

    def __call__(self, tokens: Array, types: Array, positions: Array) -> Array:
        x = self.word_embeddings(tokens) + self.position_embeddings(positions)
        return self.norm(x + self.token_type_embeddings(types) if self.token_type_embeddings else x)


@dataclasses.dataclass(frozen=True)
class EncoderLayer(Module):
    attention: DenseAttention
    attention_norm: PostNorm
    up_proj: Linear
    down_proj: Linear
    output_norm: PostNorm
    activation: str

    @classmethod
    def of(
        cls,
        attention: type[DenseAttention],
        norm: PostNorm,
        heads: int,
        inner: int,
        activation: str,
    ) -> "EncoderLayer":
        head_dim, rest = divmod(size := norm.size, heads)
        if rest:
            raise BadInputError("the number of heads must divide the hidden size")
        up, down = (
            Linear(size, inner, True, Split(0, inner)),
            Linear(inner, size, True, Split(1, inner)),
        )
        return cls(
            attention.of(size, heads, head_dim, head_dim**-0.5), norm, up, down, norm, activation
        )

    def __call__(self, x: Array, texts: Array, wanted: Array = None) -> Array:
        """`texts` is [row, token], and has one number for all the tokens of a text.

        `wanted` is [row, nth]: the only tokens of each row to give an output for.
        """
        rows, length = texts.shape
        keys_and_values, asking = self.attention.keys_and_values(x, rows), texts
        if wanted is not None:
            x = x[:, (wanted + length * np.arange(rows)[:, None]).ravel()]
            asking = jnp.take_along_axis(texts, wanted, 1)
        mask = asking[:, None, :, None] == texts[:, None, None, :]
        x = self.attention_norm(x + self.attention.attend(x, *keys_and_values, mask))
        return self.output_norm(x + self.down_proj(ACTIVATIONS[self.activation](self.up_proj(x))))


@dataclasses.dataclass(frozen=True)
class ClassificationHead(Module):
    """Gives the logits of a text from the hidden state of its first token."""

    dense: Linear
    out_proj: Linear
    activation: str
    labels: tuple[str, ...]
    problem_type: str

    @classmethod
    def of(cls, config: Config, size: int, activation: str) -> "ClassificationHead | None":
        """None for a model that is only an encoder, and so is used for its embeddings."""
        classes = config.get("architectures") or ["Model"]
        name = str(classes[0] if isinstance(classes, list) else classes)
        if not name.endswith("ForSequenceClassification"):
            if name.endswith(_WITHOUT_A_HEAD) and not config.flag("is_decoder"):
                return None
            raise not_implemented("architectures", classes, "; it must classify or embed texts")
        labels = _labels(config)
        usual = _PROBLEM_TYPES[0] if len(labels) > 1 else "regression"
        if (problem_type := config.get("problem_type") or usual) not in _PROBLEM_TYPES:
            raise not_implemented("problem_type", problem_type)
        dense, out_proj = Linear(size, size, bias=True), Linear(size, len(labels), bias=True)
        return cls(dense, out_proj, activation, labels, problem_type)

    def __call__(self, x: Array) -> Array:
        return self.out_proj(ACTIVATIONS[self.activation](self.dense(x)))


def _labels(config: Config) -> tuple[str, ...]:
    if not (names := config.get("id2label")):
        if (count := config.count("num_labels", 2)) > _MOST_LABELS:
            raise not_implemented("num_labels", count)
        return tuple(f"LABEL_{number}" for number in range(count))
    if not isinstance(names, dict) or set(names) != set(map(str, range(len(names)))):
        raise BadInputError("id2label must name each number from 0 on")
    return tuple(str(names[str(number)]) for number in range(len(names)))


@dataclasses.dataclass(frozen=True)
class Encoder(Architecture):
    embeddings: EncoderEmbeddings
    layers: ModuleList
    head: ClassificationHead | None

    kind = "encoder"
    stored_as = {"layers": "encoder.layer", "head": ""}  # noqa: RUF012

    @property
    def ignored_tensors(self) -> str:  # type: ignore[override]
        """Those that follow from the config, and the heads that pretraining leaves behind."""
        pooler = "" if self.head and "pooler" in str(self.head.stored_as) else r"|(.*\.)?pooler\..*"
        return r".*\.(position|token_type)_ids|(cls\.|lm_head\.|vocab_).*" + pooler

    def positions(self, ids: np.ndarray) -> np.ndarray:
        return np.arange(len(ids))
