"""Builds a folder's tokenizer as transformers 5 does, without importing transformers.

For most folders that is tokenizer.json as it stands. A few classes take only the vocabulary and
the merges from the files, and bring their own way of splitting a text.
"""

import base64
import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE, Model, Unigram, WordPiece

from heartbeat.errors import BadInputError
from predictor.text import sentencepiece_model
from predictor.text.sentencepiece_model import PieceType

SPACE_MARK = "\u2581"

Settings = Mapping[str, Any]
Merges = list[tuple[str, str]]

_QWEN_WORDS = "|".join(
    [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        r"[^\r\n\p{L}\p{N}]?\p{L}+",
        r"\p{N}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


class TokenizerClass(NamedTuple):
    build: Callable[[dict[str, int], Merges, Settings], Tokenizer]
    named_tokens: Mapping[str, str]
    """Its special tokens, unless the settings name others."""
    resets_flags: bool = False
    """Whether its special tokens lose settings such as `lstrip`."""
    frames: tuple[str, str] | None = None
    """What it makes of one text and of two, whatever the files say, with its tokens by name."""
    takes_scores: bool = False
    """Whether `build` gets a vocabulary of scores, and `charsmap` among the settings."""


def _llama(vocabulary: dict[str, int], merges: Merges, settings: Settings) -> Tokenizer:
    tokenizer = Tokenizer(BPE(vocabulary, merges, fuse_unk=True, byte_fallback=True))
    has_prefix = settings.get("add_prefix_space") is not False
    scheme = ("always" if settings.get("legacy") else "first") if has_prefix else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    tokenizer.decoder = _piece_decoder(has_prefix)
    return tokenizer


def _gemma(vocabulary: dict[str, int], merges: Merges, settings: Settings) -> Tokenizer:
    model = BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Replace(" ", SPACE_MARK)
    tokenizer.decoder = _piece_decoder(has_prefix=False)
    return tokenizer


def _gpt2(vocabulary: dict[str, int], merges: Merges, settings: Settings) -> Tokenizer:
    tokenizer = Tokenizer(BPE(vocabulary, merges))
    has_prefix = bool(settings.get("add_prefix_space"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=has_prefix)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _qwen2(vocabulary: dict[str, int], merges: Merges, settings: Settings) -> Tokenizer:
    tokenizer = _gpt2(vocabulary, merges, settings)
    tokenizer.normalizer = normalizers.NFC()
    words = pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated")
    has_prefix = bool(settings.get("add_prefix_space"))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=has_prefix, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    return tokenizer


def _bert(vocabulary: dict[str, int], merges: Merges, settings: Settings) -> Tokenizer:
    unknown = settings.get("unk_token") or "[UNK]"
    unknown = unknown["content"] if isinstance(unknown, dict) else unknown
    tokenizer = Tokenizer(WordPiece(vocabulary, unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def _unigram(scores: Any, merges: Merges, settings: Settings, unk_id: int) -> Tokenizer:
    tokenizer = Tokenizer(Unigram(scores, unk_id=unk_id))
    if charsmap := settings.get("charsmap"):
        tokenizer.normalizer = normalizers.Precompiled(charsmap)
    scheme = "always" if settings.get("add_prefix_space", True) else "never"
    marks = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), marks])
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return tokenizer


def _piece_decoder(has_prefix: bool) -> decoders.Decoder:
    steps = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * has_prefix)


_CLASSES = {
    "LlamaTokenizer": TokenizerClass(
        _llama, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    ),
    "GemmaTokenizer": TokenizerClass(
        _gemma, {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")}
    ),
    "GPT2Tokenizer": TokenizerClass(
        _gpt2, dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>")
    ),
    "Qwen2Tokenizer": TokenizerClass(
        _qwen2, dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>"), True
    ),
}
_BERT = TokenizerClass(
    _bert,
    {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")},
    frames=("cls_token $A sep_token", "cls_token $A sep_token $B:1 sep_token:1"),
)
_ROBERTA = TokenizerClass(
    _gpt2,
    {"bos_token": "<s>", "cls_token": "<s>", "eos_token": "</s>", "sep_token": "</s>"}
    | {f"{name}_token": f"<{name}>" for name in ("unk", "pad", "mask")},
    frames=("cls_token $A sep_token", "cls_token $A sep_token sep_token $B sep_token"),
)
_CLASSES |= {"BertTokenizer": _BERT, "DistilBertTokenizer": _BERT, "RobertaTokenizer": _ROBERTA}
_CLASSES["XLMRobertaTokenizer"] = TokenizerClass(
    functools.partial(_unigram, unk_id=3),
    _ROBERTA.named_tokens,
    frames=("bos_token $A eos_token", "bos_token $A eos_token eos_token $B eos_token"),
    takes_scores=True,
)
_CLASSES["BartTokenizer"] = _ROBERTA
_CLASSES["T5Tokenizer"] = TokenizerClass(
    lambda scores, merges, given: _unigram(scores, merges, {"charsmap": given["charsmap"]}, 2),
    {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"},
    frames=("$A eos_token", "$A eos_token $B eos_token"),
    takes_scores=True,
)
_CLASSES["WhisperTokenizer"] = _CLASSES["GPT2Tokenizer"]
# transformers goes by these model types whatever class the folder names. None is no class.
_FORCED = {"qwen2": "Qwen2Tokenizer", "mistral": None, "mixtral": None, "phi3": None}
_USUAL = {"gpt2": "GPT2Tokenizer"}
_USUAL |= {"bart": "BartTokenizer", "t5": "T5Tokenizer", "whisper": "WhisperTokenizer"}
_USUAL |= dict.fromkeys(["bert", "distilbert"], "BertTokenizer")
_USUAL |= {"roberta": "RobertaTokenizer", "xlm-roberta": "XLMRobertaTokenizer"}
_USUAL |= dict.fromkeys(["qwen2_moe", "qwen3", "qwen3_moe"], "Qwen2Tokenizer")
_USUAL |= dict.fromkeys(["gemma", "gemma2", "gemma3", "gemma3_text"], "GemmaTokenizer")


def class_of(settings: Settings, config: Settings, tokenizer_json: bytes) -> TokenizerClass | None:
    """The class that AutoTokenizer picks, or None if the files alone describe the tokenizer."""
    model_type = str(config.get("model_type"))
    named = settings.get("tokenizer_class") or config.get("tokenizer_class")
    name = _FORCED.get(model_type, named or _USUAL.get(model_type))
    name = str(name).removesuffix("Fast")
    is_misnamed = name == "LlamaTokenizer" and b'"ByteLevel"' in tokenizer_json
    return None if is_misnamed else _CLASSES.get(name)


def from_json(content: bytes, kind: TokenizerClass | None, settings: Settings) -> Tokenizer:
    if kind is None:
        return Tokenizer.from_buffer(content)
    stored = json.loads(content)
    model = stored["model"]
    vocabulary = model["vocab"]
    if kind.takes_scores:
        vocabulary = list(map(tuple, vocabulary))
        settings = {**settings, "charsmap": _charsmap(stored.get("normalizer") or {})}
    elif isinstance(vocabulary, list):
        vocabulary = {piece: index for index, (piece, _) in enumerate(vocabulary)}
    merges = [tuple(m.split(" ") if isinstance(m, str) else m) for m in model.get("merges", ())]
    tokenizer = kind.build(vocabulary, merges, settings)  # type: ignore[arg-type]
    # The library reads a post-processor only as a part of a tokenizer.
    empty = json.loads(Tokenizer(BPE()).to_str()) | {"post_processor": stored.get("post_processor")}
    tokenizer.post_processor = Tokenizer.from_str(json.dumps(empty)).post_processor
    return tokenizer


def _charsmap(normalizer: Mapping[str, Any]) -> bytes:
    found = (
        each.get("precompiled_charsmap") for each in normalizer.get("normalizers", [normalizer])
    )
    return base64.b64decode(next(filter(None, found), ""))


def from_word_pieces(content: bytes, kind: TokenizerClass | None, settings: Settings) -> Tokenizer:
    """From the content of vocab.txt, which has a token on each line."""
    if kind is not _BERT:
        raise BadInputError("its tokenizer_class must be BertTokenizer")
    lines = content.decode().removesuffix("\n").split("\n")
    return _bert({line.rstrip(): index for index, line in enumerate(lines)}, [], settings)


def from_merges(
    vocabulary: bytes, merges: bytes, kind: TokenizerClass | None, settings: Settings
) -> Tokenizer:
    """From the content of vocab.json and merges.txt."""
    if kind is None:
        raise BadInputError(
            "its tokenizer_class must be GPT2Tokenizer, Qwen2Tokenizer or RobertaTokenizer"
        )
    lines = (line.rstrip("\r") for line in merges.decode().split("\n"))
    pairs = [line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")]
    return kind.build(json.loads(vocabulary), pairs, settings)


class Converted(NamedTuple):
    tokenizer: Tokenizer
    named_tokens: Mapping[str, str]
    symbols: list[AddedToken]
    """The pieces that are matched whole, before the text is split."""
    added: Mapping[int, AddedToken]


def from_sentencepiece(
    content: bytes, kind: TokenizerClass | None, settings: Settings, added: Mapping[int, AddedToken]
) -> Converted:
    proto = sentencepiece_model.parse(content)
    pieces, trained = proto.pieces, proto.trainer_spec
    if not pieces:
        raise BadInputError("it has no pieces")
    names = [piece.piece for piece in pieces]
    whole = (PieceType.CONTROL, PieceType.USER_DEFINED) if kind else (PieceType.CONTROL,)
    symbols = [
        AddedToken(piece.piece, normalized=False, special=piece.type == PieceType.CONTROL)
        for piece in pieces
        if piece.type in whole
    ]
    if kind:
        ids = {name: index for index, name in enumerate(names)}
        merges = sorted(_splits(ids), key=lambda pair: (ids["".join(pair)], len(pair[0])))
        return Converted(kind.build(ids, merges, settings), kind.named_tokens, symbols, added)

    model: Model
    if trained.model_type == sentencepiece_model.UNIGRAM:
        scored = [(piece.piece, piece.score) for piece in pieces]
        model = Unigram(scored, trained.unk_id, trained.byte_fallback)
    else:
        # An added token may give a placeholder piece its real name.
        kept = {name for index, name in enumerate(names) if index not in added}
        for index, token in added.items():
            if 0 <= index < len(names) and token.content not in kept:
                names[index] = token.content
        normal = (index for index, piece in enumerate(pieces) if piece.type == PieceType.NORMAL)
        ranks = {names[index]: (-pieces[index].score, index) for index in normal}
        model = BPE(
            {name: index for index, name in enumerate(names)},
            sorted(_splits(ranks), key=lambda pair: (ranks["".join(pair)], pair)),
            unk_token=trained.unk_piece,
            fuse_unk=True,
            byte_fallback=trained.byte_fallback,
            ignore_merges=any(piece.type == PieceType.USER_DEFINED for piece in pieces),
        )
    tokenizer = Tokenizer(model)
    user_defined = [
        names[i] for i, piece in enumerate(pieces) if piece.type == PieceType.USER_DEFINED
    ]
    _split_as_sentencepiece(
        tokenizer, proto.normalizer_spec, user_defined, bool(settings.get("legacy", True))
    )
    named = {
        f"{name}_token": getattr(trained, f"{name}_piece")
        for name in ("bos", "eos", "unk")
        if getattr(trained, f"{name}_id") >= 0
    }
    if proto.normalizer_spec.add_dummy_prefix:
        # After normalisation a token would be found only where a text begins.
        added = {index: _unnormalized(token) for index, token in added.items()}
    return Converted(tokenizer, named, symbols, added)


def _unnormalized(token: AddedToken) -> AddedToken:
    return AddedToken(**{**token.__getstate__(), "normalized": False})


def _splits(pieces: Mapping[str, Any]) -> Merges:
    """SentencePiece stores no merges: any two pieces that spell a third may be merged."""
    halves = ((piece[:at], piece[at:]) for piece in pieces for at in range(1, len(piece)))
    return [(left, right) for left, right in halves if left in pieces and right in pieces]


def _split_as_sentencepiece(
    tokenizer: Tokenizer, spec: Any, user_defined: list[str], marks_every_part: bool
) -> None:
    """With `marks_every_part`, the text after each added token begins with a space mark too."""
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    for applies, pattern, replacement in (
        (spec.remove_extra_whitespaces, r"\A +| +\z", ""),
        (spec.remove_extra_whitespaces, "  +", " "),
        (spec.escape_whitespaces, " ", SPACE_MARK),
        # Metaspace adds no mark to a text that begins with one, and SentencePiece does.
        (spec.add_dummy_prefix and marks_every_part, rf"\A{SPACE_MARK}", SPACE_MARK * 2),
    ):
        steps += [normalizers.Replace(Regex(pattern), replacement)] if applies else []
    tokenizer.normalizer = normalizers.Sequence(steps)
    splits: list[pre_tokenizers.PreTokenizer] = []
    if spec.add_dummy_prefix:
        scheme = "always" if marks_every_part else "first"
        splits.append(pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False))
    if user_defined:
        longest_first = map(re.escape, sorted(user_defined, key=len, reverse=True))
        splits.append(pre_tokenizers.Split(Regex("|".join(longest_first)), "isolated"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splits)
    tokenizer.decoder = _piece_decoder(spec.add_dummy_prefix)
