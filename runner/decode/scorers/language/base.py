"""What the scorers of a language model share: one engine for all datasets, and its weights."""

import collections
import collections.abc
import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from heartbeat.errors import BadInputError, UnscorableError
from heartbeat.monitor import Monitor
from predictor.generation.completion import Completion
from predictor.generation.generator import Generator
from predictor.generation.requests import Request
from predictor.models import params_text
from predictor.models.language import Plan, SteppedModel
from runner.decode import provenance
from runner.decode.scorers import Scorer, ScoringRequest, ScoringTask
from runner.supervisor import Connection, Supervised, Supervisor

T = TypeVar("T")

_UNDER_WAY = 256


class _Weights:
    """An Instance that does not read again the checkpoint which its generator holds."""

    def __init__(self, generator: Generator, wanted: Callable[[], str]) -> None:
        """`wanted` gives the fingerprint of the checkpoint that is to be restored."""
        self.generator = generator
        self.compile, self.close = generator.compile, generator.close
        self._wanted = wanted
        self._held: str | None = None

    def restore(self, prefix: str | None) -> None:
        if (wanted := self._wanted()) != self._held:
            self._held = None
            self.generator.restore(prefix)
            self._held = wanted

    def unload(self) -> None:
        self._held = None
        self.generator.unload()


class SharedEngine:
    """The ScoringInstance of every dataset. Thread-safe.

    Each dataset has its own pin of a checkpoint, so the weights are known by their fingerprint.
    They are freed once every dataset has been scored with them.
    """

    def __init__(self, plan: Plan, monitor: Monitor) -> None:
        self.plan = plan
        self.datasets = 0
        self._monitor = monitor
        self._lock = threading.Lock()
        self._supervised: Supervised | None = None
        self._fingerprint, self._uses = "", 0

    def attach(self, supervisor: Supervisor) -> "SharedEngine":
        if not self._supervised:
            supervisor.use(self.plan.engine)
            self._supervised = Supervised(supervisor, self._open)
        return self

    def _open(self, connection: Connection) -> _Weights:
        generator = self.plan.open(connection.device, connection.supervision(self._monitor))
        return _Weights(generator, lambda: self._fingerprint)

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
            self._uses = self._uses + 1 if request.fingerprint == self._fingerprint else 1
            self._fingerprint = request.fingerprint
            return self._supervised.run(request.copy.path, work_and_free, reload=True)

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

    def new_instance(self, supervisor: Supervisor) -> SharedEngine:
        return self._shared.attach(supervisor)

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
