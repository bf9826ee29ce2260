"""Random tokenizer folders give the ids and the text of transformers. CASE_SEED draws others."""

import functools
import itertools

import pytest

from predictor.models.hugging_face.tokenizer import CheckpointTokenizers
from predictor.text.messages import Chat
from predictor.text.stream import TextStream
from predictor.text.tokenizer import Prompt, PromptSettings
from runner.decode.scorers.example_files import FileRow
from runner.decode.scorers.language.examples import example_of
from runner.decode.scorers.language.formats import Reading
from runner.decode.scorers.language.rows import rows_of
from runner.decode.scorers.language.trainer_settings import TrainerSettings
from tests import runs
from tests.language.support import made

pytestmark = pytest.mark.parametrize(
    "style", ["byte_level", "metaspace", "sentencepiece", "merges"]
)


@functools.cache
def cases(style):
    path, answers = made(f"tokenizers-seed{runs.SEED}", "case_tokenizers")
    return [
        (
            name,
            CheckpointTokenizers(str(path / name), "", PromptSettings(), 400, 999).at(None),
            right,
        )
        for name, right in answers.items()
        if name.endswith(style)
    ]


def test_texts_get_the_same_ids_and_end_token(style):
    for name, tokenizer, right in cases(style):
        assert tokenizer.vocabulary.eos == right["eos"], name
        assert tokenizer.vocabulary.ends == {right["eos"], 2, 5}, name
        for each in right["texts"]:
            ids = tokenizer.encode(each["text"])
            assert ids == each["ids"], (name, each["text"])
            assert [*tokenizer.start, *ids, *tokenizer.codec.end] == each["framed"], name


def test_chats_get_the_same_ids(style):
    for name, tokenizer, right in cases(style):
        for each in right["chats"]:
            chat = Chat(each["messages"], each["variables"])
            assert list(tokenizer.from_chat(chat).ids) == each["ids"], (name, chat)


def test_streamed_text_and_offsets_are_exact(style):
    for name, tokenizer, right in cases(style):
        for each in (each for each in right["texts"] if each["ids"]):
            ids, start = [*tokenizer.start, *each["ids"]], len(tokenizer.start)
            assert tokenizer.echo(Prompt(each["text"], ids))[1][start:] == each["offsets"], name
            text, offsets = tokenizer.echo(Prompt("", ids))
            assert text == each["decoded"], name
            # Each token starts in the character where the bytes of those before it end.
            spelt = list(map(tokenizer.codec.bytes_of, each["ids"]))
            dropped = len(b"".join(spelt)) - len(text.encode())
            for offset, end in zip(offsets[start + 1 :], itertools.accumulate(spelt), strict=False):
                assert offset == len(end[dropped:].decode(errors="ignore")), (name, text)


def test_a_callers_special_token_is_the_same_text_as_with_split_special_tokens(style):
    for name, tokenizer, right in cases(style):
        specials = set(map(tokenizer.codec.id_of, tokenizer.codec.specials)) - {0}
        for each in right["texts"]:
            messages = [{"role": "user", "content": each["text"]}]
            ids = tokenizer.codec.guard.ids(messages, lambda given: given[0]["content"])
            assert specials.isdisjoint(ids), (name, each["text"])
            if specials.isdisjoint(each["as_text"]):
                assert ids == each["as_text"], (name, each["text"])
            else:
                assert tokenizer.decode(ids) == tokenizer.decode(each["as_text"]), name


def test_the_guard_leaves_the_templates_own_special_tokens_as_they_are(style):
    for name, tokenizer, right in cases(style):
        for chat in right["chats"]:
            text = tokenizer.render(Chat(chat["messages"], chat["variables"]), True).text
            spelt = [{"role": "user", "content": "<s>"}]
            assert tokenizer.codec.guard.ids(spelt, lambda _, text=text: text) == chat["ids"], name


def test_a_model_that_says_the_ids_of_a_target_matches_it_whatever_spaces_they_gain(style):
    target = "<|open|>old <|open|> é"
    (row,) = rows_of([FileRow("", 1, {"prompt": "the:", "target": target})], Reading())
    for name, tokenizer, _ in cases(style):
        example = example_of(row, tokenizer, TrainerSettings())
        said = example.ids[example.counted.index(True) :]
        text = "".join(map(TextStream(tokenizer.codec, example.question.prompt.ids).add, said))
        assert example.question.answer_in(text) == target, (name, text)
