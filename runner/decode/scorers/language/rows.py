"""Reads the rows of a language model's examples. This needs no tokenizer."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from heartbeat.errors import BadInputError, excerpt, listed
from predictor.text.messages import (
    Chat,
    Messages,
    are_messages,
    chat_in,
    messages_in,
    refuse_chat_columns,
)
from runner import answers
from runner.decode.scorers.example_files import ExampleFiles, FileRow
from runner.decode.scorers.language import formats
from runner.decode.scorers.language.formats import Reading, StandardRow

BETWEEN_SHOTS = "\n\n"


@dataclasses.dataclass(frozen=True)
class LanguageRow:
    place: str
    key: Any
    prompt: str | Chat
    completion: str | Messages
    other_targets: Sequence[str] = ()
    is_whole: bool = False
    """Whether the file gives it in one piece, as `text` or as `messages` with no target."""
    is_open: bool = False
    """Whether it is a prompt alone, which only the user's functions can judge."""
    choices: Sequence[str] = ()
    """The completion is the right one."""
    rejected: str | Messages | None = None
    """The completion is the one that was chosen over this."""
    read_from: Sequence[str] = ()
    has_parsed_cells: bool = False

    @property
    def has_target(self) -> bool:
        """A row without a target gets a loss, but no answer is generated for it."""
        return bool(self.completion) or not self.is_whole

    def answered(self, completion: str | Messages) -> "LanguageRow":
        return dataclasses.replace(self, completion=completion, choices=(), rejected=None)


def read(files: ExampleFiles, template: str) -> list[FileRow]:
    named = formats.template_columns(template)
    if template and not named:
        raise BadInputError("--prompt_template names no column; write one as in {question}")
    rows = files.rows(named or formats.INPUTS, formats.COLUMNS)
    columns = list({name: None for row in rows for name in row.columns})
    if missing := [name for name in named if name not in columns]:
        raise BadInputError(
            f"--prompt_template names {listed(missing)}, and the columns are "
            f"{listed(columns, 20)}; write a brace that is only text twice"
        )
    return rows


def rows_of(
    found: Sequence[FileRow], reading: Reading, needs_target: bool = True
) -> list[LanguageRow]:
    """Raises BadInputError, which names the first bad row."""
    standard = []
    for each in found:
        with _at(each.place):
            standard.append(formats.standard(each, reading))
    _name_right_choices(found, standard)
    rows, given_away = [], []
    for each, own in zip(found, standard, strict=True):
        with _at(each.place):
            rows.append(row := _row(each, own, needs_target))
            if (bool(row.choices), row.rejected is None) != (
                bool(rows[0].choices),
                rows[0].rejected is None,
            ):
                raise BadInputError(
                    f"the row has {listed(row.read_from)}, and the first has "
                    f"{listed(rows[0].read_from)}; give each kind a dataset of its own"
                )
        answer = "" if row.choices else str(row.completion).strip()
        if answer and answer in own.given.get("text", ""):
            given_away.append(each.place)
    if len(given_away) > len(rows) / 2:
        raise BadInputError(
            f"{given_away[0]}: 'text' would be the prompt, but it holds the answer in "
            f"'{excerpt(reading.target_field, 40)}'. Give the rows a 'prompt' column, or drop "
            "the target to score each text whole"
        )
    return rows


@contextlib.contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except BadInputError as error:
        raise BadInputError(f"{place}: {error}") from error


def _name_right_choices(found: Sequence[FileRow], standard: Sequence[StandardRow]) -> None:
    """Makes each target the text of its choice. The whole file must name choices in one way."""
    ways = ["its text", "its letter", "its number from 0"]
    meanings = []
    for row, own in zip(found, standard, strict=True):
        meanings.append(meant := _meanings(own))
        if own.choices and not (ways := [way for way in ways if way in meant]):
            problem = "is missing" if own.target is None else f"is {excerpt(own.target, 60)}"
            raise BadInputError(
                f"{row.place}: the right choice {problem}. In every row alike, the target must be "
                "its text, its letter or its number from 0; --target_field names the column"
            )
    for row, own, meant in zip(found, standard, meanings, strict=True):
        if own.choices:
            if len({own.choices[meant[way]] for way in ways}) > 1:
                raise BadInputError(
                    f"{row.place}: the target {excerpt(own.target, 60)} could name a choice by "
                    f"{' or by '.join(ways)}; write the targets as letters, A for the first choice"
                )
            own.target = own.choices[meant[ways[0]]]


def _meanings(row: StandardRow) -> dict[str, int]:
    """The index of the choice that the target names, for each way in which it could name one."""
    word = str(row.target).strip()
    # A spreadsheet may write 1 as 1.0.
    spellings = [
        word,
        str(int(row.target) if row.target in (True, False) else answers.as_meant(word)),
    ]
    names = {
        "its text": [choice.strip() for choice in row.choices],
        "its letter": list(row.labels),
        "its number from 0": list(map(str, range(len(row.choices)))),
    }
    return {way: own.index(word) for way, own in names.items() for word in spellings if word in own}


def _row(found: FileRow, own: StandardRow, needs_target: bool) -> LanguageRow:
    given, target = own.given, own.target
    name = next(name for name in formats.TRL_INPUTS if name in given)
    is_chat = name == "messages" or (name == "prompt" and are_messages(given[name]))
    if not is_chat:
        refuse_chat_columns(given)
        if not isinstance(given[name], str):
            raise BadInputError(f"'{name}' must be text, and is {excerpt(given[name], 60)}")
    prompt = chat_in(given, messages_in(given, name)) if is_chat else given[name]
    row = LanguageRow(found.place, found.key, prompt, "", choices=own.choices)
    row = dataclasses.replace(row, read_from=own.read_from, has_parsed_cells=own.has_parsed_cells)

    if target is None and name == "messages":
        *before, last = prompt.messages
        if before and last["role"] == "assistant":
            prompt = prompt.with_messages(before)
            return dataclasses.replace(row, prompt=prompt, completion=[last], is_whole=True)
    if not (needs_target or _is_text(target) or (is_chat and are_messages(target))):
        return dataclasses.replace(row, completion=_completion("", prompt), is_open=True)
    if target is None and name != "prompt":
        return dataclasses.replace(row, completion=() if is_chat else "", is_whole=True)
    first, *others = (
        [target] if is_chat and are_messages(target) else _targets(target, found.columns)
    )
    return dataclasses.replace(
        row,
        completion=_completion(spaced(prompt, first) if own.choices else first, prompt),
        other_targets=others,
        rejected=None if own.rejected is None else _completion(own.rejected, prompt),
    )


def spaced(prompt: str | Chat, choice: str) -> str:
    """A choice follows a plain prompt after a space, unless either brings its own."""
    needs_one = isinstance(prompt, str) and not (prompt[-1:].isspace() or choice[0].isspace())
    return " " * needs_one + choice


def _completion(target: Any, prompt: str | Chat) -> str | Messages:
    if isinstance(prompt, str):
        return str(target)
    messages = target if are_messages(target) else [{"role": "assistant", "content": target}]
    return messages_in({"completion": messages}, "completion")


def _is_text(target: Any) -> bool:
    targets = target if isinstance(target, list) else [target]
    return bool(targets) and all(type(each) in (str, int, float) for each in targets)


def _targets(target: Any, columns: Mapping[str, Any]) -> list[str]:
    if target is None:
        raise BadInputError(
            f"the row has no target; --target_field names one of {listed(list(columns), 20)}"
        )
    if not _is_text(target):
        raise BadInputError(f"the model answers in text, but the target is {excerpt(target, 60)}")
    return list(map(str, target if isinstance(target, list) else [target]))


def with_shots(row: LanguageRow, shots: Sequence[LanguageRow]) -> LanguageRow:
    """The row with solved examples before its prompt: as earlier turns, or as paragraphs."""
    for each in (*shots, row):
        if not each.has_target or type(each.prompt) is not type(row.prompt):
            raise BadInputError(
                f"{each.place}: with few-shot examples, every row needs a prompt and a target, "
                "and all must be chats or all be text"
            )
    if isinstance(row.prompt, str):
        solved = (f"{shot.prompt}{shot.completion}" for shot in shots)
        prompt: str | Chat = BETWEEN_SHOTS.join([*solved, row.prompt])
    else:
        turns: list[Any] = []
        for shot in shots:
            assert isinstance(shot.prompt, Chat)
            turns += [*(m for m in shot.prompt.messages if m["role"] != "system"), *shot.completion]
        own, start = row.prompt.messages, int(row.prompt.messages[0]["role"] == "system")
        prompt = row.prompt.with_messages([*own[:start], *turns, *own[start:]])
    return dataclasses.replace(row, prompt=prompt, is_whole=False)
