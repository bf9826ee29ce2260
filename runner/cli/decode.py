"""decoder --ckpt_dir DIR [flags]

Scores every checkpoint of a training run as it lands. A Lingvo run gets the numbers and files of
Lingvo's own decoder, and flags that Lingvo defines are passed on to it. Any run can be scored by
--scorer MODULE:FUNCTION, and any model that can be loaded by --examples FILE --metrics NAMES.
A Hugging Face language model needs only --examples.
With --once, Apache Beam options after -- spread the backlog over Beam's workers.
"""

import contextlib
import logging
import os
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from absl.flags import FlagValues
from tqdm import tqdm

from runner.cli import (
    console,
    engine_options,
    example_options,
    hosts,
    language_options,
    options,
)
from runner.decode.settings import DecodeSettings

if TYPE_CHECKING:
    from predictor.checkpoints.scores import Score
    from runner.decode.job import Outcome

log = logging.getLogger(__name__)

TAKES_REST = True
_METRICS_ON_A_LINE = 6


def define_flags(flags: FlagValues) -> None:
    define = options.Definer(flags)
    define.text("ckpt_dir", "", "A log directory, its train/, or one checkpoint.")
    language_options.define_hub_flag(flags)
    options.define_pattern_flag(flags)
    define.text("scorer", "", "MODULE:FUNCTION or FILE.py:FUNCTION, from a checkpoint to numbers.")
    define.text("scorer_python", "", "The Python that runs --scorer. By default this one.")
    example_options.define_example_flags(flags)
    options.define_model_flags(flags)
    define.texts("dataset", "dev", "The datasets to decode, separated by commas.")
    define.texts("eval_dataset", "", "Datasets on which to compute a Lingvo task's loss too.")
    define.text("output_dir", "", "Where decoder_<dataset>/ goes. By default the log directory.")
    define.choice("checkpoints", "all", ["all", "latest"], "Which checkpoints to decode.")
    define.switch("once", False, "Handle the checkpoints that are there now, and exit.")
    define.seconds("idle_timeout", None, "Exit after this many seconds with nothing new to score.")
    define.count(
        "keep_best", 0, "Keep this many of the best checkpoints in decoder_<dataset>/best/."
    )
    define.text("best_metric", "", "The metric that --keep_best and --patience go by.")
    define.texts("mean_of", "", "Metrics, each as DATASET/METRIC, to average into the metric mean.")
    options.define_direction_flag(flags)
    define.count("patience", 0, "Exit after this many checkpoints that do not beat the best.")
    define.text("slice_by", "", "A column of --examples. The page gives each metric by its values.")
    define.texts("report_to", "", "Also send the scores to these trackers: mlflow, wandb.")
    define.text("on_score", "", "A shell command to run for each score, with its record as input.")
    define.seconds("on_score_timeout", 60, "Seconds that the command may take.")
    define.switch(
        "rescore", False, "Set aside scores that other params or another run made, and score again."
    )
    define.count("max_pinned", 16, "Waiting checkpoints to hold against the trainer's clean-up.")
    define.switch(
        "same_examples",
        True,
        "Score every checkpoint on the same examples, even if the input is endless or shuffled. "
        "With --nosame_examples each gets the input's next ones, as in Lingvo.",
    )
    define.count(
        "parallel_checkpoints", 0, "Checkpoints to decode side by side. By default, as many as fit."
    )
    define.switch("random_weights", False, "Decode once with untrained weights, as a dry run.")
    options.define_monitor_flags(flags)
    options.define_device_flags(flags)
    engine_options.define_engine_flags(flags)
    hosts.define_flags(flags)


def decode_settings(flags: FlagValues) -> DecodeSettings:
    return DecodeSettings(
        ckpt_dir=flags.ckpt_dir or flags.output_dir,
        model=options.model_spec(flags),
        eval_datasets=flags.eval_dataset,
        output_dir=flags.output_dir or None,
        checkpoint_pattern=flags.checkpoint_pattern,
        scorer=flags.scorer,
        scorer_python=flags.scorer_python,
        **example_options.example_settings(flags),
        mean_of=flags.mean_of,
        slice_by=flags.slice_by.strip(),
        report_to=[name.strip().lower() for name in flags.report_to],
        on_score=flags.on_score,
        on_score_timeout=flags.on_score_timeout,
        patience=flags.patience,
        latest_only=flags.checkpoints == "latest",
        once=flags.once,
        idle_timeout=flags.idle_timeout,
        same_examples=flags.same_examples,
        rescore=flags.rescore,
        max_pinned=flags.max_pinned,
        keep_best=flags.keep_best,
        best_metric=flags.best_metric,
        best_lower_is_better=flags.best_lower_is_better,
        parallel_checkpoints=flags.parallel_checkpoints,
        engine=engine_options.engine_settings(flags),
        session=options.session_settings(flags),
        startup=options.startup_settings(flags),
    )


def run(flags: FlagValues, rest: Sequence[str]) -> int:
    if flags.hub_model:
        flags["ckpt_dir"].value = language_options.model_directory(flags)
        # Scores do not belong in the hub's cache.
        flags["output_dir"].value = flags.output_dir or os.path.basename(flags.hub_model)
    options.require(flags, "output_dir" if flags.random_weights else "ckpt_dir")
    settings = decode_settings(flags)
    settings.check()
    # Otherwise all sessions share the kernel threads of the first, which spin.
    os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "true")
    with (
        options.daemon(flags, "decode", needs_tensorflow=False) as daemon,
        contextlib.closing(Printer()) as printer,
    ):
        if rest:
            from runner.cli import beam_options

            # First, since it also quiets what Beam logs when imported.
            cluster = beam_options.cluster(flags, rest)
            from runner.beam.decode import decode_on_beam

            outcome = decode_on_beam(settings, cluster, daemon.monitor, daemon.stop, printer)
        else:
            from runner.decode.job import decode

            outcome = decode(settings, daemon.monitor, daemon.stop, printer)
        printer.close()
        conclude(daemon, outcome)
    return daemon.exit_code


def conclude(daemon: options.Daemon, outcome: "Outcome") -> None:
    """Tells the log, the status page and the exit code how the job has ended."""
    failures = f", {outcome.failed} not scored" if outcome.failed else ""
    failures += ", and the best could not be kept" if outcome.is_best_behind else ""
    daemon.summary = f"{outcome.reason}: {outcome.scored} scored{failures}"
    daemon.exit_code = 1 if failures and not outcome.interrupted else 0
    log.info("%s", daemon.summary)


def score_line(label: str, score: "Score") -> str:
    shown = [f"{tag} {value:.5g}" for tag, value in score.quality.items()]
    if len(shown) > _METRICS_ON_A_LINE:
        shown[_METRICS_ON_A_LINE:] = [f"and {len(shown) - _METRICS_ON_A_LINE} more"]
    counted = f"{score.examples:g} examples in " if score.examples else ""
    effort = f"({counted}{score.seconds:.2f} s)"
    return "  ".join([label, f"step {score.step:<7}", *shown, effort])


class Printer:
    """One line for each score, and on a terminal a progress bar."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._signed: set[tuple[str, str]] = set()
        self._bar: tuple[tuple[str, int], tqdm] | None = None

    def progress(self, label: str, step: int, examples: float, expected: float) -> None:
        with self._lock:
            if self._bar is None or self._bar[0] != (label, step):
                self._close_bar()
                bar = console.progress_bar(f"{label} step {step}", int(expected), " examples")
                self._bar = (label, step), bar
            bar = self._bar[1]
            bar.update(int(examples) - bar.n)

    def scored(self, label: str, score: "Score") -> None:
        self.close()
        # The files are the results, so the daemon outlives whoever reads its lines.
        with contextlib.suppress(OSError):
            console.say(score_line(label, score))
        for signed in (score.signatures or {}).items():
            if signed not in self._signed:
                self._signed.add(signed)
                log.info("%s is sacrebleu's, with the signature %s", *signed)

    def close(self) -> None:
        with self._lock:
            self._close_bar()

    def _close_bar(self) -> None:
        if self._bar:
            self._bar[1].close()
            self._bar = None
