"""The `Generator` of a GShard model that runs its whole `DecodeIds` for each batch of prompts.

Each replica has a thread, which takes a window of one caller's prompts from the queue, or the
prompts of several callers if together they fit in one batch. A search cannot be joined once begun.
"""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence

from heartbeat.errors import DeviceLostError
from heartbeat.resources import reserving
from predictor.batching import OverloadedError
from predictor.checkpoints.finite import FiniteCheck
from predictor.engines.device import Arrays, Device, Step
from predictor.generation.completion import Completion
from predictor.generation.generator import UNLOADED, Supervision
from predictor.generation.requests import Request
from predictor.models.gshard import batches
from predictor.models.gshard.shapes import SearchShapes
from predictor.text.tokenizer import Tokenizer
from predictor.xla.lower import shapes_of

_LOOK_UP_SECONDS = 1.0


class DecodeIdsGenerator:
    """It reads only the prompt of a request. The model's params say how long the answer is."""

    has_memory_to_spare = False

    def __init__(
        self, shapes: SearchShapes, tokenizer: Tokenizer, device: Device, supervision: Supervision
    ) -> None:
        self.tokenizer = tokenizer
        self.context = tokenizer.limit + shapes.task.steps
        self._shapes = shapes
        self._device = device
        self._supervision = supervision
        self._executor = device.executor(shapes.weights)
        self._has_weights = False
        self._changed = threading.Condition()
        self._waiting: collections.deque[list[Completion]] = collections.deque()
        self._running: dict[threading.Thread, list[Completion]] = {}
        self._is_closed = False
        for _ in range(device.replicas):
            threading.Thread(target=self._loop, name="search", daemon=True).start()

    @property
    def is_full(self) -> bool:
        return len(self._waiting) >= self._supervision.most_waiting

    def restore(self, prefix: str | None) -> None:
        engine, wanted = self._shapes.engine, self._shapes.weights.wanted
        copies = (
            self._device.replicas if engine.uses_this_hosts_memory and not self._has_weights else 0
        )
        with reserving(
            copies * sum(each.least_bytes for each in wanted.values()), "the model's weights"
        ):
            if prefix is not None:
                # A search on weights that are not finite still gives ids, which pass for an answer.
                with contextlib.closing(FiniteCheck(engine.session.timeout)) as check:
                    check(prefix, wanted)
            self._executor.restore(prefix)
        self._has_weights = True

    def compile(self, timeout: float) -> None:
        for shapes in self._shapes.first:
            self._executor.prepare(self._shapes.computation(shapes), shapes, timeout)

    def submit(
        self,
        requests: Sequence[Request],
        on_token: Callable[[], object] = lambda: None,
        is_urgent: bool = False,
        caller: Hashable = None,
    ) -> list[Completion]:
        """A call is answered a window at a time, by turns with the calls that come after it."""
        completions = [Completion(each, self.tokenizer, 0, on_token) for each in requests]
        with self._changed:
            if self._is_closed:
                raise DeviceLostError(UNLOADED)
            if self.is_full and not is_urgent:
                raise OverloadedError("the queue is full")
            self._waiting.insert(0 if is_urgent else len(self._waiting), completions)
            self._changed.notify()
        return completions

    def unload(self) -> None:
        """An executor keeps its weights for as long as its programs."""

    def sibling(self) -> "DecodeIdsGenerator":
        return DecodeIdsGenerator(self._shapes, self.tokenizer, self._device, self._supervision)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            running, waiting = dict(self._running), list(self._waiting)
        for thread in running:
            self._supervision.monitor.watchdog.forget(thread)
        for completions in (*running.values(), *waiting):
            for completion in completions:
                completion.end(DeviceLostError(UNLOADED))
        self._executor.close()

    def _loop(self) -> None:
        while (completions := self._take()) is not None:
            try:
                self._search(completions)
            except Exception as error:
                for completion in completions:
                    completion.end(error)

    def _take(self) -> list[Completion] | None:
        """The prompts to search next. None once closed."""
        shapes, thread = self._shapes, threading.current_thread()
        with self._changed:
            self._running.pop(thread, None)
            while not (self._waiting or self._is_closed):
                self._changed.wait(_LOOK_UP_SECONDS)
            if self._is_closed:
                return None
            call = self._waiting.popleft()
            taken = call[: shapes.window]
            if rest := call[shapes.window :]:
                self._waiting.append(rest)
            room = 0 if shapes.task.rows_interact else shapes.batch_size
            while self._waiting and len(taken) + len(self._waiting[0]) <= room:
                taken += self._waiting.popleft()
            self._running[thread] = [each for each in taken if not each.ended.done()]
            return self._running[thread]

    def _search(self, completions: Sequence[Completion]) -> None:
        supervision, began = self._supervision, time.monotonic()
        for completion in completions:
            completion.admitted_at = began
        packed = self._shapes.pack([each.request.prompt for each in completions])
        with supervision.guard("compile", supervision.compile_limit):
            for _, (computation, feeds) in packed:
                self._executor.prepare(computation, shapes_of(feeds), supervision.compile_timeout)
        outputs = self._outputs([step for _, step in packed])
        for number, (indices, _) in enumerate(packed, 1):
            with supervision.guard("generate"):
                output = next(outputs)
                if number == len(packed):
                    # The device is done with these weights before the last caller can replace them.
                    next(outputs, None)
            batch = [completions[index] for index in indices]
            found = batches.unpack([each.request.prompt for each in batch], output)
            for completion, beams in zip(batch, found, strict=True):
                completion.searched = beams
                completion.end("stop")

    def _outputs(self, steps: Sequence[Step]) -> Iterator[Arrays]:
        """A lone batch joins the device's endless loop, and several get a loop of their own."""
        if len(steps) == 1:
            yield self._executor.run(*steps[0])
        else:
            yield from self._executor.stream(steps)
