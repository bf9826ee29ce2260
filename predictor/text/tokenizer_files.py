"""Reads a tokenizer and its chat template from the files that transformers would read."""

import dataclasses
import hashlib
import json
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Tokenizer, processors

from heartbeat.errors import BadInputError, MissingTokenizerError, excerpt
from predictor import files
from predictor.checkpoints.layouts.hugging_face import TEMPLATES_FOLDER, model_files
from predictor.text import marian, tokenizer_classes
from predictor.text.chat_template import ChatTemplate
from predictor.text.codecs import Codec, HuggingFaceCodec, SentencePieces

_JSON, _PIECES, _VOCABULARY, _MERGES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
)
_CONFIG, _SPECIALS, _ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
_TEMPLATE = "chat_template.jinja"
_WORD_PIECES = "vocab.txt"
_VOCABULARIES = _JSON, _PIECES, _VOCABULARY, _WORD_PIECES
_SETTINGS = _CONFIG, _SPECIALS, _ADDED, _TEMPLATE, _MERGES, *marian.FILES
_UNREAD_VOCABULARIES = "tekken.json", "spiece.model", "sentencepiece.bpe.model"
# The order decides the ids of those that the vocabulary lacks.
_NAMED_TOKENS = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_TOKEN_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"


@dataclasses.dataclass(frozen=True)
class TokenizerFiles:
    codec: Codec | None = None
    template: ChatTemplate | None = None
    fingerprint: str = ""
    """A hash of all that was read."""
    has_settings: bool = False
    """Whether there is a tokenizer_config.json, which a writer saves after the template."""
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    """What that file holds."""


# The checkpoints of a run, and often the models of a server, have equal tokenizers.
_in_use: weakref.WeakValueDictionary[str, TokenizerFiles] = weakref.WeakValueDictionary()


def find_tokenizer(
    folders: Sequence[str], named: str = "", spm_model: str = "", config: Mapping[str, Any] = {}
) -> TokenizerFiles:
    """The one that `--tokenizer` or `--spm_model` names, or else the first in `folders`.

    `config` is the config.json of a Hugging Face model. Raises MissingTokenizerError if a folder
    has only a part of a tokenizer so far, and BadInputError if the files cannot be used.
    """
    if spm_model and named:
        raise BadInputError("pass one of --spm_model and --tokenizer")
    if spm_model:
        codec = SentencePieces(_read(spm_model, "--spm_model"), f"--spm_model {spm_model}")
        return TokenizerFiles(codec, fingerprint=str(codec.digest))
    if named:
        return _named(files.absolute(named), config)
    found = [(folder, model_files(folder)) for folder in folders]
    for _, paths in found:
        # In a Lingvo run, a file named vocab.json may be anything.
        if any(name in paths for name in (_VOCABULARIES if config else (_JSON, _PIECES))):
            return _load(paths, config)
    for folder, paths in found if config else ():
        if unread := [name for name in _UNREAD_VOCABULARIES if name in paths]:
            raise BadInputError(f"{paths[unread[0]]} is not supported; save it as a {_JSON}")
        if present := [name for name in _SETTINGS if name in paths]:
            raise MissingTokenizerError(f"{folder} has a {present[0]}, but no {_JSON} yet")
    return TokenizerFiles()


def read_json(path: str) -> dict[str, Any]:
    """Empty if there is no such file."""
    return _object(files.read_bytes(path), path) if files.exists(path) else {}


def _named(path: str, config: Mapping[str, Any]) -> TokenizerFiles:
    if files.is_directory(path):
        paths = model_files(path)
        if not any(name in paths for name in _VOCABULARIES):
            raise BadInputError(f"--tokenizer {path} holds none of {', '.join(_VOCABULARIES)}")
    else:
        name = os.path.basename(path)
        kind = _JSON if name.lower().endswith(".json") else _PIECES
        kind = name if name in _VOCABULARIES else kind
        beside = model_files(os.path.dirname(path)) if files.exists(path) else {}
        paths = {k: v for k, v in beside.items() if k not in _VOCABULARIES} | {kind: path}
    try:
        return _load(paths, config)
    except MissingTokenizerError as error:
        raise BadInputError(str(error)) from error


def _load(paths: Mapping[str, str], config: Mapping[str, Any]) -> TokenizerFiles:
    vocabulary = next(name for name in _VOCABULARIES if name in paths)
    source = paths[vocabulary]
    is_marian = vocabulary == _VOCABULARY and config.get("model_type") == "marian"
    for name in marian.FILES if is_marian else [_MERGES] * (vocabulary == _VOCABULARY):
        if name not in paths:
            raise MissingTokenizerError(f"{source} has no {name} beside it yet")
    contents = {
        name: _read(path, "the tokenizer")
        for name, path in sorted(paths.items())
        if name in (vocabulary, *_SETTINGS) or name.startswith(f"{TEMPLATES_FOLDER}/")
    }
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    described = [digests, config.get("model_type"), config.get("tokenizer_class")]
    fingerprint = hashlib.sha256(json.dumps(described).encode()).hexdigest()
    if known := _in_use.get(fingerprint):
        return known
    for name, content in contents.items():
        if (name == vocabulary and not content) or (name.endswith(".json") and _is_cut(content)):
            raise MissingTokenizerError(f"{paths[name]} is cut short")
    if list(contents) == [_PIECES] and not config:
        # This is a Lingvo run's, whose trainer used SentencePiece itself.
        return TokenizerFiles(SentencePieces(contents[_PIECES], source), fingerprint=fingerprint)
    objects = {
        n: _object(contents[n], paths[n]) for n in (_CONFIG, _SPECIALS, _ADDED) if n in paths
    }
    try:
        codec: Codec
        if is_marian:
            codec = marian.MarianCodec(contents, objects.get(_CONFIG, {}), digests[vocabulary])
        else:
            codec = _codec(contents, objects, config, digests[vocabulary])
        template = _template(contents, objects.get(_CONFIG, {}), codec.named)
    except Exception as error:  # The tokenizers library has no narrower class.
        what = "a SentencePiece model" if vocabulary == _PIECES else f"a {vocabulary}"
        raise BadInputError(f"{source} is not {what} that can be used: {excerpt(error)}") from error
    found = _in_use[fingerprint] = TokenizerFiles(
        codec, template, fingerprint, _CONFIG in paths, objects.get(_CONFIG, {})
    )
    return found


def _codec(
    contents: Mapping[str, bytes],
    objects: Mapping[str, Mapping[str, Any]],
    config: Mapping[str, Any],
    digest: str,
) -> HuggingFaceCodec:
    settings = dict(objects.get(_CONFIG, {}))
    if not settings.get("extra_special_tokens") and "additional_special_tokens" in settings:
        settings["extra_special_tokens"] = settings.pop("additional_special_tokens")
    added: Mapping[int, AddedToken]
    if "added_tokens_decoder" in settings:
        added = {int(id_): _token(each) for id_, each in settings["added_tokens_decoder"].items()}
    else:
        settings, added = _from_older_files(settings, objects, contents.get(_JSON))

    kind = tokenizer_classes.class_of(settings, config, contents.get(_JSON, b""))
    usual = kind.named_tokens if kind else {}
    symbols = settings.get("additional_special_tokens")
    if _JSON in contents:
        tokenizer = tokenizer_classes.from_json(contents[_JSON], kind, settings)
    elif _PIECES in contents:
        tokenizer, usual, symbols, added = tokenizer_classes.from_sentencepiece(
            contents[_PIECES], kind, settings, added
        )
    elif _WORD_PIECES in contents:
        tokenizer = tokenizer_classes.from_word_pieces(contents[_WORD_PIECES], kind, settings)
    else:
        tokenizer = tokenizer_classes.from_merges(
            contents[_VOCABULARY], contents[_MERGES], kind, settings
        )

    extra = settings.get("extra_special_tokens", symbols) or []
    given = {**dict.fromkeys(_NAMED_TOKENS), **usual, **settings}
    if isinstance(extra, dict):
        given, extra = given | extra, symbols or []
    named = {
        name: _token(value, special=True)
        for name, value in given.items()
        if name.endswith("_token") and value and isinstance(value, str | dict)
    }
    extra = [_token(each, special=True) for each in extra]
    _add_tokens(tokenizer, added, list(named.values()), extra)
    if kind and kind.resets_flags:
        tokenizer.add_special_tokens([token.content for token in (*named.values(), *extra)])
    tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))
    spellings = {name: token.content for name, token in named.items()}

    def if_added(name: str) -> list[int]:
        token = tokenizer.token_to_id(spellings.get(name, ""))
        return [token] if settings.get(f"add_{name}") and token is not None else []

    if frames := kind and kind.frames:
        ids = [(name, tokenizer.token_to_id(spelt)) for name, spelt in spellings.items()]
        tokenizer.post_processor = processors.TemplateProcessing(*frames, special_tokens=ids)
    # With a tokenizer.json, its post-processor decides what goes round a text.
    if frames or _JSON in contents:
        start, end = _post_processed(tokenizer)
    else:
        start, end = if_added("bos_token"), if_added("eos_token")
    return HuggingFaceCodec(tokenizer, digest, spellings, start, end)


def _from_older_files(
    settings: Mapping[str, Any], objects: Mapping[str, Mapping[str, Any]], stored: bytes | None
) -> tuple[dict[str, Any], dict[int, AddedToken]]:
    """The settings and the added tokens, where tokenizer_config.json does not list those tokens."""
    merged = {**settings, **objects.get(_SPECIALS, {})}
    extra = settings.get("extra_special_tokens"), merged.get("extra_special_tokens")
    if all(isinstance(each, list) for each in extra):
        merged["extra_special_tokens"] = [token for each in extra for token in each or ()]
    listed = [*map(merged.get, _NAMED_TOKENS), *(merged.get("extra_special_tokens") or ())]
    specials = {_token(each).content for each in listed if each}
    added = {
        id_: AddedToken(text, special=text in specials, normalized=text not in specials)
        for text, id_ in objects.get(_ADDED, {}).items()
    }
    in_json = json.loads(stored).get("added_tokens", ()) if stored else ()
    return merged, added | {each["id"]: _token(each) for each in in_json}


def _add_tokens(
    tokenizer: Tokenizer,
    added: Mapping[int, AddedToken],
    named: Sequence[AddedToken],
    extra: Sequence[AddedToken],
) -> None:
    """A token that the vocabulary lacks gets the next free id, whichever id its file gives it."""
    tokens = {added[id_].content: added[id_] for id_ in sorted(added)}
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    for token in [*named, *extra]:
        if token.content not in known:
            tokens.setdefault(token.content, token)
    for token in named:
        if token.content in tokens:
            tokens[token.content].special = True
    tokenizer.add_tokens(list(tokens.values()))


def _token(given: Any, **usual: bool) -> AddedToken:
    if isinstance(given, AddedToken):
        return given
    if isinstance(given, str):
        return AddedToken(given, **usual)
    flags = {name: given[name] for name in _TOKEN_FLAGS if name in given}
    return AddedToken(given["content"], **flags | usual)


def _post_processed(tokenizer: Tokenizer) -> list[list[int]]:
    """The ids that the tokenizer's post-processor puts before a text, and those after it."""
    tokenizer.no_truncation()
    tokenizer.no_padding()
    marked = tokenizer.encode("a")
    inside = [index for index, text in enumerate(marked.sequence_ids) if text is not None]
    return [marked.ids[: inside[0]], marked.ids[inside[-1] + 1 :]] if inside else [marked.ids, []]


def _template(
    contents: Mapping[str, bytes], settings: Mapping[str, Any], names: Mapping[str, str]
) -> ChatTemplate | None:
    sources = {
        "default" if name == _TEMPLATE else os.path.basename(name).removesuffix(".jinja"): (
            content.decode(errors="replace")
        )
        for name, content in contents.items()
        if name.endswith(".jinja")
    }
    if not sources and (given := settings.get("chat_template")):
        if isinstance(given, list):
            given = {each["name"]: each["template"] for each in given}
        sources = given if isinstance(given, dict) else {"default": given}
    sources = {name: text for name, text in sources.items() if text and isinstance(text, str)}
    return ChatTemplate(sources, names) if sources else None


def _is_cut(content: bytes) -> bool:
    """Whether it begins as JSON does, and is not JSON."""
    try:
        json.loads(content)
    except (ValueError, RecursionError):
        return content[:1] in (b"", b"{")
    return False


def _object(content: bytes, path: str) -> dict[str, Any]:
    try:
        found = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"{path} is not valid JSON: {excerpt(error)}") from error
    if not isinstance(found, dict):
        raise BadInputError(f"{path} must hold a JSON object")
    return found


def _read(path: str, what: str) -> bytes:
    try:
        return files.read_bytes(path)
    except files.FILE_ERRORS as error:
        raise BadInputError(f"cannot read {what}: {excerpt(files.reason(error))}") from error
