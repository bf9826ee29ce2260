"""RoBERTa: BERT with a head of its own, and with positions that begin after the padding id."""

import dataclasses

import numpy as np

from heartbeat.errors import BadInputError
from predictor.layers.config import Config
from predictor.layers.encoder import ClassificationHead, Encoder
from predictor.models.families import bert

DEFAULTS = bert.DEFAULTS | {"pad_token_id": 1, "vocab_size": 50265}


class RobertaHead(ClassificationHead):
    stored_as = {"dense": "classifier.dense", "out_proj": "classifier.out_proj"}  # noqa: RUF012


@dataclasses.dataclass(frozen=True)
class RobertaModel(Encoder):
    pad_token_id: int

    base_prefix = "roberta"

    def positions(self, ids: np.ndarray) -> np.ndarray:
        counts = ids != self.pad_token_id
        return np.cumsum(counts) * counts + self.pad_token_id


def from_config(config: Config) -> RobertaModel:
    fields, pad = bert.fields_of(config, RobertaHead), config.get("pad_token_id")
    if type(pad) is not int or not 0 <= pad < fields["max_positions"] - 1:
        raise BadInputError("pad_token_id must be an id that leaves room for positions after it")
    fields["max_positions"] -= pad + 1
    return RobertaModel(**fields, pad_token_id=pad)
