"""Reads the rows of a language model's examples, in TRL's formats or with a target.

This needs no tokenizer. A column that would change the result is used or refused.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from heartbeat.errors import BadInputError, excerpt
from predictor.text.messages import (
    CHAT_COLUMNS,
    Chat,
    Messages,
    are_messages,
    chat_in,
    messages_in,
    refuse_chat_columns,
)

_INPUTS = ("prompt", "messages", "text")
# TRL would take these in place of the text.
_REFUSED = ("input_ids", "labels", "completion_mask", "assistant_masks")
FIELDS = (*_INPUTS, "completion", *CHAT_COLUMNS, *_REFUSED)


@dataclasses.dataclass(frozen=True)
class LanguageRow:
    place: str
    key: Any
    prompt: str | Chat
    completion: str | Messages
    other_targets: Sequence[str] = ()
    is_whole: bool = False
    """Whether the file gives it in one piece, as `text` or as `messages` with no target."""

    @property
    def has_target(self) -> bool:
        """A row without a target gets a loss, but no answer is generated for it."""
        return bool(self.completion) or not self.is_whole


def rows_of(
    found: Iterable[tuple[str, Any, Mapping[str, Any], Any]], target_field: str
) -> list[LanguageRow]:
    """Parses each row from its place, key, FIELDS and target. Raises BadInputError."""
    rows, given_away = [], []
    for place, key, fields, target in found:
        given = {
            name: value
            for name in FIELDS
            if name != target_field and (value := fields.get(name)) not in (None, "", [])
        }
        try:
            rows.append(row := _row(place, key, given, target))
        except BadInputError as error:
            raise BadInputError(f"{place}: {error}") from error
        is_text = row.prompt is given.get("text") and "prompt" not in given
        if is_text and (answer := str(row.completion).strip()) and answer in given["text"]:
            given_away.append(place)
    if len(given_away) > len(rows) / 2:
        raise BadInputError(
            f"{given_away[0]}: 'text' would be the prompt, but it holds the answer in "
            f"'{excerpt(target_field, 40)}'. Give the rows a 'prompt' column, or drop "
            "the target to score each text whole"
        )
    return rows


def _row(place: str, key: Any, given: Mapping[str, Any], target: Any) -> LanguageRow:
    if refused := [name for name in _REFUSED if name in given]:
        raise BadInputError(f"'{refused[0]}' would change the score; give the row as text alone")
    name = next((name for name in _INPUTS if name in given), "")
    if not name or {"prompt", "messages"} <= given.keys():
        raise BadInputError("the row must have one of 'prompt', 'messages' and 'text'")
    if "completion" in given:
        if target not in (None, given["completion"]):
            raise BadInputError("the row has both a 'completion' and a target; drop one of them")
        target = given["completion"]

    if name == "messages" or (name == "prompt" and are_messages(given[name])):
        chat = chat_in(given, messages_in(given, name))
        if are_messages(target):
            return LanguageRow(place, key, chat, messages_in({"completion": target}, "completion"))
        if target is None and name == "messages":
            *before, last = chat.messages
            if before and last["role"] == "assistant":
                return LanguageRow(place, key, chat.with_messages(before), [last], is_whole=True)
            return LanguageRow(place, key, chat, (), is_whole=True)
        first, *others = _targets(target)
        return LanguageRow(place, key, chat, [{"role": "assistant", "content": first}], others)

    refuse_chat_columns(given)
    if not isinstance(given[name], str):
        raise BadInputError(f"'{name}' must be text, and is {excerpt(given[name], 60)}")
    if name == "text" and target is None:
        return LanguageRow(place, key, given[name], "", is_whole=True)
    first, *others = _targets(target)
    return LanguageRow(place, key, given[name], first, others)


def _targets(target: Any) -> list[str]:
    if target is None:
        raise BadInputError("the row has no target; --target_field names another field")
    targets = target if isinstance(target, list) else [target]
    if not targets or not all(type(each) in (str, int) for each in targets):
        raise BadInputError(f"the model answers in text, but the target is {excerpt(target, 60)}")
    return list(map(str, targets))
