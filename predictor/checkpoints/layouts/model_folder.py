"""One Hugging Face model folder, as `save_pretrained` writes it and a hub hands it out."""

import os
from collections.abc import Collection, Sequence

from predictor import files
from predictor.checkpoints.layouts import Checkpoint, Run
from predictor.checkpoints.layouts.hugging_face import (
    HuggingFaceLayout,
    stamps_of,
    with_inner_files,
)
from predictor.checkpoints.layouts.weight_files import (
    ADAPTER_CONFIG_FILE,
    CONFIG_FILE,
    INDEX_SUFFIX,
    read_object,
)

_WEIGHTS = (".safetensors", ".bin")
_OWN_FILES = (*_WEIGHTS, ".json", ".jinja", ".model", ".txt")


def is_model_folder(path: str) -> bool:
    names = files.names_in(path)
    return ADAPTER_CONFIG_FILE in names or _holds_a_whole_model(path, names)


def is_bare_adapter(path: str) -> bool:
    """Whether the folder has an adapter, and not the weights of its base."""
    names = files.names_in(path)
    return ADAPTER_CONFIG_FILE in names and not _holds_a_whole_model(path, names)


def _holds_a_whole_model(path: str, names: Collection[str]) -> bool:
    if CONFIG_FILE not in names or not any(name.endswith(_WEIGHTS) for name in names):
        return False
    stems, suffixes = ("model", "pytorch_model"), (*_WEIGHTS, INDEX_SUFFIX)
    if any(name.startswith(stems) and name.endswith(suffixes) for name in names):
        return True
    return "transformers_weights" in (read_object(os.path.join(path, CONFIG_FILE)) or {})


class ModelFolderLayout(HuggingFaceLayout):
    title = "a Hugging Face model"
    export_kind = "model folder"

    def locate(self, path: str) -> Run:
        return Run(path, *os.path.split(path))

    def step_of(self, name: str) -> int | None:
        return None

    def is_part(self, entry: str) -> str | None:
        return None if entry.startswith(".") else entry

    def read(self, directory: str, name: str, entries: Sequence[str]) -> Checkpoint:
        """Its own files alone: a clone's history and our scores lie in folders within it."""
        path = os.path.join(directory, name)
        names = with_inner_files(path, files.names_in(path))
        stamps = stamps_of(path, name, (each for each in names if each.endswith(_OWN_FILES)))
        return self.with_rewrites(Checkpoint(1, path, tuple(sorted(stamps))))

    def final_model(
        self, directory: str, entries: Collection[str], last_saved: Checkpoint, last_step: int
    ) -> Checkpoint | None:
        return None

    def _has_state(self, name: str) -> bool:
        return False


MODEL_FOLDER = ModelFolderLayout()
