"""Small random Gemma 3, Phi-3, Mixtral and Qwen3-MoE models, and transformers' answers for them.

It runs in the environment of requirements/trainers.txt, as `python case_decoders.py WHAT FOLDER`.
"""

import json
import sys
from pathlib import Path

import torch
from case_llama import loaded, new_model, new_tokenizer, reference

LINEAR = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
LONGROPE |= {"short_factor": [1.0, 1.5, 2.5], "long_factor": [2.0, 8.0, 30.0]}
FAMILIES = {
    "gemma3_text": {
        "head_dim": 16,
        "query_pre_attn_scalar": 12,
        "sliding_window": 70,
        "sliding_window_pattern": 2,
        "rope_parameters": {"full_attention": LINEAR, "sliding_attention": {"rope_theta": 100.0}},
    },
    "phi3": {
        "rope_parameters": LONGROPE,
        "original_max_position_embeddings": 256,
        "sliding_window": 70,
    },
    "mixtral": {"num_local_experts": 4, "sliding_window": 70},
    "qwen3_moe": {
        "num_experts": 16,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 24,
        "head_dim": 16,
    },
}


@torch.no_grad()
def decoders(directory):
    """Experts are saved as published models have them, and in `NAME_fused` as they are held."""
    torch.manual_seed(0)
    tokenizer, answers = new_tokenizer(), {}
    for family, settings in FAMILIES.items():
        model = new_model(family, settings).eval()
        for key, weight in model.named_parameters():
            weight.normal_("norm" in key and family != "gemma3_text", 0.15)
        model.save_pretrained(f"{directory}/{family}")
        tokenizer.save_pretrained(f"{directory}/{family}")
        if hasattr(model.config, "num_experts"):
            model.save_pretrained(f"{directory}/{family}_fused", save_original_format=False)
        ids = torch.randint(320, [200]).tolist()
        answers[family] = reference(loaded(f"{directory}/{family}"), ids)
    Path(directory, "answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
