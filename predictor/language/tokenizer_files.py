"""Finds a run's tokenizer and chat template, as transformers and SentencePiece write them."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from heartbeat.errors import BadInputError, excerpt
from predictor import files
from predictor.language.chat import ChatTemplate
from predictor.language.codecs import Codec, SentencePieces, TokenizerJson
from predictor.language.prompts import PromptSettings

_NAMES = ("tokenizer.json", "tokenizer.model")


class TokenizerFiles(NamedTuple):
    codec: Codec | None = None
    template: ChatTemplate | None = None
    config: Mapping[str, Any] = {}
    """Its tokenizer_config.json."""

    def token(self, name: str) -> int | None:
        """Such as `eos_token`."""
        return self.codec.specials.get(_spelling(self.config.get(name))) if self.codec else None


def find_tokenizer(settings: PromptSettings, directories: Sequence[str]) -> TokenizerFiles:
    """The one that a flag names, or else the first in `directories`."""
    if settings.spm_model and settings.tokenizer:
        raise BadInputError("pass one of --spm_model and --tokenizer")
    if settings.spm_model:
        content = _read(settings.spm_model, "--spm_model")
        return TokenizerFiles(SentencePieces(content, f"--spm_model {settings.spm_model}"))
    named = settings.tokenizer and files.absolute(settings.tokenizer)
    paths = [os.path.join(d, name) for d in ([named] if named else directories) for name in _NAMES]
    if not (path := next(filter(files.exists, paths), named)):
        return TokenizerFiles()
    if files.is_directory(path):
        raise BadInputError(f"--tokenizer {path} holds no {' or '.join(_NAMES)}")
    kind = TokenizerJson if path.lower().endswith(".json") else SentencePieces
    codec: Codec = kind(_read(path, "the tokenizer"), path)
    config = read_json(os.path.join(os.path.dirname(path), "tokenizer_config.json"))
    return TokenizerFiles(codec, _template(os.path.dirname(path), config), config)


def read_json(path: str) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        content = json.loads(files.read_bytes(path)) if files.exists(path) else {}
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"{path} is not valid JSON: {excerpt(error)}") from error
    if not isinstance(content, dict):
        raise BadInputError(f"{path} must hold a JSON object")
    return content


def _template(directory: str, config: Mapping[str, Any]) -> ChatTemplate | None:
    source = config.get("chat_template")
    if files.exists(path := os.path.join(directory, "chat_template.jinja")):
        source = _read(path, "the chat template").decode("utf-8-sig", "replace")
    elif isinstance(source, list):
        named = (each for each in source if isinstance(each, dict))
        source = next((each.get("template") for each in named if each.get("name") == "default"), "")
    names = {key: _spelling(value) for key, value in config.items() if key.endswith("_token")}
    return ChatTemplate(source, names) if source and isinstance(source, str) else None


def _spelling(token: Any) -> str:
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else ""


def _read(path: str, what: str) -> bytes:
    try:
        return files.read_bytes(path)
    except files.FILE_ERRORS as error:
        raise BadInputError(f"cannot read {what}: {excerpt(files.reason(error))}") from error
