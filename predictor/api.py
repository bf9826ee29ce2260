"""Predictor: Lingvo's interface, over the instance that is live."""

import contextlib
import dataclasses
import functools
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf1
from prometheus_client import CollectorRegistry

from heartbeat.errors import BadCheckpointError, BadInputError
from heartbeat.metrics import Metrics
from predictor import files, lingvo_ops
from predictor.checkpoints.choose import Policy
from predictor.checkpoints.find import locate
from predictor.checkpoints.layouts.saved_model import is_saved_model
from predictor.debug import watching
from predictor.engines import row_split, successor
from predictor.engines.choose import Engine, Machine, choose
from predictor.engines.device import Device
from predictor.engines.graphs import has_effects, open_instance
from predictor.engines.instance import GraphInstance, Plan, remember
from predictor.engines.session_instance import SessionInstance
from predictor.engines.settings import EngineSettings, SessionSettings
from predictor.folder_predictor import FolderPredictor
from predictor.lingvo_errors import as_tensorflow_error
from predictor.live import LiveInstance
from predictor.models import ModelSpec
from predictor.models.base import Capability, ModelOptions
from predictor.models.graphs import inference_graphs, keras_models
from predictor.models.graphs.graph import ModelGraph, spec_of
from predictor.models.graphs.graph_model import GraphModel
from predictor.models.graphs.load import checkpoint_at, load_graph, version_at
from predictor.models.open import holds_layered_model, open_model
from predictor.prepared import PreparedCall, Sampler
from predictor.subgraphs import Subgraphs, hashable, lookup
from predictor.tensors.signature import Signature
from predictor.tensors.specs import BadFeedError, TensorSpec
from predictor.workers import Link


class _BadDeviceTypeError(BadInputError, AssertionError):
    """Lingvo checks the device type with an assertion."""


class Predictor(Subgraphs):
    """Runs a model's subgraphs, and moves between its checkpoints. Thread-safe.

    The positional arguments are those of `lingvo.core.predictor.Predictor`, and `inference_graph`
    may also be a run, a ModelSpec, a SavedModel, a Keras model or a Hugging Face folder.
    docs/predictor.md has the rest.
    """

    def __new__(cls, inference_graph: Any = None, *arguments: Any, **options: Any) -> Any:
        is_a_path = isinstance(inference_graph, str | os.PathLike)
        if not (is_a_path and holds_layered_model(files.absolute(inference_graph))):
            return super().__new__(cls)
        if cls is not Predictor:
            raise BadInputError("a subclass of Predictor cannot run a Hugging Face model")
        return FolderPredictor(inference_graph, *arguments, **options)

    def __init__(
        self,
        inference_graph: Any,
        subgraph_name: str | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        device_type: str = "gpu",
        tf_master: str = "",
        session_config: tf1.ConfigProto | None = None,
        clear_device_placement: bool = False,
        load_graph_def_from_inference_graph: bool = True,
        *,
        engine: str | EngineSettings = "session",
        replicas: int | None = None,
        follow: str | int = "latest",
        in_place: bool | None = None,
        retry_timeout: float = 600.0,
        variable_policy: Any = None,
        devices: Sequence[str] | None = None,
        batch_axes: Mapping[str, int | None] | None = None,
        registry: CollectorRegistry | None = None,
        trace_every: int = 0,
        on_trace: Callable[[str, Any], None] | None = None,
    ) -> None:
        if device_type not in ("cpu", "gpu", "tpu"):
            raise _BadDeviceTypeError(f"device_type is cpu, gpu or tpu, not {device_type!r}")
        if not retry_timeout >= 0 or trace_every < 0:
            raise BadInputError("retry_timeout and trace_every cannot be negative")
        if bool(trace_every) != bool(on_trace):
            raise BadInputError("trace_every and on_trace go together")
        if batch_axes and devices is None:
            raise BadInputError("batch_axes says how to split a batch over devices; pass devices")
        if devices is not None and (device_type == "tpu" or variable_policy is not None):
            raise BadInputError("devices cannot go with a TPU or with variable_policy")
        if devices is not None and replicas is not None:
            raise BadInputError("devices names the replicas; pass only one of the two")
        needing_a_session = {
            "tf_master": engine == "pjrt" and tf_master,
            "variable_policy": variable_policy,
            "devices": devices,
            "trace_every": trace_every,
            "a _LoadCheckpoint of your own": self._overrides_loading,
        }
        given = [name for name, value in needing_a_session.items() if value]
        chosen = _engine(engine, replicas, device_type, tf_master or "", given)
        if chosen.compiles:
            # TensorFlow keeps only the host's ops, and must leave the accelerator alone.
            device_type, clear_device_placement = "cpu", True
        self._policy = policy = Policy.parse(str(follow))
        if isinstance(inference_graph, ModelSpec) and checkpoint:
            lingvo_ops.require(inference_graph.name)
            from predictor.models.graphs import registered

            inference_graph = registered.as_trained(inference_graph, locate(checkpoint))
        if load_graph_def_from_inference_graph:
            soft = session_config is None or session_config.allow_soft_placement
            options = ModelOptions(device_type=device_type, policy=policy)
            with _tensorflow_errors():
                model = open_model(inference_graph, Capability.PREDICT, options)
                assert isinstance(model, GraphModel)
                graph = load_graph(
                    model.source, None, device_type, clear_device_placement, variable_policy, soft
                )
                if graph.setup.restore and not (checkpoint or graph.checkpoint):
                    graph = dataclasses.replace(graph, checkpoint=model.checkpoint_in_run(policy))
        else:
            if isinstance(inference_graph, str | os.PathLike):
                inference_graph = inference_graphs.LoadInferenceGraph(inference_graph)
            proto = inference_graphs.require_proto(inference_graph)
            graph = inference_graphs.load(proto, device_type, tf1.get_default_graph())
        self._model = graph
        self._default = graph.subgraph(subgraph_name)
        self._metrics = Metrics.of(registry)
        self._sampler = Sampler(trace_every, on_trace) if on_trace else None
        self._prepared: dict[tuple, PreparedCall] = {}
        self._parameter_feeds = {
            key for subgraph in graph.subgraphs.values() for key in subgraph.feeds
        } & _RUN_DEFAULTS.keys()

        link = Link(chosen)
        # Left out if it can be: the cycle would keep a dropped Predictor's weights in memory.
        restore_with = self._LoadCheckpoint if self._overrides_loading else None
        self._opener_of = functools.partial(
            _opener, link, session_config, devices, batch_axes or {}, restore_with
        )
        self._load_model = functools.partial(
            load_graph,
            device_type=device_type,
            clear_device_placement=clear_device_placement,
            variable_policy=variable_policy,
        )
        self._successors: weakref.WeakSet[ModelGraph] = weakref.WeakSet()
        # A second session would initialise the TPU again, under the one that is answering.
        in_place = device_type == "tpu" if in_place is None else in_place
        with _tensorflow_errors():
            prefix = checkpoint_at(checkpoint, policy) if checkpoint else graph.checkpoint
            opener = self._opener_of(graph)
            if (home := self._saved_model_of(prefix)) not in (None, graph.directory):
                opener = self._successor(home)[1]
            self._live = LiveInstance(opener, prefix, in_place, retry_timeout, link)

    @property
    def _overrides_loading(self) -> bool:
        return type(self)._LoadCheckpoint is not Predictor._LoadCheckpoint

    def _saved_model_of(self, prefix: str | None) -> str | None:
        """The SavedModel whose graph and assets must come with the weights at `prefix`."""
        if not (prefix and self._model.directory and prefix.endswith("/variables/variables")):
            return None
        home = os.path.dirname(os.path.dirname(prefix))
        return home if is_saved_model(home) else None

    def _successor(self, source: Any) -> tuple[ModelGraph, Callable[[Device], GraphInstance]]:
        try:
            graph = self._load_model(source)
        except BadInputError as error:
            if not isinstance(source, str) or keras_models.is_keras(source):
                raise
            raise BadCheckpointError(str(error)) from error
        self._successors.add(graph)
        names, opener = successor.tensor_names(self._model, graph), self._opener_of(graph)
        if all(old == new for old, new in names.items()):
            return graph, opener
        return graph, lambda device: successor.RenamedInstance(opener(device), names)

    def _LoadCheckpoint(self, sess: tf1.Session, checkpoint: str) -> None:
        """Restores into `sess`. As in Lingvo, a subclass may override it."""
        graph = next((each for each in self._successors if each.graph is sess.graph), self._model)
        graph.restore(sess, checkpoint)

    def Load(self, checkpoint: Any) -> None:
        """Moves to a checkpoint, a run's newest whole one, or a SavedModel or Keras model.

        Calls go on meanwhile. If it raises, the earlier checkpoint still answers them.
        """
        with _tensorflow_errors():
            if isinstance(checkpoint, str | os.PathLike):
                checkpoint = version_at(checkpoint, self._policy)
            is_keras = keras_models.is_keras(checkpoint)
            prefix = None if is_keras else checkpoint_at(checkpoint, self._policy)
            source = checkpoint if is_keras else self._saved_model_of(prefix)
            if source is None:
                self._live.load(prefix)
            else:
                # The opener keeps the graph, and with it the files of a Keras model's export.
                graph, opener = self._successor(source)
                self._live.load(graph.checkpoint, opener)

    def Run(
        self,
        /,
        fetch_keys: Any,
        validate_fetches: bool = True,
        session_run_options: tf1.RunOptions | None = None,
        run_metadata: tf1.RunMetadata | None = None,
        time_session_run: bool = False,
        subgraph_name: str | None = None,
        **kwargs: Any,
    ) -> Any:
        """Feeds `kwargs`, and returns the value of one key, or a list for a list or tuple of keys.

        An unknown key is a KeyError, or a result of None without `validate_fetches`.
        With `time_session_run` it returns the results and the seconds that they took.
        """
        if self._parameter_feeds:
            self._refuse_swallowed_feed(locals())
        kind = type(fetch_keys)
        keys = (
            tuple(fetch_keys)
            if kind is list
            else fetch_keys
            if kind is str
            else hashable(fetch_keys)
        )
        options = b"" if session_run_options is None else session_run_options.SerializeToString()
        signature = (keys, subgraph_name, validate_fetches, options, tuple(kwargs))
        prepared = self._prepared.get(signature) or self._prepare_for(signature)
        if not time_session_run:
            return prepared._run(kwargs, run_metadata)
        start = time.perf_counter()
        return prepared._run(kwargs, run_metadata), time.perf_counter() - start

    def run_feeds(
        self,
        fetch_keys: Any,
        feeds: Mapping[str, Any],
        *,
        subgraph_name: str | None = None,
        session_run_options: tf1.RunOptions | None = None,
        run_metadata: tf1.RunMetadata | None = None,
    ) -> Any:
        """`Run` with the feeds in a mapping, where they may have any name."""
        options = b"" if session_run_options is None else session_run_options.SerializeToString()
        signature = (hashable(fetch_keys), subgraph_name, True, options, tuple(feeds))
        prepared = self._prepared.get(signature) or self._prepare_for(signature)
        return prepared._run(feeds, run_metadata)

    def prepare(
        self,
        fetch_keys: Any,
        feed_keys: Sequence[str] = (),
        *,
        targets: Sequence[str] = (),
        connections: Mapping[str, str] | None = None,
        subgraph_name: str | None = None,
        session_run_options: tf1.RunOptions | None = None,
    ) -> PreparedCall:
        """A function of one value for each of `feed_keys`, for tight loops.

        `targets` are ops to run as well. `connections` maps a feed to the fetch that supplies it.
        A tensor's name, such as "encoder/out:0", may stand wherever a key does.
        """
        subgraph = self._subgraph(subgraph_name)
        graph = self._model.graph

        def find(key: str, specs: Mapping[str, TensorSpec], kind: str) -> TensorSpec:
            if key not in specs and isinstance(key, str) and ":" in key:
                return spec_of(graph, key, key)
            return lookup(key, specs, kind)

        keys = hashable(fetch_keys)
        single = not isinstance(keys, tuple)
        feed_keys = _listed(feed_keys)
        plan = Plan(
            [find(key, subgraph.feeds, "feeds") for key in feed_keys],
            [find(key, subgraph.fetches, "fetches") for key in ([keys] if single else keys)],
            targets=[spec_of(graph, op, op).name.partition(":")[0] for op in _listed(targets)],
            connections=tuple(
                (
                    find(source, subgraph.fetches, "fetches").name,
                    find(to, subgraph.feeds, "feeds").name,
                )
                for to, source in sorted((connections or {}).items())
            ),
            options=session_run_options.SerializeToString() if session_run_options else b"",
        )
        if len(plan.feeds) != len(feed_keys):
            raise BadInputError(f"{feed_keys} name one tensor twice")
        return self._prepared_call(subgraph, plan, feed_keys, single)

    def watch(
        self, pattern: str, feeds: Mapping[str, Any], *, subgraph_name: str | None = None
    ) -> dict[str, Any]:
        """Runs once, and returns the tensors whose names match a pattern like "*/softmax/*"."""
        subgraph = self._subgraph(subgraph_name)
        return self._live.use(lambda instance: watching.watch(instance, subgraph, feeds, pattern))

    def first_non_finite(
        self, feeds: Mapping[str, Any], *, subgraph_name: str | None = None
    ) -> watching.NonFinite | None:
        """Runs once, and returns the first op that made a NaN or an infinity, if any did."""
        subgraph = self._subgraph(subgraph_name)
        return self._live.use(lambda instance: watching.first_non_finite(instance, subgraph, feeds))

    def close(self) -> None:
        """Cancels running calls and frees the weights. Later calls raise StoppedError."""
        self._live.close()

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def checkpoint(self) -> str | None:
        """The prefix of the checkpoint that answers calls."""
        return self._live.checkpoint

    @property
    def subgraphs(self) -> list[str]:
        return sorted(self._model.subgraphs)

    def has_effects(self, subgraph_name: str | None = None) -> bool:
        """Whether running the subgraph may change state, so that no call may be repeated."""
        return has_effects(self._model, self._subgraph(subgraph_name))

    def _subgraph(self, name: str | None) -> Signature:
        return self._model.subgraph(name) if name else self._default

    def _prepare_for(self, signature: tuple) -> PreparedCall:
        keys, subgraph_name, validate, options, feed_keys = signature
        single = not isinstance(keys, tuple)
        label = "unknown"
        try:
            subgraph = self._subgraph(subgraph_name)
            label = subgraph.name
            fetches = [
                lookup(key, subgraph.fetches, "fetches") if validate else subgraph.fetches.get(key)
                for key in ([keys] if single else keys)
            ]
            feeds = [lookup(key, subgraph.feeds, "feeds") for key in feed_keys]
        except (KeyError, BadInputError) as error:
            self._metrics.predict_errors.labels(label, type(error).__name__).inc()
            raise
        plan = Plan(feeds, fetches, options=options)
        prepared = self._prepared_call(subgraph, plan, feed_keys, single)
        remember(self._prepared, signature, prepared)
        return prepared

    def _prepared_call(
        self, subgraph: Signature, plan: Plan, feed_keys: Sequence[str], single: bool
    ) -> PreparedCall:
        return PreparedCall(
            self._live, self._model, subgraph, plan, feed_keys, single, self._metrics, self._sampler
        )

    def _refuse_swallowed_feed(self, arguments: Mapping[str, Any]) -> None:
        name = arguments["subgraph_name"]
        named = isinstance(name, str) and name in self._model.subgraphs
        for key in self._parameter_feeds & self._subgraph(name if named else None).feeds.keys():
            value = arguments[key]
            meant = isinstance(value, tf1.RunOptions | tf1.RunMetadata) or (named and value is name)
            if value is not _RUN_DEFAULTS[key] and not meant:
                raise BadFeedError(
                    f"'{key}' is both a feed and a parameter of Run; pass feeds to run_feeds"
                )


Predictor.register(FolderPredictor)

_RUN_DEFAULTS = {
    "validate_fetches": True,
    "session_run_options": None,
    "run_metadata": None,
    "time_session_run": False,
    "subgraph_name": None,
}


@contextlib.contextmanager
def _tensorflow_errors() -> Iterator[None]:
    try:
        yield
    except BadCheckpointError as error:
        raise as_tensorflow_error(error) from error.__cause__


def _opener(
    link: Link,
    config: tf1.ConfigProto | None,
    devices: Sequence[str] | None,
    batch_axes: Mapping[str, int | None],
    restore_with: Callable[[tf1.Session, str], None] | None,
    graph: ModelGraph,
) -> Callable[[Device], GraphInstance]:
    """What makes each new, empty instance of `graph`."""
    if devices is None:
        return functools.partial(open_instance, graph, config=config, restore_with=restore_with)
    split = row_split.RowSplit(graph, devices, batch_axes)
    open_one = functools.partial(
        SessionInstance, settings=link.engine.session, config=config, restore_with=restore_with
    )
    return lambda device: row_split.RowSplitInstance(split, open_one)


def _engine(
    engine: str | EngineSettings,
    replicas: int | None,
    device_type: str,
    master: str,
    needing_a_session: Sequence[str],
) -> Engine:
    if isinstance(engine, str):
        tpu, master = (master, "") if engine == "tpu" else ("", master)
        engine = EngineSettings(engine, tpu=tpu)
    is_plain = engine.name in ("auto", "session") and not (engine.xla or engine.tpu)
    if needing_a_session and not is_plain:
        raise BadInputError(
            f"{needing_a_session[0]} needs a session; it cannot go with this engine"
        )
    # As in Lingvo, a session takes one device unless it is told otherwise.
    replicas = (engine.replicas or int(is_plain)) if replicas is None else replicas
    machine = Machine.here()
    if device_type != "gpu":
        machine = dataclasses.replace(machine, platform=device_type)
    settings = dataclasses.replace(engine, replicas=replicas)
    return choose(settings, SessionSettings(master), machine, exact=True)


def _listed(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
