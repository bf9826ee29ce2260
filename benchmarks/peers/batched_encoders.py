"""An encoder in transformers on a file of examples, in batches that are sorted by their tokens.

`python batched_encoders.py FOLDER EXAMPLES CORES` answers each line with the seconds taken, and
each row's label, logit or cosine.
"""

import json
import sys
import time

import torch
import transformers

BATCH = 32


def in_batches(forward, tokenizer, *texts):
    encoded = tokenizer(*texts, truncation=True)
    order = sorted(range(len(texts[0])), key=lambda index: len(encoded.input_ids[index]))
    parts = []
    for start in range(0, len(order), BATCH):
        some = {
            key: [rows[i] for i in order[start : start + BATCH]] for key, rows in encoded.items()
        }
        parts.append(forward(tokenizer.pad(some, return_tensors="pt")))
    return torch.cat(parts)[torch.tensor(order).argsort()]


def classified(model, tokenizer, columns):
    logits = in_batches(lambda batch: model(**batch).logits, tokenizer, *columns)
    return logits[:, 0] if logits.shape[1] == 1 else logits.argmax(1)


def cosines(model, tokenizer, columns):
    def pooled(batch):
        return (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)

    return torch.cosine_similarity(*in_batches(pooled, tokenizer, columns[0] + columns[1]).chunk(2))


@torch.inference_mode()
def main(folder, examples, cores):
    torch.set_num_threads(int(cores))
    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model = getattr(transformers, name).from_pretrained(folder, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with open(examples) as lines:
        rows = list(map(json.loads, lines))
    columns = [[row[field] for row in rows] for field in rows[0] if field != "label"]
    for _ in sys.stdin:
        began = time.perf_counter()
        found = (cosines if name.endswith("Model") else classified)(model, tokenizer, columns)
        print(json.dumps([time.perf_counter() - began, found.tolist()]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
