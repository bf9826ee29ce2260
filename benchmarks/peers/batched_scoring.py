"""transformers on a file of examples, in sorted batches, in the environment of its own.

`python batched_scoring.py FOLDER EXAMPLES MAX_TOKENS CORES` reads lines that say "loss" or
"answers", and answers each with the seconds taken and the result.
"""

import json
import sys
import time

import torch
import transformers

LOSS_BATCH, ANSWER_BATCH = 16, 32


def batches(items, size):
    ordered = sorted(items, key=lambda item: len(item[0]))
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]


def loss(model, tokenizer, rows, _):
    """Logits are made for the targets alone."""
    prompts = tokenizer([row["prompt"] for row in rows]).input_ids
    wholes = tokenizer(
        [r["prompt"] + r["completion"] + tokenizer.eos_token for r in rows]
    ).input_ids
    total, count = 0.0, 0
    for batch in batches(zip(wholes, map(len, prompts), strict=True), LOSS_BATCH):
        ids = torch.zeros(len(batch), len(batch[-1][0]), dtype=torch.long)
        is_target = torch.zeros_like(ids, dtype=torch.bool)
        for row, (whole, start) in enumerate(batch):
            ids[row, : len(whole)], is_target[row, start : len(whole)] = torch.tensor(whole), True
        hidden = model.model(ids[:, :-1], use_cache=False).last_hidden_state[is_target[:, 1:]]
        logits = model.lm_head(hidden)
        total += torch.nn.functional.cross_entropy(logits, ids[is_target], reduction="sum").item()
        count += len(logits)
    return total / count


def answers(model, tokenizer, rows, max_tokens):
    prompts, found = tokenizer([row["prompt"] for row in rows]).input_ids, [""] * len(rows)
    for batch in batches(zip(prompts, range(len(rows)), strict=True), ANSWER_BATCH):
        ids = {"input_ids": [prompt for prompt, _ in batch]}
        given = tokenizer.pad(ids, padding_side="left", return_tensors="pt")
        written = model.generate(**given, max_new_tokens=max_tokens, do_sample=False)
        texts = tokenizer.batch_decode(written[:, len(batch[-1][0]) :], skip_special_tokens=True)
        for (_, index), text in zip(batch, texts, strict=True):
            found[index] = text.strip()
    return found


@torch.inference_mode()
def main(folder, examples, max_tokens, cores):
    torch.set_num_threads(int(cores))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with open(examples) as lines:
        rows = list(map(json.loads, lines))
    for line in sys.stdin:
        began = time.perf_counter()
        found = {"loss": loss, "answers": answers}[json.loads(line)](
            model, tokenizer, rows, int(max_tokens)
        )
        print(json.dumps([time.perf_counter() - began, found]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
