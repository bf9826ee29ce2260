"""Puts an inference graph, a SavedModel or a Keras model on any engine."""

import logging
from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf1

from heartbeat.errors import BadCheckpointError, BadInputError
from predictor.engines.calls import Call, traits
from predictor.engines.choose import Engine
from predictor.engines.device import Device
from predictor.engines.instance import GraphInstance
from predictor.engines.replicated_instance import ReplicatedInstance, placed
from predictor.engines.session import SessionDevice
from predictor.engines.session_instance import SessionInstance, default_config
from predictor.models import ModelSpec
from predictor.models.graphs.graph import ModelGraph
from predictor.models.graphs.keras_models import is_keras
from predictor.models.graphs.load import load_graph
from predictor.tensors.signature import Signature

log = logging.getLogger(__name__)


def graph_for(
    engine: Engine, source: Any, model: ModelSpec | None = None, tags: Sequence[str] = ()
) -> ModelGraph:
    """Beside a compiler, TensorFlow keeps only the host's ops and leaves the accelerator alone."""
    return load_graph(
        source, model, "cpu" if engine.compiles else "gpu", engine.compiles, tags=tags
    )


def graph_of_version(
    engine: Engine, path: str, model: ModelSpec, tags: Sequence[str] = ()
) -> ModelGraph:
    """For a checkpoint that brings its own graph, which may be a copy that is still arriving."""
    try:
        return graph_for(engine, path, model, tags)
    except BadInputError as error:
        may_need_code = is_keras(path) and not model.name
        advice = "; for custom layers or lambdas, pass --model MODULE:FUNCTION" * may_need_code
        raise BadCheckpointError(f"{error}{advice}") from error


def require_runnable(
    engine: Engine, graph: ModelGraph, signature: Signature, fetches: Sequence[str]
) -> None:
    """Raises CompileError, naming the ops in the way, if the engine cannot take this call.

    Raises BadInputError if no engine can.
    """
    if (name := graph.unrestored(signature)) and not has_effects(graph, signature):
        raise BadInputError(f"'{signature.name}' reads {name}, a variable that is never restored")
    if engine.compiles:
        from predictor.engines.splits import split_signature

        if not split_signature(graph, signature, fetches):
            log.warning("'%s' uses no variables, so it runs on the host", signature.name)


def open_instance(
    graph: ModelGraph, device: Device, config: tf1.ConfigProto | None = None, **options: Any
) -> GraphInstance:
    """An instance with no weights yet. `options` are SessionInstance's."""
    engine, config = device.engine, default_config() if config is None else config
    if engine.compiles:
        from predictor.engines.compiled_instance import CompiledInstance

        return CompiledInstance(graph, device, config)
    assert isinstance(device, SessionDevice)
    if device.replicas > 1 and any(has_effects(graph, each) for each in graph.subgraphs.values()):
        log.warning("the model changes its own state, so it has one replica")
    elif device.replicas > 1:
        config = device.config(config)
        graphs = (placed(graph, place) for place in device.places)
        replicas = [SessionInstance(each, engine.session, config, **options) for each in graphs]
        return ReplicatedInstance(replicas, engine.session.report_oom)
    return SessionInstance(graph, engine.session, config, **options)


def has_effects(graph: ModelGraph, signature: Signature) -> bool:
    """Whether running it may change state, such as a counter's or a Python function's."""
    feeds, fetches = (
        tuple(s.name for s in each.values()) for each in (signature.feeds, signature.fetches)
    )
    return traits(graph, Call(feeds, fetches)).has_effects
