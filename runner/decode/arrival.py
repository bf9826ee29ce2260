"""Looks at `--ckpt_dir`, and says whether scoring can be set up yet."""

import dataclasses
import logging
import time
from collections.abc import Sequence

from heartbeat.errors import BadCheckpointError, BadInputError, UnfinishedCheckpointError
from predictor import files
from predictor.checkpoints.follow import Follower
from predictor.checkpoints.layouts import Checkpoint, Layout, Run
from predictor.checkpoints.layouts.bundle import BUNDLE
from predictor.checkpoints.layouts.recognise import EXPECTED, recognise
from predictor.models.run_params import model_of_run
from runner.decode.settings import DecodeSettings

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Sight:
    run: Run
    layout: Layout | None
    """None while it is too early to tell."""
    contents: str
    """What stands in the place of checkpoints. Empty if there are some."""
    seconds: float


def look_for_run(settings: DecodeSettings) -> Sight:
    """A run is known by its checkpoints, or a Lingvo run by its model before it has any."""
    began, path, pattern = time.monotonic(), settings.ckpt_dir, settings.checkpoint_pattern
    with files.reading(path), files.one_look():
        layout = recognise(path, pattern)
        follower = Follower(path, layout or BUNDLE)
        found, run = follower.scan(), follower.run
        is_lingvos = follower.layout is BUNDLE and bool(
            (settings.builds_the_task and settings.model.name) or model_of_run(run)
        )
        title = "Lingvo checkpoints" if is_lingvos else follower.layout.title
        if found:
            # To run examples, the model is built from a checkpoint's own files.
            needs_a_whole_one = settings.examples and not (settings.once or is_lingvos)
            if needs_a_whole_one and (unfinished := _why_unfinished(found, follower.layout)):
                return Sight(run, None, unfinished, time.monotonic() - began)
            log.info("%s holds %s", run.train_dir, title)
            return Sight(run, follower.layout, "", 0)
        contents = follower.describe_contents()
        if not is_lingvos:
            contents += f"; expected {title}" if layout else f"; {EXPECTED}"
        exists = files.exists(run.log_dir)
        if settings.startup.random_weights or (exists and is_lingvos and not run.only):
            return Sight(run, BUNDLE, contents, 0)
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
    return Sight(run, None, contents, time.monotonic() - began)


def _why_unfinished(found: Sequence[Checkpoint], layout: Layout) -> str:
    """What the last of them lacks, if the trainer has finished none. Otherwise empty."""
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
