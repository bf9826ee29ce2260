"""`decoder --tasks` on a few-shot multiple choice, in turns with lm-eval's `hf` backend.

Both run in float32. The choices have several tokens each, as ARC's and HellaSwag's do.
"""

import itertools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import numpy as np

from benchmarks.harness import Result, interleaved
from benchmarks.peers import language as peers
from predictor.checkpoints import scores
from predictor.models.hugging_face import hub
from tests.processes import Daemon
from tests.runs import ROOT

QUESTIONS, SHOTS, ROUNDS = 12, 5, 2


def write_task(folder: Path) -> Path:
    """Each question is 20 words of Python's built-in help, and each of 4 choices the next 4."""
    words = iter(re.findall(r"[A-Za-z]+[.,]?", " ".join(topics.values())))

    def text(length: int) -> str:
        return " ".join(itertools.islice(words, length))

    rows = [{"asked": text(20), "choices": [text(4) for _ in range(4)]} for _ in range(QUESTIONS)]
    (folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    task = {"task": "help", "dataset_path": "json", "test_split": "train", "fewshot_split": "train"}
    task |= {"dataset_kwargs": {"data_files": f"{folder}/rows.jsonl"}, "num_fewshot": SHOTS}
    task |= {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0}
    (folder / "help.yaml").write_text(json.dumps(task | {"doc_to_text": "Q: {{asked}}\nA:"}))
    return folder / "help.yaml"


def measure() -> Iterator[Result]:
    folder, steps = hub.fetch(peers.SMOL), itertools.count(1)
    with tempfile.TemporaryDirectory() as scratch:
        task, run = write_task(Path(scratch)), Path(scratch, "run")
        run.mkdir()
        own = {"HF_DATASETS_CACHE": f"{scratch}/datasets", "HF_HUB_OFFLINE": "1"}
        path = os.pathsep.join([str(ROOT), str(ROOT / ".cache" / "lm-eval")])

        def ours() -> tuple[float, list[float]]:
            """A daemon scores a new checkpoint in each round. Its own record gives the time."""
            step, directory = next(steps), run / "decoder_help"
            shutil.copytree(folder, run / ".new")
            (run / ".new" / "trainer_state.json").write_text(json.dumps({"global_step": step}))
            (run / ".new").rename(run / f"checkpoint-{step}")
            daemon.expect(f"help  step {step} ")
            score = scores.parse_record((directory / scores.record_file(step)).read_text())
            outputs = scores.read_outputs(str(directory / score.outputs))
            return score.seconds, [each for _, output in outputs for each in output["logprobs"]]

        with (
            mock.patch.dict(os.environ, own),
            peers.script("lm_eval_hf.py", folder, task) as peer,
            Daemon(
                f"--ckpt_dir={run}", f"--tasks={task}", env=os.environ | {"PYTHONPATH": path}
            ) as daemon,
        ):
            mine, theirs = interleaved(ROUNDS, ours, lambda: peer("evaluate"))
    assert np.allclose(mine[0][1], theirs[0][1], atol=5e-3)
    seconds = ([taken for taken, _ in samples] for samples in (mine, theirs))
    yield Result(f"{QUESTIONS} {SHOTS}-shot questions of 4 choices", "lm-eval's hf", "s", *seconds)
