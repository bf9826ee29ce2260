"""`decoder` on a file of examples, in turns with transformers in sorted batches, in float32."""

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

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
ROUNDS = 3
# For each: the model, the rows, and the most words in each field. A text has at least a fifth.
CASES = {
    "DistilBERT labels {} sentences": (DISTILBERT, 256, {"text": 35}),
    "MiniLM embeds {} pairs": (MINILM, 256, {"sentence1": 35, "sentence2": 35}),
    "MiniLM ranks {} passages": (CROSS_ENCODER, 128, {"query": 10, "passage": 150}),
}


def rows(count: int, fields: dict[str, int]) -> Iterator[dict[str, object]]:
    """Of the words of Python's built-in help."""
    words = itertools.cycle(re.findall(r"[A-Za-z]+[.,]?", " ".join(topics.values())))
    random = np.random.default_rng(0)
    for number in range(count):
        lengths = {name: int(random.integers(most // 5, most + 1)) for name, most in fields.items()}
        texts = {name: " ".join(itertools.islice(words, each)) for name, each in lengths.items()}
        yield texts | {"label": number % 2}


def measure() -> Iterator[Result]:
    for work, (name, count, fields) in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            examples = Path(scratch, "dev.jsonl")
            examples.write_text("".join(f"{json.dumps(row)}\n" for row in rows(count, fields)))
            yield compared(work.format(count), hub.fetch(name), examples)


def compared(work: str, folder: str, examples: Path) -> Result:
    """A daemon scores a new checkpoint in each round. Its own record gives the time."""
    run, steps = examples.with_name("run"), itertools.count(1)
    run.mkdir()

    def ours() -> tuple[float, object]:
        step, directory = next(steps), run / "decoder_dev"
        shutil.copytree(folder, run / ".new")
        (run / ".new" / "trainer_state.json").write_text("{}")
        (run / ".new").rename(run / f"checkpoint-{step}")
        wait_for((directory / scores.score_file(step)).exists, "a score")
        score = scores.parse_record((directory / scores.record_file(step)).read_text())
        outputs = scores.read_outputs(str(directory / score.outputs))
        return score.seconds, [each.get("answer_id", each["answer"]) for _, each in outputs]

    with (
        peers.script("batched_encoders.py", folder, examples) as peer,
        Daemon(f"--ckpt_dir={run}", f"--examples={examples}", "--keep_best=0"),
    ):
        mine, theirs = interleaved(ROUNDS, ours, lambda: peer(""))
    np.testing.assert_allclose(mine[0][1], theirs[0][1], atol=1e-3)
    seconds = ([taken for taken, _ in samples] for samples in (mine, theirs))
    return Result(work, "transformers", "s", *seconds)
