"""What the model is asked for one example, and the output that its completions make."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from predictor.generation.completion import Completion
from predictor.generation.requests import Request, Sampling, usual_max_tokens
from predictor.text.structured import after_reasoning
from predictor.text.tokenizer import Tokenizer
from runner.decode.scorers.language.examples import LanguageExample, Question


@dataclasses.dataclass(frozen=True)
class Work:
    """What the metrics need of each example."""

    loss: bool = True
    answers: int = 0
    """How many to generate."""
    sampling: Sampling = dataclasses.field(default_factory=Sampling)
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    drops_unfinished: bool = False
    """Whether a reply that ends while it is still reasoning has the empty answer."""
    grammar: str | None = None

    def requests(
        self, example: LanguageExample, number: int, tokenizer: Tokenizer, context: int
    ) -> list[Request]:
        """Those that only read come first, since the engine then reads the prompt once for all."""
        requests = [Request(ids, 0, scored_from=first) for ids, first in example.candidates]
        if self.loss:
            first = example.counted.index(True) if any(example.counted) else None
            requests.append(Request(example.ids, 0, scored_from=first))
        if question := example.question:
            ids, stop = question.prompt.ids, (*self.stop, *question.format.ends)
            most = self.max_tokens or usual_max_tokens(len(ids), context)
            grammar = after_reasoning(self.grammar, question.prompt, tokenizer)
            asked = Request(ids, most, ends=tokenizer.vocabulary.ends, stop=stop, grammar=grammar)
            for draw in range(number * self.answers, (number + 1) * self.answers):
                requests.append(dataclasses.replace(asked, sampling=self.sampling.nth(draw)))
        return requests

    def output(self, example: LanguageExample, completions: Sequence[Completion]) -> dict[str, Any]:
        row, count = example.row, len(example.candidates)
        logprobs = [sum(t.logprob for t in each.prompt_tokens) for each in completions[:count]]
        output: dict[str, Any] = {}
        if question := example.question:
            target, *others = question.targets
            output = {"source": question.prompt.text} | ({} if row.is_open else {"target": target})
            output |= {"other_targets": others} if others else {}
            if self.answers:
                output |= self._answered(question, completions[-self.answers :])
        if row.choices:
            choices = [choice.strip() for choice in row.choices]
            for_each_character = np.divide(logprobs, list(map(len, choices)))
            output["answer"] = choices[np.argmax(logprobs)]
            output["answer_norm"] = choices[np.argmax(for_each_character)]
            output |= {"choices": choices, "logprobs": logprobs}
        elif logprobs:
            rejected = row.rejected or ""
            output["rejected"] = (
                rejected if isinstance(rejected, str) else rejected[0].get("content")
            )
            output["chosen_logprob"], output["rejected_logprob"] = logprobs
        if self.loss:
            counted = itertools.dropwhile(lambda counts: not counts, example.counted)
            scored = [
                t.logprob for t in itertools.compress(completions[count].prompt_tokens, counted)
            ]
            output |= {"loss": -sum(scored) / max(len(scored), 1), "tokens": len(scored)}
        return output

    def _answered(self, question: Question, completions: Sequence[Completion]) -> dict[str, Any]:
        texts, form = [each.text for each in completions], question.format
        answers = [
            "" if self.drops_unfinished and form.is_unfinished(text) else question.answer_in(text)
            for text in texts
        ]
        output: dict[str, Any] = {"answer": answers[0]}
        output |= {"calls_a_tool": True} if question.calls_a_tool else {}
        if any(reasoning := list(map(form.reasoning_in, texts))):
            output["reasoning"] = reasoning if self.answers > 1 else reasoning[0]
        return output | ({"samples": answers} if self.answers > 1 else {})
