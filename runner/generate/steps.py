"""Generating on the language engine. A prompt takes the place of each one that ends.

Rows are committed as soon as all before them are, so a kill or a lost device costs little.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Generator, Mapping
from concurrent import futures
from typing import Any

from heartbeat.errors import BadInputError
from predictor.language import search
from predictor.language.batches import Beam
from predictor.language.completion import Completion
from predictor.language.family import Transformer, engine_for_steps
from predictor.language.requests import Request, usual_max_tokens
from runner.generate.formats import Item
from runner.generate.generation import Errand, Generation, key_of
from runner.rows.loop import Answered
from runner.rows.read_ahead import ReadAhead
from runner.supervisor import Supervised, Supervisor

# One long answer holds back the rows after it, and until there are this many the batch stays full.
_MOST_UNWRITTEN = 512
_LOOK_UP_SECONDS = 0.25


@dataclasses.dataclass
class _Unwritten:
    item: Item
    owner: object = None
    """The instance that has its completion. After a lost device that is another."""
    completion: Completion | None = None


class StepGeneration(Generation):
    def __init__(self, errand: Errand, transformer: Transformer, model: Mapping[str, Any]) -> None:
        settings = errand.settings
        self._engine = engine_for_steps(settings.engine, settings.session)
        self._transformer = transformer
        self._search_steps = transformer.search_steps if settings.continuation.are_plain else None
        identity: Mapping[str, Any] = {
            **model,
            "dtype": None if settings.language.dtype == "float32" else settings.language.dtype,
            "sampling": None if self._search_steps else dataclasses.asdict(settings.continuation),
        }
        super().__init__(errand, transformer.tokenizer_at(errand.prefix), identity)

    def _answer(self, ahead: ReadAhead[Item]) -> Generator[Answered, None, None]:
        from predictor.language.instance import CompleterInstance

        errand, settings, monitor = self._errand, self._settings, self._monitor
        self._survey()
        if self._total == errand.rows.done:
            ahead.take(1)
            return
        supervisor = Supervisor(self._engine, settings.startup, monitor, errand.stop)
        instance = Supervised(
            supervisor,
            lambda connection: CompleterInstance(
                *(self._transformer, connection.device, settings.language, monitor),
                *(settings.batch_size, settings.startup.stall_limit),
            ),
            verify=errand.verify,
        )
        unwritten: collections.deque[_Unwritten] = collections.deque()
        with contextlib.closing(supervisor), contextlib.closing(instance):
            keep_ready = functools.partial(instance.keep_ready, errand.prefix)
            keep_ready()
            monitor.health.set_hold("job", None)
            most = max(_MOST_UNWRITTEN, 4 * (settings.batch_size or 0))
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
                rows = instance.run(errand.prefix, functools.partial(self._next_rows, [*unwritten]))
                if rows:
                    yield Answered(
                        [key_of(unwritten.popleft().item.record) for _ in rows], [b"".join(rows)]
                    )

    def _next_rows(self, unwritten: list[_Unwritten], instance: Any) -> list[bytes]:
        """Starts those that are new to `instance`, and waits a moment for the first."""
        completions: list[Completion] = []
        for each in unwritten:
            if each.owner is not instance or not each.completion:
                try:
                    request = self._request(each.item, instance.capacity.context)
                    each.owner, (each.completion,) = instance, instance.submit([request])
                except BadInputError as error:
                    if completions:
                        break
                    raise BadInputError(f"{each.item.record.place}: {error}") from error
            completions.append(each.completion)
        with self._monitor.phase("generate"):
            futures.wait([completions[0].ended], _LOOK_UP_SECONDS)
        ended = itertools.takewhile(lambda each: each.ended.done(), completions)
        return [
            self._settings.format.rows(each.item, [self._beam(each.item, one)], self._tokenizer)
            for each, one in zip(unwritten, ended, strict=False)
        ]

    def _request(self, item: Item, context: int) -> Request:
        asked, prompt = self._settings.continuation, item.prompt
        if self._search_steps and not prompt.is_chat:
            return search.request_for(prompt, self._search_steps, self._tokenizer)
        return Request(
            prompt.ids,
            asked.max_tokens or usual_max_tokens(len(prompt.ids), context),
            # By the line, so that equal prompts differ and a resumed job draws the same.
            asked.sampling.nth(item.record.number - 1),
            self._tokenizer.vocabulary.ends,
            asked.stop,
            continues_text=not prompt.is_chat,
        )

    def _beam(self, item: Item, completion: Completion) -> Beam:
        reason = completion.ended.result()
        if self._search_steps and not item.prompt.is_chat:
            return search.beam_of(completion, self._tokenizer)
        text = None if item.prompt.shows_ids else completion.text
        return Beam(completion.ids, sum(token.logprob for token in completion.tokens), text, reason)
