"""One request's answer, as it grows."""

import contextlib
import functools
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError

from heartbeat.errors import ModelError
from predictor.generation import search
from predictor.generation.constraints import Matcher
from predictor.generation.drafts import Drafter
from predictor.generation.requests import Beam, Request, Token
from predictor.text.stream import TextStream
from predictor.text.tokenizer import Tokenizer


class Completion:
    """Only its generator changes it, and its lists only grow, so any thread may read it.

    `ended` gives "stop" or "length". Cancelling that frees its place before the next step.
    """

    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer,
        max_tokens: int,
        on_token: Callable[[], object],
    ) -> None:
        self.request = request
        self.max_tokens = max_tokens
        self.on_token = on_token
        self.ended: Future[str] = Future()
        self.prompt_tokens: list[Token] = []
        """Those that were to be scored."""
        self.tokens: list[Token] = []
        self.texts: list[str] = []
        """The text that could be shown after each token. It is the last list to grow."""
        self.offsets: list[int] = []
        self.reused: int | None = None
        """The tokens of its prompt that the cache held. None until it is first computed on."""
        self.admitted_at: float | None = None
        """When work on it began."""
        self.searched: list[Beam] | None = None
        """What a whole `DecodeIds` found. There are then no `tokens`."""
        self.last_at = time.monotonic()
        self.drafter = Drafter(request.prompt)
        before = tokenizer.after_start(request.prompt) if request.continues_text else ()
        self._text = TextStream(tokenizer.codec, before)
        # A grammar spells every byte of the text.
        self._text.drops_space &= request.grammar is None
        self._unshown = tokenizer.codec.special_ids if request.skip_special_tokens else ()
        self.start_of_grammar: Matcher | None = None

    @functools.cached_property
    def matcher(self) -> Matcher | None:
        """Its place in its grammar. It is made when first needed, since thousands may wait."""
        return self.start_of_grammar and self.start_of_grammar.copy()

    @property
    def text(self) -> str:
        return "".join(self.texts)

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    @property
    def beams(self) -> list[Beam]:
        """Its answers, best first, once it has ended. Raises the error that ended it, if any."""
        reason = self.ended.result(0)
        if self.searched is not None:
            return self.searched
        if self.request.is_search:
            (eos,) = self.request.ends
            return [search.best_ending(self.tokens, eos)]
        return [Beam(self.ids, sum(token.logprob for token in self.tokens), self.text, reason)]

    def end(self, ending: str | BaseException) -> None:
        """With a reason or an error. Nothing happens if it has ended or been cancelled already."""
        with contextlib.suppress(InvalidStateError):
            if isinstance(ending, str):
                self.ended.set_result(ending)
            else:
                self.ended.set_exception(ending)

    def add(self, token: Token) -> str | None:
        """Returns why it is the last, if it is."""
        require_finite(token)
        is_an_end = token.id in self.request.ends
        if matcher := self.matcher:
            if not is_an_end:
                matcher.add(token.id)
            matcher.require_sound()
        self.tokens.append(token)
        self.drafter.add(token.id)
        if len(self.tokens) > self.request.min_tokens:
            self._text.stop = self.request.stop
        is_shown = not is_an_end and token.id not in self._unshown
        text = self._text.add(token.id) if is_shown else ""
        is_whole = is_an_end or bool(matcher and matcher.is_finished)
        is_last = is_whole or len(self.tokens) >= self.max_tokens
        text += self._text.finish() if is_last else ""
        self.offsets.append(self._text.offset if is_shown else self._text.length)
        self.texts.append(text)
        return "stop" if is_whole or self._text.has_stopped else "length" if is_last else None


def require_finite(token: Token) -> None:
    if not math.isfinite(token.logprob):
        raise ModelError("the model's logits are not finite; its weights may have diverged")
