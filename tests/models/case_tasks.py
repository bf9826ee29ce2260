"""What transformers, TRL and datasets make of some tasks, for a model of case_llama.py.

It runs in the environment of requirements/trainers.txt, as `python case_tasks.py FOLDER MODEL`.
"""

import json
import sys
from pathlib import Path

import datasets
import torch
import transformers
import trl

WORDS = ["red", "café", "sea", "sky"]
CHOICES = ["red red!", "café café!", "sea", "sky sky! sky sky!"]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"a": "a number"}}}]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(**arguments):
    call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
    return [turn("user", "add"), turn("assistant", "", tool_calls=[call])]


CALLS = [{"messages": calling(a=2), "tools": TOOLS}, {"messages": calling(b="x"), "tools": TOOLS}]
PAIRS = {
    "chats": [
        {
            "chosen": [turn("user", f"say {word}"), turn("assistant", f"{word} {word}!")],
            "rejected": [turn("user", f"say {word}"), turn("assistant", "sky sky!")],
        }
        for word in WORDS[:3]
    ],
    "texts": [{"prompt": f"say {word}", "chosen": " red", "rejected": " sea"} for word in WORDS],
}


@torch.no_grad()
def main(directory, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def logprob(prompt, more):
        given, ids = (
            tokenizer.encode(t, add_special_tokens=False) for t in (prompt, prompt + more)
        )
        found = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        return sum(found[at - 1, ids[at]].item() for at in range(len(given), len(ids)))

    def opening(word):
        chat = [turn("user", f"say {word}")]
        return tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)

    answers = {"words": WORDS, "choices": CHOICES, "calls": CALLS, "pairs": {}}
    answers["chat"] = [[logprob(opening(word), each) for each in CHOICES] for word in WORDS]
    answers["plain"] = [[logprob(f"<s>say {w}", f" {each}") for each in CHOICES] for w in WORDS]
    for name, rows in PAIRS.items():
        usual = {"use_cpu": True, "bf16": False, "report_to": [], "per_device_eval_batch_size": 1}
        data, arguments = datasets.Dataset.from_list(rows), trl.DPOConfig(directory, **usual)
        trainer = trl.DPOTrainer(
            model, args=arguments, train_dataset=data, eval_dataset=data, processing_class=tokenizer
        )
        found = trainer.evaluate()
        sides = {side: found[f"eval_logps/{side}"] for side in ("chosen", "rejected")}
        answers["pairs"][name] = {"rows": rows, **sides}

    data = datasets.Dataset.from_list(CALLS, on_mixed_types="use_json")
    data.save_to_disk(f"{directory}/shards", num_shards=2)
    data.to_parquet(f"{directory}/calls.parquet")
    for name, splits in (("two_splits", ["test"]), ("three_splits", ["validation", "test"])):
        held_out = dict.fromkeys(splits, data)
        datasets.DatasetDict(train=data.select([0]), **held_out).save_to_disk(f"{directory}/{name}")
    Path(directory, "answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    main(*sys.argv[1:])
