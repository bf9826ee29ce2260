"""Prepares a graph for serving, with only the signatures that are safe to call over a network."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from heartbeat.errors import BadCheckpointError, BadInputError
from predictor import sessions
from predictor.checkpoints.restore import Weight
from predictor.engines.choose import Engine, choose
from predictor.engines.device import Device
from predictor.engines.graphs import (
    graph_for,
    graph_of_version,
    has_effects,
    open_instance,
    require_runnable,
)
from predictor.engines.instance import SignatureInstance
from predictor.engines.session_instance import default_config
from predictor.engines.settings import SessionSettings
from predictor.models import ModelSpec
from predictor.models.graphs.functions import CALLS, flat_outputs
from predictor.models.graphs.graph import VARIABLE_OPS, ModelGraph
from predictor.tensors import Tensors
from predictor.tensors.signature import Signature
from runner.serve.api.tf_serving.protos import is_carried
from runner.serve.manager.hosts.file_ops import fed_file_op
from runner.serve.requests.signatures import with_default_alias
from runner.serve.settings import ModelSettings

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class ServedGraph:
    """Signatures and a computation, with no weights and no device."""

    signatures: Mapping[str, Signature]
    weights: Mapping[str, Weight]
    open: Callable[[Device], SignatureInstance]
    checkpoint: str | None = None
    """The path of the weights that came with the graph, as a SavedModel's do."""
    refuses: Callable[[str, Tensors], bool] = lambda signature, feeds: False
    """Whether the graph refuses these feeds whatever its weights, so that its contract differs."""


def graph_model(graph: ModelGraph, engine: Engine, has_own_threads: bool = False) -> ServedGraph:
    """With `has_own_threads`, the graph's ops never wait behind those of another session."""
    signatures, unfit = [], []
    for subgraph in graph.subgraphs.values():
        carried = {key: spec for key, spec in subgraph.fetches.items() if is_carried(spec.dtype)}
        signature = dataclasses.replace(
            subgraph, fetches=carried, has_effects=has_effects(graph, subgraph)
        )
        if reason := _why_unfit(graph, signature, engine):
            unfit.append(f"'{subgraph.name}' is not served: {reason}")
        else:
            signatures.append(signature)
    if not signatures:
        raise BadInputError("; ".join(["the model has nothing to serve", *unfit]))
    for line in unfit:
        log.warning("%s", line)
    for each in signatures:
        if each.has_effects:
            log.info("'%s' may change state, so no request to it is repeated or merged", each.name)
    config = default_config()
    config.use_per_session_threads = has_own_threads
    return ServedGraph(
        with_default_alias(signatures),
        graph.weights,
        functools.partial(
            open_instance, _taking_any_shape(graph), config=config, inline_chains=True
        ),
        graph.checkpoint,
        refuses=functools.partial(_is_refused_before_the_weights, graph),
    )


def _taking_any_shape(graph: ModelGraph) -> ModelGraph:
    """Drops the feeds' shapes. As in TensorFlow Serving, only the model may refuse a shape."""

    def loosened(signature: Signature) -> Signature:
        feeds = {
            key: dataclasses.replace(spec, shape=None) for key, spec in signature.feeds.items()
        }
        return dataclasses.replace(signature, feeds=feeds)

    subgraphs = {name: loosened(each) for name, each in graph.subgraphs.items()}
    return dataclasses.replace(graph, subgraphs=subgraphs)


def _is_refused_before_the_weights(graph: ModelGraph, name: str, feeds: Tensors) -> bool:
    """Runs only the ops that use no variable, such as those that parse a tf.Example."""
    signature = graph.subgraph(name)
    fetches: list[str] = []
    for spec in signature.fetches.values():
        op = graph.graph.get_operation_by_name(spec.name.partition(":")[0])
        fetches += flat_outputs(graph.graph, op, data_only=True) if op.type in CALLS else [op.name]
    values = {signature.feeds[k].name: v for k, v in {**signature.default_feeds, **feeds}.items()}
    weighted: set[tf.Operation] = set()
    for op in (ops := graph.ancestors(fetches, values)):
        if op.type in VARIABLE_OPS or weighted.intersection(
            [*(t.op for t in op.inputs), *op.control_inputs]
        ):
            weighted.add(op)
    targets = [op for op in ops if op not in weighted and graph.graph.is_fetchable(op)]
    with sessions.open_session(graph.graph, SessionSettings()) as session:
        for init in (*graph.setup.before_restore, *graph.setup.after_restore):
            with contextlib.suppress(tf.errors.OpError):
                session.run(init, dict(graph.setup.assets))
        try:
            session.run(targets, {**graph.setup.assets, **values})
        except tf.errors.OpError as error:
            return isinstance(error, tf.errors.InvalidArgumentError)
    return False


def _why_unfit(graph: ModelGraph, signature: Signature, engine: Engine) -> str | None:
    for key, spec in signature.feeds.items():
        if not is_carried(spec.dtype):
            return f"no request can carry its feed '{key}'"
    if not signature.fetches:
        return "it has no output that a reply can carry"
    if kind := fed_file_op(graph, signature):
        return f"its {kind} op would let a request open a path"
    try:
        require_runnable(engine, graph, signature, signature.all_fetches)
    except BadInputError as error:
        return str(error)
    return None


@dataclasses.dataclass(frozen=True)
class GraphSource:
    """Gives the graph for each checkpoint of a model, and names the engine that runs it."""

    description: str
    engine: Engine
    model: ServedGraph | None = None
    """None if each version brings its own graph, as a SavedModel or a Keras file does."""
    architecture: ModelSpec = ModelSpec("")  # noqa: RUF009
    tags: Sequence[str] = ()
    has_own_threads: bool = False

    def at(self, prefix: str) -> tuple[ServedGraph, str | None]:
        """The model of the checkpoint at `prefix`, and where its weights are."""
        if self.model:
            return self.model, prefix
        graph = graph_of_version(self.engine, prefix, self.architecture, self.tags)
        try:
            model = graph_model(graph, self.engine, self.has_own_threads)
        except BadInputError as error:
            raise BadCheckpointError(str(error)) from error
        return model, model.checkpoint


def graphs_of(model: Any, settings: ModelSettings) -> GraphSource:
    """`model` is a GraphModel. It may take long, since its graph may have to be exported."""
    engine = choose(settings.engine, settings.session, exact=True)
    has_own_threads = settings.has_own_threads
    if model.source is None:
        return GraphSource(
            settings.path, engine, None, model.spec, settings.saved_model_tags, has_own_threads
        )
    return GraphSource(
        model.name, engine, graph_model(graph_for(engine, model.source), engine, has_own_threads)
    )
