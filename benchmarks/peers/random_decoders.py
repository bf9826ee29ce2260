"""Saves models with random weights, by transformers, in the environment of its own.

`python random_decoders.py FOLDER TOKENIZER CORES` reads lines that each hold a config, and saves
that model in a folder named for its `model_type`.
"""

import json
import sys

import torch
import transformers


def main(folder, tokenizer_folder, cores):
    torch.set_num_threads(int(cores))
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    ids = {f"{name}_token_id": tokenizer.eos_token_id for name in ("bos", "eos", "pad")}
    for given in map(json.loads, sys.stdin):
        config = transformers.AutoConfig.for_model(**given, **ids, vocab_size=len(tokenizer))
        path = f"{folder}/{config.model_type}"
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(path)
        tokenizer.save_pretrained(path)
        print(json.dumps(path), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
