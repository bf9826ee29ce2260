"""What the scorers of a language model share: one engine for all datasets, and its weights."""

import collections
import collections.abc
import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent import futures
from typing import NamedTuple, TypeVar

from heartbeat.errors import BadInputError, UnscorableError
from heartbeat.monitor import Monitor
from heartbeat.threads import in_daemon_thread
from predictor.checkpoints.follow import has_changed
from predictor.checkpoints.layouts import BASE, Checkpoint
from predictor.generation.completion import Completion
from predictor.generation.generator import Generator
from predictor.generation.requests import Request
from predictor.models import params_text
from predictor.models.language import Plan, SteppedModel
from runner.decode import provenance
from runner.decode.scorers import RANDOM_WEIGHTS, Scorer, ScoringRequest, ScoringTask
from runner.supervisor import Connection, Supervised, Supervisor

log = logging.getLogger(__name__)

T = TypeVar("T")

_UNDER_WAY = 256


class _Upcoming(NamedTuple):
    checkpoint: Checkpoint
    load: Callable[[Generator], str | None]
    """Restores it into a generator. Gives its fingerprint, or None if it changed meanwhile."""


class _LoadedAhead(NamedTuple):
    checkpoint: Checkpoint
    generator: Generator
    fingerprint: futures.Future


class _Weights:
    """An Instance that does not read again a checkpoint which it holds, or has loaded ahead."""

    def __init__(self, generator: Generator, wanted: Callable[[], ScoringRequest | None]) -> None:
        """`wanted` gives the request whose checkpoint is to be restored."""
        self.generator = generator
        self._wanted = wanted
        self._held: str | None = None
        self._ahead: _LoadedAhead | None = None

    def compile(self, timeout: float) -> None:
        self.generator.compile(timeout)

    def restore(self, prefix: str | None) -> None:
        request = self._wanted()
        assert request
        if request.fingerprint != self._held:
            self.unload()
            if not self._take_ahead(request):
                self.generator.restore(prefix)
            self._held = request.fingerprint

    def load_ahead(self, upcoming: _Upcoming) -> None:
        """Starts to load one more checkpoint, unless one is there already or memory is short."""
        if not self._ahead and self.generator.has_memory_to_spare:
            sibling = self.generator.sibling()
            loading = in_daemon_thread("load ahead", lambda: upcoming.load(sibling))
            self._ahead = _LoadedAhead(upcoming.checkpoint, sibling, loading)

    def _take_ahead(self, request: ScoringRequest) -> bool:
        """False unless the request's checkpoint was loaded ahead. Any other is dropped."""
        if not (ahead := self._ahead):
            return False
        # The watchdog of the restore bounds this wait. After an error the checkpoint is read
        # again, and fails in its own turn if it must.
        if error := ahead.fingerprint.exception():
            log.debug("%s was not loaded ahead: %s", ahead.checkpoint.name, error)
        found = None if error else ahead.fingerprint.result()
        is_wanted = (ahead.checkpoint, found) == (request.checkpoint, request.fingerprint)
        spare, self._ahead = ahead.generator, None
        if is_wanted:
            self.generator, spare = spare, self.generator
        spare.close()
        return is_wanted

    def unload(self) -> None:
        self._held = None
        self.generator.unload()

    def close(self) -> None:
        if ahead := self._ahead:
            ahead.generator.close()
        self.generator.close()


class SharedEngine:
    """The ScoringInstance of every dataset. Thread-safe.

    Each dataset has its own pin of a checkpoint, so the weights are known by their fingerprint.
    They are freed once every dataset has been scored with them. Meanwhile the next are loaded.
    """

    def __init__(self, plan: Plan, monitor: Monitor) -> None:
        self.plan = plan
        self.datasets = 0
        self._monitor = monitor
        self._lock = threading.Lock()
        self._supervised: Supervised | None = None
        self._request: ScoringRequest | None = None
        self._uses = 0
        self._looking_ahead = threading.Lock()
        self._upcoming: _Upcoming | None = None
        self._at_work: _Weights | None = None

    def attach(self, supervisor: Supervisor) -> "SharedEngine":
        if not self._supervised:
            supervisor.use(self.plan.engine)
            self._supervised = Supervised(supervisor, self._open)
        return self

    def _open(self, connection: Connection) -> _Weights:
        generator = self.plan.open(connection.device, connection.supervision(self._monitor))
        return _Weights(generator, lambda: self._request)

    @property
    def lost(self) -> bool:
        return bool(self._supervised and self._supervised.lost)

    @property
    def is_compiled(self) -> bool:
        return bool(self._supervised and self._supervised.is_compiled)

    def prepare(self) -> None:
        assert self._supervised
        with self._lock:
            self._supervised.prepare()

    def run(self, request: ScoringRequest, work: Callable[[Generator], T]) -> T:
        """Calls `work` with the weights of the request's checkpoint, as `Supervised.run` does."""

        def work_and_free(weights: _Weights) -> T:
            try:
                with self._working_with(weights):
                    result = work(weights.generator)
            except BaseException:
                # The checkpoint may have changed while it was being read.
                weights.unload()
                raise
            if self._uses >= self.datasets:
                weights.unload()
            return result

        assert self._supervised
        with self._lock:
            is_same = self._request and self._request.fingerprint == request.fingerprint
            self._request, self._uses = request, self._uses + 1 if is_same else 1
            return self._supervised.run(request.copy.path, work_and_free, reload=True)

    def expect(self, upcoming: _Upcoming) -> None:
        with self._looking_ahead:
            self._upcoming = upcoming
            self._load_ahead()

    @contextlib.contextmanager
    def _working_with(self, weights: _Weights) -> Iterator[None]:
        """A load begins only in here, so that it never competes with the one that is waited for."""
        with self._looking_ahead:
            self._at_work = weights
            self._load_ahead()
        try:
            yield
        finally:
            with self._looking_ahead:
                self._at_work = None

    def _load_ahead(self) -> None:
        if self._at_work and self._upcoming and self._request:
            upcoming, self._upcoming = self._upcoming, None
            if upcoming.checkpoint.step != self._request.checkpoint.step:
                self._at_work.load_ahead(upcoming)

    def close(self) -> None:
        if self._supervised:
            self._supervised.close()


class EngineScorer(Scorer):
    """A scorer whose work goes to a `Generator`. It shares the engine of one of the `others`."""

    def __init__(
        self,
        task: ScoringTask,
        model: SteppedModel,
        monitor: Monitor,
        stop: threading.Event,
        others: Sequence[Scorer] = (),
    ) -> None:
        super().__init__(task, monitor, stop)
        assert self._settings.examples
        self._asked = asked = self._settings.examples
        if named := [
            name for name in ("inference_graph", "subgraph", "fetch") if getattr(asked, name)
        ]:
            raise BadInputError(f"--{named[0]} is not for a language model")
        self._stored = {} if task.settings.rescore else provenance.stored_params(task.directory)
        """The params of the scores so far."""
        if not asked.language.dtype:
            # The default depends on the device, and scores of two types cannot be compared.
            model = model.with_dtype((self._stored or {}).get("scorer.dtype"))
        self._model: SteppedModel = model
        engines = (
            each._shared
            for each in others
            if isinstance(each, EngineScorer) and each._model.dtype == model.dtype
        )
        self._shared: SharedEngine = next(engines, None) or SharedEngine(
            model.plan(asked.batch_size), monitor
        )
        self._shared.datasets += 1
        self.engine, self.name = self._shared.plan.engine.label, model.name
        self.base_fingerprint = model.base_fingerprint() if model.base_fingerprint else ""
        if model.adapted_folder:
            self.base_params = params_text.written({"scorer.base_model": self.base_fingerprint})
        elif digest := model.identity.get("base_config"):
            self.base_params = params_text.written({"scorer.base_config": digest})

    def new_instance(self, supervisor: Supervisor) -> SharedEngine:
        return self._shared.attach(supervisor)

    def expect(self, checkpoint: Checkpoint, path: str, wait: Callable[[], None]) -> None:
        def load(generator: Generator) -> str | None:
            wait()
            with self._readable_copy(checkpoint.at(path)) as copy:
                fingerprint = self.task.layout.identify(copy)
                generator.restore(copy.path)
                return None if has_changed(self.task.layout, copy, fingerprint) else fingerprint

        if checkpoint not in (BASE, RANDOM_WEIGHTS):
            self._shared.expect(_Upcoming(checkpoint, load))

    def _timed(
        self, instance: SharedEngine, request: ScoringRequest, work: Callable[[Generator], T]
    ) -> tuple[T, float]:
        """What `work` gives with the checkpoint's weights, and the seconds that it took."""

        def timed(generator: Generator) -> tuple[T, float]:
            began = self._monitor.clock()
            self._require_unchanged(request)
            return work(generator), self._monitor.clock() - began

        return instance.run(request, timed)

    def _completed(
        self, generator: Generator, calls: Iterable[tuple[str, Sequence[Request]]]
    ) -> collections.abc.Generator[list[Completion], None, None]:
        most = max(_UNDER_WAY, self._asked.batch_size)
        return completed(generator, calls, most, caller=self._shared)


def completed(
    generator: Generator,
    calls: Iterable[tuple[str, Sequence[Request]]],
    most: int,
    caller: Hashable,
) -> collections.abc.Generator[list[Completion], None, None]:
    """The ended completions of each example's requests, in order, with `most` examples under way.

    Each example comes with its place, for an error to name. A completion ends with an error if the
    engine closes or stalls, so no wait here is endless.
    """
    under_way: collections.deque[list[Completion]] = collections.deque()
    submit = functools.partial(generator.submit, caller=caller)

    def oldest() -> list[Completion]:
        for completion in under_way[0]:
            completion.ended.result()
        return under_way.popleft()

    try:
        for place, requests in calls:
            try:
                under_way.append(submit(requests))
            except BadInputError as error:
                raise UnscorableError(f"{place}: {error}") from error
            if len(under_way) >= most:
                yield oldest()
        while under_way:
            yield oldest()
    finally:
        for completions in under_way:
            for completion in completions:
                completion.ended.cancel()
