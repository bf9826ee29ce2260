"""The host of a language model. Each version has a `Generator`; they share compiled programs."""

import contextlib
import logging
import math
from collections.abc import Callable, Mapping
from concurrent import futures
from concurrent.futures import Future

from heartbeat.errors import BadCheckpointError, DeadlineError
from heartbeat.monitor import Monitor
from predictor.checkpoints.layouts import Checkpoint
from predictor.errors import Phase, classified
from predictor.generation.defaults import default_sampling, describe_sampling
from predictor.generation.generator import Generator
from predictor.generation.requests import Request
from predictor.models.base import Capability
from predictor.models.language import LanguageModel, Plan, SteppedModel
from predictor.tensors.signature import Signature
from runner.serve.manager.hosts.search import SearchQueue
from runner.serve.requests.versions import ReferenceCount, Version
from runner.serve.settings import ModelSettings
from runner.supervisor import Connection

log = logging.getLogger(__name__)

_OF_OPENAI = Capability.SAMPLE | Capability.TRANSLATE | Capability.TRANSCRIBE


class GenerationHost:
    """A checkpoint is restored into a spare generator, and never into one that answers."""

    is_stuck = False

    def __init__(
        self,
        model: LanguageModel,
        plan: Plan,
        signatures: Mapping[str, Signature],
        settings: ModelSettings,
        monitor: Monitor,
        connection: Connection,
        on_close: Callable[[], None],
    ) -> None:
        self._model = model
        self._signatures = signatures
        self._settings = settings
        self._monitor = monitor
        self._on_close = on_close
        supervision = connection.supervision(monitor, settings.batching.max_queued_requests)
        self._first = plan.open(connection.device, supervision)
        self._spare: Generator | None = self._first
        self._all = {self._first}
        self._is_closed = False

    def compile(self, timeout: float) -> None:
        self._first.compile(timeout)

    def restore(self, prefix: str | None) -> None:
        if self._spare is None:
            self._spare = self._first.sibling()
            self._all.add(self._spare)
            if self._is_closed:
                self._spare.close()
        self._spare.restore(prefix)

    def promote(
        self, checkpoint: Checkpoint, asset_dir: str, verify: Callable[[], None], awaits_trial: bool
    ) -> Version:
        generator, monitor, startup = self._spare, self._monitor, self._settings.startup
        assert generator
        queue = SearchQueue(generator, self._model, monitor, self._settings.metric_prefix)
        try:
            verify()
            with classified(Phase.WARM_UP, checkpoint.name):
                with monitor.watchdog.guard("compile", startup.compile_limit):
                    generator.compile(startup.compile_timeout)
                if self._settings.warm_up:
                    with monitor.phase("warm_up", checkpoint.name):
                        self._warm(queue, checkpoint.name, asset_dir)
        except Exception:
            generator.unload()
            raise
        self._spare = None
        sampler = generator if self._model.capabilities & _OF_OPENAI else None
        if self._model.can(Capability.SAMPLE):
            defaults = describe_sampling(default_sampling(generator.tokenizer.generation_config))
            log.info(
                "unless a request says otherwise, %s samples with %s", checkpoint.name, defaults
            )
        return Version(
            checkpoint.step, self._signatures, queue, ReferenceCount(), sampler, generator.tokenizer
        )

    def unload(self, version: Version) -> None:
        """Keeps the version's generator, with its compiled programs, if there is no spare yet."""
        assert isinstance(version.queue, SearchQueue)
        if (generator := version.queue.generator) not in self._all:
            return
        generator.unload()
        if self._spare is None:
            self._spare = generator
        else:
            self._all.discard(generator)
            generator.close()

    def close(self) -> None:
        self._is_closed = True
        self._on_close()
        for generator in list(self._all):
            generator.close()

    def _warm(self, queue: SearchQueue, name: str, asset_dir: str) -> None:
        """Runs one prompt ahead of the queue, since even finite weights can overflow to NaN."""
        # A stepped model makes logits only where they are wanted, and a new token would count in
        # the latencies. So it scores a token. The others always search.
        is_stepped = isinstance(self._model, SteppedModel)
        request = Request([0, 0], 0, scored_from=1) if is_stepped else Request([0], 0)
        (trial,) = queue.generator.submit([request], is_urgent=True)
        self._await(trial.ended)
        if math.isnan(trial.beams[0].score):
            raise BadCheckpointError(f"{name} gave NaN in a warm-up")
        if is_stepped:
            from predictor.generation.constraints import index_vocabulary

            # A tokenizer that llguidance cannot take fails only the requests that have a grammar.
            with contextlib.suppress(Exception):
                index_vocabulary(queue.generator.tokenizer)
        # Only TensorFlow reads a file of warm-up requests.
        if self._model.search or self._settings.warmup_file:
            from runner.serve.manager import warmup

            for each in warmup.stored_requests(asset_dir, self._signatures, self._settings, None):
                signature = self._signatures[each.signature]
                self._await(queue.submit(signature, each.feeds, each.fetches, None, is_urgent=True))

    def _await(self, future: Future) -> None:
        timeout = self._settings.startup.stall_timeout
        if not futures.wait([future], timeout).done and future.cancel():
            raise DeadlineError(f"it did not get its turn within {timeout:g} s (--stall_timeout)")
        future.result()
