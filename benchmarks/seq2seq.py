"""`decoder` with t5-small and whisper-tiny, in turns with batched transformers, both in float32.

The recordings are spoken by espeak-ng, which must be installed.
"""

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
from tests.language.spoken import speak
from tests.processes import Daemon, wait_for

SENTENCES, SEARCHED, RECORDINGS, MAX_TOKENS, ROUNDS = 128, 32, 8, 96, 2
PREFIX = "translate English to German: "


def sentences() -> list[str]:
    """Those of Python's built-in help that have from 6 to 35 plain words."""
    text = " ".join(" ".join(topics.values()).split())
    return list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z]*(?:,? [a-z]+){5,34}\.", text)))


def measure() -> Iterator[Result]:
    t5, whisper, texts = (
        hub.fetch("google-t5/t5-small"),
        hub.fetch("openai/whisper-tiny"),
        sentences(),
    )
    pairs = [{"source": PREFIX + text, "target": text} for text in texts[:SENTENCES]]
    with tempfile.TemporaryDirectory() as scratch, peers.script("batched_seq2seq.py") as peer:
        clips = [
            {"audio": f"{n}.wav", "target": " ".join(texts[n::40][:2])} for n in range(RECORDINGS)
        ]
        for clip in clips:
            speak(clip["target"], Path(scratch, clip["audio"]))
        for number, (work, folder, rows, metric, beams) in enumerate(
            [
                ("The loss of {} pairs, t5-small", t5, pairs, "loss", 1),
                ("Translating {} sentences, t5-small", t5, pairs, "bleu", 1),
                (
                    "Translating {} sentences with 4 beams, t5-small",
                    t5,
                    pairs[:SEARCHED],
                    "bleu",
                    4,
                ),
                ("Transcribing {} recordings, whisper-tiny", whisper, clips, "wer", 1),
            ]
        ):
            examples = Path(scratch, f"{number}.jsonl")
            examples.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
            seconds = compared(folder, examples, metric, beams, peer)
            yield Result(work.format(len(rows)), "transformers", "s", *seconds)


def compared(folder: str, examples: Path, metric: str, beams: int, peer) -> list[list[float]]:
    """A daemon scores a new checkpoint in each round. Its own record gives the time."""
    run, steps = examples.with_suffix(""), itertools.count(1)
    run.mkdir()
    flags = [f"--metrics={metric}", f"--max_tokens={MAX_TOKENS}", f"--num_beams={beams}"]
    flags += ["--language=en"] * (metric == "wer")

    def ours() -> tuple[float, list]:
        step = next(steps)
        shutil.copytree(folder, run / ".new")
        (run / ".new" / "trainer_state.json").write_text("{}")
        (run / ".new").rename(run / f"checkpoint-{step}")
        directory = run / "decoder_dev"
        wait_for((directory / scores.score_file(step)).exists, "a score")
        score = scores.parse_record((directory / scores.record_file(step)).read_text())
        outputs = scores.read_outputs(str(directory / score.outputs))
        return score.seconds, [output.get("answer", score.metrics[metric]) for _, output in outputs]

    with Daemon(f"--ckpt_dir={run}", f"--examples={examples}", *flags):
        # Some programs are compiled during the first checkpoint.
        ours()
        asked = [folder, str(examples), metric, beams, MAX_TOKENS]
        mine, theirs = interleaved(ROUNDS, ours, lambda: peer(asked))
    found, right = mine[0][1], theirs[0][1]
    if metric == "loss":
        assert abs(found[0] - right) < 1e-4, (found[0], right)
    else:
        # Rounding may settle a near tie the other way.
        assert np.mean(np.array(found) == np.array(right)) > 0.85, (found, right)
    return [[taken for taken, _ in samples] for samples in (mine, theirs)]
