"""Builds the program that a job would compile for a model. No weights are allocated."""

import dataclasses
import logging
from typing import NamedTuple

import numpy as np

from heartbeat.errors import BadCheckpointError, BadInputError
from predictor import sessions
from predictor.checkpoints.follow import pick
from predictor.checkpoints.layouts.saved_model import SAVED_MODEL
from predictor.engines.settings import SessionSettings
from predictor.engines.splits import split_signature
from predictor.errors import Phase, classified
from predictor.models import ModelSpec
from predictor.models.base import Capability, ModelOptions, TaskModel
from predictor.models.graphs.decode_split import first_computation
from predictor.models.graphs.graph import ModelGraph
from predictor.models.graphs.graph_model import GraphModel
from predictor.models.graphs.load import load_graph
from predictor.models.gshard import DecodeIdsModel, batches
from predictor.models.gshard.task import GShardTask, prompt_shapes
from predictor.models.open import open_model
from predictor.tensors.specs import TensorSpec
from predictor.xla.lower import Shapes, shapes_of
from predictor.xla.pure import Computation
from runner.preflight.topology import Topology

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class PreflightSettings:
    """The flags of `decoder preflight`, typed. See its --help."""

    model: ModelSpec
    topology: Topology
    batch_size: int | None = None
    prefix_max_len: int | None = None
    dataset: str = ""
    ckpt_dir: str = ""
    saved_model: str = ""
    inference_graph: str = ""
    subgraph: str = ""
    sequence_length: int | None = None


class Program(NamedTuple):
    name: str
    computation: Computation
    shapes: Shapes
    partitions: int = 1


def program_of(settings: PreflightSettings) -> Program:
    """A graph's signature, a language model's search, or else a task's decode."""
    source = settings.inference_graph or _saved_model(settings) or settings.ckpt_dir
    others = Capability(0) if settings.subgraph else Capability.GENERATE | Capability.DECODE
    model = open_model(
        source or settings.model, Capability.PREDICT | others, ModelOptions(settings.model)
    )
    if isinstance(model, GraphModel):
        return _of_graph(model.name, load_graph(model.source, model.spec, "cpu", True), settings)
    if isinstance(model, DecodeIdsModel):
        return _of_language_model(model.task, settings)
    assert isinstance(model, TaskModel)
    spec = model.spec
    if settings.batch_size or settings.prefix_max_len or settings.sequence_length:
        raise BadInputError(
            "--batch_size and --prefix_max_len are for language models and for a --subgraph; the "
            f"shapes of {spec.name} come from its dataset, which --model_params_override can change"
        )
    return Program(spec.name, *first_computation(spec, settings.dataset))


def _saved_model(settings: PreflightSettings) -> str:
    try:
        return settings.saved_model and pick(settings.saved_model, layout=SAVED_MODEL).prefix
    except BadCheckpointError as error:
        raise BadInputError(f"there is no saved_model.pb to use: {error}") from error


def _of_language_model(model: GShardTask, settings: PreflightSettings) -> Program:
    if model.partitions > settings.topology.chips:
        raise BadInputError(
            f"{model.spec.name} has {model.partitions} partitions, so it needs as many chips; "
            f"{settings.topology.name} has {settings.topology.chips}"
        )
    width = batches.ladder(settings.prefix_max_len or model.longest_prompt, model.beams)[-1]
    shapes = prompt_shapes(settings.batch_size or model.batch_size, width)
    return Program(model.spec.name, model.computation(shapes, True), shapes, model.partitions)


def _of_graph(name: str, graph: ModelGraph, settings: PreflightSettings) -> Program:
    signature = graph.subgraph(settings.subgraph)
    valued = [key for key, spec in signature.fetches.items() if spec.dtype is not None]
    if not (parts := split_signature(graph, signature, valued)):
        raise BadInputError(f"'{signature.name}' uses no variables, so there is nothing to compile")
    specs = [signature.feeds[key] for key in {*signature.required, *signature.defaults}]
    feeds = {spec.name: _blank(spec, settings) for spec in specs}
    # The host's ops, such as a tokeniser's, decide what shapes reach the program.
    with (
        classified(Phase.COMPILE, f"'{signature.name}', given zeros and empty strings,"),
        sessions.open_session(graph.graph, SessionSettings()) as session,
    ):
        for op in (*graph.setup.before_restore, *graph.setup.after_restore):
            session.run(op, dict(graph.setup.assets))
        shapes = shapes_of(parts.arguments(parts.before(session, feeds)))
    return Program(name, parts.computation, shapes)


def _blank(spec: TensorSpec, settings: PreflightSettings) -> np.ndarray:
    if spec.shape is None:
        raise BadInputError(f"feed '{spec.key}' has no known rank, so no shape can be made up")
    if None in spec.shape[1:] and not settings.sequence_length:
        raise BadInputError(f"feed '{spec.key}' is {spec}; give its length as --sequence_length")
    open_sizes = [settings.batch_size or 1, *[settings.sequence_length or 1] * len(spec.shape)]
    shape = [
        made if size is None else size for size, made in zip(spec.shape, open_sizes, strict=False)
    ]
    return np.full(shape, b"" if spec.numpy_dtype.kind == "O" else 0, spec.numpy_dtype)
