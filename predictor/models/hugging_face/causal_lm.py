"""A decoder-only language model, which runs on the generation engine."""

import functools
from typing import Any

from predictor.checkpoints.layouts import Run
from predictor.checkpoints.layouts.adapter import Adapter
from predictor.models.base import Capability
from predictor.models.hugging_face import adapters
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
    if common["adapted_folder"]:
        adapter = Adapter.read(common["folder"], common["name"])
        common["architecture"] = slotted = adapters.with_slots_for(architecture, adapter)
        common["adapter_at"] = adapters.AdapterReader(slotted, common["locate"])
        common["checkpoint_bytes"] = adapters.own_bytes(slotted, adapter)
    return SteppedModel(
        **common,
        capabilities=Capability.GENERATE | Capability.SAMPLE | Capability.SCORE,
        tokenizer_at=lambda path: tokenizers().at(path),
    )
