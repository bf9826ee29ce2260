"""DistilBERT: BERT under other names, without token types, and with a ReLU in its head."""

from predictor.layers.config import Config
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
    "activation": "gelu",
    "dim": 768,
    "hidden_dim": 3072,
    "max_position_embeddings": 512,
    "n_heads": 12,
    "n_layers": 6,
    "vocab_size": 30522,
}


class DistilBertAttention(DenseAttention):
    stored_as = {  # noqa: RUF012
        "q_proj": "q_lin",
        "k_proj": "k_lin",
        "v_proj": "v_lin",
        "o_proj": "out_lin",
    }


class DistilBertLayer(EncoderLayer):
    stored_as = {  # noqa: RUF012
        "attention_norm": "sa_layer_norm",
        "up_proj": "ffn.lin1",
        "down_proj": "ffn.lin2",
        "output_norm": "output_layer_norm",
    }


class DistilBertHead(ClassificationHead):
    stored_as = {"dense": "pre_classifier", "out_proj": "classifier"}  # noqa: RUF012


class DistilBertModel(Encoder):
    base_prefix = "distilbert"
    stored_as = {"layers": "transformer.layer", "head": ""}  # noqa: RUF012


def from_config(config: Config) -> DistilBertModel:
    size, vocab_size = config.count("dim"), config.count("vocab_size")
    positions, norm = config.count("max_position_embeddings"), PostNorm(size, 1e-12)
    layer = DistilBertLayer.of(
        DistilBertAttention,
        norm,
        config.count("n_heads"),
        config.count("hidden_dim"),
        config.choice("activation", ACTIVATIONS),
    )
    return DistilBertModel(
        vocab_size=vocab_size,
        hidden_size=size,
        max_positions=positions,
        # Sinusoidal positions are stored as a table too.
        embeddings=EncoderEmbeddings(
            Embedding(vocab_size, size), PositionEmbedding(positions, size), None, norm
        ),
        layers=ModuleList((layer,) * len(config.layers("n_layers"))),
        head=DistilBertHead.of(config, size, "relu"),
    )
