"""Reads the params files that Lingvo leaves in a run. It needs neither Lingvo nor TensorFlow."""

import math
import os
import re
from collections.abc import Iterator

from predictor import files
from predictor.checkpoints.layouts import Layout, Run
from predictor.checkpoints.layouts.bundle import BUNDLE
from predictor.checkpoints.layouts.keras import suffix_of
from predictor.models import ModelSpec

_MODEL_LINE = re.compile(r"^model : '(?P<name>[^'@\n]+)(?:@(?P<source>.*?)(?::\d+)?)?'$", re.M)


def is_lingvo_run(run: Run, layout: Layout | None, spec: ModelSpec) -> bool:
    """Whether `spec` or the run's files name a Lingvo model, which they can before any checkpoint.

    `layout` is None while the run has no checkpoint to recognise.
    """
    names_a_class = spec.name and ":" not in spec.name and not suffix_of(spec.name)
    return layout in (None, BUNDLE) and bool(names_a_class or model_of_run(run))


def model_of_run(run: Run) -> ModelSpec | None:
    """The model that a run's own files name, or None if there are no such files yet."""
    return next(filter(None, map(model_named_in, params_texts(run))), None)


def model_named_in(text: str) -> ModelSpec | None:
    match = _MODEL_LINE.search("\n".join(line.strip() for line in text.splitlines()))
    return match and ModelSpec(match["name"], source_hint=match["source"] or "")


def params_texts(run: Run) -> Iterator[str]:
    """The params that a run's files hold, with the trainer's first."""
    paths = [
        os.path.join(run.train_dir, "trainer_params.txt"),
        os.path.join(run.log_dir, "control", "params.txt"),
    ]
    if os.path.basename(run.train_dir) == "best":  # RUN/decoder_DATASET/best
        above = os.path.dirname(os.path.dirname(run.log_dir))
        paths.append(os.path.join(above, "train", "trainer_params.txt"))
    # These cover the checkpoints that a decoder keeps in a directory of its own.
    paths += [os.path.join(d, "params.txt") for d in (run.log_dir, os.path.dirname(run.log_dir))]
    return filter(None, map(text_of, paths))


def text_of(path: str) -> str | None:
    with files.reading(path):
        if files.exists(path) and not files.is_directory(path):
            return files.read_bytes(path).decode("utf-8-sig", errors="replace")
    return None


def max_steps_of_run(run: Run) -> float:
    """As a Lingvo trainer noted it. Infinite for any other run."""
    text = text_of(os.path.join(run.train_dir, "trainer_params.txt")) or ""
    match = re.search(r"^train\.max_steps : ([0-9]+)\s*$", text, re.M)
    return int(match[1]) if match else math.inf
