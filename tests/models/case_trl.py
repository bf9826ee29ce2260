"""TRL's SFTTrainer on small datasets: the tokens that it scores, and its own eval_loss.

It runs in the environment of requirements/trainers.txt, as `python case_trl.py WHAT ARGUMENTS`.
"""

import hashlib
import json
import sys
from pathlib import Path

import datasets
import tokenizers
import torch
import transformers
import trl

SIZES = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024}
USUAL = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}
USUAL |= {"gradient_checkpointing": False, "per_device_eval_batch_size": 2}
TOOLS = json.dumps([{"type": "function", "function": {"name": "add"}}])
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


ONE_TURN = [[user("2+2 [sum]"), assistant("[sum]4")], [user("é?"), assistant("東京 it is")]]
CHATS = [{"messages": chat} for chat in (*ONE_TURN, [*ONE_TURN[0], *ONE_TURN[1]])]
PAIRS = [{"prompt": chat[:1], "completion": chat[1:]} for chat in ONE_TURN]
PLAIN = [
    {"prompt": "2+2=", "completion": "[sum]4"},
    {"prompt": "<s>the ", "completion": "end<|im_end|>"},
]
TEXTS = [{"text": "the end [sum]"}, {"text": "<s>a<|im_end|>"}]
CALLS = [
    {"prompt": [user("2+2")], "completion": [assistant("", tool_calls=[CALL])], "tools": TOOLS},
    {
        "prompt": [user("2+2")],
        "completion": [assistant("4", reasoning_content="so")],
        "tools": None,
    },
]
# The template that TRL ships under this name, the rows, and the trainer's settings.
FORMATS = {
    "text": ("smollm2", TEXTS, {}),
    "prompt": ("smollm2", PLAIN, {}),
    "prompt_too": ("smollm2", PLAIN, {"completion_only_loss": False}),
    "messages": ("smollm2", CHATS, {}),
    "assistant_only": ("smollm2", CHATS, {"assistant_only_loss": True}),
    "generation_blocks": ("qwen3_training", CHATS, {"assistant_only_loss": True}),
    "assistant_only_qwen3": ("qwen3", CHATS[:2], {"assistant_only_loss": True}),
    "qwen3": ("qwen3", PAIRS, {}),
    "no_thinking": (
        "qwen3",
        [row | {"chat_template_kwargs": {"enable_thinking": False}} for row in PAIRS],
        {},
    ),
    "tools": ("qwen3", CALLS, {}),
    "cut_short": ("qwen3", PAIRS, {"max_length": 24}),
    "cut_at_the_start": ("smollm2", CHATS, {"max_length": 30, "truncation_mode": "keep_end"}),
}


def tiny(template):
    own = tokenizers.Tokenizer(tokenizers.models.BPE())
    own.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    own.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<s>", "</s>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    own.train_from_iterator(["the end user assistant system"] * 9, trainer)
    own.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    own.add_tokens(["<think>", "</think>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=own, bos_token="<s>", eos_token="<|im_end|>", pad_token="</s>"
    )
    templates = Path(trl.__file__).parent / "chat_templates"
    tokenizer.chat_template = (templates / f"{template}.jinja").read_text()
    config = transformers.LlamaConfig(
        **SIZES, vocab_size=320, bos_token_id=0, eos_token_id=[1, 3], initializer_range=0.2
    )
    return transformers.LlamaForCausalLM(config), tokenizer


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def scored_tokens(trainer):
    return [{key: row[key] for key in ("input_ids", "labels")} for row in trainer.eval_dataset]


def formats(directory):
    transformers.set_seed(0)
    answers = {}
    for name, (template, rows, settings) in FORMATS.items():
        model, tokenizer = tiny(template)
        tokenizer.add_special_tokens({"extra_special_tokens": ["[sum]"]})
        data = datasets.Dataset.from_list(rows)
        arguments = trl.SFTConfig(f"{directory}/{name}", **USUAL, **settings)
        trainer = trl.SFTTrainer(model, arguments, None, data, data, processing_class=tokenizer)
        answers[name] = {"loss": trainer.evaluate()["eval_loss"], "rows": scored_tokens(trainer)}
        trainer.save_model()
        write_rows(f"{directory}/{name}.jsonl", rows)
    Path(directory, "answers.json").write_text(json.dumps(answers))


class Reporter(transformers.TrainerCallback):
    """Prints what each checkpoint is, and trains on only when a line comes in."""

    def on_evaluate(self, args, state, control, metrics, **_):
        self.loss = metrics["eval_loss"]

    def on_save(self, args, state, control, **_):
        weights = Path(args.output_dir, f"checkpoint-{state.global_step}", "model.safetensors")
        saved = {"step": state.global_step, "loss": self.loss}
        saved["weights"] = hashlib.sha256(weights.read_bytes()).hexdigest()
        print(f"\nsaved {json.dumps(saved)}", flush=True)
        sys.stdin.readline()


def train(base, run, dev, resume_from=None):
    """Fine-tunes `base`, a folder or "tiny", on the rows of `dev`, with a new special token.

    A resumed run is taught to write something else, so the best checkpoint is an abandoned one.
    """
    transformers.set_seed(0)
    if base == "tiny":
        model, tokenizer = tiny("smollm2")
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"extra_special_tokens": ["[sum]"]})
    model.resize_token_embeddings(max(len(tokenizer), model.config.vocab_size), mean_resizing=False)
    rows = dev_rows = [json.loads(line) for line in Path(dev).read_text().splitlines()]
    if resume_from:
        rows = [row | {"completion": [assistant("no idea")]} for row in rows]
    arguments = trl.SFTConfig(
        run,
        **USUAL,
        **{"max_steps": 8, "save_steps": 2, "eval_steps": 2, "eval_strategy": "steps"},
        **{"optim": "adafactor", "learning_rate": 1e-2 if base == "tiny" else 3e-4},
        per_device_train_batch_size=3,
    )
    trainer = trl.SFTTrainer(
        *(model, arguments, None, *map(datasets.Dataset.from_list, (rows, dev_rows))),
        processing_class=tokenizer,
        callbacks=[Reporter()],
    )
    print(f"\nscored {json.dumps(scored_tokens(trainer))}", flush=True)
    trainer.train(resume_from_checkpoint=resume_from)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
