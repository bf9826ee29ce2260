"""Small language models that transformers itself writes, trains and runs: the right answers.

It runs in the environment of requirements/trainers.txt, as `python case_llama.py WHAT ARGUMENTS`.
"""

import json
import random
import sys
from pathlib import Path

import tokenizers
import torch
import transformers

SIZES = {"vocab_size": 320, "hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
SIZES |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
ORIGINAL = {"original_max_position_embeddings": 128}
WINDOWED = {"use_sliding_window": True, "sliding_window": 20}
FAMILIES = {
    "llama2": ("llama", {"num_key_value_heads": 4}),
    "llama3": ("llama", {"rope_parameters": LLAMA_3 | ORIGINAL | {"rope_theta": 5e5}}),
    "llama_with_biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "num_key_value_heads": 1}
        | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
    ),
    "mistral": ("mistral", {"sliding_window": 70, "head_dim": 16}),
    "qwen2": ("qwen2", WINDOWED | {"max_window_layers": 1, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_parameters": YARN | ORIGINAL}),
    "smollm3": ("smollm3", WINDOWED | {"num_hidden_layers": 13, "no_rope_layer_interval": 4}),
    "gemma2": (
        "gemma2",
        {"head_dim": 16, "query_pre_attn_scalar": 12, "sliding_window": 70}
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
}
TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
    {%- if message.role == 'system' and not loop.first %}{{ raise_exception('system goes first') }}{% endif %}
    {{- '<|turn|>' + message.role + '\\n' }}
    {%- generation %}{{ message.content + eos_token }}{% endgeneration %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|turn|>assistant\\n' }}{% endif %}"""  # noqa: E501
WORDS = ["red", "green", "blue", "café", "naïve", "東京", "🙂", "stop", "sea", "sky"]
CHAT = [
    {"role": "system", "content": "Be <brief> & 'kind'."},
    {"role": "user", "content": "sky 🙂"},
]


def new_tokenizer():
    own = tokenizers.Tokenizer(tokenizers.models.BPE())
    own.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    own.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=310,
        special_tokens=["<s>", "</s>", "<|turn|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
    )
    own.train_from_iterator(["user assistant red green blue stop sea sky say"] * 9, trainer)
    own.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=own, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def new_model(family, settings):
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


@torch.no_grad()
def reference(model, ids, steps=12):
    logprobs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    best = logprobs[:-1].topk(5)
    more = model.generate(
        torch.tensor([ids]), max_new_tokens=steps, do_sample=False, eos_token_id=None
    )
    return {
        "ids": ids,
        "logprobs": logprobs[range(len(ids) - 1), ids[1:]].tolist(),
        "best": best.values.tolist(),
        "greedy": more[0, len(ids) :].tolist(),
    }


@torch.no_grad()
def families(directory):
    torch.manual_seed(0)
    tokenizer, answers = new_tokenizer(), {}
    for name, (family, settings) in FAMILIES.items():
        model = new_model(family, settings).eval()
        for key, weight in model.named_parameters():
            weight.normal_(("norm" in key and family != "gemma2") or "ln_" in key, 0.15)
        stored = {"llama3": torch.bfloat16, "mistral": torch.float16}.get(name, torch.float32)
        model.to(stored).save_pretrained(
            f"{directory}/{name}", max_shard_size="60KB" if family == "llama" else "1GB"
        )
        tokenizer.save_pretrained(f"{directory}/{name}")
        answers[name] = reference(loaded(f"{directory}/{name}"), torch.randint(320, [200]).tolist())
    answers["chat"] = {"messages": CHAT, "ids": chat_ids(tokenizer, CHAT, True)}
    answers["text"] = {"text": " naïve 東京\n", "ids": tokenizer(" naïve 東京\n").input_ids}
    Path(directory, "answers.json").write_text(json.dumps(answers))


def loaded(folder):
    """The other kinds of attention leave out Gemma's cap on scores."""
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    ).eval()


def chat_ids(tokenizer, messages, opens_reply):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=opens_reply)["input_ids"]


def fine_tune(directory):
    """It learns to say a user's words back. Each checkpoint's loss and answers are noted."""
    transformers.set_seed(0)
    tokenizer, model = new_tokenizer(), new_model("llama", {"tie_word_embeddings": True})

    def example():
        word = random.choice(WORDS)
        asked = [{"role": "user", "content": f"say {word}"}]
        return {"messages": asked, "target": f"{word} {word}!"}

    def tokenised(row):
        ids = chat_ids(
            tokenizer, [*row["messages"], {"role": "assistant", "content": row["target"]}], False
        )
        given = len(chat_ids(tokenizer, row["messages"], True))
        return {"input_ids": ids, "labels": [-100] * given + ids[given:]}

    tokenizer.pad_token, dev = "</s>", [example() for _ in range(12)]
    arguments = transformers.TrainingArguments(
        *(f"{directory}/run",),
        max_steps=240,
        save_steps=80,
        learning_rate=6e-3,
        per_device_train_batch_size=16,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    transformers.Trainer(
        model,
        arguments,
        transformers.DataCollatorForSeq2Seq(tokenizer),
        [tokenised(example()) for _ in range(400)],
        processing_class=tokenizer,
    ).train()
    answers = {}
    for step in (80, 160, 240):
        model, total, count, said = loaded(f"{directory}/run/checkpoint-{step}"), 0, 0, []
        for row in dev:
            batch = {key: torch.tensor([value]) for key, value in tokenised(row).items()}
            scored = int((batch["labels"] >= 0).sum())
            total, count = total + model(**batch).loss.item() * scored, count + scored
            ids = chat_ids(tokenizer, row["messages"], True)
            more = model.generate(torch.tensor([ids]), max_new_tokens=24, do_sample=False)
            said.append(tokenizer.decode(more[0, len(ids) :], skip_special_tokens=True))
        answers[step] = {"loss": total / count, "answers": said}
    Path(directory, "dev.jsonl").write_text("".join(json.dumps(row) + "\n" for row in dev))
    Path(directory, "answers.json").write_text(json.dumps(answers))


def pretrained(folder, text, messages):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), loaded(folder)
    chat = reference(model, chat_ids(tokenizer, json.loads(messages), True), 24)
    chat["reply"] = tokenizer.decode(chat["greedy"])
    print(json.dumps({"text": reference(model, tokenizer(text).input_ids), "chat": chat}))


@torch.no_grad()
def continued(folder, text):
    """For a model with no chat template."""
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), loaded(folder)
    found = reference(model, ids := tokenizer(text).input_ids)
    last = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
    more = {
        "reply": tokenizer.decode(found["greedy"]),
        "end_logprob": last[tokenizer.eos_token_id].item(),
    }
    print(json.dumps(found | more))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
