"""A decoder-only language model, which runs on the generation engine."""

import functools
from typing import Any

from predictor.checkpoints.layouts import Run
from predictor.models.base import Capability
from predictor.models.hugging_face.tokenizer import CheckpointTokenizers
from predictor.models.language import SteppedModel


def model_of(run: Run, **common: Any) -> SteppedModel:
    architecture, prompts = common["architecture"], common["options"].prompts
    sizes = architecture.vocab_size, architecture.max_positions
    tokenizers = functools.cache(
        lambda: CheckpointTokenizers(
            common["folder"], run.log_dir, prompts, *sizes, common["adapted_folder"]
        )
    )
    return SteppedModel(
        **common,
        capabilities=Capability.GENERATE | Capability.SAMPLE | Capability.SCORE,
        tokenizer_at=lambda path: tokenizers().at(path),
    )
