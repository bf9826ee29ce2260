"""Generating continuously, for a model that runs a step at a time.

A prompt takes the place of each one that ends. Rows are committed as soon as all before them are,
so a kill or a lost device costs little.
"""

import collections
import dataclasses
import functools
import itertools
from concurrent import futures

from heartbeat.errors import BadInputError
from predictor.generation.completion import Completion
from predictor.generation.generator import Generator
from runner.generate.formats import Item
from runner.generate.generation import Answers, Generation, key_of
from runner.rows.loop import Answered
from runner.rows.read_ahead import ReadAhead

# One long answer holds back the rows after it, and until there are this many the batch stays full.
_MOST_UNWRITTEN = 512
_LOOK_UP_SECONDS = 0.25


@dataclasses.dataclass
class _Unwritten:
    item: Item
    generator: Generator | None = None
    """The one that has its completion. After a lost device there is another."""
    completion: Completion | None = None


class ContinuousGeneration(Generation):
    def _most_unwritten(self) -> int:
        return max(_MOST_UNWRITTEN, 4 * (self._settings.batch_size or 0))

    def _answer(self, ahead: ReadAhead[Item]) -> Answers:
        context, batch_size = self._context, self._settings.batch_size
        plan = context.model.plan(batch_size)
        self._survey()
        if self._total == context.rows.done:
            ahead.take(1)
            return
        unwritten: collections.deque[_Unwritten] = collections.deque()
        most = self._most_unwritten()
        with self._running(plan) as generator:
            keep_ready = functools.partial(generator.keep_ready, context.prefix)
            while True:
                if not unwritten or (len(unwritten) < most and not ahead.stays_silent(0)):
                    try:
                        taken = ahead.take(most - len(unwritten), False, keep_ready)
                        unwritten.extend(map(_Unwritten, taken))
                    except Exception:
                        # It is raised again once the rows before it are written.
                        if not unwritten:
                            raise
                if not unwritten:
                    return
                if rows := generator.run(
                    context.prefix, functools.partial(self._next_rows, [*unwritten])
                ):
                    yield Answered(
                        [key_of(unwritten.popleft().item.record) for _ in rows], [b"".join(rows)]
                    )

    def _next_rows(self, unwritten: list[_Unwritten], generator: Generator) -> list[bytes]:
        """Starts the prompts that are new to `generator`, and waits a moment for the first."""
        completions: list[Completion] = []
        for each in unwritten:
            if each.generator is not generator or not each.completion:
                try:
                    (each.completion,) = generator.submit(
                        [self._request(each.item, generator)], caller=self
                    )
                except BadInputError as error:
                    if completions:
                        break
                    raise BadInputError(f"{each.item.record.place}: {error}") from error
                each.generator = generator
            completions.append(each.completion)
        with self._monitor.phase("generate"):
            futures.wait([completions[0].ended], _LOOK_UP_SECONDS)
        ended = itertools.takewhile(lambda each: each.ended.done(), completions)
        return list(map(self._rows, (each.item for each in unwritten), ended))
