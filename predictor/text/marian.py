"""Marian's tokenizer: a SentencePiece model for each language, and one vocabulary for both."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from heartbeat.errors import BadInputError
from predictor.text.codecs import Codec, SentencePieces

FILES = "source.spm", "target.spm"
_USUAL_TOKENS = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
_LANGUAGE_CODE = re.compile(r">>.*?<<", re.S)


class MarianCodec(Codec):
    drops_first_space = True

    def __init__(
        self, contents: Mapping[str, bytes], settings: Mapping[str, Any], digest: str
    ) -> None:
        """`contents` has `FILES` and vocab.json."""
        if settings.get("separate_vocabs"):
            raise BadInputError("separate_vocabs is not implemented")
        self._source, self._target = (SentencePieces(contents[name], name) for name in FILES)
        vocabulary = json.loads(contents["vocab.json"])
        given = {name: settings.get(name) or usual for name, usual in _USUAL_TOKENS.items()}
        self.named = {k: v if isinstance(v, str) else v["content"] for k, v in given.items()}
        added = {int(id_): each for id_, each in settings.get("added_tokens_decoder", {}).items()}
        marked = [each["content"] for each in added.values() if each.get("special")]
        self.specials, self.digest = [*self.named.values(), *marked], digest
        self._ids = {**vocabulary, **{each["content"]: id_ for id_, each in added.items()}}
        self._pieces = {id_: piece for piece, id_ in self._ids.items()}
        self.special_ids = frozenset(self._ids[each] for each in self.specials if each in self._ids)
        self._unknown = self._ids[self.named["unk_token"]]
        self.end = [self._ids[self.named["eos_token"]]]
        whole = {*self.specials, *(each["content"] for each in added.values())}
        longest_first = map(re.escape, sorted(whole, key=len, reverse=True))
        self._whole = re.compile(f"({'|'.join(longest_first)})")

    def encode(self, text: str) -> list[int]:
        return self._encoded(text, self._source)

    def encode_target(self, text: str) -> list[int]:
        return self._encoded(text, self._target)

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self.bytes_of, ids)).decode().strip()

    def bytes_of(self, token: int) -> bytes:
        return self._pieces.get(token, "").replace("\u2581", " ").encode()

    def id_of(self, spelling: str) -> int | None:
        return self._ids.get(spelling)

    def _encoded(self, text: str, model: SentencePieces) -> list[int]:
        pieces = []
        for index, part in enumerate(self._whole.split(text)):
            if index % 2:
                pieces.append(part)
            elif code := _LANGUAGE_CODE.match(part):
                # A model of many languages is told which to write, as in `>>fra<< Good day`.
                pieces += [code[0], *model.pieces_of(part[code.end() :])]
            else:
                pieces += model.pieces_of(part)
        return [self._ids.get(piece, self._unknown) for piece in pieces]
