"""transformers' T5 or Whisper on a file of examples, in sorted batches, in its own environment.

`python batched_seq2seq.py CORES` reads lines of [folder, examples, metric, beams, max_tokens], and
answers each with the seconds taken and the result. Loading the model is not timed.
"""

import functools
import json
import sys
import time
import wave
from pathlib import Path

import numpy as np
import torch
import transformers

BATCH = 32


@functools.cache
def loaded(folder, is_speech):
    if is_speech:
        model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder, dtype=torch.float32)
        return model.eval(), transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)
    return model.eval(), transformers.AutoTokenizer.from_pretrained(folder)


def batches(rows, size):
    """Of rows with their indices. A target is about as long as its source and its answer."""
    ordered = sorted(enumerate(rows), key=lambda pair: len(pair[1]["target"]))
    for start in range(0, len(ordered), size):
        yield zip(*ordered[start : start + size], strict=True)


def loss(model, tokenizer, rows):
    total = count = 0
    for _, batch in batches(rows, BATCH):
        sources, targets = ([row[side] for row in batch] for side in ("source", "target"))
        given = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
        given.labels[given.labels == tokenizer.pad_token_id] = -100
        count += (tokens := (given.labels >= 0).sum().item())
        total += model(**given, use_cache=False).loss.item() * tokens
    return total / count


def samples(path):
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(-1), "<i2") / np.float32(32768)


def answers(model, processor, rows, folder, **search):
    found = [""] * len(rows)
    for indices, batch in batches(rows, BATCH // min(search["num_beams"], 2)):
        if "audio" in batch[0]:
            clips = [samples(folder / row["audio"]) for row in batch]
            given = {**processor(clips, sampling_rate=16000, return_tensors="pt"), "language": "en"}
        else:
            given = processor([row["source"] for row in batch], padding=True, return_tensors="pt")
        texts = processor.batch_decode(model.generate(**given, **search), skip_special_tokens=True)
        for index, text in zip(indices, texts, strict=True):
            found[index] = text.strip()
    return found


@torch.inference_mode()
def main(cores):
    torch.set_num_threads(int(cores))
    for line in sys.stdin:
        folder, examples, metric, beams, max_tokens = json.loads(line)
        rows = list(map(json.loads, Path(examples).read_text().splitlines()))
        both, began = loaded(folder, metric == "wer"), time.perf_counter()
        if metric == "loss":
            found = loss(*both, rows)
        else:
            search = {"num_beams": beams, "max_new_tokens": max_tokens}
            found = answers(*both, rows, Path(examples).parent, **search)
        print(json.dumps([time.perf_counter() - began, found]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
