"""Generating a window of prompts at a time, for a model whose batches cannot be joined.

The generator sorts a window into batches by length, and its rows are committed in the input's
order. A lost device or a kill costs at most one window.
"""

import functools
from collections.abc import Sequence
from concurrent import futures

from predictor.generation.generator import Generator
from runner.generate.formats import Item
from runner.generate.generation import READ_AHEAD, Answers, Generation, key_of
from runner.rows.loop import Answered
from runner.rows.read_ahead import ReadAhead

# The first prompts choose the first shape, but a silent pipe must not keep the job from starting.
_FIRST_PROMPT_SECONDS = 1.0


class WindowedGeneration(Generation):
    def _answer(self, ahead: ReadAhead[Item]) -> Answers:
        context, piped = self._context, self._piped
        lengths = self._survey()
        is_silent = piped and ahead.stays_silent(_FIRST_PROMPT_SECONDS)
        waiting = [] if is_silent else ahead.take(READ_AHEAD, patient=not piped)
        if not (waiting or is_silent):
            return
        lengths, more_to_come = lengths or self._lengths(waiting), piped and not ahead.ended
        plan = context.model.plan(self._settings.batch_size, lengths, more_to_come)
        size = plan.window or READ_AHEAD
        with self._running(plan) as generator:
            keep_ready = functools.partial(generator.keep_ready, context.prefix)
            while waiting := waiting or ahead.take(size, not piped, keep_ready):
                if not piped and len(waiting) < size and not ahead.ended:
                    waiting += ahead.take(size - len(waiting))
                window, waiting = waiting[:size], waiting[size:]
                self._progress(context.rows.done)
                text = generator.run(context.prefix, functools.partial(self._rows_of, window))
                yield Answered([key_of(item.record) for item in window], [text])

    def _rows_of(self, window: Sequence[Item], generator: Generator) -> bytes:
        """Each batch has a watchdog, and closing the generator would end the wait too."""
        completions = generator.submit([self._request(item, generator) for item in window])
        with self._monitor.phase("generate"):
            ends = futures.as_completed(each.ended for each in completions)
            for count, ended in enumerate(ends, 1):
                ended.result()
                self._progress(self._context.rows.done + count)
        return b"".join(map(self._rows, window, completions))
