"""`decoder` on a file of short examples, in turns with transformers, both in float32."""

import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from benchmarks.harness import Result, interleaved
from benchmarks.peers import language as peers
from predictor.checkpoints import scores
from predictor.models.hugging_face import hub
from tests.processes import Daemon, wait_for

EXAMPLES, MAX_TOKENS, ROUNDS = 256, 32, 2


def rows() -> Iterator[dict[str, str]]:
    """From 10 to 62 words of Python's built-in help, with the last third as the target."""
    words = iter(re.findall(r"[A-Za-z]+[.,]?", " ".join(topics.values())))
    for length in np.random.default_rng(0).integers(10, 63, EXAMPLES).tolist():
        own, cut = list(itertools.islice(words, length)), 2 * length // 3
        yield {"prompt": " ".join(own[:cut]), "completion": " " + " ".join(own[cut:])}


def measure() -> Iterator[Result]:
    folder = hub.fetch(peers.SMOL)
    with tempfile.TemporaryDirectory() as scratch:
        examples = Path(scratch, "dev.jsonl")
        examples.write_text("".join(f"{json.dumps(row)}\n" for row in rows()))
        with peers.script("batched_scoring.py", folder, examples, MAX_TOKENS) as peer:
            yield compared("The loss", "loss", folder, examples, lambda: peer("loss"))
            yield compared("Answers", "exact_match", folder, examples, lambda: peer("answers"))


def add_checkpoint(run: Path, folder: str) -> int:
    """Returns its step, which is the run's next."""
    step = len(list(run.glob("checkpoint-*"))) + 1
    shutil.copytree(folder, run / ".new")
    (run / ".new" / "trainer_state.json").write_text("{}")
    (run / ".new").rename(run / f"checkpoint-{step}")
    return step


def score_of(run: Path, step: int) -> scores.Score:
    wait_for((run / "decoder_dev" / scores.score_file(step)).exists, "a score")
    return scores.parse_record((run / "decoder_dev" / scores.record_file(step)).read_text())


def compared(
    work: str, metric: str, folder: str, examples: Path, peer, rounds: int = ROUNDS
) -> Result:
    """A daemon scores a new checkpoint in each round. Its own record gives the time."""
    (run := examples.with_name(metric)).mkdir()
    flags = f"--metrics={metric}", f"--max_tokens={MAX_TOKENS}", "--draft_tokens=0"

    def ours() -> tuple[float, object]:
        score = score_of(run, add_checkpoint(run, folder))
        if metric == "loss":
            return score.seconds, score.metrics["loss"]
        outputs = scores.read_outputs(str(run / "decoder_dev" / score.outputs))
        return score.seconds, [output["answer"] for _, output in outputs]

    with Daemon(f"--ckpt_dir={run}", f"--examples={examples}", *flags):
        mine, theirs = interleaved(rounds, ours, peer)
    found, right = mine[0][1], theirs[0][1]
    if metric == "loss":
        assert abs(found - right) < 1e-4, (found, right)
    else:
        # Rounding may settle a near tie the other way.
        assert np.mean(np.array(found) == np.array(right)) > 0.98
    seconds = ([taken for taken, _ in samples] for samples in (mine, theirs))
    return Result(f"{work} of {EXAMPLES} short examples", "transformers", "s", *seconds)
