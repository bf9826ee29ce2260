"""Adapters that peft itself saves, with its own answers, and a LoRA run of TRL's.

It runs in the environment of requirements/trainers.txt, as `python case_lora.py WHAT ARGUMENTS`.
"""

import json
import sys
from pathlib import Path

import peft
import safetensors.torch
import torch
import transformers
from case_llama import FAMILIES, new_model, new_tokenizer, reference

BASES = {"tied": "qwen2", "untied": "llama_with_biases", "gpt2": "gpt2", "gemma2": "gemma2"}
ALL = {"target_modules": "all-linear"}
EMBEDDINGS = {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}
PATTERNS = {
    "rank_pattern": {"k_proj": 2, r"layers\.1\.mlp\.up_proj": 6},
    "alpha_pattern": {"v_proj": 3, r"^model\.layers\.0\..*down_proj": 20},
}
# The base, the tokens that are added to it, and the settings.
ADAPTERS = {
    "usual": ("tied", 0, {}),
    "patterns": ("tied", 0, ALL | PATTERNS),
    "rslora": ("tied", 0, ALL | PATTERNS | {"use_rslora": True}),
    "dora": ("tied", 0, ALL | PATTERNS | {"use_dora": True}),
    "one_layer": ("tied", 0, ALL | {"target_modules": ["v_proj"], "layers_to_transform": [1]}),
    "biases": ("tied", 0, {"bias": "all"}),
    "norms": ("tied", 0, {"modules_to_save": ["input_layernorm", "model.norm"]}),
    "whole_layer": ("tied", 0, {"modules_to_save": ["down_proj"]}),
    "embedding": ("tied", 0, {"target_modules": ["q_proj", "embed_tokens"]}),
    "embeddings": ("tied", 0, EMBEDDINGS),
    "dora_embeddings": ("untied", 0, EMBEDDINGS | {"use_dora": True}),
    "scaled_embedding": ("gemma2", 0, EMBEDDINGS),
    "kept_tied": ("tied", 0, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved_embedding": ("tied", 0, {"modules_to_save": ["embed_tokens"]}),
    "saved_tied": ("tied", 0, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "added": ("tied", 3, {}),
    "added_and_saved": ("tied", 3, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "added_to_the_input": ("tied", 3, {"modules_to_save": ["embed_tokens"]}),
    "added_to_the_output": ("tied", 3, {"modules_to_save": ["lm_head"]}),
    "added_and_adapted": ("untied", 3, EMBEDDINGS),
    "tokens": ("tied", 0, {"trainable_token_indices": [7, 5]}),
    "untied_tokens": ("untied", 3, {"trainable_token_indices": [320, 321, 322]}),
    "tokens_as_in_trl": (
        "untied",
        3,
        {"trainable_token_indices": {"embed_tokens": [321, 320]}, "modules_to_save": ["lm_head"]},
    ),
    "gpt2": ("gpt2", 0, ALL | {"use_dora": True}),
}
USUAL = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}
USUAL |= {"gradient_checkpointing": False, "per_device_eval_batch_size": 2}


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def matrices(model):
    """What the embedding, the output layer and one square layer do, each as a stored weight."""
    inner, found = model.get_base_model(), {}
    embedding, size = inner.get_input_embeddings(), inner.config.hidden_size
    names = {module: name for name, module in inner.named_modules()}
    scale = size**0.5 if inner.config.model_type == "gemma2" else 1
    found[names[embedding]] = embedding(torch.arange(inner.config.vocab_size)) / scale
    found["lm_head"] = inner.lm_head(torch.eye(size)).T
    for module, name in names.items():
        if name.endswith(("0.attn.c_proj", "0.self_attn.q_proj")):
            by_input = module(torch.eye(size)) - module(torch.zeros(size))
            found[name] = by_input if inner.config.model_type == "gpt2" else by_input.T
    return {f"{name}.weight": matrix.contiguous() for name, matrix in found.items()}


@torch.no_grad()
def adapters(directory):
    """Each adapter names its base by a path from `directory`. The answers are the live model's."""
    torch.manual_seed(0)
    answers, ids = {}, [5, 7, *torch.randint(320, [40]).tolist()]
    for name, family in BASES.items():
        model = new_model(*FAMILIES[family]).eval()
        for key, weight in model.named_parameters():
            weight.normal_(("norm" in key and family != "gemma2") or "ln_" in key, 0.15)
        model.save_pretrained(f"{directory}/bases/{name}")
        new_tokenizer().save_pretrained(f"{directory}/bases/{name}")
        answers[f"bases/{name}"] = reference(model, ids, 6)
    for name, (base, added, settings) in ADAPTERS.items():
        model = loaded(f"{directory}/bases/{base}")
        model.resize_token_embeddings(320 + added, mean_resizing=False)
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=6, **settings)
        model = peft.get_peft_model(model, config).eval()
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 0.1 * torch.randn_like(weight)
        model.save_pretrained(f"{directory}/{name}")
        path = Path(directory, name, "adapter_config.json")
        saved = json.loads(path.read_text()) | {"base_model_name_or_path": f"bases/{base}"}
        path.write_text(json.dumps(saved))
        answers[name] = reference(model, [*ids, *range(320, 320 + added), 9], 6)
        safetensors.torch.save_file(matrices(model), f"{directory}/{name}.safetensors")
    Path(directory, "answers.json").write_text(json.dumps(answers))


def answer(folder, ids):
    print(json.dumps(reference(loaded(folder), json.loads(ids), 1)))


class Reporter(transformers.TrainerCallback):
    """Prints each checkpoint's loss, and trains on only when a line comes in."""

    def on_evaluate(self, args, state, control, metrics, **_):
        print(f"\nstep {state.global_step} has {metrics['eval_loss']}", flush=True)

    def on_save(self, *_, **__):
        sys.stdin.readline()


def train(base, run, dev):
    """Fine-tunes `base`, a folder or a name in the hub's cache, on the rows of `dev`."""
    import datasets
    import trl

    transformers.set_seed(0)
    rows = [json.loads(line) for line in Path(dev).read_text().splitlines()]
    arguments = trl.SFTConfig(
        run,
        **USUAL,
        **{"max_steps": 4, "save_steps": 2, "eval_steps": 2, "eval_strategy": "steps"},
        **{"learning_rate": 2e-3, "per_device_train_batch_size": 3, "eval_on_start": True},
    )
    trainer = trl.SFTTrainer(
        *(loaded(base), arguments, None, *[datasets.Dataset.from_list(rows)] * 2),
        callbacks=[Reporter()],
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", **ALL),
    )
    scored = [{key: row[key] for key in ("input_ids", "labels")} for row in trainer.eval_dataset]
    print(f"\nscored {json.dumps(scored)}", flush=True)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
