"""The host of a TensorFlow graph: an instance and a batching queue for each version.

To the supervisor a host is a single instance, so a lost device takes every version. A checkpoint is
restored into a spare instance, never one that answers. Where all checkpoints share a model, the
instance of an unloaded version becomes the next spare, with its programs still compiled.
"""

import contextlib
import dataclasses
import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from heartbeat.errors import (
    BadCheckpointError,
    BadInputError,
    CompileError,
    DeadlineError,
    DeviceLostError,
    StoppedError,
    WrongCheckpointError,
)
from heartbeat.monitor import Monitor
from heartbeat.resources import reserving
from heartbeat.threads import cores
from predictor import files
from predictor.batching import BatchSettings
from predictor.batching.check import Evidence, why_never_batched
from predictor.batching.function import BatchedFunction
from predictor.batching.pending_result import PendingResult
from predictor.batching.scheduler import Scheduler
from predictor.checkpoints.finite import FiniteCheck
from predictor.checkpoints.layouts import Checkpoint
from predictor.engines.instance import SignatureInstance
from predictor.errors import Phase, classified, device_errors, log_allocations, memory_errors
from predictor.generation.generator import UNLOADED
from predictor.tensors import Tensors
from predictor.tensors.signature import Signature
from predictor.tensors.specs import BadFeedError
from runner.serve.config import text_protos
from runner.serve.manager import warmup
from runner.serve.manager.hosts.served_graph import GraphSource, ServedGraph
from runner.serve.manager.hosts.turns import TurnScheduler, takes_turns
from runner.serve.manager.warmup import RecentRequests, WarmupRequest
from runner.serve.requests.signatures import pad_values
from runner.serve.requests.versions import ReferenceCount, Version
from runner.serve.settings import ModelSettings
from runner.startup import BUILDING
from runner.supervisor import Connection

log = logging.getLogger(__name__)

# TensorFlow builds a call anew for each timeout, so deadlines are rounded up to one of these.
_TIMEOUTS = (2.0, 10.0, 30.0)
_OVERDUE_SECONDS = 2.0
# Each set of outputs needs its own batched function. Callers choose the sets, so they are bounded.
_MOST_FUNCTIONS = 64


def run_timeout(seconds: float) -> float | None:
    return next((timeout for timeout in _TIMEOUTS if seconds <= timeout), None)


@dataclasses.dataclass(frozen=True)
class GraphContext:
    """The state of a graph model that outlives a lost device."""

    source: GraphSource
    settings: ModelSettings
    monitor: Monitor
    recent: RecentRequests = dataclasses.field(default_factory=RecentRequests)
    evidence: "weakref.WeakKeyDictionary[Signature, dict[tuple[str, ...], Evidence]]" = (
        dataclasses.field(default_factory=weakref.WeakKeyDictionary)
    )


@dataclasses.dataclass(eq=False)
class _Loaded:
    model: ServedGraph
    instance: SignatureInstance
    is_compiled: bool = False
    has_weights: bool = False


class GraphHost:
    def __init__(
        self, context: GraphContext, connection: Connection, on_close: Callable[[], None]
    ) -> None:
        self.context = context
        self.connection = connection
        self.closed = False
        self.due: dict[int, float] = {}
        """When each thread's present run should have ended."""
        self._on_close = on_close
        self._all: set[_Loaded] = set()
        self._spare = self._open(context.source.model) if context.source.model else None
        self._check_weights = FiniteCheck(context.settings.session.timeout)
        self._schedulers: set[Scheduler] = set()

    def restore(self, prefix: str | None) -> None:
        assert prefix is not None
        with self._freeing_the_spare_on_error():
            with BUILDING:
                model, weights = self.context.source.at(prefix)
            with self._room_for(model):
                if weights:
                    self._check_weights(weights, model.weights)
                self._spare = spare = self._spare or self._open(model)
                spare.instance.restore(weights)
                spare.has_weights = True

    def compile(self, timeout: float) -> None:
        if self.context.source.model and (spare := self._spare):
            spare.instance.compile(timeout)
            spare.is_compiled = True

    def promote(
        self, checkpoint: Checkpoint, asset_dir: str, verify: Callable[[], None], awaits_trial: bool
    ) -> Version:
        step, name = checkpoint.step, checkpoint.name
        spare, monitor, settings = self._spare, self.context.monitor, self.context.settings
        assert spare
        startup, what = settings.startup, f"a warm-up of {name}"
        with self._freeing_the_spare_on_error(), classified(Phase.WARM_UP, name):
            if not spare.is_compiled:
                with monitor.phase("compile", limit=startup.compile_limit):
                    spare.instance.compile(startup.compile_timeout)
                spare.is_compiled = True
            with monitor.phase("warm_up", name):
                if settings.warm_up:
                    with monitor.watchdog.guard(what, startup.compile_limit):
                        self._build_calls(spare)
                verify()
                batching = self._batching_of(asset_dir)
                signatures = spare.model.signatures
                recent = [each for each in self.context.recent.all() if each.fits(signatures)]
                timeout = run_timeout(settings.wire.limits.rest_timeout)
                stored = warmup.stored_requests(asset_dir, signatures, settings, timeout)
                for request in (*stored, *recent) if settings.warm_up else ():
                    with monitor.watchdog.guard(what, startup.stall_limit):
                        self._warm(spare, name, request, awaits_trial)
        self._spare = None
        queue = _BatchingQueue(self, spare, *batching, self._new_scheduler(batching[0]))
        return Version(step, spare.model.signatures, queue, queue.references)

    def unload(self, version: Version) -> None:
        """Keeps a closed version's instance as the spare, if one is wanted, or else frees it."""
        queue = version.queue
        assert isinstance(queue, _BatchingQueue)
        queue.functions.clear()
        self._schedulers.discard(queue.scheduler)
        queue.scheduler.close()
        if queue.host is not self or self.closed:
            return
        if self._spare is None and queue.loaded.model is self.context.source.model:
            self._spare = queue.loaded
        else:
            self._free(queue.loaded)

    @property
    def is_stuck(self) -> bool:
        return min(list(self.due.values()), default=math.inf) + _OVERDUE_SECONDS < time.monotonic()

    def close(self) -> None:
        self.closed = True
        self._on_close()
        for scheduler in list(self._schedulers):
            scheduler.close(DeviceLostError(UNLOADED))
            for thread in scheduler.threads:
                self.context.monitor.watchdog.forget(thread)
        for loaded in list(self._all):
            self._free(loaded)
        self._check_weights.close()

    def _room_for(self, model: ServedGraph) -> contextlib.AbstractContextManager[None]:
        """Reserves memory for new weights, unless they replace a spare's or are held elsewhere."""
        engine = self.context.source.engine
        if not engine.uses_this_hosts_memory or (self._spare and self._spare.has_weights):
            return contextlib.nullcontext()
        size = sum(weight.least_bytes for weight in model.weights.values())
        return reserving(size * self.connection.device.replicas, "the model's weights")

    def _batching_of(self, asset_dir: str) -> tuple[BatchSettings, bool]:
        """A version's batch settings, and whether all its feeds may be padded."""
        settings, source = self.context.settings, self.context.source
        given, pads_all = settings.batching, settings.pads_all
        path = os.path.join(asset_dir, "batching_params.pbtxt")
        if settings.has_per_model_batching and files.exists(path):
            try:
                given, pads_all = text_protos.batching(path, BatchSettings(threads=given.threads))
            except BadInputError as error:
                raise WrongCheckpointError(str(error)) from error
        return batching_on(given, self.connection.device.replicas, source.engine.compiles), pads_all

    def _new_scheduler(self, batching: BatchSettings) -> Scheduler:
        """Each version gets a scheduler, so that a slow version cannot starve the others."""
        engine, replicas = self.context.source.engine, self.connection.device.replicas
        on_this_cpu = engine.platform == "cpu" and not engine.compiles and replicas == 1
        in_turns = takes_turns(self.context.settings.take_turns, cores(), on_this_cpu)
        self._schedulers.add(scheduler := (TurnScheduler if in_turns else Scheduler)(batching))
        if self.closed:
            scheduler.close()
        return scheduler

    def _open(self, model: ServedGraph) -> _Loaded:
        loaded = _Loaded(model, model.open(self.connection.device))
        self._all.add(loaded)
        if self.closed:
            self._free(loaded)
        return loaded

    def _free(self, loaded: _Loaded) -> None:
        self._all.discard(loaded)
        loaded.instance.close()

    @contextlib.contextmanager
    def _freeing_the_spare_on_error(self) -> Iterator[None]:
        """Frees the spare after a failure, unless a later checkpoint can reuse it."""
        try:
            yield
        except Exception as error:
            is_wanted = self.context.source.model and not isinstance(error, memory_errors())
            if not is_wanted and (spare := self._spare):
                self._spare = None
                self._free(spare)
            raise

    def _warm(self, spare: _Loaded, name: str, request: WarmupRequest, awaits_trial: bool) -> None:
        try:
            warmup.warm(spare.instance, name, request)
        except BadCheckpointError as error:
            if awaits_trial and request.is_replay:
                return
            is_a_new_graph = spare.model is not self.context.source.model
            if not (
                request.is_replay
                and is_a_new_graph
                and spare.model.refuses(request.signature, request.feeds)
            ):
                raise
            log.warning("version %s takes other requests than its predecessor did: %s", name, error)

    def _build_calls(self, spare: _Loaded) -> None:
        timeout = run_timeout(self.context.settings.wire.limits.rest_timeout)
        for signature in set(spare.model.signatures.values()):
            # One signature that cannot run must not hold up the rest. Its callers get the error.
            with contextlib.suppress(tf.errors.OpError, CompileError):
                spare.instance.build_call(signature.name, signature.all_fetches, timeout)


def batching_on(given: BatchSettings, replicas: int, compiles_each_size: bool) -> BatchSettings:
    """Adapts batch settings to a device: a thread for each replica, and few sizes to compile."""
    sizes, most = given.allowed_batch_sizes, given.max_batch_size
    if compiles_each_size and not sizes:
        sizes = [*(1 << power for power in range((most - 1).bit_length())), most]
    return dataclasses.replace(
        given, allowed_batch_sizes=sizes, threads=max(given.threads, replicas)
    )


class _BatchingQueue:
    """The PredictQueue of one graph version. Only the event loop may call `submit`."""

    def __init__(
        self,
        host: GraphHost,
        loaded: _Loaded,
        batching: BatchSettings,
        pads_all: bool,
        scheduler: Scheduler,
    ) -> None:
        self.scheduler = scheduler
        self._batching = batching
        self._pads_all = pads_all
        self.host = host
        self.loaded = loaded
        self.references = ReferenceCount()
        self.functions: dict[tuple[Signature, Sequence[str], bool], BatchedFunction] = {}

    def submit(
        self,
        signature: Signature,
        feeds: Tensors,
        fetches: tuple[str, ...],
        timeout: float | None,
        on_done: Callable[[PendingResult], object],
    ) -> PendingResult:
        # Batching was checked on feeds of the declared shapes, so other feeds run alone.
        key = signature, fetches, signature.misfit(feeds) is None
        function = self.functions.get(key)
        if function is None:
            function = self._function(*key)
            if len(self.functions) < _MOST_FUNCTIONS:
                self.functions[key] = function
        self.scheduler.enqueue(function, feeds, timeout, result := PendingResult(on_done))
        return result

    @property
    def is_full(self) -> bool:
        return self.scheduler.is_full()

    def _function(
        self, signature: Signature, fetches: tuple[str, ...], fits: bool
    ) -> BatchedFunction:
        context = self.host.context
        settings, metrics = context.settings, context.monitor.metrics
        label = settings.metric_prefix + signature.name
        declared = [self.loaded.model.signatures.get(name) for name in settings.batch_safe]
        batching = dataclasses.replace(
            self._batching,
            slices_large_requests=True,
            pad_values=pad_values(signature, settings.pad_values, self._pads_all),
            declared_safe=signature.rows_are_independent or signature in declared,
        )
        has_effects = signature.has_effects and not batching.declared_safe
        reason = why_never_batched(signature.feeds.values(), has_effects)
        if batching.max_batch_size == 1:
            reason = "batching is turned off"
        if reason:
            metrics.show_batching(label, "off", reason)
        if reason or not fits:
            batching = dataclasses.replace(batching, max_batch_size=1, allowed_batch_sizes=())
        known = context.evidence.setdefault(signature, {})
        evidence = known.get(fetches) or Evidence()
        if len(known) < _MOST_FUNCTIONS:
            known[fetches] = evidence
        latency = metrics.predict_latency.labels(label)

        def run(feeds: Tensors, seconds: float) -> Tensors:
            request = WarmupRequest(signature.name, feeds, fetches, run_timeout(seconds))
            began = time.monotonic()
            try:
                outputs = self._run(request, began)
            except Exception as error:
                metrics.predict_errors.labels(label, type(error).__name__).inc()
                if not fits and isinstance(error, tf.errors.InvalidArgumentError | ValueError):
                    raise BadFeedError(
                        f"{signature.misfit(feeds)}: {files.reason(error)}"
                    ) from error
                # The batcher must not mistake a timeout for a sign that batching is unsafe.
                if isinstance(error, tf.errors.DeadlineExceededError):
                    raise DeadlineError(files.reason(error)) from error
                raise
            latency.observe(time.monotonic() - began)
            if fits:
                context.recent.note(request, outputs)
            return outputs

        replicas = self.host.connection.device.replicas
        return BatchedFunction(run, label, batching, metrics, evidence, replicas=replicas)

    def _run(self, request: WarmupRequest, began: float) -> Tensors:
        host, context, thread = self.host, self.host.context, threading.get_ident()
        # A run can outlast its callers, and the instance must not get new weights under it.
        if host.closed or not self.references.acquire():
            raise StoppedError("this version of the model is unloaded")
        # One caller's short deadline must not make a slow kernel look stuck.
        allowed = request.timeout or context.settings.startup.stall_timeout
        host.due[thread] = began + max(allowed, context.settings.startup.heartbeat.timeout)
        limit = context.settings.startup.stall_limit
        try:
            with context.monitor.watchdog.guard(f"a run of '{request.signature}'", limit):
                return self.loaded.instance.run(
                    request.signature, request.feeds, request.fetches, request.timeout
                )
        except Exception as error:
            # Closing fails a run in many ways, none of which shows that batching is unsafe.
            if host.closed:
                raise DeviceLostError(UNLOADED) from error
            if isinstance(error, device_errors()):
                host.connection.confirm(error)
            elif isinstance(error, memory_errors()):
                log_allocations(error)
            raise
        finally:
            del host.due[thread]
            self.references.release()
