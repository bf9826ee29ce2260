"""Models in Hugging Face folders. Nothing here imports TensorFlow or runs their code.

Each kind of `Architecture` has a file here. Its `model_of(run, **common)` is given the fields of a
`LayeredModel`, but for the capabilities.
"""

import contextlib
import dataclasses
import functools
import importlib
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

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
from predictor.checkpoints.layouts import BASE, Layout, Run
from predictor.checkpoints.layouts.adapter import Tensors, fitted
from predictor.checkpoints.layouts.model_folder import is_bare_adapter
from predictor.checkpoints.layouts.weight_files import ADAPTER_CONFIG_FILE, CONFIG_FILE
from predictor.generation.settings import SEQ2SEQ_FIELDS
from predictor.models import families
from predictor.models.base import Capability, ModelOptions
from predictor.models.hugging_face import weights
from predictor.models.hugging_face.base_model import BaseModel, base_of, config_of, tensors_of
from predictor.models.layered import LayeredModel, NamedWeights

if TYPE_CHECKING:
    from predictor.layers.architecture import Architecture


def model_of(run: Run, layout: Layout, options: ModelOptions, checkpoint: str = "") -> LayeredModel:
    """As the folder `checkpoint` describes it, or else the newest one."""
    if options.spec.name or options.inference_graph:
        raise BadInputError("a Hugging Face model is described by its own config.json")
    folder = checkpoint or _described_in(run, layout, options.output_dir)
    try:
        base = base_of(folder, options.base_model)
        architecture, config = architecture_at(folder, base), config_of(folder, base)
    except WrongCheckpointError as error:
        raise BadInputError(str(error)) from error
    adapted_folder = base.folder if base and is_bare_adapter(folder) else ""
    if adapted_folder and architecture.kind not in ("causal_lm", "seq2seq"):
        raise BadInputError(
            f"{folder} holds an adapter of a {config['model_type']}, and only those of "
            "models that generate text are read; merge it with peft first"
        )
    if architecture.kind != "seq2seq":
        options.language.refuse(SEQ2SEQ_FIELDS, "it is for T5, BART, Marian or Whisper")
    # transformers 4 called it torch_dtype.
    is_narrow = (config.get("dtype") or config.get("torch_dtype")) in ("bfloat16", "float16")
    model = importlib.import_module(f"{__name__}.{architecture.kind}").model_of(
        run,
        name=config["model_type"],
        options=options,
        architecture=architecture,
        read=functools.partial(_read, architecture, base),
        locate=functools.partial(tensors_at, architecture, base),
        base_fingerprint=base and (lambda: base.fingerprint),
        adapted_folder=adapted_folder,
        folder=folder,
        saved_dtype="bfloat16" if is_narrow else "float32",
    )
    # Every kind has signatures, by `with_signatures`.
    return dataclasses.replace(model, capabilities=model.capabilities | Capability.PREDICT)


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
        described_by = CONFIG_FILE if CONFIG_FILE in names else ADAPTER_CONFIG_FILE
        if described_by in names and files.stamp(os.path.join(folder, described_by))[0]:
            return folder
    if found:
        raise BadInputError(f"{folders[0]} has no {CONFIG_FILE} to say what its model is")
    raise TransientError(f"no checkpoint in {run.train_dir} is whole yet")


def architecture_at(folder: str, base: BaseModel | None = None) -> "Architecture":
    """`base` is needed if the folder holds only an adapter."""
    home = base.folder if base and is_bare_adapter(folder) else folder
    return _architecture(config_of(folder, base), home, lambda: tensors_of(folder, base))


def _architecture(
    config: dict[str, Any], home: str, stored: Callable[[], Tensors]
) -> "Architecture":
    try:
        model = families.from_config(config)
    except BadInputError as error:
        raise BadInputError(f"in {os.path.join(home, CONFIG_FILE)}, {error}") from error
    if model.tied_tensors and weights.has_own_output_layer(model, stored):
        # Not False, which to T5 also means that the decoder's output is not scaled.
        return families.from_config({**config, "tie_word_embeddings": None})
    return model


def tensors_at(architecture: "Architecture", base: BaseModel | None, path: str) -> Tensors:
    """The tensor for each source of a parameter, in a checkpoint or at the path of `BASE`.

    No weight is read. Raises BadCheckpointError.
    """
    name = os.path.basename(path)
    with _reading(name):
        if path == BASE.path:
            assert base
            name, is_untied = f"the base in {base.folder}", not architecture.tied_tensors
            config = base.config | {"vocab_size": architecture.vocab_size}
            config |= {"tie_word_embeddings": False} if is_untied else {}
            stored = fitted(base.tensors(), architecture.vocab_size, is_untied)
            own = _architecture(config, base.folder, lambda: stored)
        else:
            own, stored = architecture_at(path, base), None
        if field := architecture.first_difference(own):
            raise WrongCheckpointError(f"{name} is of another model: it differs in {field}")
        return weights.selected(architecture, stored or tensors_of(path, base), name)


def _read(architecture: "Architecture", base: BaseModel | None, path: str) -> NamedWeights:
    tensors = tensors_at(architecture, base, path)
    with _reading(os.path.basename(path)):
        yield from weights.read(architecture, tensors)
        if base and (path == BASE.path or is_bare_adapter(path)):
            base.require_unchanged()


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except BadInputError as error:
        raise WrongCheckpointError(str(error)) from error
    except OSError as error:
        raise UnreadableCheckpointError(f"{name} is unreadable: {excerpt(error)}") from error
