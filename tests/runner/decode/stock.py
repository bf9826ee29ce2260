"""Lingvo's own decoder, as the reference."""

import shutil

from tests import runs


def decoded(model, trained_as=None, task=""):
    """A log directory that the stock decoder has been through. It is shared: never write to it."""
    source = runs.trained(trained_as or model)
    scope = f"task_params.{task}" if task else "task"

    def make(path):
        shutil.copytree(source / "train", path / "train")
        state = path / "train" / "checkpoint"
        state.write_text(state.read_text().replace(str(source), str(path)))
        runs.lingvo(
            model,
            path,
            "--job=decoder_dev",
            f"--model_task_name={task}",
            f"--model_params_override={scope}.eval.decode_all_checkpoints:True",
        )

    return runs.cached(f"stock-{model}-{source.name}", model, make)
