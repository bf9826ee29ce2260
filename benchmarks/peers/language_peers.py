"""CTranslate2 and transformers, in the environment of requirements/language.txt.

`python language_peers.py NAME FOLDER CORES` reads a line of prompts at a time, and answers with the
times at which each step of their greedy decode ended.
"""

import json
import sys
import time

STEPS = 64


def with_ctranslate2(folder, cores):
    import ctranslate2

    generator = ctranslate2.Generator(folder, compute_type="float32", intra_threads=cores)
    with open(f"{folder}/vocabulary.json") as file:
        vocabulary = json.load(file)

    def decode(prompts):
        times = {}
        generator.generate_batch(
            [[vocabulary[token] for token in prompt] for prompt in prompts],
            min_length=STEPS,
            max_length=STEPS,
            include_prompt_in_result=False,
            callback=lambda step: times.update({step.step: time.perf_counter()}),
        )
        return list(times.values())

    return decode


def with_transformers(folder, cores):
    import torch
    import transformers

    torch.set_num_threads(cores)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()

    @torch.inference_mode()
    def decode(prompts):
        """A bare loop, which is faster than `generate`."""
        times, ids, cache = [], torch.tensor(prompts), None
        for _ in range(STEPS):
            found = model(ids, past_key_values=cache, logits_to_keep=1)
            ids, cache = found.logits.argmax(-1), found.past_key_values
            times.append(time.perf_counter())
        return times

    return decode


if __name__ == "__main__":
    run = globals()[f"with_{sys.argv[1]}"](sys.argv[2], int(sys.argv[3]))
    for line in sys.stdin:
        print(json.dumps(run(json.loads(line))), flush=True)
