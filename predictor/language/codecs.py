"""The ways between text and token ids: SentencePiece, tokenizer.json, and ids written out."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Protocol

from heartbeat.errors import BadInputError, excerpt

_TOKEN_ID = re.compile(r"[-+]?[0-9]{1,18}")
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level vocabularies write the bytes that do not print as the characters from 256 on.
_UNPRINTED = [byte for byte in range(256) if not chr(byte).isprintable() or byte == 32]
_AS_LATIN_1 = {256 + index: byte for index, byte in enumerate(_UNPRINTED)}


class Codec(Protocol):
    """Thread-safe."""

    digest: str | None
    specials: Mapping[str, int]
    """The tokens that mark a text's structure, by how a chat template writes them."""

    def encode(self, text: str) -> list[int]:
        """It adds no token."""

    def encode_marked(self, text: str) -> list[int]:
        """The same, where `specials` are written out."""

    def decode(self, ids: Sequence[int]) -> str:
        """Without special tokens."""

    def bytes_of(self, token: int) -> bytes:
        """What one token stands for in the middle of a text, which may be part of a character."""


def are_ids(text: str) -> bool:
    return all(map(_TOKEN_ID.fullmatch, text.split()))


class WrittenIds:
    digest: str | None = None
    specials: Mapping[str, int] = {}

    def encode(self, text: str) -> list[int]:
        for word in text.split():
            if not _TOKEN_ID.fullmatch(word):
                raise BadInputError(
                    f"'{excerpt(word, 40)}' is not a token id; separate ids with spaces, "
                    "or pass --spm_model or --tokenizer for text"
                )
        return list(map(int, text.split()))

    encode_marked = encode

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(map(str, ids))

    def bytes_of(self, token: int) -> bytes:
        return b" %d" % token


class SentencePieces:
    def __init__(self, content: bytes, source: str) -> None:
        import sentencepiece

        self._pieces = pieces = sentencepiece.SentencePieceProcessor()
        try:
            pieces.load_from_serialized_proto(content)
        except (OSError, RuntimeError) as error:
            raise BadInputError(f"{source} is not a SentencePiece .model file") from error
        self.digest: str | None = hashlib.sha256(content).hexdigest()
        controls = filter(pieces.is_control, range(pieces.get_piece_size()))
        self.specials: Mapping[str, int] = {pieces.id_to_piece(each): each for each in controls}

    def encode(self, text: str) -> list[int]:
        return self._pieces.encode(text.encode())

    def encode_marked(self, text: str) -> list[int]:
        parts = re.split(f"({pattern_of(self.specials)})", text)
        return [
            token
            for index, part in enumerate(parts)
            for token in ([self.specials[part]] if index % 2 else self.encode(part))
        ]

    def decode(self, ids: Sequence[int]) -> str:
        return self._pieces.decode(list(map(self._known, ids)))

    def bytes_of(self, token: int) -> bytes:
        return _piece_bytes(self._pieces.id_to_piece(self._known(token)))

    def _known(self, token: int) -> int:
        # A model's vocabulary is often padded beyond its tokenizer's.
        return token if token < self._pieces.get_piece_size() else self._pieces.unk_id()


class TokenizerJson:
    def __init__(self, content: bytes, source: str) -> None:
        import tokenizers

        try:
            self._own = own = tokenizers.Tokenizer.from_buffer(content)
        except Exception as error:  # The library has no narrower class.
            raise BadInputError(f"{source} is not a tokenizer.json: {excerpt(error)}") from error
        own.no_truncation()
        own.no_padding()
        self.digest: str | None = hashlib.sha256(content).hexdigest()
        self._added = own.get_added_tokens_decoder()
        self.specials: Mapping[str, int] = {
            token.content: id_ for id_, token in self._added.items() if token.special
        }
        self._is_byte_level = "ByteLevel" in repr(own.decoder)
        marked = own.encode("a")
        inside = [index for index, text in enumerate(marked.sequence_ids) if text is not None]
        self.start: list[int] = marked.ids[: inside[0]] if inside else marked.ids
        """What it would itself put before a text."""

    def encode(self, text: str) -> list[int]:
        text.encode()  # The library's own error for a lone surrogate does not say so.
        # Only the call for a batch lets other threads run.
        return self._own.encode_batch([text], add_special_tokens=False)[0].ids

    encode_marked = encode

    def decode(self, ids: Sequence[int]) -> str:
        return self._own.decode(list(ids))

    def bytes_of(self, token: int) -> bytes:
        piece = self._own.id_to_token(token) or ""
        if token in self._added:
            return piece.encode()
        if self._is_byte_level:
            return piece.translate(_AS_LATIN_1).encode("latin-1", "replace")
        return _piece_bytes(piece)


def pattern_of(specials: Mapping[str, int]) -> str:
    return "|".join(map(re.escape, sorted(specials, key=len, reverse=True))) or "(?!)"


def _piece_bytes(piece: str) -> bytes:
    byte = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("\u2581", " ").encode()
