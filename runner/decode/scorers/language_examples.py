"""A language model's examples: what it is given, and the tokens whose loss counts."""

import dataclasses
import itertools
import json
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from heartbeat.errors import BadInputError, excerpt
from predictor.language.chat import checked_messages
from predictor.language.prompts import Prompt, Tokenizer

FIELDS = ("prompt", "messages", "text")


@dataclasses.dataclass(frozen=True)
class LanguageExample:
    place: str
    key: Any
    ids: Sequence[int]
    """The prompt and its target, as a trainer would join them."""
    scored_from: int
    prompt: Prompt | None = None
    """None for a text that is only scored."""
    targets: Sequence[str] = ()


def example_of(
    place: str, key: Any, fields: Mapping[str, Any], target: Any, tokenizer: Tokenizer
) -> LanguageExample:
    """Raises BadInputError."""
    given = {name: fields[name] for name in FIELDS if fields.get(name) not in (None, "")}
    if target is not None and list(given) == ["text"]:
        given = {"prompt": given["text"]}
    name = next(iter(given), "")
    if not given or {"prompt", "messages"} <= given.keys():
        raise BadInputError("the row must have one of 'prompt', 'messages' and 'text'")
    if name == "messages":
        prompt, targets, ids = _of_chat(given[name], target, tokenizer)
    elif not isinstance(given[name], str):
        raise BadInputError(f"'{name}' must be text, and is {excerpt(given[name], 60)}")
    elif name == "text":
        ids = tokenizer.from_exact_text(given[name]).ids
        if len(ids) < 2:
            raise BadInputError("'text' has one token, which nothing comes before")
        return LanguageExample(place, key, ids, 1)
    else:
        prompt, targets = tokenizer.from_exact_text(given[name]), _targets(target)
        ids = tokenizer.from_exact_text(prompt.text + targets[0]).ids
        ids = (
            *ids,
            *(end for end in [tokenizer.vocabulary.eos] if end < tokenizer.vocabulary.size),
        )
    # A token may span the joint, and is then the target's.
    shared = sum(itertools.takewhile(bool, map(operator.eq, prompt.ids, ids)))
    if shared == len(ids):
        raise BadInputError("the target adds no token to the prompt")
    return LanguageExample(place, key, ids, max(shared, 1), prompt, targets)


def _of_chat(
    given: Any, target: Any, tokenizer: Tokenizer
) -> tuple[Prompt, list[str], Sequence[int]]:
    """Without a target, the assistant's last message is one."""
    try:
        # A table's cell holds them as JSON.
        given = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"'messages' is not JSON: {excerpt(error)}") from error
    messages = list(checked_messages(given))
    if target is None and len(messages) > 1 and messages[-1]["role"] == "assistant":
        target = messages.pop()["content"]
    targets = _targets(target)
    ids = tokenizer.chat_ids([*messages, {"role": "assistant", "content": targets[0]}], False)
    return tokenizer.from_messages(messages), targets, ids


def _targets(target: Any) -> list[str]:
    if target is None:
        raise BadInputError("the row has no target; --target_field names another field")
    targets = target if isinstance(target, list) else [target]
    if not targets or not all(type(each) in (str, int) for each in targets):
        raise BadInputError(f"the model answers in text, but the target is {excerpt(target, 60)}")
    return list(map(str, targets))
