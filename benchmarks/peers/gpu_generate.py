"""gpu_generate.py DEVICE CONFIG PROMPT ANSWER ROUNDS STREAMS...: transformers' tokens a second.

It prints the samples for each number of streams as JSON, without the time of the prompts. It prints
nothing if this Python cannot run transformers on a GPU.
"""

import importlib.util
import json
import sys
import time


def main(device, config, *numbers):
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        return
    import torch
    import transformers

    if device == "cuda" and not torch.cuda.is_available():
        return
    prompt, answer, rounds, *streams = map(int, numbers)
    config = transformers.AutoConfig.for_model(**json.loads(config))
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def seconds(count, tokens):
        ids = torch.randint(3, config.vocab_size, (count, prompt), device=device)
        began = time.perf_counter()
        model.generate(ids, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens).cpu()
        return time.perf_counter() - began

    def rate(count):
        return count * (answer - 1) / (seconds(count, answer) - seconds(count, 1))

    print(json.dumps([[rate(count) for _ in range(rounds + 1)][1:] for count in streams]))


if __name__ == "__main__":
    main(*sys.argv[1:])
