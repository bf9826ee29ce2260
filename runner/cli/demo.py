"""decoder demo [--logdir DIR]

Trains a small model to read strips of handwritten digits, with Lingvo's own trainer, and scores
each checkpoint as it lands.
"""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path

from absl.flags import FlagValues

from predictor import lingvo_ops
from runner.cli import console, options
from runner.cli.decode import Printer, conclude

log = logging.getLogger(__name__)


def define_flags(flags: FlagValues) -> None:
    define = options.Definer(flags)
    define.text(
        "logdir", "demo_run", "Where the run goes. An earlier demo's run there is replaced."
    )
    define.text("model_params_override", "", "key:value settings, such as train.max_steps:401.")
    options.define_monitor_flags(flags)
    flags.set_default("metrics_port", 0)


def run(flags: FlagValues, rest: Sequence[str]) -> int:
    lingvo_ops.require("decoder demo")
    from runner.demo import training

    log_dir = Path(flags.logdir).absolute()
    training.make_log_dir(log_dir)
    log.info("Lingvo's trainer is learning to read handwritten digits, in %s", log_dir)
    with options.daemon(flags, "decode") as daemon:
        with (
            training.trainer(log_dir, flags.model_params_override, daemon.stop.set) as ended,
            contextlib.closing(Printer()) as printer,
        ):
            from runner.decode.job import decode
            from runner.demo import tour

            settings = tour.decode_settings(log_dir, flags.model_params_override)
            outcome = decode(settings, daemon.monitor, daemon.stop, printer, trainer_ended=ended)
        conclude(daemon, outcome)
        if outcome.interrupted:
            return 0
        for line in tour.tour(flags.logdir):
            console.say(line)
        daemon.monitor.describe(report=str(log_dir / tour.REPORT_FILE))
    return daemon.exit_code
