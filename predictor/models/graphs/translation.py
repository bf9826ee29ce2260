"""An Inference() for Lingvo's translation tasks, which have none: text in, translation out."""

import sys
from typing import Any

import tensorflow.compat.v1 as tf1
from lingvo.core import py_utils, tokenizers

_WORD_START = "\u2581"
_MOST_TOKENS = 1024


def add_inference(task_params: Any) -> bool:
    """Puts a subclass that has one in the task's place. False if it is not a translation task."""
    task, stock = task_params.cls, sys.modules.get("lingvo.tasks.mt.model")
    if not (stock and issubclass(task, stock.MTBaseModel)):
        return False
    members = {"Inference": _inference, "__module__": task.__module__}
    task_params.cls = type(task)(task.__name__, (task,), members)
    return True


def _inference(task: Any) -> dict[str, Any]:
    known = task.input_generator.tokenizer_dict
    with tf1.name_scope("inference"):
        text = tf1.placeholder(tf1.string, [None], "text")
        ids, paddings = _encode(known.get("src") or known["default"], text)
        end = tf1.fill([tf1.size(text), 1], task.params.decoder.target_eos_id)
        ones = tf1.ones_like(end, paddings.dtype)
        decoded = task.Decode(
            py_utils.NestedMap(
                src=py_utils.NestedMap(ids=ids, paddings=paddings),
                # Decode wants a reference, which it only copies to its outputs.
                tgt=py_utils.NestedMap(ids=end, labels=end, weights=ones, paddings=1 - ones),
            )
        )
        fetches = {
            "translation": _unsegmented(decoded["topk_decoded"][:, 0]),
            "score": decoded["topk_scores"][:, 0],
        }
    return {"default": (fetches, {"text": text})}


def _encode(tokenizer: Any, text: Any) -> tuple[Any, Any]:
    """Ids that close with the end token, and their paddings, as wide as the longest sentence."""
    pieces = _pieces_of(tokenizer)
    # Lingvo's recipes cut their data into word pieces beforehand, and only look those up.
    if _WORD_START in pieces and not tokenizer.params.load_token_ids_from_vocab:
        params = tokenizers.WpmTokenizer.Params().Set(name="word_pieces")
        for name in ("target_unk_id", "target_sos_id", "target_eos_id"):
            params.Set(**{name: tokenizer.params.Get(name)})
        tokenizer = params.Set(vocab_filepath=tokenizer.params.token_vocab_filepath).Instantiate()
    elif any(piece.startswith(_WORD_START) for piece in pieces):
        text = tf1.strings.regex_replace(text, rf"{_WORD_START}?(\S+)", rf"{_WORD_START}\1")
    text = tf1.strings.strip(tf1.strings.regex_replace(text, r"\s+", " "))
    _, ids, paddings = tokenizer.StringsToIds(text, _MOST_TOKENS + 1, external_append_eos=True)
    width = tf1.cast(tf1.reduce_max(tf1.reduce_sum(1 - paddings, 1)), tf1.int32)
    # The tokenizer would cut a longer one short in silence.
    too_long = f"a sentence has more than {_MOST_TOKENS} tokens"
    with tf1.control_dependencies([tf1.Assert(width <= _MOST_TOKENS, [too_long])]):
        return ids[:, :width], paddings[:, :width]


def _pieces_of(tokenizer: Any) -> list[str]:
    """The vocabulary of a tokenizer that only looks words up. Empty for any other."""
    is_plain = type(tokenizer) is tokenizers.VocabFileTokenizer
    if not (is_plain and (path := tokenizer.params.token_vocab_filepath)):
        return []
    return [
        cell for line in py_utils.ReadFileLines(path) for cell in tf1.compat.as_text(line).split()
    ]


def _unsegmented(text: Any) -> Any:
    joined = tf1.strings.regex_replace(tf1.strings.regex_replace(text, " ", ""), _WORD_START, " ")
    is_in_pieces = tf1.strings.regex_full_match(text, f"(?s).*{_WORD_START}.*")
    return tf1.strings.strip(tf1.where(is_in_pieces, joined, text))
