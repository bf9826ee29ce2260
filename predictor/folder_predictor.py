"""What `Predictor` gives for a Hugging Face folder, or for a run of them."""

import collections
import contextlib
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from prometheus_client import REGISTRY, CollectorRegistry

from heartbeat.errors import BadCheckpointError, BadInputError, StoppedError
from heartbeat.monitor import Monitor
from predictor import files
from predictor.checkpoints.choose import Policy
from predictor.checkpoints.follow import has_changed, layout_for, pick
from predictor.checkpoints.layouts import Checkpoint, Layout
from predictor.checkpoints.pin import at_hand
from predictor.engines.connect import connect
from predictor.engines.settings import EngineSettings
from predictor.generation.generator import Supervision
from predictor.generation.settings import LanguageSettings
from predictor.models.base import Capability, ModelOptions
from predictor.models.open import open_model
from predictor.models.signatures import TextInstance, with_signatures
from predictor.subgraphs import Subgraphs, hashable, lookup
from predictor.tensors import Tensors
from predictor.tensors.signature import Signature
from predictor.tensors.specs import BadFeedError
from predictor.text.tokenizer import PromptSettings

# A library has no watchdog, so nothing enforces this.
_LIMIT_SECONDS = 3600.0


class FolderPredictor(Subgraphs):
    """Thread-safe. A call runs on one checkpoint from start to end."""

    def __init__(
        self,
        inference_graph: str | os.PathLike[str],
        subgraph_name: str | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        device_type: str = "gpu",
        *,
        engine: str | EngineSettings = "pjrt",
        follow: str | int = "latest",
        registry: CollectorRegistry | None = None,
        batch_size: int | None = None,
        language: LanguageSettings = LanguageSettings(),  # noqa: B008
        prompts: PromptSettings = PromptSettings(),  # noqa: B008
        **others: Any,
    ) -> None:
        if given := [name for name, value in others.items() if value]:
            raise BadInputError(f"{given[0]} is not for a Hugging Face model")
        if device_type not in ("cpu", "gpu", "tpu"):
            raise BadInputError(f"device_type is cpu, gpu or tpu, not {device_type!r}")
        if isinstance(engine, str):
            # As for a graph, "gpu" stands for the best device that there is.
            engine = EngineSettings(engine, device="auto" if device_type == "gpu" else device_type)
        self._policy = Policy.parse(str(follow))
        self._monitor = Monitor(REGISTRY if registry is None else registry)
        self._lock, self._loading = threading.Lock(), threading.Lock()
        self._calls = collections.Counter[TextInstance]()
        self._live: TextInstance | None = None
        self.checkpoint: str | None = None
        """The folder of the checkpoint that answers calls."""

        path = files.absolute(checkpoint or inference_graph)
        layout, found = checkpoint_in(path, self._policy)
        options = ModelOptions(prompts=prompts, language=language, engine=engine)
        model = open_model(layout.locate(path), Capability.PREDICT, options, layout, found.path)
        self._model = with_signatures(model, batch_size)
        self._default = self._model.signature(subgraph_name)
        limits = (_LIMIT_SECONDS,) * 3
        supervision = Supervision(self._monitor, *limits, lambda error: None, math.inf)
        first = self._model.open(connect(self._model.engine()), supervision)
        self._live, self.checkpoint = _restored(first, layout, found), found.path

    def Load(self, checkpoint: str | os.PathLike[str]) -> None:
        """Moves to a checkpoint, or to the one that `follow` takes from a run.

        Calls go on meanwhile. If it raises, the earlier checkpoint still answers them.
        """
        with self._loading, self._held() as old:
            layout, found = checkpoint_in(files.absolute(checkpoint), self._policy)
            new = _restored(old.sibling(), layout, found)
            with self._lock:
                is_open = self._live is not None
                if is_open:
                    self._live, self.checkpoint = new, found.path
            if not is_open:
                new.close()
                raise StoppedError("this Predictor is closed")

    def Run(
        self,
        /,
        fetch_keys: Any,
        validate_fetches: bool = True,
        session_run_options: None = None,
        run_metadata: None = None,
        time_session_run: bool = False,
        subgraph_name: str | None = None,
        **kwargs: Any,
    ) -> Any:
        """As `Predictor.Run`. An optional feed may be one value, which then holds for every row."""
        if session_run_options is not None or run_metadata is not None:
            raise BadInputError("a Hugging Face model runs without a TensorFlow session")
        start = time.perf_counter()
        results = self._run(fetch_keys, kwargs, subgraph_name, validate_fetches)
        return (results, time.perf_counter() - start) if time_session_run else results

    def run_feeds(
        self, fetch_keys: Any, feeds: Mapping[str, Any], *, subgraph_name: str | None = None
    ) -> Any:
        return self._run(fetch_keys, feeds, subgraph_name, True)

    def prepare(
        self, fetch_keys: Any, feed_keys: Sequence[str] = (), *, subgraph_name: str | None = None
    ) -> Callable[..., Any]:
        """A function of one value for each of `feed_keys`."""
        keys = [feed_keys] if isinstance(feed_keys, str) else list(feed_keys)
        run = functools.partial(self.run_feeds, fetch_keys, subgraph_name=subgraph_name)
        return lambda *values: run(dict(zip(keys, values, strict=True)))

    def close(self) -> None:
        """Cancels running calls and frees the weights. Later calls raise StoppedError."""
        with self._lock:
            instances, self._live = {self._live, *self._calls}, None
        for each in filter(None, instances):
            each.close()

    def __enter__(self) -> "FolderPredictor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def subgraphs(self) -> list[str]:
        return sorted(self._model.signatures)

    def has_effects(self, subgraph_name: str | None = None) -> bool:
        return False

    def _subgraph(self, name: str | None) -> Signature:
        return self._model.signature(name) if name else self._default

    def _run(self, asked: Any, feeds: Mapping[str, Any], name: str | None, validate: bool) -> Any:
        start, label, metrics = time.perf_counter(), "unknown", self._monitor.metrics
        keys = asked if isinstance(asked := hashable(asked), tuple) else (asked,)
        try:
            signature = self._subgraph(name)
            label = signature.name
            for key in keys if validate else ():
                lookup(key, signature.fetches, "fetches")
            known = [key for key in keys if key in signature.fetches]
            with self._held() as instance:
                outputs = instance.run(label, _converted(signature, feeds), known)
        except Exception as error:
            metrics.predict_errors.labels(label, type(error).__name__).inc()
            raise
        metrics.predict_latency.labels(label).observe(time.perf_counter() - start)
        return list(map(outputs.get, keys)) if isinstance(asked, tuple) else outputs.get(asked)

    @contextlib.contextmanager
    def _held(self) -> Iterator[TextInstance]:
        """The live instance. One that has been replaced is closed by the last of its users."""
        with self._lock:
            if (instance := self._live) is None:
                raise StoppedError("this Predictor is closed")
            self._calls[instance] += 1
        try:
            yield instance
        finally:
            with self._lock:
                self._calls -= collections.Counter([instance])
                is_done_with = self._live not in (instance, None) and instance not in self._calls
            if is_done_with:
                instance.close()


def checkpoint_in(path: str, policy: Policy) -> tuple[Layout, Checkpoint]:
    """The one that `path` names, or that `policy` takes from a run."""
    with files.reading(path):
        layout = layout_for(path, policy)
    if not layout or layout.holds_graphs:
        raise BadCheckpointError(f"{path} holds no weights of a Hugging Face model")
    return layout, pick(path, Policy() if layout.locate(path).only else policy, layout)


def _restored(instance: TextInstance, layout: Layout, checkpoint: Checkpoint) -> TextInstance:
    try:
        with at_hand(checkpoint, layout) as local:
            fingerprint = layout.identify(local)
            instance.restore(local.path)
            if has_changed(layout, local, fingerprint):
                raise BadCheckpointError(f"{checkpoint.name} changed while it was being read")
        instance.compile(_LIMIT_SECONDS)
    except BaseException:
        instance.close()
        raise
    return instance


def _converted(signature: Signature, given: Mapping[str, Any]) -> Tensors:
    specs = {key: lookup(key, signature.feeds, "feeds") for key in given}
    if missing := signature.required - given.keys():
        raise BadFeedError(f"subgraph {signature.name} needs a value for feed '{min(missing)}'")
    feeds = {key: spec.convert(given[key]) for key, spec in specs.items() if not spec.optional}
    rows = len(next(iter(feeds.values())))
    for key in specs.keys() - feeds.keys():
        value = given[key]
        feeds[key] = specs[key].convert([value] * rows if np.isscalar(value) else value)
    return feeds
