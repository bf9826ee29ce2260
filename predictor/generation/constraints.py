"""Which tokens an answer may take next, under a grammar and `min_tokens`.

A set of tokens is an array of uint32 with a bit for each token, the lowest first. It has one bit
more than the vocabulary, with which llguidance says that the answer may end.
"""

import collections
import dataclasses
import functools
import threading
from collections.abc import Iterable

import llguidance
import numpy as np

from heartbeat.errors import BadInputError, excerpt
from predictor.generation.requests import Request
from predictor.text.codecs import Codec, WrittenIds
from predictor.text.tokenizer import Tokenizer, Vocabulary

_KEPT_GRAMMARS = 32
_KEPT_VOCABULARIES = 4
_SPECIAL_MARK = b"\xff"
# A tokenizer may put a space before a text. After this character, which joins nothing, it does not.
_LEAD = "\x02"

_indexing = threading.Lock()


class Matcher:
    """One answer's place in its grammar. Not thread-safe."""

    def __init__(self, matcher: llguidance.LLMatcher, forced: Iterable[int] = ()) -> None:
        self._matcher = matcher
        self.forced = collections.deque(forced)
        """The tokens that must come next. The matcher is already past them."""

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self.forced)

    @property
    def is_finished(self) -> bool:
        return not self.forced and self._matcher.is_stopped()

    def allowed(self) -> np.ndarray:
        """The tokens that may follow those that are forced."""
        return np.frombuffer(self._matcher.compute_bitmask(), np.uint32)

    def add(self, token: int) -> None:
        if self.forced:
            self.forced.popleft()
        else:
            self._matcher.consume_token(token)
            self.take_forced()

    def take_forced(self) -> None:
        if not self._matcher.is_stopped() and (tokens := self._matcher.compute_ff_tokens()):
            self._matcher.consume_tokens(tokens)
            self.forced.extend(tokens)

    def require_sound(self) -> None:
        """llguidance raises nothing. It gives up when a grammar is wrong or takes too much work."""
        if self._matcher.is_error():
            reason = excerpt(self._matcher.get_error(), 300)
            raise BadInputError(f"the grammar cannot be enforced: {reason}")


def compile_grammar(grammar: str, tokenizer: Tokenizer) -> Matcher:
    """Slow, and thread-safe. The result is shared, so use a copy of it. Raises BadInputError."""
    if not (index := index_vocabulary(tokenizer)):
        raise BadInputError("structured output needs a tokenizer, and this model has none")
    return _compile(index, grammar)


def index_vocabulary(tokenizer: Tokenizer) -> llguidance.LLTokenizer | None:
    """The first call for a tokenizer holds the interpreter lock for some tenths of a second."""
    if isinstance(tokenizer.codec, WrittenIds):
        return None
    with _indexing:
        return _index(
            _TokenizerKey(tokenizer.files.fingerprint, tokenizer.vocabulary, tokenizer.codec)
        )


@dataclasses.dataclass(frozen=True)
class _TokenizerKey:
    """Equal for the checkpoints of a run, unless their tokenizers differ."""

    fingerprint: str
    vocabulary: Vocabulary
    codec: Codec = dataclasses.field(compare=False)


@functools.lru_cache(_KEPT_VOCABULARIES)
def _index(key: _TokenizerKey) -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Spelling(key.codec, key.vocabulary)))


@functools.lru_cache(_KEPT_GRAMMARS)
def _compile(index: llguidance.LLTokenizer, grammar: str) -> Matcher:
    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = Matcher(llguidance.LLMatcher(index, grammar, log_level=0, limits=limits))
    matcher.take_forced()
    # The first mask is the slowest, and copies keep what it has worked out.
    matcher.allowed()
    matcher.require_sound()
    return matcher


class _Spelling:
    """A vocabulary as llguidance takes it, with the same bytes that the answer's text is made of.

    Its end token is one past the vocabulary, since each request has end tokens of its own.
    """

    bos_token_id = None

    def __init__(self, codec: Codec, vocabulary: Vocabulary) -> None:
        self._codec = codec
        specials = {*self._codec.special_ids, *vocabulary.ends}
        self.eos_token_id = vocabulary.size
        self.tokens = [
            _SPECIAL_MARK * (token in specials) + self._codec.bytes_of(token)
            for token in range(vocabulary.size)
        ]
        self._ids = {spelt: token for token, spelt in enumerate(self.tokens)}
        self._longest = max(map(len, self.tokens))
        self.tokens.append(_SPECIAL_MARK + b"<end of the answer>")
        self._lead_tokens = len(self._codec.encode(_LEAD))

    def __call__(self, text: bytes) -> list[int]:
        """The tokens for forced text: the tokenizer's own choice, if that spells it exactly."""
        ids = self._codec.encode(_LEAD + text.decode(errors="replace"))[self._lead_tokens :]
        if b"".join(self.tokens[each] for each in ids if each < self.eos_token_id) == text:
            return ids
        ids = []
        while text:
            starts = (text[:size] for size in range(self._longest, 0, -1))
            if not (longest := next(filter(self._ids.__contains__, starts), b"")):
                break
            ids.append(self._ids[longest])
            text = text[len(longest) :]
        return ids


def words_for(vocabulary: int) -> int:
    """The length of a set of tokens."""
    return vocabulary // 32 + 1


def banned_tokens(
    request: Request, position: int, vocabulary: int, matcher: Matcher | None
) -> np.ndarray | None:
    """Those that may not stand at `position`, the first place that the grammar does not force."""
    is_early = position - len(request.prompt) < request.min_tokens
    if not (matcher or is_early):
        return None
    ends = np.zeros(words_for(vocabulary), np.uint32)
    for token in request.ends:
        if 0 <= token < vocabulary:
            ends[token // 32] |= np.uint32(1 << token % 32)
    if not matcher:
        return ends
    allowed, end_bit = matcher.allowed().copy(), np.uint32(1 << vocabulary % 32)
    may_end = allowed[-1] & end_bit
    allowed[-1] &= ~end_bit
    if is_early and (others := allowed & ~ends).any():
        return ~others
    return ~(allowed | ends if may_end else allowed)
