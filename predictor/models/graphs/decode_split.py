"""A task's decode graph, cut into what a compiler takes and what stays on the host."""

from typing import Any

import tensorflow as tf
from lingvo.core import py_utils

from heartbeat.errors import BadInputError, CompileError
from predictor import sessions
from predictor.models import ModelSpec
from predictor.models.graphs import registered
from predictor.models.graphs.decode_graph import DecodeGraph
from predictor.models.user_code import model_code
from predictor.xla.lower import Shapes, shapes_of
from predictor.xla.pure import Computation
from predictor.xla.split import Split, split


def split_decode(spec: ModelSpec, params: Any) -> tuple[DecodeGraph, Split]:
    # The graph is built for this process, wherever the engine's instance is.
    params = params.Copy()
    here = registered.decoder_cluster(log_dir=params.cluster.logdir)
    params.cluster = here.Set(job=params.cluster.job)
    built = DecodeGraph(spec, params)
    with model_code(f"taking the outputs of {spec.name}"), built.graph.as_default():
        outputs = [tf.convert_to_tensor(output) for output in tf.nest.flatten(built.outputs)]
    try:
        parts = split(list(built.inputs.values()), outputs)
    except CompileError as error:
        raise CompileError(f"the Decode of {spec.name} does not compile. {error}") from error
    if parts is None:
        raise BadInputError(f"the Decode of {spec.name} uses no weights: use --engine=session")
    return built, parts


def first_computation(spec: ModelSpec, dataset: str) -> tuple[Computation, Shapes]:
    """What an engine would compile for the first batch of `dataset`. No weights are allocated."""
    names = [name.lower() for name in registered.dataset_names(spec)]
    dataset = dataset or next((n for n in ("dev", "test", *names) if n in names), "dev")
    built, parts = split_decode(spec, registered.model_params(spec, dataset))
    config = py_utils.SessionConfig(inline=False)
    with (
        model_code(f"reading a batch of {dataset}"),
        sessions.open_session(built.graph, sessions.SessionSettings(), config) as session,
        built.cluster,
    ):
        session.run(built.initializers)
        built.task.input.Initialize(session)
        return parts.computation, shapes_of(parts.arguments(parts.before(session, {})))
