"""The `checkpoint-STEP/` folders of transformers' Trainer, which writes trainer_state.json last."""

import json
import re
from typing import Any

from predictor import files
from predictor.checkpoints.layouts import Checkpoint, containers
from predictor.checkpoints.layouts.entry import EntryLayout, inner, without

_NAME = re.compile(r"checkpoint-([0-9]{1,18})")
_WEIGHTS = re.compile(r".*\.safetensors|(pytorch|adapter)_model.*\.bin|.*\.distcp|.*_states\.pt")
_SHARD = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})\.\w+")


class HuggingFaceLayout(EntryLayout):
    title = "Hugging Face checkpoints"
    last_file = "trainer_state.json"

    def step_of(self, name: str) -> int | None:
        return int(match[1]) if (match := _NAME.fullmatch(name)) else None

    def is_last(self, file_name: str) -> bool:
        return inner(file_name) == self.last_file

    def decides(self, file_name: str) -> bool:
        return bool(_WEIGHTS.fullmatch(inner(file_name)))

    def lacks(self, checkpoint: Checkpoint) -> str | None:
        weights = list(filter(self.decides, checkpoint.file_names))
        if not any(map(self.is_last, checkpoint.file_names)):
            return without(checkpoint, self.last_file)
        if not weights:
            return without(checkpoint, "weights")
        shards = [match.groups() for match in map(_SHARD.fullmatch, weights) if match]
        for series in set(shards):
            if (count := shards.count(series)) != int(series[1]):
                return f"{checkpoint.name} is incomplete: it has {count} of {int(series[1])} shards"
        return None

    def unfinished(self, checkpoint: Checkpoint) -> str | None:
        if self._state(checkpoint) is None:
            return f"{checkpoint.name} is incomplete: {self.last_file} is cut short"
        for name, size, _ in checkpoint.stamps:
            if self.decides(name) and (
                not size or containers.is_whole(checkpoint.path_of(name), size) is False
            ):
                return f"{checkpoint.name} is incomplete: {inner(name)} is cut short"
        return None

    def is_final(self, checkpoint: Checkpoint) -> bool:
        last = (self._state(checkpoint) or {}).get("max_steps")
        return isinstance(last, int) and 0 < last <= checkpoint.step

    def _state(self, checkpoint: Checkpoint) -> dict[str, Any] | None:
        with files.open_to_read(f"{checkpoint.prefix}/{self.last_file}") as file:
            try:
                return dict(json.load(file))
            except (ValueError, TypeError):
                return None


HUGGING_FACE = HuggingFaceLayout()
