"""Lingvo's InferenceGraph, as text, as binary or as a proto."""

import contextlib
import copy
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as tf1
from google.protobuf import message, text_format

from heartbeat.errors import BadInputError, excerpt
from predictor import cache, files, lingvo_ops
from predictor.lingvo_errors import MissingModelError
from predictor.models.graphs.graph import (
    ModelGraph,
    Setup,
    all_nodes,
    ancestors,
    import_graph,
    restored_weights,
    subgraph_of,
)

# An entry is the SHA-256 of a binary InferenceGraph and then that graph, named by its text's hash.
_CACHE = "graphs-v1"
_CACHE_ENTRIES = 32
_CACHE_BYTES = 2 << 30
_WORTH_CACHING_BYTES = 16 << 10
_DIGEST_BYTES = 32
_TPU_INIT = "tpu_init_op"


class BadGraphError(BadInputError, text_format.ParseError):
    """A file is not an InferenceGraph."""


def _message_class() -> Any:
    """Lingvo's InferenceGraph class, imported only once a model has turned out to be one."""
    lingvo_ops.require("an InferenceGraph")
    from lingvo.core import inference_graph_pb2

    return inference_graph_pb2.InferenceGraph


def LoadInferenceGraph(path: str | os.PathLike[str], clear_device_placement: bool = False) -> Any:
    """Reads an InferenceGraph. Whether it is text or binary is told by its content."""
    path = files.absolute(path)
    try:
        content = files.read_bytes(path)
    except (FileNotFoundError, tf.errors.NotFoundError) as error:
        raise MissingModelError(None, None, f"there is no model at {path}") from error
    except files.FILE_ERRORS as error:
        raise BadInputError(f"cannot read {path}: {excerpt(files.reason(error))}") from error
    proto = _parse(path, content)
    return without_devices(proto) if clear_device_placement else proto


def _parse(path: str, content: bytes) -> Any:
    entry = _entry(content)
    if entry and (proto := _read_entry(entry)):
        return proto
    with contextlib.suppress(message.DecodeError):
        # Short text can happen to be valid binary, made of unknown fields.
        if (proto := _message_class().FromString(content)).subgraphs:
            return proto
    try:
        text = content.decode(json.detect_encoding(content))
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        proto = text_format.Parse(text, _message_class()())
    except (UnicodeDecodeError, text_format.ParseError, RecursionError) as error:
        raise BadGraphError(
            f"{path} is not an InferenceGraph, in binary or as text: {excerpt(error)}"
        ) from error
    if entry:
        with contextlib.suppress(OSError):
            _write_entry(entry, proto.SerializeToString())
    return proto


def _entry(content: bytes) -> Path | None:
    if len(content) >= _WORTH_CACHING_BYTES:
        with contextlib.suppress(OSError):
            return cache.cache_dir(_CACHE) / f"{hashlib.sha256(content).hexdigest()}.pb"
    return None


def _read_entry(entry: Path) -> Any:
    with contextlib.suppress(OSError, message.DecodeError):
        stored = entry.read_bytes()
        if hashlib.sha256(binary := stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            entry.touch()
            return _message_class().FromString(binary)
    return None


def _write_entry(entry: Path, binary: bytes) -> None:
    cache.store(entry, hashlib.sha256(binary).digest() + binary)
    entries = sorted(entry.parent.glob("*.pb"), key=lambda path: -path.stat().st_mtime_ns)
    size = 0
    for rank, path in enumerate(entries):
        size += path.stat().st_size
        if rank and (rank >= _CACHE_ENTRIES or size > _CACHE_BYTES):
            path.unlink(missing_ok=True)


def require_proto(source: Any) -> Any:
    if not isinstance(source, message.Message) or not isinstance(source, _message_class()):
        raise BadInputError(
            "a model is an InferenceGraph, a path, a ModelSpec or a Keras model, "
            f"not {type(source).__name__}"
        )
    return source


def without_devices(proto: Any) -> Any:
    cleared = copy.deepcopy(proto)
    for node in all_nodes(cleared.graph_def):
        node.ClearField("device")
    return cleared


def load(
    proto: Any, device_type: str, graph: tf.Graph | None = None, soft_placement: bool = True
) -> ModelGraph:
    """Imports `proto`, or with `graph` takes its names to mean that graph's tensors."""
    if not proto.subgraphs:
        raise BadInputError(
            "No subgraphs were defined in inference_graph. Export it again, with a subgraph filter "
            "that keeps at least one."
        )
    if graph is None:
        import lingvo.core.ops  # noqa: F401  Registers Lingvo's own ops.

        # A TPU graph's host ops go on the CPU, and its TPU ops place themselves. Soft placement
        # prefers a GPU unasked, and asking for an absent one logs a page for each variable.
        devices = {"tpu": "/cpu:0", "cpu": "cpu", "gpu": "" if soft_placement else "gpu"}
        graph = import_graph(proto.graph_def, devices[device_type])

    def present(name: str) -> str:
        with contextlib.suppress(KeyError, ValueError):
            return name and graph.as_graph_element(name).name
        return ""

    before_restore = [tables := present("init_all_tables")]
    if tables and proto.saver_def.restore_op_name and len(ancestors(graph, [tables])) == 1:
        # There are no tables, and the restore will show whether the session works. Running it
        # would only cost a pass of the graph optimiser.
        before_restore.clear()
    if device_type == "tpu":
        if not present(_TPU_INIT):
            with graph.as_default():
                tf.group(tf1.tpu.initialize_system(), name=_TPU_INIT)
        before_restore.append(_TPU_INIT)
    setup = Setup(
        before_restore=tuple(filter(None, before_restore)),
        restore=present(proto.saver_def.restore_op_name),
        prefix_feed=proto.saver_def.filename_tensor_name,
        instead_of_restore=present("init_all_variables"),
    )
    subgraphs = {
        name: subgraph_of(graph, name, subgraph.feeds, subgraph.fetches)
        for name, subgraph in sorted(proto.subgraphs.items())
    }
    weights = restored_weights(graph, setup.restore) if setup.restore else {}
    return ModelGraph(graph, subgraphs, "default", setup, weights)
