"""Runs `decoder` in the test's process on the model that says a user's words back."""

import functools
import json

from absl.flags import FlagValues

from heartbeat.monitor import Monitor
from predictor.checkpoints.scores import ScoreBook, read_outputs
from runner.cli import decode as command
from runner.decode.job import decode
from tests import runs
from tests.language.support import SMALL, checkpoint, in_transformers


@functools.cache
def references():
    def make(path):
        in_transformers(path, checkpoint(240), script="case_tasks")

    path = runs.cached(f"tasks-of-{checkpoint(240).parents[1].name}", "case_tasks", make)
    return path, json.loads((path / "answers.json").read_text())


def settings(*arguments):
    command.define_flags(flags := FlagValues())
    flags(["decoder", *map(str, arguments)])
    return command.decode_settings(flags)


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def score(output_dir, *flags, run=None):
    """Returns the job's monitor."""
    places = f"--ckpt_dir={run or checkpoint(240)}", f"--output_dir={output_dir}"
    outcome = decode(settings(*places, "--once", *SMALL, *flags), monitor := Monitor())
    assert not outcome.failed
    return monitor


def stored(output_dir, dataset="dev", step=240):
    """The metrics and the outputs."""
    found = ScoreBook(str(output_dir)).scan()[dataset][step]
    outputs = read_outputs(str(output_dir / f"decoder_{dataset}" / found.outputs))
    return found.quality, [output for _, output in outputs]
