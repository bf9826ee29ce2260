"""The host of a model of our layers that answers by signature, such as a text encoder."""

import dataclasses
import time
from collections.abc import Callable

import numpy as np

from heartbeat.errors import BadCheckpointError, DeviceLostError
from heartbeat.monitor import Monitor
from predictor.batching.function import BatchedFunction
from predictor.batching.pending_result import PendingResult
from predictor.batching.scheduler import Scheduler
from predictor.checkpoints.layouts import Checkpoint
from predictor.errors import Phase, classified
from predictor.generation.generator import UNLOADED, Supervision
from predictor.models.signatures import SignatureModel, TextInstance
from predictor.tensors import Tensors
from predictor.tensors.signature import Signature
from runner.serve.requests.signatures import nan_output
from runner.serve.requests.versions import ReferenceCount, Version
from runner.serve.settings import ModelSettings
from runner.supervisor import Connection


class SignatureHost:
    """Each version has an instance and a queue of its own. All share the compiled programs."""

    is_stuck = False

    def __init__(
        self,
        model: SignatureModel,
        settings: ModelSettings,
        monitor: Monitor,
        connection: Connection,
        on_close: Callable[[], None],
    ) -> None:
        self._model = model
        self._settings = settings
        self._supervision = connection.supervision(monitor)
        self._on_close = on_close
        self._spare = model.open(connection.device, self._supervision)
        self._queues: set[_Queue] = set()
        self._is_closed = False

    def compile(self, timeout: float) -> None:
        self._spare.compile(timeout)

    def restore(self, prefix: str | None) -> None:
        self._spare.restore(prefix)

    def promote(
        self, checkpoint: Checkpoint, asset_dir: str, verify: Callable[[], None], awaits_trial: bool
    ) -> Version:
        instance, self._spare = self._spare, self._spare.sibling()
        supervision = self._supervision
        verify()
        with classified(Phase.WARM_UP, checkpoint.name):
            with supervision.guard("compile", supervision.compile_limit):
                instance.compile(supervision.compile_timeout)
            if self._settings.warm_up:
                with supervision.monitor.phase("warm_up", checkpoint.name):
                    self._warm(instance, checkpoint.name, asset_dir)
        self._queues.add(queue := _Queue(instance, self._settings, supervision))
        if self._is_closed:
            queue.close()
        signatures = self._model.signatures
        return Version(
            checkpoint.step, signatures, queue, ReferenceCount(), None, instance.tokenizer
        )

    def unload(self, version: Version) -> None:
        assert isinstance(version.queue, _Queue)
        self._queues.discard(version.queue)
        version.queue.close()

    def close(self) -> None:
        self._is_closed = True
        self._on_close()
        self._spare.close()
        for queue in list(self._queues):
            queue.close()
            for thread in queue.scheduler.threads:
                self._supervision.monitor.watchdog.forget(thread)

    def _warm(self, instance: TextInstance, name: str, asset_dir: str) -> None:
        """Runs a text, since even finite weights can overflow to NaN."""
        usual, settings = self._model.signature(), self._settings
        feeds: Tensors = dict.fromkeys(usual.required, np.array([b"a"], object))
        calls = [(usual.name, feeds, usual.all_fetches)]
        if settings.warmup_file:
            # Only TensorFlow reads that file.
            from runner.serve.manager import warmup

            stored = warmup.stored_requests(asset_dir, self._model.signatures, settings, None)
            calls += [(each.signature, each.feeds, each.fetches) for each in stored]
        for call in calls:
            if output := nan_output(instance.run(*call)):
                raise BadCheckpointError(f"{name} gave NaN in output '{output}' of a warm-up")


class _Queue:
    """The PredictQueue of one version. Only the event loop may call `submit`."""

    def __init__(
        self, instance: TextInstance, settings: ModelSettings, supervision: Supervision
    ) -> None:
        self.scheduler = Scheduler(settings.batching)
        self._instance = instance
        self._settings = settings
        self._supervision = supervision
        self._functions: dict[tuple[Signature, tuple[str, ...]], BatchedFunction] = {}
        """A model has few outputs, and so few sets of them."""

    @property
    def is_full(self) -> bool:
        return self.scheduler.is_full()

    def submit(
        self,
        signature: Signature,
        feeds: Tensors,
        fetches: tuple[str, ...],
        timeout: float | None,
        on_done: Callable[[PendingResult], object],
    ) -> PendingResult:
        if (key := (signature, fetches)) not in self._functions:
            self._functions[key] = self._function(*key)
        self.scheduler.enqueue(
            self._functions[key], feeds, timeout, result := PendingResult(on_done)
        )
        return result

    def close(self) -> None:
        self.scheduler.close(DeviceLostError(UNLOADED))
        self._instance.close()

    def _function(self, signature: Signature, fetches: tuple[str, ...]) -> BatchedFunction:
        metrics = self._supervision.monitor.metrics
        label = self._settings.metric_prefix + signature.name

        def run(feeds: Tensors, timeout: float) -> Tensors:
            began = time.monotonic()
            try:
                outputs = self._instance.run(signature.name, feeds, fetches)
            except Exception as error:
                metrics.predict_errors.labels(label, type(error).__name__).inc()
                raise
            metrics.predict_latency.labels(label).observe(time.monotonic() - began)
            return outputs

        batching = dataclasses.replace(
            self._settings.batching,
            allowed_batch_sizes=(),
            pad_values=signature.pad_values,
            declared_safe=True,
            slices_large_requests=True,
        )
        return BatchedFunction(run, label, batching, metrics)
