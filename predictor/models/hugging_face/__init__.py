"""Models in Hugging Face folders. Nothing here imports TensorFlow or runs their code.

Each kind of `Architecture` has a file here. Its `model_of(run, **common)` is given the fields of a
`LayeredModel`, but for the capabilities.
"""

import functools
import importlib
import os
from typing import TYPE_CHECKING

from heartbeat.errors import (
    BadInputError,
    TransientError,
    UnreadableCheckpointError,
    WrongCheckpointError,
    excerpt,
)
from predictor import files
from predictor.checkpoints.find import Finder
from predictor.checkpoints.follow import kept_directories
from predictor.checkpoints.layouts import Layout, Run
from predictor.checkpoints.layouts.model_folder import CONFIG_FILE
from predictor.models import families
from predictor.models.base import ModelOptions
from predictor.models.hugging_face import weights
from predictor.models.layered import LayeredModel, NamedWeights
from predictor.text.tokenizer_files import read_json

if TYPE_CHECKING:
    from predictor.layers.architecture import Architecture


def model_of(run: Run, layout: Layout, options: ModelOptions, checkpoint: str = "") -> LayeredModel:
    """As the folder `checkpoint` describes it, or else the newest one."""
    if options.spec.name or options.inference_graph:
        raise BadInputError("a Hugging Face model is described by its own config.json")
    folder = checkpoint or _described_in(run, layout, options.output_dir)
    architecture = architecture_at(folder)
    config = read_json(os.path.join(folder, CONFIG_FILE))
    # transformers 4 called it torch_dtype.
    is_narrow = (config.get("dtype") or config.get("torch_dtype")) in ("bfloat16", "float16")
    return importlib.import_module(f"{__name__}.{architecture.kind}").model_of(
        run,
        name=config["model_type"],
        options=options,
        architecture=architecture,
        read=functools.partial(_read, architecture),
        folder=folder,
        saved_dtype="bfloat16" if is_narrow else "float32",
    )


def _described_in(run: Run, layout: Layout, output_dir: str) -> str:
    """The newest whole folder with a config. Raises TransientError until there is one.

    If the run's checkpoints are all deleted, a `best/` describes its model.
    """
    for directory in (run.train_dir, *kept_directories(files.absolute(output_dir or run.log_dir))):
        if scanned := Finder(directory, run.only, layout).scan():
            run = Run(run.log_dir, directory, run.only)
            break
    found = [each.path for each in reversed(scanned) if not layout.lacks(each)]
    folders = [os.path.join(run.train_dir, run.only)] if run.only else [*found, run.log_dir]
    for folder in folders:
        names = files.names_in(folder)
        if "adapter_config.json" in names and CONFIG_FILE not in names:
            raise BadInputError(f"{folder} holds an adapter; merge it into its model first")
        if CONFIG_FILE in names and files.stamp(os.path.join(folder, CONFIG_FILE))[0]:
            return folder
    if found:
        raise BadInputError(f"{folders[0]} has no {CONFIG_FILE} to say what its model is")
    raise TransientError(f"no checkpoint in {run.train_dir} is whole yet")


def architecture_at(folder: str) -> "Architecture":
    given = read_json(path := os.path.join(folder, CONFIG_FILE))
    try:
        model = families.from_config(given)
    except BadInputError as error:
        raise BadInputError(f"in {path}, {error}") from error
    if weights.has_own_output_layer(model, folder):
        return families.from_config({**given, "tie_word_embeddings": False})
    return model


def _read(architecture: "Architecture", folder: str) -> NamedWeights:
    name = os.path.basename(folder)
    try:
        if field := architecture.first_difference(architecture_at(folder)):
            raise WrongCheckpointError(f"{name} is of another model: it differs in {field}")
        yield from weights.read(architecture, folder)
    except BadInputError as error:
        raise WrongCheckpointError(str(error)) from error
    except OSError as error:
        raise UnreadableCheckpointError(f"{name} is unreadable: {excerpt(error)}") from error
