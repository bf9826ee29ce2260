"""lm-eval's `hf` backend on one task. For each line of input it prints its seconds and results.

It runs in the environment of requirements/language.txt. Loading is not timed.
"""

import json
import sys
import time

import torch
from lm_eval import evaluator
from lm_eval.defaults import DEFAULT_OTHER_SEED
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager


def main(folder, task_file, cores):
    torch.set_num_threads(int(cores))
    model = HFLM(folder, dtype="float32", device="cpu", batch_size=8)
    loaded = TaskManager(include_defaults=False).load([task_file])
    for _ in sys.stdin:
        ((name, task),) = loaded["tasks"].items()
        task.set_fewshot_seed(seed=DEFAULT_OTHER_SEED)
        began = time.perf_counter()
        found = evaluator.evaluate(lm=model, task_dict=loaded, bootstrap_iters=0)
        seconds = time.perf_counter() - began
        logprobs = [r[0] for sample in found["samples"][name] for r in sample["filtered_resps"]]
        print(json.dumps([seconds, logprobs]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
