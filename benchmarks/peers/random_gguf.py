"""`python random_gguf.py CONFIG TYPE OUTPUT`: a Llama of random weights, for llama.cpp.

It runs in the environment of requirements/language.txt.
"""

import functools
import json
import sys
from pathlib import Path

import gguf
import numpy as np


def write(config, kind, path):
    width, inner = config["hidden_size"], config["intermediate_size"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    kv_width = width // heads * kv_heads
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")

    @functools.cache
    def matrix(rows, columns):
        values = np.random.default_rng(0).standard_normal((rows, columns), np.float32)
        return gguf.quants.quantize(values * columns**-0.5, kind)

    matrices, norms = {"token_embd": (config["vocab_size"], width)}, ["output_norm"]
    for layer in range(config["num_hidden_layers"]):
        rows = {"attn_q": width, "attn_k": kv_width, "attn_v": kv_width, "attn_output": width}
        for name, count in (rows | {"ffn_gate": inner, "ffn_up": inner}).items():
            matrices[f"blk.{layer}.{name}"] = count, width
        matrices[f"blk.{layer}.ffn_down"] = width, inner
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
    for name, shape in matrices.items():
        writer.add_tensor(f"{name}.weight", matrix(*shape), raw_dtype=kind)
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    config, kind, path = sys.argv[1:]
    write(json.loads(Path(config).read_text()), gguf.GGMLQuantizationType[kind.upper()], path)
