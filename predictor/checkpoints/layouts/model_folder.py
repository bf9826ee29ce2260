"""One Hugging Face model folder, as `save_pretrained` writes it and a hub hands it out."""

import contextlib
import os
import re
from collections.abc import Collection, Sequence

from predictor import files
from predictor.checkpoints.layouts import Checkpoint, Run
from predictor.checkpoints.layouts.hugging_face import HuggingFaceLayout

CONFIG_FILE = "config.json"
_SHARD = re.compile(r"model(\.safetensors)?-[0-9]{5}-of-[0-9]{5}\.safetensors")
_OWN_FILES = (".json", ".jinja", ".model", ".safetensors", ".bin", ".txt")


def weight_files(names: Collection[str]) -> list[str]:
    """Other safetensors beside these are an adapter, or the same weights in another form."""
    whole = "model.safetensors"
    return [whole] if whole in names else sorted(filter(_SHARD.fullmatch, names))


def is_model_folder(names: Collection[str]) -> bool:
    has_weights = any(
        name.startswith(("model", "pytorch_model")) and name.endswith((".safetensors", ".bin"))
        for name in names
    )
    return CONFIG_FILE in names and has_weights


class ModelFolderLayout(HuggingFaceLayout):
    title = "a Hugging Face model"
    last_file = CONFIG_FILE

    def locate(self, path: str) -> Run:
        return Run(path, *os.path.split(path))

    def step_of(self, name: str) -> int | None:
        return None

    def is_part(self, entry: str) -> str | None:
        return None if entry.startswith(".") else entry

    def read(self, directory: str, name: str, entries: Sequence[str]) -> Checkpoint:
        """Its own files alone: a clone's history and our scores lie in folders within it."""
        path, stamps = os.path.join(directory, name), []
        for each in files.names_in(path):
            with contextlib.suppress(FileNotFoundError):
                if each.endswith(_OWN_FILES):
                    stamps.append((f"{name}/{each}", *files.stamp(os.path.join(path, each))))
        return Checkpoint(1, path, tuple(sorted(stamps)))

    def is_final(self, checkpoint: Checkpoint) -> bool:
        return True


MODEL_FOLDER = ModelFolderLayout()
