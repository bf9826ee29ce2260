"""The ways between text and token ids: transformers', SentencePiece's, and ids written out."""

import abc
import functools
import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tokenizers

from heartbeat.errors import BadInputError, excerpt
from predictor.text.guard import SpecialTokenGuard, encoded

_TOKEN_ID = re.compile(r"[-+]?[0-9]{1,18}")
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level vocabularies write the bytes that do not print as the characters from 256 on.
_UNPRINTED = [byte for byte in range(256) if not chr(byte).isprintable() or byte == 32]
_AS_LATIN_1 = {256 + index: byte for index, byte in enumerate(_UNPRINTED)}


class PairForm(NamedTuple):
    """What a tokenizer makes of two texts: `start`, one, `middle`, the other, `end`."""

    middle: Sequence[int] = ()
    second_type: int = 0
    """The token type of the second text, and of the ids after it."""


class Codec(abc.ABC):
    """Thread-safe."""

    digest: str | None = None
    """A hash of the vocabulary's file."""
    named: Mapping[str, str] = {}
    """How its `bos_token`, `eos_token` and the like are spelt."""
    specials: Sequence[str] = ()
    special_ids: frozenset[int] = frozenset()
    start: Sequence[int] = ()
    end: Sequence[int] = ()
    """These two are the ids that the tokenizer itself would put round a text."""
    pair = PairForm()
    drops_first_space: bool
    """Whether a space at the start of a text's first token only marks that start."""

    @abc.abstractmethod
    def encode(self, text: str) -> list[int]:
        """It adds no token."""

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abc.abstractmethod
    def bytes_of(self, token: int) -> bytes:
        """What one token stands for in the middle of a text, which may be part of a character."""

    def id_of(self, spelling: str) -> int | None:
        return None


def are_ids(text: str) -> bool:
    return all(map(_TOKEN_ID.fullmatch, text.split()))


class WrittenIds(Codec):
    drops_first_space = True

    def encode(self, text: str) -> list[int]:
        for word in text.split():
            if not _TOKEN_ID.fullmatch(word):
                raise BadInputError(
                    f"'{excerpt(word, 40)}' is not a token id; separate ids with spaces, "
                    "or pass --spm_model or --tokenizer for text"
                )
        return list(map(int, text.split()))

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(map(str, ids))

    def bytes_of(self, token: int) -> bytes:
        return b" %d" % token


class SentencePieces(Codec):
    """SentencePiece itself, as Lingvo uses it."""

    def __init__(self, content: bytes, source: str) -> None:
        import sentencepiece

        self._pieces = pieces = sentencepiece.SentencePieceProcessor()
        try:
            pieces.load_from_serialized_proto(content)
        except (OSError, RuntimeError) as error:
            raise BadInputError(f"{source} is not a SentencePiece .model file") from error
        self.digest = hashlib.sha256(content).hexdigest()
        self.drops_first_space = pieces.encode("a", out_type=str)[0].startswith("\u2581")
        self.special_ids = frozenset(filter(pieces.is_control, range(pieces.get_piece_size())))

    def encode(self, text: str) -> list[int]:
        return self._pieces.encode(text.encode())

    def pieces_of(self, text: str) -> list[str]:
        return self._pieces.encode(text, out_type=str)

    def decode(self, ids: Sequence[int]) -> str:
        return self._pieces.decode(list(map(self._known, ids)))

    def bytes_of(self, token: int) -> bytes:
        if self._pieces.is_unknown(token := self._known(token)):
            return self.decode([token]).encode()
        piece = self._pieces.id_to_piece(token)
        return _lone_byte(piece) or piece.replace("\u2581", " ").encode()

    def _known(self, token: int) -> int:
        # A model's vocabulary is often padded beyond its tokenizer's.
        return token if token < self._pieces.get_piece_size() else self._pieces.unk_id()


class HuggingFaceCodec(Codec):
    """A tokenizer of the `tokenizers` library. Special tokens are read and written as spelt."""

    def __init__(
        self,
        tokenizer: tokenizers.Tokenizer,
        digest: str,
        named: Mapping[str, str],
        start: Sequence[int],
        end: Sequence[int],
    ) -> None:
        self.pair = _pair_form(tokenizer)
        # A post-processor would also trim the spaces from the spans.
        tokenizer.post_processor = None
        self._own = tokenizer
        self.digest, self.named, self.start, self.end = digest, named, start, end
        self._added = tokenizer.get_added_tokens_decoder()
        self.specials = [token.content for token in self._added.values() if token.special]
        self.special_ids = frozenset(id_ for id_, token in self._added.items() if token.special)
        self._is_byte_level = "ByteLevel" in repr(tokenizer.decoder)
        self._has_byte_pieces = "ByteFallback" in repr(tokenizer.decoder)
        self._bytes: dict[int, bytes] = {}
        self._letter = self.encode("a")[-1:]
        spaced = self.encode("a a")[len(self.encode("a")) :]
        self.drops_first_space = not self.decode(spaced).startswith(" ")

    @functools.cached_property
    def guard(self) -> SpecialTokenGuard:
        return SpecialTokenGuard(self._own)

    def encode(self, text: str) -> list[int]:
        return encoded(self._own, text).ids

    def encode_each(self, texts: Sequence[str]) -> list[list[int]]:
        return [each.ids for each in self._own.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._own.decode(list(ids), skip_special_tokens=False)

    def bytes_of(self, token: int) -> bytes:
        if token not in self._bytes:
            self._bytes[token] = self._spelt(token)
        return self._bytes[token]

    def spans(self, text: str) -> list[tuple[int, int]]:
        """The characters of `text` that each of its tokens came from."""
        return encoded(self._own, text).offsets

    def id_of(self, spelling: str) -> int | None:
        return self._own.token_to_id(spelling)

    def _spelt(self, token: int) -> bytes:
        added, piece = self._added.get(token), self._own.id_to_token(token) or ""
        if added and (added.special or self._is_byte_level):
            return added.content.encode()
        if self._is_byte_level:
            return piece.translate(_AS_LATIN_1).encode("latin-1", "replace")
        if self._has_byte_pieces and (byte := _lone_byte(piece)):
            return byte
        # Only the decoder knows how it joins a token to the one before.
        before = self.decode(self._letter)
        return self.decode([*self._letter, token])[len(before) :].encode()


def _pair_form(tokenizer: tokenizers.Tokenizer) -> PairForm:
    marked = tokenizer.encode("a", "a")
    texts = marked.sequence_ids
    if 0 not in texts or 1 not in texts:
        return PairForm()
    end_of_first, second = texts.index(0) + texts.count(0), texts.index(1)
    return PairForm(marked.ids[end_of_first:second], marked.type_ids[second])


def _lone_byte(piece: str) -> bytes:
    return bytes.fromhex(byte[1]) if (byte := _BYTE_PIECE.fullmatch(piece)) else b""
