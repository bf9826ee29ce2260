"""Decodes in a TensorFlow session, here or on a worker, with the graph that Lingvo would run."""

import contextlib
import itertools
import logging
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from lingvo.core import py_utils

from heartbeat.monitor import Monitor
from predictor import sessions
from predictor.checkpoints.restore import EMA_SUFFIX, OpenCheckpoint, opened
from predictor.engines.calls import Call, make_callable
from predictor.models import ModelSpec
from predictor.models.graphs import decode_graph as graphs
from predictor.models.user_code import model_code
from runner.decode.lingvo.fetch import Fetch
from runner.decode.lingvo.program import Batch, DecodeProgram, Examples
from runner.decode.settings import DecodeSettings

log = logging.getLogger(__name__)


def session_program(
    spec: ModelSpec, params: Any, settings: DecodeSettings, monitor: Monitor
) -> DecodeProgram:
    built = graphs.DecodeGraph(spec, params)
    types = graphs.op_types(built.graph, [built.outputs, built.summaries])
    on_this_cpu = not settings.session.master and not params.cluster.decoder.gpus_per_replica
    shuffles = graphs.shuffles(types)
    is_fed = settings.same_examples and bool(built.samples or shuffles)
    if is_fed:
        types = graphs.op_types_when_fed(built)
    return DecodeProgram(
        built.task,
        built.graph,
        built.cluster,
        open=lambda device: SessionDecode(built, settings, monitor, is_fed),
        shuffles=shuffles,
        samples=built.samples,
        side_by_side=on_this_cpu and not graphs.keeps_state_between_runs(types),
        inputs=built.inputs,
    )


def _config(settings: DecodeSettings) -> Any:
    """Lingvo's session config, with thread settings that change no result."""
    config = py_utils.SessionConfig(inline=False)
    if not settings.session.master:
        # A beam search hands over thousands of tiny ops, and idle threads that spin between them
        # take the cores from those with work.
        config.experimental.disable_thread_spinning = True
        config.use_per_session_threads = True
    return config


class _WithOptions:
    """A session whose runs get `options`, for Lingvo code that passes none."""

    def __init__(self, session: tf.compat.v1.Session, options: Any) -> None:
        self._session = session
        self._options = options

    def run(self, fetches: Any, feed_dict: Any = None, options: Any = None, **rest: Any) -> Any:
        return self._session.run(fetches, feed_dict, options or self._options, **rest)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)


class SessionDecode:
    """A DecodeInstance. `is_fed` says whether `decode` will be given examples, if that is known."""

    def __init__(
        self,
        built: graphs.DecodeGraph,
        settings: DecodeSettings,
        monitor: Monitor,
        is_fed: bool | None = None,
    ) -> None:
        self._built = built
        self._startup = settings.startup
        self._report_oom = settings.session.report_oom
        self._monitor = monitor
        self._has_run = False
        self._has_restored = False
        # Over gRPC only `Session.run` keeps its timeout, so there the first batch compiles.
        can_compile_ahead = not settings.session.master and Fetch.can_take(built.outputs)
        self._is_fed = is_fed if can_compile_ahead else None
        self._fetches: dict[tuple[bool, bool], Fetch] = {}
        self._session = sessions.open_session(built.graph, settings.session, _config(settings))
        self._restore_ahead = None
        if self._is_fed is not None:
            # A session builds one call at a time: built later, this would wait for the compile.
            options = self._options(self._startup.stall_timeout).SerializeToString()
            call = Call((built.restorer.prefix.name,), (), (built.restorer.op.name,), (), options)
            self._restore_ahead = make_callable(self._session, call)

    def restore(self, prefix: str | None) -> None:
        session, restorer = self._timed(self._startup.stall_timeout), self._built.restorer
        if prefix is None:
            session.run(self._built.randomize)
            return
        with opened(prefix, restorer.wanted, casts=True) as checkpoint:
            if self._restore_ahead and not restorer.needs_casts(checkpoint):
                self._restore_ahead(np.array(checkpoint.prefix.encode(), object))
            else:
                restorer.run(session, checkpoint)
        if not self._has_restored:
            self._has_restored = True
            self._warn_of_unused_weights(checkpoint)

    def compile(self, timeout: float) -> None:
        session = self._timed(timeout)
        with self._built.graph.as_default(), self._built.cluster:
            for initializer in self._built.initializers:
                session.run(initializer)
            self._built.task.input.Initialize(session)
        if self._is_fed is not None:
            built = self._built
            fed = list(built.inputs.values()) if self._is_fed else []
            # The first run may compile more, so only the watchdog holds a batch to less than this.
            options = self._options(max(timeout, self._startup.stall_timeout))
            for summaries in {bool(built.summaries), False}:
                self._fetches[self._is_fed, summaries] = Fetch(
                    self._session, self._wanted(summaries), fed, options
                )

    def close(self) -> None:
        sessions.close_session(self._session)

    def global_step(self) -> int:
        return int(self._timed(self._startup.stall_timeout).run(self._built.global_step))

    def reset_input(self) -> None:
        with (
            self._monitor.phase("reset_input", limit=self._startup.stall_limit),
            model_code("resetting the input"),
        ):
            self._built.task.input.Reset(self._timed(self._startup.stall_timeout))

    def read_input(self) -> Iterator[Examples]:
        session = self._timed(self._startup.stall_timeout)
        with contextlib.suppress(tf.errors.OutOfRangeError):
            while True:
                with self._monitor.phase("read_input", limit=self._startup.stall_limit):
                    values = session.run(self._built.inputs)
                yield {
                    key: np.asarray(value, self._built.inputs[key].dtype.as_numpy_dtype)
                    for key, value in values.items()
                }

    def decode(self, examples: Iterator[Examples] | None) -> Generator[Batch, None, None]:
        summaries = bool(self._built.summaries)
        for values in itertools.repeat({}) if examples is None else examples:
            feeds = {self._built.inputs[key]: value for key, value in values.items()}
            try:
                outputs, written = self._fetch(feeds, summaries)
            except tf.errors.OutOfRangeError:
                if examples is not None:
                    raise
                return
            summaries = False
            yield Batch(outputs, written)

    def _fetch(self, feeds: dict[tf.Tensor, Any], summaries: bool) -> Any:
        startup = self._startup
        timeout, limit = (
            (startup.stall_timeout, startup.stall_limit)
            if self._has_run
            else (startup.compile_timeout, startup.compile_limit)
        )
        with self._monitor.phase("fetch", limit=limit):
            if fetch := self._fetches.get((bool(feeds), summaries)):
                fetched = fetch(feeds)
            else:
                fetched = self._timed(timeout).run(self._wanted(summaries), feeds)
        self._has_run = True
        return fetched

    def _wanted(self, summaries: bool) -> list[Any]:
        return [self._built.outputs, self._built.summaries if summaries else []]

    def _options(self, timeout: float) -> Any:
        return sessions.run_options(timeout, self._report_oom)

    def _timed(self, timeout: float) -> _WithOptions:
        return _WithOptions(self._session, self._options(timeout))

    def _warn_of_unused_weights(self, checkpoint: OpenCheckpoint) -> None:
        wanted = self._built.restorer.wanted
        unused = sorted(name for name in checkpoint.stored if name not in wanted)
        if any(name.endswith(EMA_SUFFIX) for name in unused):
            log.warning("the checkpoint has averaged (EMA) weights that this model does not use")
        # Lingvo ends the name of every layer's weight so, and that of no optimizer's slot.
        if layers := [name for name in unused if name.endswith("/var")]:
            log.warning(
                "the model lacks %d of the checkpoint's weights: %s", len(layers), layers[0]
            )
