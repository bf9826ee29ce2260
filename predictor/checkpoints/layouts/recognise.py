"""Tells a run's format from what its directory holds."""

import os

from heartbeat.errors import listed
from predictor import files
from predictor.checkpoints.layouts import Layout, keras, pattern
from predictor.checkpoints.layouts.bundle import BUNDLE
from predictor.checkpoints.layouts.hugging_face import HUGGING_FACE
from predictor.checkpoints.layouts.model_folder import MODEL_FOLDER, is_model_folder
from predictor.checkpoints.layouts.orbax import ORBAX, STEPS_FOLDER, is_items, is_orbax
from predictor.checkpoints.layouts.saved_model import SAVED_MODEL, is_saved_model

EXPECTED = (
    "expected ckpt-STEP.index (here or in train/), .keras or .weights.h5 files, checkpoint-STEP/, "
    "numbered SavedModels or Orbax steps, a Hugging Face model, or else a --checkpoint_pattern"
)


def recognise(path: str, checkpoint_pattern: str = "") -> Layout | None:
    """None while `path` holds no checkpoint. Raises BadInputError if it holds several series."""
    if checkpoint_pattern:
        return _of_pattern(checkpoint_pattern)
    path = files.absolute(path)
    with files.one_look():
        names, name = files.names_in(path), os.path.basename(path)
        if is_saved_model(path):
            return SAVED_MODEL
        if is_orbax(path) or is_items(path):
            return ORBAX
        run = BUNDLE.locate(path)
        indexes = filter(BUNDLE.is_last, files.names_in(run.train_dir))
        for each in filter(None, map(BUNDLE.is_part, indexes)):
            if each == run.only or (not run.only and BUNDLE.step_of(each) is not None):
                return BUNDLE
        # Whatever else lies in a Lingvo run that has no checkpoint yet is not one.
        if "inference_graphs" in names or "trainer_params.txt" in files.names_in(run.train_dir):
            return None
        if any(map(HUGGING_FACE.is_part, names)) or (names and HUGGING_FACE.is_part(name)):
            return HUGGING_FACE
        for folder in ORBAX.newest_folders(path):
            if is_orbax(folder):
                return ORBAX
            if SAVED_MODEL.is_part(os.path.basename(folder)) and is_saved_model(folder):
                return SAVED_MODEL
        if keras.suffix_of(name) and not names and files.exists(path):
            return keras.layout_among(os.path.dirname(path), [name])
        if layout := keras.layout_among(path, names):
            return layout
        if is_model_folder(path):
            return MODEL_FOLDER
        has_steps = STEPS_FOLDER in names and ORBAX.has_steps(os.path.join(path, STEPS_FOLDER))
        return ORBAX if has_steps else None


def layout_of_versions(path: str) -> Layout | None:
    """For a base path that `recognise` cannot place. Numbered folders are taken to be arriving."""
    return SAVED_MODEL if any(map(SAVED_MODEL.is_part, files.names_in(path))) else None


def _of_pattern(text: str) -> Layout:
    if field := pattern.step_field(text):
        return pattern.PatternLayout(text, field)
    is_keras = keras.suffix_of(text)
    return (keras.OverwrittenKerasLayout if is_keras else pattern.OverwrittenLayout)(text)


def describe_contents(*directories: str) -> str:
    """What the first of them that exists holds, for a user who waits for a checkpoint."""
    for directory in dict.fromkeys(directories):
        if files.is_directory(directory):
            names = sorted(files.names_in(directory))
            return f"{directory} " + (f"holds {listed(names)}" if names else "is empty")
    return f"there is no directory {directories[-1]}"
