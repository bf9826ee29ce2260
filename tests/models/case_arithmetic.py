"""`python case_arithmetic.py BASE RUN`: a short LoRA run of TRL, which learns to mark its sums."""

import sys

import datasets
import peft
import transformers
import trl

if __name__ == "__main__":
    base, run = sys.argv[1:]
    transformers.set_seed(0)
    rows = [
        {"prompt": f"{a} + {b} =", "completion": f" {a + b} #### {a + b}"}
        for a in range(1, 10)
        for b in range(1, 10, 2)
    ]
    arguments = trl.SFTConfig(
        run,
        **{"max_steps": 60, "save_steps": 30, "per_device_train_batch_size": 8},
        **{"learning_rate": 1e-3, "use_cpu": True, "bf16": False, "report_to": []},
        gradient_checkpointing=False,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    trl.SFTTrainer(
        model, arguments, None, datasets.Dataset.from_list(rows), peft_config=adapter
    ).train()
