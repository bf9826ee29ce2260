"""Small random models with an encoder and a decoder, and what transformers makes of them.

It runs in the environment that has transformers:

    case_seq2seq.py seq2seq OUT                  the models, and answers.json
    case_seq2seq.py text FOLDER ROWS CONFIG      a pretrained model's answers, printed as JSON
    case_seq2seq.py speech FOLDER CASES          the same for recordings
"""

import io
import json
import os
import sys
import wave
from pathlib import Path

import numpy as np
import sentencepiece
import tokenizers
import torch
import transformers
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

ROWS = [
    ("The cat sat on the mat.", "Die Katze saß auf der Matte ."),
    ("  Rain ,  and then   snow! ", "Regen, und dann Schnee!"),
    ("a", "ein"),
    (">>deu<< A train leaves at nine </s> or ten", "Ein Zug fährt um neun <unk> oder zehn"),
    ("Is 東京 far from the sea?", "Ist 東京 weit vom Meer?"),
    # Longer than a pack, than a block of the cache, and than T5's greatest distance.
    ("The cat and then the train sat on the sea. " * 14, "Die Katze und dann der Zug. " * 8),
]
SEARCHES = {
    "greedy": {"max_length": 20},
    "beams": {"num_beams": 4, "max_new_tokens": 16},
    "early": {"num_beams": 4, "max_length": 16, "early_stopping": True, "length_penalty": 2.0},
    "never": {"num_beams": 4, "max_length": 16, "early_stopping": "never", "length_penalty": 0.5},
    "short": {"num_beams": 4, "max_length": 16, "length_penalty": -1.0, "min_new_tokens": 3},
    "long": {"num_beams": 4, "min_length": 70, "max_length": 80, "no_repeat_ngram_size": 3},
    "forced": {"num_beams": 4, "max_length": 9, "forced_bos_token_id": 7, "forced_eos_token_id": 5},
    "banned": {
        "num_beams": 4,
        "max_length": 16,
        "suppress_tokens": list(range(8, 30)),
        "begin_suppress_tokens": list(range(30, 50)),
        "bad_words_ids": [[51], *([a, b] for a in range(52, 70) for b in range(52, 70, 2))],
        "renormalize_logits": True,
    },
    "unique": {"max_length": 24, "no_repeat_ngram_size": 1, "min_length": 10},
}
SPEECH = [
    {"seconds": 1.3},
    {"seconds": 0.2, "language": "german"},
    {"seconds": 2, "task": "translate"},
    {"seconds": 1.7, "language": "zh", "return_timestamps": True},
    {"seconds": 1.1, "language": "en", "prompt": "the cat"},
    {"seconds": 7.35},
    {"seconds": 5.1, "language": "de", "task": "translate"},
    {"seconds": 4.4, "language": "en", "num_beams": 4},
]
BART = {"d_model": 32, "max_position_embeddings": 512, "encoder_layers": 2, "decoder_layers": 2}
BART |= {"encoder_attention_heads": 4, "decoder_attention_heads": 2}
BART |= {"encoder_ffn_dim": 48, "decoder_ffn_dim": 40}


def pieces(side):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(row[side].replace("東京", "") for row in ROWS),
        model_writer=model,
        vocab_size=70,
        hard_vocab_limit=False,
        minloglevel=2,
        **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
    )
    found = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return model.getvalue(), [(found.id_to_piece(n), found.get_score(n)) for n in range(len(found))]


def byte_pairs(specials):
    trained = tokenizers.ByteLevelBPETokenizer()
    texts = [text for row in ROWS for text in row]
    trained.train_from_iterator(texts, 330, special_tokens=specials, show_progress=False)
    model = json.loads(trained.to_str())["model"]
    return {"vocab": model["vocab"], "merges": list(map(tuple, model["merges"]))}


def t5(folder, **config):
    tokenizer = transformers.T5Tokenizer(pieces(0)[1], extra_ids=4)
    tokenizer.clean_up_tokenization_spaces = not config
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 3, "num_layers": 2}
    given = transformers.T5Config(vocab_size=96, decoder_start_token_id=0, **sizes, **config)
    model = transformers.T5ForConditionalGeneration(given)
    if config:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    return model, tokenizer


def flan(folder):
    config = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    return t5(folder, num_decoder_layers=1, **config)


def bart(folder):
    tokenizer = transformers.BartTokenizer(
        **byte_pairs(["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
    )
    config = transformers.BartConfig(vocab_size=len(tokenizer), **BART)
    return transformers.BartForConditionalGeneration(config), tokenizer


def marian(folder):
    names = ["</s>", "<unk>", ">>deu<<"]
    for side, name in enumerate(("source.spm", "target.spm")):
        content, scored = pieces(side)
        (folder / name).write_bytes(content)
        names += [piece for piece, _ in scored[3:] if piece not in names]
    vocabulary = {name: index for index, name in enumerate([*names, "<pad>"])}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    paths = (str(folder / name) for name in ("source.spm", "target.spm", "vocab.json"))
    config = transformers.MarianConfig(
        vocab_size=len(vocabulary),
        pad_token_id=len(names),
        decoder_start_token_id=len(names),
        scale_embedding=True,
        activation_function="swish",
        **BART,
    )
    return transformers.MarianMTModel(config), transformers.MarianTokenizer(*paths)


def randomise(model, end):
    """With weights large enough that answers differ from source to source, and some end early."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.requires_grad or "logits_bias" in name:
            scale = 0.1 if tensor.ndim == 1 else 1.5 * tensor[0].numel() ** -0.5
            scale = 1 if "relative" in name else scale
            tensor.normal_(float(tensor.ndim == 1 and name.endswith("weight")), scale)
    model.get_output_embeddings().weight[end] *= 2
    return model.eval()


def text_answers(model, tokenizer, rows, search):
    given = tokenizer([source for source, _ in rows], padding=True, return_tensors="pt")
    found = model.generate(**given, **search, return_dict_in_generate=True, output_scores=True)
    end, answers = model.generation_config.eos_token_id, []
    for row, ids in enumerate(found.sequences[:, 1:].tolist()):
        ids = ids[: ids.index(end) + 1] if end in ids else ids
        score = found.sequences_scores[row].item() if "sequences_scores" in found else None
        text = tokenizer.decode(ids, skip_special_tokens=True)
        answers.append({"ids": ids, "text": text, "score": score})
    return answers


def text_losses(model, tokenizer, rows):
    given = [tokenizer(source, text_target=target, return_tensors="pt") for source, target in rows]
    return [
        {"ids": each.input_ids[0].tolist(), "labels": each.labels[0].tolist()}
        | {"loss": model(**each).loss.item()}
        for each in given
    ]


def whisper(folder):
    tokenizer = transformers.WhisperTokenizer(**byte_pairs([]))
    names = "startoftranscript en zh de translate transcribe startofprev nospeech notimestamps"
    specials = [f"<|{name}|>" for name in names.split()]
    tokenizer.add_special_tokens({"extra_special_tokens": specials})
    tokenizer.add_tokens([f"<|{n * 0.02:.2f}|>" for n in range(101)])
    tokenizer.set_prefix_tokens()
    ids = dict(zip(names.split(), tokenizer.convert_tokens_to_ids(specials), strict=True))
    tokens = dict.fromkeys(["eos_token_id", "bos_token_id", "pad_token_id"], tokenizer.eos_token_id)
    tokens |= {"decoder_start_token_id": ids["startoftranscript"]}
    sizes = {name: size for name, size in BART.items() if name != "max_position_embeddings"}
    config = transformers.WhisperConfig(
        vocab_size=len(tokenizer),
        max_source_positions=100,
        max_target_positions=48,
        begin_suppress_tokens=None,
        **sizes,
        **tokens,
    )
    model = randomise(transformers.WhisperForConditionalGeneration(config), tokenizer.eos_token_id)
    model.generation_config = transformers.GenerationConfig(
        **tokens,
        max_new_tokens=14,
        is_multilingual=True,
        no_timestamps_token_id=ids["notimestamps"],
        prev_sot_token_id=ids["startofprev"],
        max_initial_timestamp_index=20,
        lang_to_id={f"<|{name}|>": ids[name] for name in ("en", "zh", "de")},
        task_to_id={name: ids[name] for name in ("translate", "transcribe")},
        forced_decoder_ids=[[1, None], [2, ids["transcribe"]]],
        suppress_tokens=list(ids.values())[:-1],
        begin_suppress_tokens=[tokenizer.eos_token_id],
    )
    features = transformers.WhisperFeatureExtractor(chunk_length=2)
    for each in (model, tokenizer, features):
        each.save_pretrained(folder)
    cases = []
    for number, case in enumerate(SPEECH):
        times = np.arange(int(case["seconds"] * 16000)) / 16000
        tone = np.sin(2000 * (number + 1) * times + 300 * np.sin(3 * times)) * np.sin(5 * times)
        with wave.open(str(folder.parent / f"{number}.wav"), "wb") as file:
            file.setparams((1, 2, 16000, 0, "NONE", ""))
            file.writeframes((9000 * tone + 90 * np.random.randn(len(times))).astype("<i2").data)
        cases.append(case | {"audio": str(folder.parent / f"{number}.wav"), "target": ROWS[0][0]})
    return [each | {"audio": os.path.basename(each["audio"])} for each in speech(folder, cases)]


def speech(folder, cases):
    """Each case has a 16 kHz WAV file as its `audio`."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder).eval()
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for case in cases:
        with wave.open(case["audio"]) as file:
            samples = np.frombuffer(file.readframes(-1), "<i2") / np.float32(32768)
        is_long = len(samples) > extractor.n_samples
        whole = {"truncation": False, "padding": "longest"} if is_long else {}
        features = extractor(samples, sampling_rate=16000, return_tensors="pt", **whole)
        names = "language", "task", "return_timestamps", "num_beams"
        asked = {name: case[name] for name in names if name in case}
        asked |= {"return_timestamps": True} if is_long else {}
        if "prompt" in case:
            asked["prompt_ids"] = tokenizer.get_prompt_ids(case["prompt"], "pt")
        found = model.generate(features.input_features, return_segments=True, **asked)
        answer = {"text": tokenizer.decode(found["sequences"][0], skip_special_tokens=True).strip()}
        answer["spans"] = [[float(s["start"]), float(s["end"])] for s in found["segments"][0]]
        if not is_long:
            labeller = transformers.AutoTokenizer.from_pretrained(folder)
            if "language" in case:
                labeller.set_prefix_tokens(case["language"], "transcribe")
            labels = torch.tensor([labeller(case["target"]).input_ids[1:]])
            answer["loss"] = model(features.input_features, labels=labels).loss.item()
        yield case | answer


def seq2seq(out):
    answers = {"rows": ROWS, "searches": SEARCHES, "languages": TO_LANGUAGE_CODE}
    for make in (t5, flan, bart, marian):
        (folder := Path(out, make.__name__)).mkdir(parents=True)
        model, tokenizer = make(folder)
        randomise(model, model.config.eos_token_id).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).eval()
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        answers[make.__name__] = {"losses": text_losses(model, tokenizer, ROWS)} | {
            name: text_answers(model, tokenizer, ROWS, search)
            for name, search in SEARCHES.items()
            if make in (t5, bart) or name == "greedy"
        }
    answers["whisper"] = whisper(Path(out, "whisper"))
    Path(out, "answers.json").write_text(json.dumps(answers))


@torch.no_grad()
def main(what, folder, *rest):
    seed = int(os.environ.get("CASE_SEED", 1))
    torch.manual_seed(seed)
    np.random.seed(seed)
    torch.set_num_threads(1)
    given = list(map(json.loads, rest))
    if what == "speech":
        print(json.dumps(list(speech(folder, *given))))
    elif what == "text":
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).eval()
        both = model, transformers.AutoTokenizer.from_pretrained(folder)
        print(json.dumps([text_answers(*both, *given), text_losses(*both, given[0])]))
    else:
        seq2seq(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
