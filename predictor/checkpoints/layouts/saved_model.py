"""One SavedModel, or TensorFlow Serving's directory of numbered ones. The graph is written last.

A numbered folder may hold one .keras file instead.
"""

import os
import re
import time

from predictor import files
from predictor.checkpoints.layouts import Checkpoint, Run, containers
from predictor.checkpoints.layouts.bundle import missing_data
from predictor.checkpoints.layouts.entry import EntryLayout, inner, without
from predictor.checkpoints.layouts.pattern import SETTLED_SECONDS

GRAPH_FILES = ("saved_model.pb", "saved_model.pbtxt")
_VARIABLES = "variables/variables"
_NUMBER = re.compile(r"[0-9]{1,18}")


def is_saved_model(directory: str) -> bool:
    return any(name in GRAPH_FILES for name in files.names_in(directory))


class SavedModelLayout(EntryLayout):
    title = "SavedModels"
    export_kind = "SavedModel"

    def locate(self, path: str) -> Run:
        if not is_saved_model(path):
            return Run(path, path)
        parent, name = os.path.split(path)
        return Run(parent if self.is_part(name) else path, parent, name)

    def step_of(self, name: str) -> int | None:
        return int(name) if _NUMBER.fullmatch(name) else None

    def is_last(self, file_name: str) -> bool:
        return inner(file_name) in GRAPH_FILES

    def lacks(self, checkpoint: Checkpoint) -> str | None:
        has_graph = any(map(self.is_last, checkpoint.file_names))
        if has_graph and _has_variables(checkpoint):
            return missing_data(checkpoint.name, map(os.path.basename, checkpoint.file_names))
        if has_graph or len(_keras_files(checkpoint)) == 1:
            return None
        is_lite = any(name.endswith(".tflite") for name in checkpoint.file_names)
        advice = "; TFLite models are not served, so export a SavedModel" * is_lite
        return without(checkpoint, GRAPH_FILES[0]) + advice

    def unfinished(self, checkpoint: Checkpoint) -> str | None:
        if _awaits_its_graph(checkpoint):
            return f"{checkpoint.name} is being rewritten: its variables are newer than its graph"
        for name, size, _ in (
            () if any(map(self.is_last, checkpoint.file_names)) else checkpoint.stamps
        ):
            if _is_keras(name) and not containers.is_whole(checkpoint.path_of(name), size):
                return f"{name} is cut short"
        return None

    def require_whole(self, checkpoint: Checkpoint) -> None:
        super().require_whole(checkpoint)
        if _has_variables(checkpoint) and not files.in_bucket(checkpoint.prefix):
            from predictor.checkpoints.layouts import bundle_reader

            bundle_reader.require_whole(
                checkpoint.name, os.path.join(checkpoint.prefix, _VARIABLES)
            )

    def decides(self, file_name: str) -> bool:
        parts = "saved_model.pb", "variables/", "assets/"
        return inner(file_name).startswith(parts) or _is_keras(file_name)


def _has_variables(checkpoint: Checkpoint) -> bool:
    return f"{_VARIABLES}.index" in map(inner, checkpoint.file_names)


def _awaits_its_graph(checkpoint: Checkpoint) -> bool:
    """Whether an export over an earlier one has only just written its variables."""
    times = {inner(name): modified / 1e9 for name, _, modified in checkpoint.stamps}
    graph = max(times.get(name, 0) for name in GRAPH_FILES)
    variables = min((at for name, at in times.items() if name.startswith("variables/")), default=0)
    return (
        0 < graph < variables - SETTLED_SECONDS and abs(time.time() - variables) < SETTLED_SECONDS
    )


def _is_keras(file_name: str) -> bool:
    return file_name.endswith(".keras") and file_name.count("/") == 1


def _keras_files(checkpoint: Checkpoint) -> list[str]:
    return list(filter(_is_keras, checkpoint.file_names))


def model_in(path: str) -> str:
    """The one .keras file of a version's folder that is no SavedModel, or else `path`."""
    names = files.names_in(path) if _NUMBER.fullmatch(os.path.basename(path)) else ()
    found = [name for name in names if name.endswith(".keras")]
    return os.path.join(path, found[0]) if len(found) == 1 and not is_saved_model(path) else path


SAVED_MODEL = SavedModelLayout()
