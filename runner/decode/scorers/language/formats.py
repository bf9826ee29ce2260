"""Brings a row of any usual format to one form: a prompt in TRL's columns, and its target.

A column that would change the result is used or refused. TRL's own columns go before the others,
since a trainer would have read those.
"""

import ast
import contextlib
import dataclasses
import itertools
import json
import math
import operator
import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

from heartbeat.errors import BadInputError, excerpt, listed
from predictor.text.messages import CHAT_COLUMNS, are_messages
from runner.decode.scorers.example_files import FileRow

TRL_INPUTS = ("prompt", "messages", "text")
_OTHER_INPUTS = ("conversations", "instruction", "question")
_ANSWERS = ("answer", "output", "response", "solution")
_LABELS = ("label", "answerKey")
_PAIR = ("chosen", "rejected")
_CONTEXTS = ("input", "context", "passage", "article")
# TRL would take these in place of the text.
_REFUSED = ("input_ids", "labels", "completion_mask", "assistant_masks")
_MAY_BE_MESSAGES = ("prompt", "completion", *_PAIR)
_NESTED = ("messages", "conversations", "history", "choices", "tools", "chat_template_kwargs")
INPUTS = (*TRL_INPUTS, *_OTHER_INPUTS, "chosen")
"""A row needs one of these, unless a template makes its prompt."""
COLUMNS = (
    *INPUTS,
    *("completion", "rejected", "history", "choices"),
    *(*_ANSWERS, *_LABELS, *_CONTEXTS, *CHAT_COLUMNS, *_REFUSED),
)

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_PLACE = re.compile(r"\{\{|\}\}|\{([^\W\d][\w -]*)(?:\[(\d{1,4})\])?\}")
# What Alpaca itself was trained on, and so what a model with no chat template is likely to know.
_ALPACA = (
    "Below is an instruction that describes a task{}. Write a response that appropriately "
    "completes the request.\n\n### Instruction:\n{}\n\n{}### Response:\n"
)
_WITH_INPUT = ", paired with an input that provides further context"
_HINT = "--prompt_template makes a prompt from any columns"


@dataclasses.dataclass(frozen=True)
class Reading:
    """How to read a file's rows."""

    target_field: str = "target"
    template: str = ""
    as_chat: bool | None = None
    """Whether a plain prompt becomes the user's turn. None: only an instruction or a question."""
    has_chat_template: bool = False
    takes_choices: bool = True
    takes_pairs: bool = True
    needs_answers: bool = False
    """Whether a metric that was asked for judges generated answers."""


@dataclasses.dataclass
class StandardRow:
    given: dict[str, Any]
    """One of TRL_INPUTS, and any CHAT_COLUMNS."""
    target: Any
    read_from: list[str]
    """The columns that were used."""
    choices: Sequence[str] = ()
    labels: Sequence[str] = ()
    """What a target may call each choice, such as A, B and C."""
    rejected: Any = None
    has_parsed_cells: bool = False


def template_columns(template: str) -> list[str]:
    return list(dict.fromkeys(found[1] for found in _PLACE.finditer(template) if found[1]))


def standard(row: FileRow, reading: Reading) -> StandardRow:
    """Raises BadInputError if the row is in no known format, or could be read in two ways."""
    columns = {name: _plain(value) for name, value in _named_as_usual(row.columns).items()}
    given = {
        name: _parsed(name, value, row.is_cells)
        for name in COLUMNS
        if name != reading.target_field and (value := columns.get(name)) not in (None, "", [])
    }
    if refused := [name for name in _REFUSED if name in given]:
        raise BadInputError(f"'{refused[0]}' would change the score; give the row as text alone")
    found = StandardRow({}, columns.get(reading.target_field), [])
    found.has_parsed_cells = any(
        isinstance(columns.get(name), str) and are_messages(given.get(name))
        for name in _MAY_BE_MESSAGES
    )
    if "choices" in given and reading.takes_choices:
        found.choices, found.labels = _choices(given["choices"])

    source = "" if reading.template else _source(given, columns, found.target, reading)
    found.read_from += template_columns(reading.template) or [source] * bool(source)
    prompt = (
        _filled(reading.template, {**columns, **given}) if reading.template else given.get(source)
    )
    if source in ("messages", "conversations") or are_messages(prompt):
        prompt = _messages(prompt)
    _find_target(found, given, columns, source, prompt, reading)
    if found.rejected is not None:
        prompt = _split_pair(found, prompt)
    if found.choices and "{choices}" in reading.template:
        found.choices, found.labels = found.labels, found.choices

    found.given = {name: given[name] for name in CHAT_COLUMNS if name in given}
    as_chat = reading.as_chat
    if as_chat is None:
        as_chat = source in _OTHER_INPUTS and reading.has_chat_template
    is_whole_text = source == "text" and found.target is None
    if source in ("instruction", "question"):
        prompt = _asked(found, given, source, as_chat)
    elif (
        isinstance(prompt, str)
        and source not in ("messages", "conversations")
        and ((as_chat and not is_whole_text) or (found.rejected and are_messages(found.target)))
    ):
        prompt = _after_system(found, [_turn("user", prompt)])
    elif source == "conversations":
        prompt = _after_system(found, prompt)
    is_messages = source in ("messages", "conversations")
    name = (
        "messages"
        if is_messages
        else "text"
        if source == "text" and isinstance(prompt, str)
        else "prompt"
    )
    found.given[name] = prompt
    return found


def _named_as_usual(columns: Mapping[str, Any]) -> Mapping[str, Any]:
    """As a table's header is, a JSON row may be written `Question` and `Answer`."""
    if any(name in columns for name in TRL_INPUTS):
        return columns
    return {key.strip().lower(): value for key, value in columns.items()} | dict(columns)


def _plain(value: Any) -> Any:
    """A data frame holds a missing value as NaN, and a whole number beside it as a float."""
    if not isinstance(value, float):
        return value
    return int(value) if value.is_integer() else value if math.isfinite(value) else None


def _parsed(name: str, value: Any, is_cell: bool) -> Any:
    """A cell holds a list or an object as JSON or, if pandas wrote it, as Python does."""
    may_be_nested = name in _NESTED or (is_cell and name in _MAY_BE_MESSAGES)
    if may_be_nested and isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(
                ValueError, SyntaxError, TypeError, RecursionError, MemoryError
            ):
                parsed = parse(value.strip())
                is_chat = are_messages(parsed) and {"role", "from"} & parsed[0].keys()
                return parsed if name in _NESTED or is_chat else value
    return value


def _source(
    given: Mapping[str, Any], columns: Mapping[str, Any], target: Any, reading: Reading
) -> str:
    """The column of the prompt, or "" for a pair that holds its own."""
    if {"prompt", "messages"} <= given.keys():
        messages = _messages(given["messages"])
        stands_alone = _is_answered(messages) and len(messages) > 1 and "completion" not in given
        if (stands_alone and target is None) or _begins(given["prompt"], messages):
            return "messages"
        raise BadInputError(
            "the row has both 'prompt' and 'messages', and they differ; drop one of them"
        )
    others = [name for name in _OTHER_INPUTS if name in given]
    if source := next((name for name in TRL_INPUTS if name in given), ""):
        # A text that was made from the other columns has no answer to judge, and they have.
        is_rendered = others and str(given[others[0]]) in str(given[source])
        if not (source == "text" and is_rendered and reading.needs_answers and target is None):
            return source
    if len(others) > 1:
        raise BadInputError(f"the prompt could be any of {listed(others)}; {_HINT}")
    if others or set(_PAIR) <= given.keys():
        return others[0] if others else ""
    raise BadInputError(
        f"the row must have one of {listed(INPUTS, 9)}, and it has {_filled_in(columns)}; {_HINT}"
    )


def _filled_in(columns: Mapping[str, Any]) -> str:
    return listed([name for name in columns if columns[name] not in (None, "")], 20) or "nothing"


def _is_answered(messages: Any) -> bool:
    last = messages[-1] if are_messages(messages) else None
    return isinstance(last, dict) and last.get("role") == "assistant"


def _begins(prompt: Any, messages: Any) -> bool:
    """Whether `prompt` only repeats a part of `messages`."""
    if not are_messages(messages):
        return False
    if isinstance(prompt, str):
        contents = (each.get("content") for each in messages if isinstance(each, dict))
        return prompt.strip() in (str(content).strip() for content in contents)
    return isinstance(prompt, list) and _messages(prompt) == messages[: len(prompt)]


def _find_target(
    found: StandardRow,
    given: Mapping[str, Any],
    columns: Mapping[str, Any],
    source: str,
    prompt: Any,
    reading: Reading,
) -> None:
    names = [reading.target_field] * (found.target is not None)
    if "completion" in given:
        if found.target not in (None, given["completion"]):
            raise BadInputError("the row has both a 'completion' and a target; drop one of them")
        found.target, names = _messages(given["completion"]), ["completion"]
    is_complete = names or _is_answered(prompt) or (source == "text" and not found.choices)
    if set(_PAIR) <= given.keys() and (reading.takes_pairs or not is_complete):
        found.target, found.rejected = (_messages(given[name]) for name in _PAIR)
        found.choices, names = (), list(_PAIR)
    elif not is_complete and reading.target_field == Reading.target_field:
        usual = (*_ANSWERS, *_LABELS) if found.choices else _ANSWERS
        # An empty answer counts if there is no other. Alpaca's own file has some.
        names = [name for name in usual if name in given] or [
            name for name in usual if columns.get(name) == ""
        ][:1]
        if len(names) > 1:
            raise BadInputError(
                f"the target could be any of {listed(names)}; name one with --target_field"
            )
        found.target = columns[names[0]] if names else None
    found.read_from += ["choices"] * bool(found.choices) + names


def _split_pair(found: StandardRow, prompt: Any) -> Any:
    """Returns the prompt. Where both sides begin with it, it is cut from them."""
    chosen, rejected = found.target, found.rejected
    if not (are_messages(chosen) and are_messages(rejected)) and not (
        isinstance(chosen, str) and isinstance(rejected, str)
    ):
        raise BadInputError("'chosen' and 'rejected' must both be text, or both be messages")
    if prompt is not None and (isinstance(chosen, str) or chosen[0].get("role") == "assistant"):
        return prompt
    if isinstance(chosen, str):
        # A space belongs with the word that follows it.
        size = len(chosen[: shared(chosen, rejected)].removesuffix(" "))
    else:
        size = shared(chosen[:-1], rejected[:-1])
    if not size:
        raise BadInputError("'chosen' and 'rejected' begin differently, so there is no prompt")
    found.target, found.rejected = chosen[size:], rejected[size:]
    return chosen[:size]


def shared(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of their common start."""
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))


def _asked(found: StandardRow, given: Mapping[str, Any], source: str, as_chat: bool) -> Any:
    """The prompt of an instruction or a question."""
    contexts = [name for name in _CONTEXTS if name in given]
    if len(contexts) > (source == "instruction"):
        raise BadInputError(f"the prompt could need {listed([source, *contexts])}; {_HINT}")
    asked, *inputs = (_text(name, given[name]) for name in (source, *contexts))
    found.read_from[1:1] = contexts
    history = given.get("history", [])
    if not (
        isinstance(history, list) and all(isinstance(h, list) and len(h) == 2 for h in history)
    ):
        raise BadInputError("'history' must be a list of pairs, each a question and its answer")
    if as_chat:
        turns = [
            _turn(*turn)
            for pair in history
            for turn in zip(("user", "assistant"), pair, strict=True)
        ]
        return _after_system(found, [*turns, _turn("user", "\n".join([asked, *inputs]))])
    if history:
        raise BadInputError("'history' needs a chat template")
    system = f"{found.given.pop('system')}\n\n" if "system" in found.given else ""
    if source == "instruction":
        section = "".join(f"### Input:\n{each}\n\n" for each in inputs)
        return system + _ALPACA.format(_WITH_INPUT * len(inputs), asked, section)
    if not found.choices:
        found.target, found.rejected = _spaced(found.target), _spaced(found.rejected)
    return f"{system}Question: {asked}\nAnswer:"


def _spaced(target: Any) -> Any:
    if isinstance(target, list):
        return list(map(_spaced, target))
    return f" {str(target).lstrip()}" if type(target) in (str, int, float) else target


def _text(name: str, value: Any) -> str:
    if type(value) not in (str, int, float):
        raise BadInputError(f"'{name}' must be text, and is {excerpt(value, 60)}")
    return str(value)


def _turn(role: str, content: Any) -> dict[str, Any]:
    return {"role": role, "content": content}


def _after_system(found: StandardRow, messages: Any) -> Any:
    if "system" not in found.given or not are_messages(messages):
        return messages
    found.read_from.insert(0, "system")
    return [_turn("system", found.given.pop("system")), *messages]


def _messages(value: Any) -> Any:
    """ShareGPT's messages as usual ones. Anything else stays as it is, for a later check."""
    value = [value] if isinstance(value, dict) and {"role", "from"} & value.keys() else value
    return list(map(_message, value)) if isinstance(value, list) else value


def _message(given: Any) -> Any:
    if not (isinstance(given, dict) and given.get("from") and not given.get("role")):
        return given
    speaker, text = str(given["from"]), given.get("value")
    if speaker != "function_call":
        return _turn(_SHAREGPT_ROLES.get(speaker, speaker), text)
    calls = _parsed("tools", text, is_cell=True)
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise BadInputError(f"a function_call must be JSON with a name, and is {excerpt(text, 60)}")
    return _turn("assistant", "") | {
        "tool_calls": [{"type": "function", "function": c} for c in calls]
    }


def _choices(value: Any) -> tuple[list[str], list[str]]:
    """Their texts and their labels. ARC and its kin give both, and other files only a list."""
    texts: Any
    texts, labels = (
        (value.get("text"), value.get("label")) if isinstance(value, dict) else (value, None)
    )
    is_list = isinstance(texts, list) and len(texts) > 1
    if not (is_list and all(type(t) in (str, int, float) and str(t).strip() for t in texts)):
        raise BadInputError(
            f"'choices' must be a list of two texts or more, and is {excerpt(value, 60)}"
        )
    if not (isinstance(labels, list) and len(labels) == len(texts)):
        labels = string.ascii_uppercase[: len(texts)]
    return list(map(str, texts)), list(map(str, labels))


def _filled(template: str, columns: Mapping[str, Any]) -> str:
    def value_of(place: re.Match[str]) -> str:
        if not place[1]:
            return place[0][0]
        value = columns.get(place[1])
        if place[1] == "choices":
            value, labels = _choices(value)
            if not place[2]:
                if len(labels) < len(value):
                    raise BadInputError("there are more choices than letters")
                return "\n".join(f"{a}. {text}" for a, text in zip(labels, value, strict=True))
        if place[2]:
            items = _parsed("choices", value, is_cell=True)
            if not (isinstance(items, list) and int(place[2]) < len(items)):
                raise BadInputError(f"--prompt_template names {place[0]}, which the row lacks")
            value = items[int(place[2])]
        if value is None or isinstance(value, str):
            return value or ""
        return json.dumps(value, ensure_ascii=False)

    return _PLACE.sub(value_of, template)
