"""Marian, as in OPUS-MT: BART's layers, with sinusoidal positions and no norm after them."""

import dataclasses

import numpy as np

from predictor.layers.config import Config, not_implemented
from predictor.layers.linear import PositionEmbedding
from predictor.layers.module import Parameter
from predictor.layers.seq2seq_lm import Seq2SeqLM
from predictor.models.families import bart

DEFAULTS = bart.DEFAULTS | {"share_encoder_decoder_embeddings": True, "vocab_size": 58101}


@dataclasses.dataclass(frozen=True)
class MarianPositions(PositionEmbedding):
    """All the sines, and then all the cosines. Only some writers store them."""

    def own_parameters(self) -> dict[str, Parameter]:
        def join(stored: np.ndarray | None = None) -> np.ndarray:
            if stored is not None:
                return stored
            rates = 10000 ** -(np.arange(0, self.hidden_size, 2) / self.hidden_size)
            angles = np.outer(np.arange(self.max_positions), rates)
            return np.hstack([np.sin(angles), np.cos(angles)])[:, : self.hidden_size]

        return {"weight": dataclasses.replace(super().own_parameters()["weight"], join=join)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MarianMTModel(bart.BartForConditionalGeneration):
    optional_tensors = (
        "final_logits_bias",
        "model.encoder.embed_positions.weight",
        "model.decoder.embed_positions.weight",
    )


def from_config(config: Config) -> Seq2SeqLM:
    config.require_class("MarianMTModel")
    if not config.flag(name := "share_encoder_decoder_embeddings"):
        raise not_implemented(name, config.get(name))
    positions = MarianPositions(config.count("max_position_embeddings"), config.count("d_model"))
    return bart.model_of(MarianMTModel, config, embed_positions=positions)
