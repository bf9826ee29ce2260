"""Tokenizer folders of many styles, drawn from a seed, and what transformers makes of each.

It runs in the environment of requirements/trainers.txt, as `python case_tokenizers.py NAME FOLDER`.
NAME ends with the seed.
"""

import functools
import io
import json
import random
import sys
from pathlib import Path

import sentencepiece
import transformers
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

FOLDERS = 150
CORPUS = ["the user said 12 old cats, and the  assistant's 345 new cats sat\n\n  there"] * 9
BASE = ["<unk>", "<s>", "</s>"]
ADDED = ["<|open|>", "<|close|>", "[sum]", "→", "cats"]
PIECES = [
    "the",
    "cats",
    "old",
    "'s",
    "12345",
    " ",
    " ",
    "  ",
    "\n",
    "é",
    "e\u0301",
    "東",
    "🙂",
    "<",
]
TEMPLATES = [
    "{{ bos_token }}{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|open|>assistant\n{% endif %}",
    "{% for m in messages %}\n  {% if m.role == 'user' %}[INST] {{ m.content | trim }} [/INST]"
    "{% else %}\n{%- generation %} {{ m.content }}{{ eos_token }}{% endgeneration %}{% endif %}\n"
    "{% endfor %}",
    "{% if tools %}{{ tools | tojson }}{% endif %}{{ pad_token is defined }}{{ mood }}"
    "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}",
]
GENERIC = "PreTrainedTokenizerFast"
# The model types and classes that each style of vocabulary comes with.
BYTE_LEVEL = [
    *(("llama", name) for name in (GENERIC, "GPT2Tokenizer", "LlamaTokenizerFast")),
    *(("qwen2", GENERIC), ("qwen3", "Qwen2Tokenizer"), ("smollm3", GENERIC), ("gpt2", None)),
]
MERGES = [("gpt2", None), ("qwen2", None), ("qwen3", None), ("llama", "GPT2Tokenizer")]
MARKED = [
    *(("llama", name) for name in (GENERIC, "LlamaTokenizer", "LlamaTokenizerFast", None)),
    *(("mistral", "LlamaTokenizer"), ("gemma2", "GemmaTokenizer"), ("gemma2", None)),
]


@functools.cache
def pieces_model(kind, is_tidy, symbols):
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=written,
        model_type=kind,
        vocab_size=310,
        hard_vocab_limit=False,
        byte_fallback=True,
        user_defined_symbols=list(symbols),
        normalization_rule_name="nmt_nfkc" if is_tidy else "identity",
        remove_extra_whitespaces=is_tidy,
        minloglevel=2,
    )
    return written.getvalue()


def byte_level(draw):
    own = Tokenizer(models.BPE())
    own.pre_tokenizer, own.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=BASE, initial_alphabet=alphabet, show_progress=False
    )
    own.train_from_iterator(CORPUS, trainer)
    if draw.random() < 0.5:
        own.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Digits(True), own.pre_tokenizer]
        )
    return own


def metaspace(draw):
    pieces = sentencepiece.SentencePieceProcessor(model_proto=pieces_model("bpe", False, ()))
    ids = {pieces.id_to_piece(index): index for index in range(len(pieces))}
    halves = [(piece[:at], piece[at:]) for piece in ids for at in range(1, len(piece))]
    merges = [pair for pair in halves if ids.keys() >= set(pair)]
    own = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    if scheme := draw.choice(["first", "always", None]):
        own.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    else:
        own.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    own.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    own.add_special_tokens(BASE)
    return own


def write_vocabulary(draw, folder, style, added):
    """Returns the size of the vocabulary before any token is added."""
    if style == "sentencepiece":
        symbols = draw.choice([(), ("old",)])
        content = pieces_model(draw.choice(["bpe", "unigram"]), draw.random() < 0.3, symbols)
        (folder / "tokenizer.model").write_bytes(content)
        return len(sentencepiece.SentencePieceProcessor(model_proto=content))
    own = metaspace(draw) if style == "metaspace" else byte_level(draw)
    size = own.get_vocab_size()
    if style == "merges":
        own.model.save(str(folder))
        return size
    own.add_tokens([AddedToken(**token) for token in added])
    if form := draw.choice(["<s> $A", "<s> $A </s>", None]):
        own.post_processor = processors.TemplateProcessing(form, None, [("<s>", 1), ("</s>", 2)])
    own.save(str(folder / "tokenizer.json"))
    return size


def write_folder(draw, folder, style):
    def write(name, content):
        (folder / name).write_text(json.dumps(content))

    folder.mkdir(parents=True)
    added = [
        {"content": text, "special": is_special, "normalized": not is_special}
        | {side: draw.random() < 0.15 for side in ("lstrip", "rstrip")}
        for text in [*ADDED[:2], *draw.sample(ADDED[2:], draw.randrange(4))]
        for is_special in [text.startswith("<") or (text != "cats" and draw.random() < 0.5)]
    ]
    size = write_vocabulary(draw, folder, style, added)
    model_type, name = draw.choice({"byte_level": BYTE_LEVEL, "merges": MERGES}.get(style, MARKED))
    write("config.json", {"model_type": model_type, "eos_token_id": [2, 5]})
    named = {"bos_token": "<s>", "eos_token": draw.choice(["</s>", "<|close|>"])}
    named |= draw.choice([{}, {"pad_token": None}, {"pad_token": "<|pad|>"}])
    named |= {"additional_special_tokens": ["<|open|>", "<|extra|>"]} if draw.random() < 0.4 else {}
    settings = {"tokenizer_class": name} if name else {}
    for flag in ("legacy", "add_bos_token", "add_eos_token", "add_prefix_space"):
        settings |= draw.choice([{}, {flag: True}, {flag: False}])
    if draw.random() < 0.6:
        base = [{"content": text, "special": True, "normalized": False} for text in BASE]
        table = dict(enumerate(base)) | dict(enumerate(added, size))
        settings |= named | {"added_tokens_decoder": table}
    else:
        as_object = {"content": named["eos_token"], "lstrip": False, "normalized": False}
        write("special_tokens_map.json", named | draw.choice([{}, {"eos_token": as_object}]))
        write("added_tokens.json", {token["content"]: id_ for id_, token in enumerate(added, size)})
    default, for_tools = draw.choice(TEMPLATES), TEMPLATES[-1]
    if (place := draw.randrange(4)) < 2:
        both = [
            {"name": "default", "template": default},
            {"name": "tool_use", "template": for_tools},
        ]
        settings["chat_template"] = both if place else default
    else:
        settings["chat_template"] = "stale"
        (folder / "chat_template.jinja").write_text(default)
        if place == 3:
            (folder / "additional_chat_templates").mkdir()
            (folder / "additional_chat_templates" / "tool_use.jinja").write_text(for_tools)
    write("tokenizer_config.json", settings)


def answers_for(draw, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    spellings = [*BASE[1:], *ADDED, "<|pad|>", "<|extra|>", "<|endoftext|>"]

    def text():
        return "".join(draw.choices(PIECES * 2 + spellings, k=draw.randint(1, 8)))

    texts, chats = [], []
    for each in (text() for _ in range(10)):
        plain = tokenizer(each, add_special_tokens=False, return_offsets_mapping=True)
        as_text = tokenizer(each, add_special_tokens=False, split_special_tokens=True)
        texts.append(
            {"text": each, "ids": plain.input_ids, "framed": tokenizer(each).input_ids}
            | {"decoded": tokenizer.decode(plain.input_ids), "as_text": as_text.input_ids}
            | {"offsets": [start for start, _ in plain.offset_mapping]}
        )
    for count in (1, 2, 3):
        roles = ["user", "assistant", "user"][:count]
        messages = [{"role": role, "content": text()} for role in roles]
        variables = draw.choice([{}, {"tools": [{"name": "é<"}]}, {"mood": "calm"}])
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **variables)
        chats.append({"messages": messages, "variables": variables, "ids": ids["input_ids"]})
    return {"texts": texts, "chats": chats, "eos": tokenizer.eos_token_id}


def main(name, directory):
    transformers.logging.set_verbosity_error()
    answers = {}
    for number in range(FOLDERS):
        style = ("byte_level", "metaspace", "sentencepiece", "merges", "sentencepiece")[number % 5]
        draw, folder = random.Random(f"{name} {number}"), Path(directory, f"{number}-{style}")
        write_folder(draw, folder, style)
        answers[folder.name] = answers_for(draw, folder)
    Path(directory, "answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    main(*sys.argv[1:])
