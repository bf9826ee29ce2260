"""Whisper: two convolutions over a spectrogram, and then BART's layers with their norms first."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp

from predictor.backends.base import Array
from predictor.layers.config import Config
from predictor.layers.linear import Embedding, Linear, PositionEmbedding
from predictor.layers.mlp import ACTIVATIONS
from predictor.layers.module import Parameter
from predictor.layers.norms import LayerNorm
from predictor.layers.seq2seq_lm import Seq2SeqLM
from predictor.models.families import bart

DEFAULTS = {
    "activation_function": "gelu",
    "d_model": 384,
    "decoder_attention_heads": 6,
    "decoder_ffn_dim": 1536,
    "decoder_layers": 4,
    "encoder_attention_heads": 6,
    "encoder_ffn_dim": 1536,
    "encoder_layers": 4,
    "max_source_positions": 1500,
    "max_target_positions": 448,
    "num_mel_bins": 80,
    "tie_word_embeddings": True,
    "vocab_size": 51865,
}
_KERNEL = 3


@dataclasses.dataclass(frozen=True)
class Conv1d(Linear):
    """A product with each frame and its two neighbours. `in_features` counts all three."""

    stride: int = 1

    def own_parameters(self) -> dict[str, Parameter]:
        found = super().own_parameters()
        stored = {"weight": (self.out_features, self.in_features // _KERNEL, _KERNEL)}
        return found | {"weight": found["weight"].made_of(stored, lambda x: x.reshape(len(x), -1))}

    def __call__(self, x: Array) -> Array:
        padded = self.context.backend.materialize(jnp.pad(x, [(0, 0), (1, 1)]))
        taps = [padded[:, start : start + x.shape[1] : self.stride] for start in range(_KERNEL)]
        return super().__call__(jnp.stack(taps, 1).reshape(self.in_features, -1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class WhisperForConditionalGeneration(Seq2SeqLM):
    conv1: Conv1d
    conv2: Conv1d

    stored_as: ClassVar = {
        "shared": "model.decoder.embed_tokens",
        "encoder": "model.encoder",
        "decoder": "model.decoder",
        "lm_head": "proj_out",
        "conv1": "model.encoder.conv1",
        "conv2": "model.encoder.conv2",
    }
    embedding_names = ("model.decoder.embed_tokens",)

    def embed_source(self, source: Array, positions: Array) -> Array:
        gelu = ACTIVATIONS["gelu"]
        return self.encoder.begin(gelu(self.conv2(gelu(self.conv1(source)))), positions)


def from_config(config: Config) -> Seq2SeqLM:
    config.require_class("ConditionalGeneration")
    hidden_size, mel_bins = config.count("d_model"), config.count("num_mel_bins")
    sources, targets = config.count("max_source_positions"), config.count("max_target_positions")

    def stack(side: str, max_positions: int) -> bart.BartStack:
        return bart.BartStack(
            layers=bart.layers_of(config, side, norm_first=True, key_bias=False),
            embed_positions=PositionEmbedding(max_positions, hidden_size),
            last_norm=LayerNorm(hidden_size, bart.EPSILON),
        )

    embedding = Embedding(config.count("vocab_size"), hidden_size)
    return WhisperForConditionalGeneration(
        vocab_size=embedding.vocab_size,
        hidden_size=hidden_size,
        max_positions=targets,
        max_source_positions=sources,
        shared=embedding,
        encoder=stack("encoder", sources),
        decoder=stack("decoder", targets),
        lm_head=None if config.flag("tie_word_embeddings") else embedding,
        num_mel_bins=mel_bins,
        conv1=Conv1d(_KERNEL * mel_bins, hidden_size, bias=True),
        conv2=Conv1d(_KERNEL * hidden_size, hidden_size, bias=True, stride=2),
    )
