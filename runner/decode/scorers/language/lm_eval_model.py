"""A `Generator` as a model of lm-eval's. It tokenises and truncates as lm-eval's `hf` does."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs

from heartbeat.errors import BadInputError, listed
from predictor.generation.completion import Completion
from predictor.generation.requests import Request, Sampling
from predictor.text.guard import pattern_of
from predictor.text.messages import Chat
from predictor.text.tokenizer import Tokenizer
from runner.decode.settings import ExamplesSettings

_USUAL_MAX_TOKENS = 256
_SAMPLING = ("temperature", "top_k", "top_p", "repetition_penalty")


class EngineModel(TemplateLM):
    def __init__(
        self,
        tokenizer: Tokenizer,
        context: int,
        completed: Callable[[Iterable[Request]], Any],
        asked: ExamplesSettings,
    ) -> None:
        """`completed` is a generator of each request's ended completion, in order."""
        super().__init__()
        self._tokenizer = tokenizer
        self._context = context
        self._completed = completed
        self._asked = asked

    @property
    def tokenizer_name(self) -> str:
        return self._tokenizer.files.fingerprint

    @property
    def eot_token_id(self) -> int:
        return self._id_of("eos_token", self._tokenizer.vocabulary.eos)

    @property
    def prefix_token_id(self) -> int:
        return self._id_of("bos_token", self.eot_token_id)

    def _id_of(self, name: str, otherwise: int) -> int:
        spelt = self._tokenizer.codec.named.get(name)
        return self._tokenizer.encode_whole(spelt)[-1] if spelt else otherwise

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        tokenizer, ids = self._tokenizer, self._tokenizer.encode_whole(string)
        if add_special_tokens is None:
            named = tokenizer.codec.named
            prefix = named.get("bos_token") or named.get("eos_token")
            add_special_tokens = not (prefix and string.startswith(prefix))
        return [*tokenizer.start, *ids, *tokenizer.codec.end] if add_special_tokens else ids

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        text = self._tokenizer.render(Chat(chat_history), add_generation_prompt).text
        if add_generation_prompt:
            return text
        # The model is to go on from the end of the last message.
        return "".join(text.rpartition(chat_history[-1]["content"].strip())[:2])

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm=True)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        """The choices of a question come one after another, so its prompt is read once."""

        def request(before: list[int], scored: list[int]) -> Request:
            ids = (before + scored)[-self._context - 1 :]
            return Request(ids, 0, alternatives=1, scored_from=max(len(ids) - len(scored), 1))

        def result(completion: Completion) -> tuple[float, bool]:
            tokens = completion.prompt_tokens
            is_greedy = all(token.alternatives[0][0] == token.id for token in tokens)
            return sum(token.logprob for token in tokens), is_greedy

        with contextlib.closing(self._completed(request(*r[1:]) for r in requests)) as found:
            return list(map(result, found))

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        texts: list[list[Any]] = [
            [
                (None, *utils.make_disjoint_window(window))
                for window in utils.get_rolling_token_windows(
                    self.tok_encode(each.args[0]), self.prefix_token_id, self._context, 1
                )
            ]
            for each in requests
        ]
        found = iter(self._loglikelihood_tokens([each for windows in texts for each in windows]))
        return [sum(next(found)[0] for _ in windows) for windows in texts]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        specials = pattern_of(self._tokenizer.codec.specials)
        asked = (self._request(number, *each.args) for number, each in enumerate(requests))
        with contextlib.closing(self._completed(asked)) as found:
            return [specials.sub("", completion.text) for completion in found]

    def _request(self, number: int, prompt: str, given: dict[str, Any]) -> Request:
        how = dict(normalize_gen_kwargs(given, _USUAL_MAX_TOKENS))
        stop, most, _ = (how.pop(name) for name in ("until", "max_gen_toks", "do_sample"))
        if how.pop("num_beams", 1) != 1 or how.keys() - set(_SAMPLING):
            raise BadInputError(
                f"of the task's generation_kwargs, only {listed(_SAMPLING)} can be used"
            )
        if (most := self._asked.max_tokens or most) >= self._context:
            raise BadInputError(f"{most} new tokens leave no room for a prompt; pass --max_tokens")
        return Request(
            self.tok_encode(prompt)[most - self._context :],
            most,
            Sampling(**how, seed=self._asked.seed).nth(number),
            self._tokenizer.vocabulary.ends,
            list(filter(None, stop)),
            continues_text=False,
        )
