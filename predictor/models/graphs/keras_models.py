"""A Keras model, by way of a temporary SavedModel, under its own input and output names."""

import contextlib
import dataclasses
import gc
import importlib
import inspect
import os
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from heartbeat.errors import BadInputError
from predictor import files
from predictor.checkpoints.layouts.keras import WEIGHTS_MEMBER, suffix_of
from predictor.lingvo_errors import MissingModelError
from predictor.models import ModelSpec
from predictor.models.graphs import saved_models
from predictor.models.graphs.graph import ModelGraph
from predictor.models.user_code import extend_import_path, model_code
from predictor.tensors.signature import Signature
from predictor.tensors.specs import TensorSpec


def is_keras(source: Any) -> bool:
    """Whether it is a Keras 2 or 3 model, or the path of one."""
    if isinstance(source, str):
        return suffix_of(source) is not None
    loaded = (sys.modules.get(name) for name in ("keras", "tf_keras"))
    return any(isinstance(source, getattr(module, "Model", ())) for module in loaded)


def require_architecture(path: str, architecture: ModelSpec | None) -> None:
    if path.endswith(".weights.h5") and not (architecture and architecture.name):
        raise BadInputError(
            f"{os.path.basename(path)} holds weights alone; pass --model, as FILE.keras or as a "
            "MODULE:FUNCTION that builds the model"
        )


def load(
    source: Any,
    device_type: str = "gpu",
    variable_policy: Any = None,
    architecture: ModelSpec | None = None,
) -> ModelGraph:
    """The model as it is now: later changes to its weights are not seen.

    With an `architecture`, only the weights are taken from the file `source`.
    """
    policy = saved_models.policy_of(variable_policy)
    directory = tempfile.TemporaryDirectory(prefix="decoder-keras-")
    with model_code("exporting the Keras model"):
        model = _read(source, architecture) if isinstance(source, str) else source
        if getattr(model, "inputs", None):
            feed_keys, fetch_keys = _save(model, directory.name, policy)
        else:
            # A subclassed model has no names to keep, and only Keras knows how it was called.
            can_be_quiet = "verbose" in inspect.signature(model.export).parameters
            model.export(directory.name, **({"verbose": False} if can_be_quiet else {}))
            feed_keys = fetch_keys = {}
    if model is not source:
        # Its layers form cycles, which would hold the weights beside the session's.
        del model
        gc.collect()
    graph = saved_models.load(directory.name, device_type, variable_policy=policy)
    signature = graph.subgraph()
    subgraph = Signature(
        signature.name, _rekey(signature.feeds, feed_keys), _rekey(signature.fetches, fetch_keys)
    )
    return dataclasses.replace(graph, subgraphs={subgraph.name: subgraph}, keeps_alive=directory)


def _read(path: str, architecture: ModelSpec | None = None) -> Any:
    if not files.exists(path):
        raise MissingModelError(None, None, f"there is no model at {path}")
    import keras

    require_architecture(path, architecture)
    with files.local_copy(path) as local, _unpacked(local) as unpacked:
        if not (architecture and architecture.name):
            return keras.models.load_model(unpacked, compile=False)
        model = build(architecture)
        model.load_weights(local if unpacked == local else os.path.join(unpacked, WEIGHTS_MEMBER))
        return model


@contextlib.contextmanager
def _unpacked(path: str) -> Iterator[str]:
    """Keras 3 would hold an archive in memory whole, optimizer and all, but not a directory."""
    import keras

    if not path.endswith(".keras") or keras.__version__.startswith("2."):
        yield path
        return
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory("", "decoder-") as directory:
        # Keras has its own guard against archives that swell.
        is_plain = not any(member.compress_type for member in archive.infolist())
        archive.extractall(directory, None if is_plain else [])
        yield directory if is_plain else path


def build(architecture: ModelSpec) -> Any:
    """The model that a Keras file holds, or that a MODULE:FUNCTION returns."""
    if is_keras(architecture.name):
        return _read(files.absolute(architecture.name))
    module, colon, function = architecture.name.partition(":")
    if not colon:
        raise BadInputError(
            f"for Keras files --model is FILE.keras or MODULE:FUNCTION, not '{architecture.name}'"
        )
    import keras

    # Layers are numbered as they are made, and each version must have the same input names.
    keras.backend.clear_session(free_memory=False)
    extend_import_path(architecture)
    with model_code(f"--model {architecture.name}"):
        return getattr(importlib.import_module(module), function)()


def _save(model: Any, directory: str, policy: Any) -> tuple[dict[str, str], dict[str, str]]:
    """Saves under numbered keys, which TensorFlow leaves alone. Returns what each stands for."""
    structure: Any
    declared = getattr(model, "input", None)
    if isinstance(declared, Mapping) and declared:
        structure, inputs = dict(declared), tf.nest.flatten(dict(declared))
        names = _paths(structure)
    else:
        inputs = list(model.inputs)
        structure = inputs if len(inputs) > 1 else inputs[0]
        names = getattr(model, "input_names", None) or [each.name for each in inputs]
    feed_keys = {f"feed_{index}": name for index, name in enumerate(names)}
    fetch_keys: dict[str, str] = {}

    def serve(*values: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = model(tf.nest.pack_sequence_as(structure, list(values)), training=False)
        flat = tf.nest.flatten(outputs)
        keys = _paths(outputs) if isinstance(outputs, Mapping) else _output_names(model, len(flat))
        fetch_keys.update((f"fetch_{index}", key) for index, key in enumerate(keys))
        return dict(zip(fetch_keys, flat, strict=True))

    specs = [
        tf.TensorSpec(each.shape, each.dtype, key)
        for key, each in zip(feed_keys, inputs, strict=True)
    ]
    signature = tf.function(serve, autograph=False).get_concrete_function(*specs)
    root = tf.Module()
    # By position, so that a retrained copy of the model gives a checkpoint with the same names.
    own = [each if isinstance(each, tf.Variable) else each.value for each in model.variables]
    known = {id(each) for each in own}
    others = (each for each in signature.variables if id(each) not in known)
    root.weights = [*own, *sorted(others, key=lambda each: each.name)]
    if any("Lookup" in op.type for op in signature.graph.get_operations()):
        root.model = model  # Its tables must be saved too.
    options = tf.saved_model.SaveOptions(experimental_variable_policy=policy)
    tf.saved_model.save(root, directory, signatures=signature, options=options)
    return feed_keys, fetch_keys


def _paths(structure: Any, prefix: str = "") -> list[str]:
    """A name for each leaf, in the order of tf.nest.flatten."""
    if not tf.nest.is_nested(structure):
        return [prefix.removesuffix("/")]
    items = sorted(structure.items()) if isinstance(structure, Mapping) else enumerate(structure)
    return [path for key, item in items for path in _paths(item, f"{prefix}{key}/")]


def _output_names(model: Any, count: int) -> list[str]:
    names = list(getattr(model, "output_names", None) or [model.layers[-1].name])
    if len(set(names)) == len(names) == count:
        return names
    return [f"output_{index}" for index in range(count)]


def _rekey(specs: Mapping[str, TensorSpec], keys: Mapping[str, str]) -> dict[str, TensorSpec]:
    renamed = {keys.get(key, key): spec for key, spec in specs.items()}
    return {key: dataclasses.replace(renamed[key], key=key) for key in sorted(renamed)}
