"""decoder average --ckpt_dir RUN --steps last:5|best:5|A,B,C --output_dir DIR

Writes the mean of several checkpoints to DIR, in the run's own format. Integers and the optimizer's
state are those of the newest. DIR can then be scored and served like any run. LoRA adapters, one or
several, are merged into their base.
"""

from collections.abc import Sequence

from absl.flags import FlagValues

from heartbeat.errors import DecoderError, StoppedError
from predictor.checkpoints.choose import BEST, Policy
from runner.average.job import AverageSettings, average, parse_steps
from runner.cli import console, options, process

STOPPED_CODE = 1


def define_flags(flags: FlagValues) -> None:
    define = options.Definer(flags)
    define.text("ckpt_dir", "", "A run, or a decoder's best/.")
    options.define_pattern_flag(flags)
    define.text("steps", "", "last:N, best:N, or steps separated by commas.")
    define.text("output_dir", "", "A new directory for the result.")
    define.text("best_metric", "", "What best:N goes by. By default that of --keep_best.")
    options.define_direction_flag(flags)
    define.text("dataset", "", "Whose scores count. By default dev, or the only one with scores.")
    define.text("model_task_name", "", "Whose scores count, in a multi-task run.")
    define.text("scores_dir", "", "The decoder's --output_dir, if it was given one.")
    define.text("base_model", "", "The adapters' base, if their config does not lead to it.")


def run(flags: FlagValues, rest: Sequence[str]) -> int:
    options.require(flags, "ckpt_dir", "steps", "output_dir")
    parse_steps(flags.steps)
    settings = AverageSettings(
        ckpt_dir=flags.ckpt_dir,
        steps=flags.steps,
        output_dir=flags.output_dir,
        checkpoint_pattern=flags.checkpoint_pattern,
        scores_dir=flags.scores_dir,
        policy=Policy(BEST, flags.best_metric, flags.best_lower_is_better, flags.dataset),
        task=flags.model_task_name,
        base_model=flags.base_model,
    )
    with process.stop_on_signals(STOPPED_CODE) as stop:
        console.quieten(flags.verbose)
        try:
            console.say(average(settings, stop).prefix)
        except StoppedError as error:
            raise DecoderError("stopped before anything was written") from error
    return 0
