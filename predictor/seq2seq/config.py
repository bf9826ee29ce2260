"""A checkpoint's generation_config.json, with transformers' meaning for each field."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from heartbeat.errors import BadInputError, excerpt
from predictor.generation.settings import MOST_BEAMS
from predictor.layers.config import not_implemented

USUAL_MAX_TOKENS = 256
# Fields that would change the answer, by the value with which they change nothing.
_NEUTRAL_AT_ONE = "encoder_repetition_penalty guidance_scale num_beam_groups repetition_penalty"
_NEUTRAL_WHEN_OFF = """compression_ratio_threshold condition_on_prev_tokens constraints do_sample
    dola_layers encoder_no_repeat_ngram_size exponential_decay_length_penalty force_words_ids
    force_unique_generate_call logprob_threshold max_time no_speech_threshold penalty_alpha
    sequence_bias stop_strings token_healing watermarking_config"""
_NEUTRAL = dict.fromkeys(_NEUTRAL_AT_ONE.split(), 1) | dict.fromkeys(_NEUTRAL_WHEN_OFF.split(), 0)

Ids = tuple[int, ...]


class Fields:
    """Every method raises a BadInputError that names the field."""

    def __init__(self, given: Mapping[str, Any], vocab_size: int) -> None:
        self.given = {name: value for name, value in given.items() if value is not None}
        self._vocab_size = vocab_size

    def count(self, name: str, default: int = 0, least: int = 0, most: int = 2**31) -> int:
        value = self.given.get(name, default)
        if type(value) is not int or not least <= value <= most:
            raise self.wrong(name, f"a whole number from {least} to {most}")
        return value

    def ids(self, name: str) -> Ids:
        return self.checked_ids(name, self.given.get(name, []))

    def checked_ids(self, name: str, value: Any) -> Ids:
        """`value` is a part of the field, and is one id or a list of them."""
        ids = tuple(value) if isinstance(value, list) else (value,)
        if not all(type(each) is int and 0 <= each < self._vocab_size for each in ids):
            raise self.wrong(name, f"made of ids from 0 to {self._vocab_size - 1}")
        return ids

    def of_type(self, name: str, kind: type) -> Any:
        if not isinstance(value := self.given.get(name, kind()), kind):
            raise self.wrong(name, f"a {kind.__name__}")
        return value

    def wrong(self, name: str, wanted: str) -> BadInputError:
        given = excerpt(repr(self.given.get(name)), 60)
        return BadInputError(f"{name} must be {wanted}, and is {given}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerationConfig:
    """A length counts the decoder's first tokens too, unless its name says `new`. 0 is no limit."""

    start: int
    ends: Ids
    num_beams: int = 1
    max_length: int = 0
    max_new_tokens: int = 0
    min_length: int = 0
    min_new_tokens: int = 0
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    no_repeat_ngram_size: int = 0
    forced_bos: Ids = ()
    forced_eos: Ids = ()
    suppress_tokens: Ids = ()
    begin_suppress_tokens: Ids = ()
    bad_words: tuple[Ids, ...] = ()
    renormalize_logits: bool = False

    @classmethod
    def of(cls, fields: Fields) -> "GenerationConfig":
        given = fields.given
        for name, neutral in _NEUTRAL.items():
            if name in given and (given[name] or 0) != neutral:
                raise not_implemented(name, given[name])
        start = fields.ids("decoder_start_token_id") or fields.ids("bos_token_id")
        if len(start) != 1:
            raise fields.wrong("decoder_start_token_id", "one id")
        penalty = given.get("length_penalty", 1.0)
        if type(penalty) not in (int, float) or not math.fabs(penalty) <= 50:
            raise fields.wrong("length_penalty", "a number from -50 to 50")
        if given.get("early_stopping", False) not in (True, False, "never"):
            raise fields.wrong("early_stopping", "true, false or 'never'")
        ends, words = fields.ids("eos_token_id"), fields.of_type("bad_words_ids", list)
        bad_words = [fields.checked_ids("bad_words_ids", each) for each in words]
        lengths = "max_length", "max_new_tokens", "min_length", "min_new_tokens"
        counts: dict[str, Any] = {n: fields.count(n) for n in (*lengths, "no_repeat_ngram_size")}
        return cls(
            start=start[0],
            ends=ends,
            num_beams=fields.count("num_beams", 1, 1, MOST_BEAMS),
            **counts,
            length_penalty=penalty,
            early_stopping=given.get("early_stopping", False),
            forced_bos=fields.ids("forced_bos_token_id"),
            forced_eos=fields.ids("forced_eos_token_id"),
            suppress_tokens=fields.ids("suppress_tokens"),
            begin_suppress_tokens=fields.ids("begin_suppress_tokens"),
            # An end token alone is never a bad word.
            bad_words=tuple(w for w in bad_words if w and not (len(w) == 1 and w[0] in ends)),
            renormalize_logits=bool(given.get("renormalize_logits")),
        )

    @property
    def candidates(self) -> int:
        """The continuations that a step needs, so that enough go on even if every beam ends."""
        return max(2, 1 + len(self.ends)) * self.num_beams

    @property
    def max_tokens(self) -> int:
        """The most that may follow a lone start token."""
        if self.max_new_tokens or not self.max_length:
            return self.max_new_tokens or USUAL_MAX_TOKENS
        return max(self.max_length - 1, 1)
