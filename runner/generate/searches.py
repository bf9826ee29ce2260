"""Generating by a GShard model's whole `DecodeIds`, a window of prompts at a time.

The generator sorts a window into batches by length, and its rows are committed in the input's
order. A lost device or a kill costs at most one window.
"""

import contextlib
import functools
from collections.abc import Generator, Sequence

from predictor.checkpoints.finite import FiniteCheck
from predictor.language import generator as language
from predictor.language.batches import Beam
from predictor.language.prompts import Tokenizer
from predictor.models.gshard import GShardModel
from runner.generate.formats import Item
from runner.generate.generation import READ_AHEAD, Errand, Generation, key_of
from runner.rows.loop import Answered
from runner.rows.read_ahead import ReadAhead
from runner.supervisor import Supervised, Supervisor

# A longer window sorts better, and loses more to a kill.
_BATCHES_IN_A_WINDOW = 16
# The first prompts choose the first shape, but a silent pipe must not keep the job from starting.
_FIRST_PROMPT_SECONDS = 1.0


class _CheckedInstance(language.LanguageInstance):
    """A search on weights that are not finite still gives ids, which would pass for an answer."""

    def restore(self, prefix: str | None) -> None:
        if prefix is not None:
            with contextlib.closing(FiniteCheck(self.generator.engine.session.timeout)) as check:
                check(prefix, self.generator.weights.wanted)
        super().restore(prefix)


class SearchGeneration(Generation):
    def __init__(self, errand: Errand, model: GShardModel, tokenizer: Tokenizer) -> None:
        super().__init__(errand, tokenizer, {"model": model.identity})
        self._model = model

    def _answer(self, ahead: ReadAhead[Item]) -> Generator[Answered, None, None]:
        errand, settings, piped = self._errand, self._settings, self._piped
        lengths = self._survey()
        is_silent = piped and ahead.stays_silent(_FIRST_PROMPT_SECONDS)
        waiting = [] if is_silent else ahead.take(READ_AHEAD, patient=not piped)
        if not (waiting or is_silent):
            return
        generator = language.Generator(
            self._model,
            self._tokenizer.limit,
            settings.engine,
            settings.session,
            settings.batch_size,
            lengths or self._lengths(waiting),
            more_to_come=piped and not ahead.ended,
        )
        supervisor = Supervisor(generator.engine, settings.startup, self._monitor, errand.stop)
        instance = Supervised(
            supervisor, lambda each: _CheckedInstance(generator, each.device), verify=errand.verify
        )
        with contextlib.closing(supervisor), contextlib.closing(instance):
            keep_ready = functools.partial(instance.keep_ready, errand.prefix)
            keep_ready()
            self._monitor.health.set_hold("job", None)
            size = generator.batch_size * _BATCHES_IN_A_WINDOW
            while waiting := waiting or ahead.take(size, not piped, keep_ready):
                if not piped and len(waiting) < size and not ahead.ended:
                    waiting += ahead.take(size - len(waiting))
                window, waiting = waiting[:size], waiting[size:]
                self._progress(errand.rows.done)
                found = instance.run(errand.prefix, functools.partial(self._continue, window))
                text = b"".join(
                    settings.format.rows(item, found[index], self._tokenizer)
                    for index, item in enumerate(window)
                )
                yield Answered([key_of(item.record) for item in window], [text])

    def _continue(
        self, window: Sequence[Item], instance: language.LanguageInstance
    ) -> dict[int, list[Beam]]:
        monitor, startup = self._monitor, self._settings.startup
        prompts = [item.prompt for item in window]
        with monitor.watchdog.guard("compile", startup.compile_limit):
            instance.prepare(prompts, startup.compile_timeout)
        found: dict[int, list[Beam]] = {}
        batches = instance.stream(prompts)
        while len(found) < len(prompts):
            with monitor.phase("generate", limit=startup.stall_limit):
                found |= next(batches)
            self._progress(self._errand.rows.done + len(found))
        with monitor.watchdog.guard("the end of the loop", startup.stall_limit):
            next(batches, None)
        return found
