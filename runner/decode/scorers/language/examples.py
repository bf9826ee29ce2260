"""A row as a checkpoint's tokenizer makes it: the ids that TRL would feed, and those it scores."""

import dataclasses
import itertools
import operator
import uuid
from collections.abc import Sequence

from heartbeat.errors import BadInputError, ContextError
from predictor.text.chat_template import Rendered
from predictor.text.codecs import HuggingFaceCodec
from predictor.text.guard import pattern_of
from predictor.text.messages import Chat
from predictor.text.reply import END_THINK, THINK
from predictor.text.stream import TextStream
from predictor.text.tokenizer import Prompt, Tokenizer
from runner.decode.scorers.language.formats import shared
from runner.decode.scorers.language.rows import LanguageRow, spaced
from runner.decode.scorers.language.trainer_settings import TrainerSettings

_PLACEHOLDER = uuid.uuid4().hex


@dataclasses.dataclass(frozen=True)
class AnswerFormat:
    """The text that a chat template puts around an answer, which metrics must leave out."""

    before: str = ""
    after: str = ""
    ends: tuple[str, ...] = ()
    """The special tokens that end the answer."""
    reasoning_end: str = ""
    starts_reasoning: bool = False
    """Whether the prompt has opened the reasoning."""

    def is_unfinished(self, text: str) -> bool:
        """Whether the text ends in the middle of its reasoning."""
        has_begun = self.starts_reasoning or text.lstrip().startswith(THINK)
        return bool(self.reasoning_end) and has_begun and self.reasoning_end not in text

    def reasoning_in(self, text: str) -> str:
        if not self.is_unfinished(text):
            text = text.rpartition(self.reasoning_end)[0] if self.reasoning_end else ""
        return text.strip().removeprefix(THINK).strip()

    def answer_in(self, text: str) -> str:
        for end in self.ends:
            text = text.partition(end)[0]
        if self.reasoning_end:
            text = text.rpartition(self.reasoning_end)[2]
        return text.strip().removeprefix(self.before).removesuffix(self.after).strip()


@dataclasses.dataclass(frozen=True)
class Question:
    """The part of an example that the model answers."""

    prompt: Prompt
    format: AnswerFormat
    targets: Sequence[str]
    taught: str
    """The first target as its tokens spell it. A tokenizer may add spaces beside a special one."""
    calls_a_tool: bool = False

    def answer_in(self, text: str) -> str:
        answer = self.format.answer_in(text)
        differs_in_spaces = "".join(answer.split()) == "".join(self.targets[0].split())
        return self.targets[0] if answer == self.taught and differs_in_spaces else answer


@dataclasses.dataclass(frozen=True)
class LanguageExample:
    row: LanguageRow
    ids: Sequence[int]
    counted: Sequence[bool]
    """Whether each id counts in the loss. None does if the trainer would have dropped the row."""
    question: Question | None
    candidates: Sequence[tuple[Sequence[int], int]] = ()
    """For each choice, or each side of a pair: the ids, and the first that is scored."""

    def shown(self, tokenizer: Tokenizer) -> str:
        """Its text, with marks round the tokens that are scored."""
        stream, pieces = TextStream(tokenizer.codec), []
        for counts, run in itertools.groupby(
            zip(self.counted, self.ids, strict=True), lambda p: p[0]
        ):
            text = "".join(stream.add(id_) for _, id_ in run)
            pieces.append(f"«{text}»" if counts else text)
        return "".join(pieces)


def example_of(
    row: LanguageRow, tokenizer: Tokenizer, trainer: TrainerSettings, reasoning_end: str = ""
) -> LanguageExample:
    """Tokenises a row. Raises BadInputError if the tokenizer cannot take it."""
    counts_prompt = trainer.counts_prompt(row.is_whole, isinstance(row.prompt, Chat))
    if not (row.has_target or isinstance(row.prompt, str) or counts_prompt):
        raise BadInputError("the row has no target; --target_field names another field")
    if isinstance(row.prompt, str):
        ids, prompt_ids = _of_text(row.prompt, str(row.completion), tokenizer)
    else:
        chat = _joined(row.prompt, row)
        whole = tokenizer.render(chat, opens_reply=False)
        ids = tokenizer.encode_whole(whole.text)
        opening = tokenizer.render(row.prompt, opens_reply=True).text if row.has_target else ""
        prompt_ids = tokenizer.encode_whole(opening)
    # A token may span the joint, and is then the target's.
    given = shared(prompt_ids, ids) if row.has_target else 0
    if max(given, 1) >= len(ids):
        raise BadInputError("the target adds no token to the prompt")

    counted = [counts_prompt or index >= given for index in range(len(ids))]
    if trainer.counts_only_the_assistant and isinstance(row.prompt, Chat):
        first = 0 if counts_prompt else len(row.prompt.messages)
        counted = list(map(operator.and_, counted, _of_assistant(chat, first, whole, tokenizer)))
    question = None
    if row.has_target:
        question = _question(row, prompt_ids, ids[given:], tokenizer, reasoning_end)
    ids, counted = ids[trainer.kept()], counted[trainer.kept()]
    if len(ids) > tokenizer.limit:
        raise ContextError(f"the row has {len(ids)} tokens, and the limit is {tokenizer.limit}")
    # Nothing comes before the first token, so it has no probability.
    return LanguageExample(row, ids, [False, *counted[1:]], question, _candidates(row, tokenizer))


def _candidates(row: LanguageRow, tokenizer: Tokenizer) -> list[tuple[Sequence[int], int]]:
    """A pair's sides are scored with their end tokens, as in DPO. Choices are scored without."""
    if row.rejected is not None:
        sides = (row.answered(side) for side in (row.completion, row.rejected))
        examples = (example_of(side, tokenizer, TrainerSettings()) for side in sides)
        return [(each.ids, each.counted.index(True)) for each in examples]
    if not row.choices:
        return []
    if isinstance(prompt := row.prompt, str):
        texts = prompt.rstrip(), *(prompt + spaced(prompt, choice) for choice in row.choices)
        opening, *wholes = (_of_text(text, "", tokenizer)[1] for text in texts)
    else:
        before = _around_answer(prompt, tokenizer)[0]
        opening, *wholes = (tokenizer.encode_whole(before + each) for each in ("", *row.choices))
    # Scored from one place, so that they can be compared even if one has merged with the prompt.
    first = max(min(shared(opening, ids) for ids in wholes), 1)
    if any(len(ids) <= first for ids in wholes):
        raise BadInputError("a choice adds no token to the prompt")
    return [(ids, first) for ids in wholes]


def _of_text(prompt: str, completion: str, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids of the whole, and of the prompt. No start or end token is added a second time."""
    codec, vocabulary = tokenizer.codec, tokenizer.vocabulary
    bos, eos = codec.named.get("bos_token"), codec.named.get("eos_token", "")
    has_bos = bos and prompt.startswith(bos)
    start, end = ([], []) if has_bos else (tokenizer.start, list(codec.end))
    if not eos and vocabulary.eos < vocabulary.size:
        end = [vocabulary.eos]
    text = prompt + completion
    ids = tokenizer.encode_whole(text if text.endswith(eos) else text + eos)
    return [*start, *ids, *end], [*start, *tokenizer.encode_whole(prompt)]


def _joined(chat: Chat, row: LanguageRow) -> Chat:
    assert not isinstance(row.completion, str)
    return chat.with_messages([*chat.messages, *row.completion])


def _of_assistant(chat: Chat, first: int, whole: Rendered, tokenizer: Tokenizer) -> list[bool]:
    """Whether each token of `whole` is the assistant's, from the message at index `first` on."""
    assert isinstance(tokenizer.codec, HuggingFaceCodec)
    turns = whole.generated or [
        _turn(chat, index, whole.text, tokenizer)
        for index, message in enumerate(chat.messages)
        if index >= first and message["role"] == "assistant"
    ]
    return [
        any(start < turn_end and turn_start < end for turn_start, turn_end in turns)
        for start, end in tokenizer.codec.spans(whole.text)
    ]


def _turn(chat: Chat, index: int, whole: str, tokenizer: Tokenizer) -> tuple[int, int]:
    """Where a message is in the text, for a template with no `{% generation %}` blocks."""
    before = tokenizer.render(chat.with_messages(chat.messages[:index]), True).text
    after = tokenizer.render(chat.with_messages(chat.messages[: index + 1]), False).text
    if not whole.startswith(after):
        raise BadInputError(
            "the loss is on the assistant's turns, but the template rewrites earlier turns and has "
            "no {% generation %} blocks; train with a template that has them, or give each row a "
            "'prompt' and a 'completion'"
        )
    return shared(before, after), len(after)


def _question(
    row: LanguageRow,
    prompt_ids: Sequence[int],
    taught_ids: Sequence[int],
    tokenizer: Tokenizer,
    reasoning_end: str,
) -> Question:
    stream = TextStream(tokenizer.codec, prompt_ids)
    until_end = itertools.takewhile(lambda id_: id_ not in tokenizer.vocabulary.ends, taught_ids)
    taught = "".join(map(stream.add, until_end))
    eos = tokenizer.codec.named.get("eos_token")
    form, calls_a_tool = AnswerFormat(ends=(eos,) if eos else ()), False
    if isinstance(row.prompt, str):
        prompt, target = Prompt(row.prompt, prompt_ids), str(row.completion)
    else:
        assert not isinstance(row.completion, str)
        prompt = Prompt(row.prompt.messages[-1].get("content", ""), prompt_ids, is_chat=True)
        form, message = _format_of_turn(row.prompt, form.ends, tokenizer), row.completion[0]
        # Only the template knows how a call of a tool is written.
        calls_a_tool = bool(message.get("tool_calls"))
        target = taught if calls_a_tool else message["content"]
    if reasoning_end:
        is_open = form.starts_reasoning or prompt.text.rstrip().endswith(THINK)
        form = dataclasses.replace(form, reasoning_end=reasoning_end, starts_reasoning=is_open)
    targets = list(map(form.answer_in, (target, *row.other_targets)))
    return Question(prompt, form, targets, form.answer_in(taught), calls_a_tool)


def _around_answer(chat: Chat, tokenizer: Tokenizer) -> tuple[str, str]:
    """The text before and after an answer, found by rendering a turn that holds a placeholder."""
    turn = {"role": "assistant", "content": _PLACEHOLDER}
    text = tokenizer.render(chat.with_messages([*chat.messages, turn]), opens_reply=False).text
    before, _, after = text.partition(_PLACEHOLDER)
    return before, after


def _format_of_turn(chat: Chat, ends: tuple[str, ...], tokenizer: Tokenizer) -> AnswerFormat:
    assert tokenizer.template
    opening = tokenizer.render(chat, opens_reply=True).text
    before, after = _around_answer(chat, tokenizer)
    if end := pattern_of(tokenizer.codec.specials).search(after):
        after, ends = after[: end.start()], (*ends, end[0])
    return AnswerFormat(
        before[len(opening) :].strip() if before.startswith(opening) else "",
        after.strip(),
        ends,
        END_THINK * any(END_THINK in source for source in tokenizer.template.sources.values()),
        opening.rstrip().endswith(THINK),
    )
