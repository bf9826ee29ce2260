"""BERT, and the MiniLM, E5 and BGE models that have its form."""

from typing import Any

from predictor.layers.config import Config, not_implemented
from predictor.layers.dense_attention import DenseAttention
from predictor.layers.encoder import (
    ClassificationHead,
    Encoder,
    EncoderEmbeddings,
    EncoderLayer,
    PostNorm,
)
from predictor.layers.linear import Embedding, PositionEmbedding
from predictor.layers.mlp import ACTIVATIONS
from predictor.layers.module import ModuleList

DEFAULTS = {
    "hidden_act": "gelu",
    "hidden_size": 768,
    "intermediate_size": 3072,
    "layer_norm_eps": 1e-12,
    "max_position_embeddings": 512,
    "num_attention_heads": 12,
    "num_hidden_layers": 12,
    "position_embedding_type": "absolute",
    "type_vocab_size": 2,
    "vocab_size": 30522,
}


class BertAttention(DenseAttention):
    stored_as = {  # noqa: RUF012
        "q_proj": "self.query",
        "k_proj": "self.key",
        "v_proj": "self.value",
        "o_proj": "output.dense",
    }


class BertLayer(EncoderLayer):
    stored_as = {  # noqa: RUF012
        "attention_norm": "attention.output.LayerNorm",
        "up_proj": "intermediate.dense",
        "down_proj": "output.dense",
        "output_norm": "output.LayerNorm",
    }


class BertHead(ClassificationHead):
    stored_as = {"dense": "pooler.dense", "out_proj": "classifier"}  # noqa: RUF012


class BertModel(Encoder):
    base_prefix = "bert"


def from_config(config: Config) -> BertModel:
    return BertModel(**fields_of(config, BertHead))


def fields_of(config: Config, head: type[ClassificationHead]) -> dict[str, Any]:
    """Those of an `Encoder`. RoBERTa has the same, with another head."""
    config.choice("position_embedding_type", ["absolute"])
    if config.flag("is_decoder"):
        raise not_implemented("is_decoder", True)
    size, vocab_size = config.count("hidden_size"), config.count("vocab_size")
    positions = config.count("max_position_embeddings")
    norm = PostNorm(size, config.number("layer_norm_eps"))
    layer = BertLayer.of(
        BertAttention,
        norm,
        config.count("num_attention_heads"),
        config.count("intermediate_size"),
        config.choice("hidden_act", ACTIVATIONS),
    )
    return {
        "vocab_size": vocab_size,
        "hidden_size": size,
        "max_positions": positions,
        "embeddings": EncoderEmbeddings(
            Embedding(vocab_size, size),
            PositionEmbedding(positions, size),
            PositionEmbedding(config.count("type_vocab_size"), size),
            norm,
        ),
        "layers": ModuleList((layer,) * len(config.layers())),
        "head": head.of(config, size, "tanh"),
    }
