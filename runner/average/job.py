"""Chooses the checkpoints, holds them, and publishes their mean as a run of one checkpoint."""

import contextlib
import dataclasses
import functools
import json
import logging
import os
import re
import tempfile
import threading
import time
import zipfile
from collections.abc import Callable, Sequence

from heartbeat.errors import (
    BadCheckpointError,
    BadInputError,
    DecoderError,
    StoppedError,
    UnreadableCheckpointError,
    excerpt,
)
from predictor import files
from predictor.checkpoints.choose import BEST, LATEST, Policy, Target
from predictor.checkpoints.find import Finder
from predictor.checkpoints.follow import Follower, has_changed, layout_for
from predictor.checkpoints.layouts import Checkpoint, Layout, Run
from predictor.checkpoints.layouts.bundle import BUNDLE
from predictor.checkpoints.layouts.entry import inner
from predictor.checkpoints.layouts.keras import suffix_of
from predictor.checkpoints.layouts.orbax import is_orbax
from predictor.checkpoints.layouts.recognise import EXPECTED, describe_contents, recognise
from predictor.checkpoints.layouts.saved_model import is_saved_model
from predictor.checkpoints.layouts.weight_files import ADAPTER_CONFIG_FILE
from predictor.checkpoints.pin import Pins, at_hand, place
from predictor.checkpoints.rank import RankingError
from runner.average.mean import Mean
from runner.average.privacy import Privacy

log = logging.getLogger(__name__)

FORMAT = 1
FILE_NAME = "average.json"
_TOO_FEW = "--steps must name at least two checkpoints, or one adapter to merge"

Writer = Callable[[Sequence[str], str, Mean], None]
"""Given local checkpoints, oldest first, it writes their mean at a path."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class AverageSettings:
    """The flags of `decoder average`, typed. See its --help."""

    ckpt_dir: str
    steps: str
    output_dir: str
    checkpoint_pattern: str = ""
    scores_dir: str = ""
    policy: Policy = dataclasses.field(default_factory=Policy)
    """What best:N goes by."""
    task: str = ""
    base_model: str = ""


def average(settings: AverageSettings, stop: threading.Event | None = None) -> Checkpoint:
    """The mean bears the name and step of the newest of its checkpoints."""

    def check_stop() -> None:
        if stop and stop.is_set():
            raise StoppedError("stopped")

    targets, count = parse_steps(settings.steps)
    path, output_dir = files.absolute(settings.ckpt_dir), files.absolute(settings.output_dir)
    with files.reading(path):
        policy = Policy(targets[0])
        layout = layout_for(path, policy, settings.checkpoint_pattern, settings.scores_dir)
        if not layout:
            raise BadInputError(f"there is no checkpoint; {describe_contents(path)}; {EXPECTED}")
        follower = Follower(
            *(path, layout, settings.policy, settings.scores_dir, settings.task),
            on_reject=lambda _, error: log.warning("passing over a checkpoint: %s", error),
            waits=False,
        )
        log.info("%s holds %s", follower.run.train_dir, layout.title)
        try:
            chosen = _choose(follower, targets, count)
        except RankingError as error:
            raise BadInputError(
                str(error).replace("follow best:METRIC", "pass --best_metric")
            ) from error
        if len(chosen) < 2 and not all(map(_is_an_adapter, chosen)):
            raise BadInputError(_TOO_FEW)
        notes = _notes_of(follower.run) if layout is BUNDLE else {}
    home = os.path.join(output_dir, "train") if notes else output_dir
    with files.reading(output_dir):
        if Finder(home, None, layout).scan() or recognise(output_dir):
            raise BadInputError(f"{output_dir} already holds a checkpoint; pass a new --output_dir")
    files.make_directory(output_dir, like=follower.run.log_dir)
    files.make_directory(home, like=follower.run.train_dir)
    with contextlib.ExitStack() as stack:
        beside = output_dir if files.is_local(output_dir) else None
        work = stack.enter_context(tempfile.TemporaryDirectory(".partial", ".", beside))
        pins = Pins(os.path.join(work, "pins"), layout)
        privacy = Privacy(work, follower.run, chosen)
        # The writers need one folder that holds a checkpoint's files and no others.
        held = [pins.pin(c, copy=c.is_in_root or bool(c.borrowed)) or c for c in chosen]
        sources = [stack.enter_context(at_hand(each, layout)) for each in held]
        mean, name = Mean([each.name for each in sources], check_stop), sources[-1].name
        _write(layout, sources, os.path.join(work, name), mean, settings.base_model)
        for source, fingerprint in zip(sources, chosen.values(), strict=True):
            if has_changed(layout, source, fingerprint):
                raise DecoderError(f"{source.name} changed while it was being read")
        for relative, source_path in notes.items():
            files.make_directory(os.path.dirname(copy := os.path.join(output_dir, relative)))
            files.copy(source_path, copy)
            privacy.impose(copy)
        _describe(output_dir, chosen, mean)
        result = _publish(layout, work, name, home, privacy)
    if layout is BUNDLE:
        # For `tf.train.latest_checkpoint`.
        state = f"model_checkpoint_path: {json.dumps(name, ensure_ascii=False)}\n"
        files.write_atomically(os.path.join(home, "checkpoint"), state)
    log.info(
        "averaged %d tensors of steps %s; the optimizer's %d and %d others are those of step %d",
        mean.counts["averaged"],
        ", ".join(str(each.step) for each in chosen),
        *(mean.counts["optimizer"], mean.counts["not_real"], result.step),
    )
    return result


def _publish(layout: Layout, work: str, name: str, home: str, privacy: Privacy) -> Checkpoint:
    def read() -> Checkpoint:
        return layout.read(work, name, layout.entries_of(work, name))

    # Weights that were newer than the files which end a save would look like a save under way.
    now, written = time.time_ns(), read()
    for path in map(written.path_of, written.file_names):
        privacy.impose(path)
        os.utime(path, ns=(now, now))
    result = place(read(), home, layout)
    for folder, _, _ in os.walk(result.prefix):
        privacy.impose(folder)
    return result


def parse_steps(text: str) -> tuple[list[Target], int]:
    """What to ask a follower for, and how many checkpoints each of those must give."""
    text = "".join(text.lower().split())
    targets: list[Target]
    if match := re.fullmatch(r"(last|best):([0-9]{1,6})", text):
        targets, count = [LATEST if match[1] == "last" else BEST], int(match[2])
    elif re.fullmatch(r"[0-9]{1,18}(,[0-9]{1,18})*,?", text):
        targets, count = list(dict.fromkeys(map(int, filter(None, text.split(","))))), 1
    else:
        raise BadInputError(f"--steps is like last:5, best:5 or 100,200,300, not '{excerpt(text)}'")
    if not count:
        raise BadInputError(_TOO_FEW)
    return targets, count


def _choose(follower: Follower, targets: Sequence[Target], count: int) -> dict[Checkpoint, str]:
    """With their fingerprints, oldest first."""
    follower.scan()
    chosen: dict[int, tuple[Checkpoint, str]] = {}

    def is_wanted(step: int, target: Target) -> bool:
        """The last saved comes first, so a higher step after it is one that a resume abandoned."""
        return all(step < taken for taken in chosen) if target == LATEST else step not in chosen

    for target in targets:
        left = (c for c in follower.candidates(target) if is_wanted(c.checkpoint.step, target))
        found = 0
        while found < count and (pair := follower.take(left, lambda c, its: (c, its))):
            chosen[pair[0].step], found = pair, found + 1
        if found < count:
            if isinstance(target, int):
                there = ", ".join(str(each.step) for each in follower.found[-10:])
                raise BadInputError(f"there is no whole step {target}; the newest are: {there}")
            kind = "scored" if target == BEST else "whole"
            raise BadInputError(f"--steps asks for {count}, but only {found} {kind} ones are left")
    return dict(chosen[step] for step in sorted(chosen))


def _notes_of(run: Run) -> dict[str, str]:
    """What a Lingvo run says of its model, by where it goes in the new one."""
    log_dir = run.log_dir
    if os.path.basename(run.train_dir) == "best":  # RUN/decoder_DATASET/best
        log_dir = os.path.dirname(os.path.dirname(run.train_dir))
    graphs = files.names_in(os.path.join(log_dir, "inference_graphs"))
    names = ["train/trainer_params.txt", "control/params.txt"]
    names += [f"inference_graphs/{name}" for name in graphs if name.endswith((".pb", ".pbtxt"))]
    paths = {name: os.path.join(log_dir, name) for name in names}
    return {name: path for name, path in paths.items() if files.exists(path)}


def _write(
    layout: Layout, sources: Sequence[Checkpoint], target: str, mean: Mean, base_model: str
) -> None:
    try:
        _writer_for(layout, sources[-1], base_model)([each.path for each in sources], target, mean)
    except BadCheckpointError as error:
        if isinstance(error, UnreadableCheckpointError):
            raise
        raise BadInputError(str(error)) from error
    except (KeyError, ValueError, zipfile.BadZipFile) as error:
        if isinstance(error, DecoderError):
            raise
        raise BadInputError(f"a checkpoint is damaged: {excerpt(error)}") from error
    if not mean.counts["averaged"]:
        raise BadInputError(f"{sources[-1].name} holds no weights that can be averaged")


def _is_an_adapter(checkpoint: Checkpoint) -> bool:
    return ADAPTER_CONFIG_FILE in map(inner, checkpoint.file_names)


def _writer_for(layout: Layout, newest: Checkpoint, base_model: str) -> Writer:
    from runner.average import adapters, keras_files, orbax, safetensors

    if _is_an_adapter(newest):
        return functools.partial(adapters.merge_adapters, base_model)
    if base_model:
        raise BadInputError(f"--base_model is for merging adapters, and {newest.name} is not one")
    if layout is BUNDLE or is_saved_model(newest.path):
        # Only these formats need TensorFlow.
        from runner.average import bundles

        return bundles.average_bundles if layout is BUNDLE else bundles.average_saved_models
    if is_orbax(newest.path):
        return orbax.average_orbax_steps
    if suffix_of(newest.name):
        return keras_files.average_keras_files
    if safetensors.safetensors_in(newest.path):
        return safetensors.average_safetensors
    raise BadInputError(
        f"{newest.name} cannot be averaged: it is not a TensorFlow, Keras, safetensors or Orbax "
        "checkpoint, and pickles such as PyTorch's are never opened"
    )


def _describe(output_dir: str, chosen: dict[Checkpoint, str], mean: Mean) -> None:
    sources = [
        {"step": each.step, "checkpoint": each.path, "fingerprint": fingerprint}
        for each, fingerprint in chosen.items()
    ]
    text = json.dumps({"version": FORMAT, "sources": sources, "tensors": mean.counts}, indent=1)
    files.write_atomically(os.path.join(output_dir, FILE_NAME), text + "\n")
