"""Waits until `--ckpt_dir` holds enough of a run to set up its scorers."""

import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Sequence

from heartbeat.errors import (
    BadCheckpointError,
    BadInputError,
    StoppedError,
    UnfinishedCheckpointError,
)
from heartbeat.monitor import Monitor
from predictor import files
from predictor.checkpoints.follow import Follower
from predictor.checkpoints.layouts import Checkpoint, Layout, Run
from predictor.checkpoints.layouts.recognise import EXPECTED, recognise
from predictor.models import ModelSpec
from predictor.models.run_params import is_lingvo_run
from runner.decode.scanner import poll_seconds
from runner.decode.scorers.choose import check_ahead
from runner.decode.settings import DecodeSettings

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_NOTES = 60.0


@dataclasses.dataclass(frozen=True)
class RunStatus:
    """What one look at `--ckpt_dir` has found."""

    run: Run
    layout: Layout | None
    """None while the scorers cannot be set up yet."""
    contents: str
    """For the user: what is there in place of a whole checkpoint. Empty if there is one."""
    was_awaited: bool = False


def wait_for_run(
    settings: DecodeSettings, monitor: Monitor, stop: threading.Event, give_up: Callable[[], bool]
) -> RunStatus:
    """The job may be started before its trainer. The result has no layout if it has given up."""
    told, tell_again_at = None, 0.0
    while True:
        began = time.monotonic()
        status = look_for_run(settings)
        look_seconds = time.monotonic() - began
        if status.layout:
            return dataclasses.replace(status, was_awaited=told is not None)
        if told is None:
            check_ahead(settings, stop)
        if told is None or (told != status.contents and monitor.clock() > tell_again_at):
            told, tell_again_at = status.contents, monitor.clock() + _SECONDS_BETWEEN_NOTES
            log.info("waiting for a training run to appear in %s; %s", status.run.log_dir, told)
            monitor.health.set_hold("job", f"waiting for a run; {told}")
        if give_up():
            return status
        if stop.wait(max(poll_seconds(status.run), 4 * look_seconds)):
            raise StoppedError("stopped")


def look_for_run(settings: DecodeSettings) -> RunStatus:
    """A run is recognised by its checkpoints. A Lingvo run is also recognised by its model's name.

    Raises BadInputError if waiting cannot help, or if there is nothing to score with `--once`.
    """
    path = settings.ckpt_dir
    with files.reading(path), files.one_look():
        recognised = recognise(path, settings.checkpoint_pattern)
        follower = Follower(path, recognised) if recognised else Follower(path)
        found, run, layout = follower.scan(), follower.run, follower.layout
        spec = settings.model if settings.builds_the_task else ModelSpec("")
        is_lingvos = is_lingvo_run(run, recognised, spec)
        title = "Lingvo checkpoints" if is_lingvos else layout.title
        if found:
            # To run examples, the model is built from a checkpoint's own files.
            needs_a_whole_one = settings.examples and not (settings.once or is_lingvos)
            if needs_a_whole_one and (unfinished := _why_unfinished(found, layout)):
                return RunStatus(run, None, unfinished)
            log.info("%s holds %s", run.train_dir, title)
            return RunStatus(run, layout, "")
        contents = follower.describe_contents()
        if not is_lingvos:
            contents += f"; expected {title}" if recognised else f"; {EXPECTED}"
        exists = files.exists(run.log_dir)
        if settings.startup.random_weights or (exists and is_lingvos and not run.only):
            return RunStatus(run, layout, contents)
        if run.only:
            raise BadInputError(f"there is no checkpoint {path}")
        if exists and not files.is_directory(run.log_dir):
            raise BadInputError(f"{run.log_dir} is neither a directory nor a checkpoint")
    if settings.once:
        raise BadInputError(
            f"there is no checkpoint; {contents}"
            if exists
            else f"there is no directory {run.log_dir}"
        )
    return RunStatus(run, None, contents)


def _why_unfinished(found: Sequence[Checkpoint], layout: Layout) -> str:
    """What the newest checkpoint lacks, if the trainer has finished none. Otherwise empty."""
    reason = ""
    for checkpoint in found:
        try:
            layout.require_whole(checkpoint)
        except UnfinishedCheckpointError as error:
            reason = str(error)
            continue
        except BadCheckpointError:
            pass  # The queue reports a damaged one.
        return ""
    return reason
