"""Other frameworks' own writers and loaders, for the environment of requirements/trainers.txt.

As a program: FUNCTION ARGUMENTS...
"""

import json
import os
import sys
import time


def _examples(count, seed):
    """Whether the first of eight tokens is in the upper half."""
    import torch

    ids = torch.randint(0, 16, (count, 8), generator=torch.Generator().manual_seed(seed))
    return ids, (ids[:, 0] >= 8).long()


def train_transformers(run, shard_size):
    import transformers

    class Sharding(transformers.BertForSequenceClassification):
        def save_pretrained(self, *arguments, **options):
            return super().save_pretrained(*arguments, **options, max_shard_size=shard_size)

    class Slowly(transformers.TrainerCallback):
        def on_save(self, *arguments, **options):
            time.sleep(1)

    transformers.set_seed(0)
    config = transformers.BertConfig(
        vocab_size=16,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
    )
    train, dev = (
        [{"input_ids": x, "labels": y} for x, y in zip(*_examples(*size), strict=True)]
        for size in ((2000, 0), (200, 1))
    )
    arguments = transformers.TrainingArguments(
        run,
        max_steps=120,
        save_steps=30,
        eval_steps=30,
        eval_strategy="steps",
        save_total_limit=1,
        learning_rate=3e-3,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = transformers.Trainer(
        Sharding(config), arguments, train_dataset=train, eval_dataset=dev, callbacks=[Slowly()]
    )
    trainer.train()
    logged = trainer.state.log_history
    print("losses", json.dumps({e["step"]: e["eval_loss"] for e in logged if "eval_loss" in e}))


def score(checkpoint):
    import torch
    from transformers import AutoModelForSequenceClassification

    model, (ids, labels) = (
        AutoModelForSequenceClassification.from_pretrained(checkpoint.path),
        _examples(200, 1),
    )
    losses = torch.nn.functional.cross_entropy(model(ids).logits, labels, reduction="none")
    return {"loss": losses.mean().item()}, [{"loss": loss} for loss in losses]


def check_transformers_mean(mean, *sources):
    import torch
    from transformers import AutoModelForSequenceClassification as Auto

    found, *parts = (Auto.from_pretrained(path).state_dict() for path in (mean, *sources))
    assert not torch.equal(parts[0]["classifier.weight"], parts[1]["classifier.weight"])
    for name, value in found.items():
        torch.testing.assert_close(value, sum(part[name] for part in parts) / len(parts))


def save_over(source, directory):
    """Saves a model twice into each folder, with other weights and other shards the second time."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    for sizes in (("1KB", "2KB"), ("1KB", "1GB"), ("1GB", "1KB")):
        for value, size in enumerate(sizes, 3):
            for weight in model.parameters():
                weight.data.fill_(value)
            model.save_pretrained(f"{directory}/{' then '.join(sizes)}", max_shard_size=size)


def print_values(*folders):
    """For each folder, the distinct values of the head, and those of all other weights."""
    import transformers

    found = {}
    for folder in folders:
        tensors = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
        head = tensors.pop("lm_head.weight").unique().tolist()
        others = {value for tensor in tensors.values() for value in tensor.unique().tolist()}
        found[os.path.basename(folder)] = head, sorted(others)
    print(json.dumps(found))


def train_and_save(directory):
    """Two runs that end with `save_model`. In one, the weights change after the last checkpoint."""
    import transformers

    config = transformers.BertConfig(
        vocab_size=16, hidden_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    train = [{"input_ids": x, "labels": y} for x, y in zip(*_examples(32, 0), strict=True)]
    for name in ("last", "changed"):
        arguments = transformers.TrainingArguments(
            f"{directory}/{name}", max_steps=3, save_steps=2, use_cpu=True, report_to=[]
        )
        model = transformers.BertForSequenceClassification(config)
        trainer = transformers.Trainer(model, arguments, train_dataset=train)
        trainer.train()
        if name == "changed":
            model.classifier.bias.data += 1
        trainer.save_model()
        trainer.save_state()


def train_torch(run):
    import torch

    for step in (1, 2, 3):
        torch.save({"w": torch.full([1 << 20], float(step))}, f"{run}/model_{step}.pt")
        time.sleep(1)
        if step > 1:
            os.remove(f"{run}/model_{step - 1}.pt")


def score_torch(checkpoint):
    import torch

    return {"w": torch.load(checkpoint.path)["w"].mean()}


def _state(value):
    import jax
    import jax.numpy as jnp
    import optax

    params = {"w": jnp.full((64, 8), value, jnp.float32), "half": jnp.full(3, value, jnp.bfloat16)}
    params["zeros"] = jnp.zeros(3)
    slots = jax.tree.map(lambda slot: slot + value, optax.adam(0.1).init(params))
    return {"params": params, "opt_state": slots, "step": jnp.int32(value)}


def train_orbax(run, ocdbt):
    import orbax.checkpoint as ocp

    options = ocp.CheckpointManagerOptions(max_to_keep=1)
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt == "True")
    with ocp.CheckpointManager(run, options=options, item_handlers=handler) as manager:
        for step in (1, 2, 4):
            manager.save(step, args=ocp.args.PyTreeSave(_state(step)))
            time.sleep(1.5)
        manager.wait_until_finished()
        print("kept", manager.all_steps(read=True))


def save_orbax(run, step_prefix):
    import orbax.checkpoint as ocp

    options = ocp.CheckpointManagerOptions(step_prefix=step_prefix)
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False)
    with ocp.CheckpointManager(run, options=options, item_handlers=handler) as manager:
        for step in (1, 3):
            manager.save(step, args=ocp.args.PyTreeSave(_state(step)))


def score_orbax(checkpoint):
    import orbax.checkpoint as ocp

    state = ocp.StandardCheckpointer().restore(f"{checkpoint.path}/default", _state(0))
    return {
        **{name: float(value.mean()) for name, value in state["params"].items()},
        "slot": state["opt_state"][0].mu["w"].mean(),
        "step": state["step"],
    }


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
