"""decoder predict --ckpt_dir DIR | --saved_model DIR --input FILES --output PREFIX [-- OPTIONS]

Runs a model over JSON, CSV, TSV, Parquet, text or TFRecord files. Writes PREFIX.jsonl with a line
for each row, in the input's order, and PREFIX.errors.jsonl with the rows that failed. If the job is
killed, the same command resumes it. Given Apache Beam's options after --, it runs on Beam.
"""

import contextlib
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from absl.flags import FlagValues

from heartbeat.errors import BadInputError
from predictor import files
from predictor.models.open import needs_tensorflow
from predictor.text.tokenizer import PromptSettings
from runner.cli import (
    beam_options,
    console,
    engine_options,
    language_options,
    options,
    prompt_options,
)
from runner.rows import records
from runner.rows.loop import STDOUT, open_rows

if TYPE_CHECKING:
    from runner.predict.settings import PredictSettings

log = logging.getLogger(__name__)

TAKES_REST = True

_LARGEST_BATCH = 1 << 16


def define_flags(flags: FlagValues) -> None:
    define = options.Definer(flags)
    define.text("ckpt_dir", "", "A run, its train/, one checkpoint, or a Hugging Face folder.")
    options.define_pattern_flag(flags)
    define.text("inference_graph", "", "A .pbtxt or .pb. By default the run's own, or an export.")
    define.text("saved_model", "", "A SavedModel, or a directory of numbered ones.")
    define.texts("input", "", "Files or patterns, or - for standard input.")
    define.choice(
        "input_format",
        None,
        list(records.FORMATS),
        f"One of {', '.join(records.FORMATS)}. By default each file's name tells.",
    )
    define.text("output", "", "The prefix of the two files to write, or - for standard output.")
    define.switch("restart", False, "Throw away an unfinished job's rows instead of resuming it.")
    define.text("subgraph", "", "The subgraph or signature to run. By default the model's default.")
    define.texts("fetch", "", "The outputs to write. By default all.")
    define.texts("copy_fields", "id", "Fields of a row to copy into its output.")
    define.count(
        "batch_size",
        64,
        "The most rows in one run. A text encoder takes 512.",
        least=1,
        most=_LARGEST_BATCH,
    )
    define.switch("batch_safe", False, "Batch rows without comparing some with solo runs.")
    define.switch(
        "whole_feeds", False, "Each row is the feeds of one call, with their full shapes."
    )
    language_options.define_hub_flag(flags)
    language_options.define_language_flags(flags)
    prompt_options.define_tokenizer_flag(flags)
    prompt_options.define_length_flag(flags)
    options.define_model_flags(flags)
    options.define_follow_flags(flags)
    engine_options.define_engine_flags(flags)
    options.define_device_flags(flags)
    options.define_monitor_flags(flags)


def run(flags: FlagValues, rest: Sequence[str]) -> int:
    flags["ckpt_dir"].value = language_options.model_directory(flags)
    _check(flags, on_beam=bool(rest))
    inputs = records.inputs_of(flags.input, flags.input_format)
    paths = records.output_paths(flags.output)
    with contextlib.ExitStack() as stack:
        rows = stack.enter_context(open_rows(paths, [each.path for each in inputs], flags.restart))
        daemon = stack.enter_context(
            options.daemon(flags, "predict", needs_tensorflow(flags.ckpt_dir))
        )
        from runner.predict.job import answer_here, predict

        answerer, reader = answer_here, ""
        if rest:
            cluster = beam_options.cluster(flags, rest)
            from runner.beam.predict import OnBeam

            answerer = OnBeam(cluster, paths[0])
            reader = "" if files.is_local(paths[0]) else "Beam"
        progress = console.RowProgress("predicting", rows.done, flags.output == STDOUT)
        stack.callback(progress.close)
        settings, resumed_at = predict_settings(flags, inputs), rows.done
        failed = predict(
            settings, rows, daemon.monitor, daemon.stop, progress.show, answerer, reader
        )
        if resumed_at:
            with files.open_to_read(paths[1]) as errors:
                failed = sum(1 for _ in errors)
        outputs, errors_at = paths if rows.directory else ["standard output", "standard error"]
        written = f"wrote {rows.done - failed:,} rows to {outputs}"
        failures = f"{failed:,} of {rows.done:,} rows failed; see {errors_at}"
        daemon.summary, daemon.exit_code = (failures, 1) if failed else (written, 0)
    log.info("%s", written)
    if failed:
        log.error("%s", failures)
    return daemon.exit_code


def predict_settings(flags: FlagValues, inputs: Sequence[records.Input]) -> "PredictSettings":
    from runner.predict.settings import PredictSettings
    from runner.rows.batches import Batching

    return PredictSettings(
        inputs=inputs,
        ckpt_dir=flags.ckpt_dir,
        checkpoint_pattern=flags.checkpoint_pattern,
        inference_graph=flags.inference_graph,
        saved_model=flags.saved_model,
        model=options.model_spec(flags),
        subgraph=flags.subgraph,
        batching=Batching(flags.fetch, flags.batch_size, flags.whole_feeds, flags.batch_safe),
        has_batch_size=bool(flags["batch_size"].present),
        copy_fields=flags.copy_fields,
        prompts=PromptSettings(tokenizer=flags.tokenizer, prefix_max_len=flags.prefix_max_len),
        language=language_options.language_settings(flags),
        policy=options.policy(flags),
        engine=engine_options.engine_settings(flags),
        session=options.session_settings(flags),
        startup=options.startup_settings(flags),
    )


def _check(flags: FlagValues, on_beam: bool) -> None:
    if bool(flags.ckpt_dir) == bool(flags.saved_model):
        raise BadInputError("pass either --ckpt_dir or --saved_model; see --help")
    options.require(flags, "input", "output")
    of_a_graph = ["model", "model_task_name", "model_params_override"]
    for source, unused in (
        ("saved_model", ["inference_graph", *of_a_graph]),
        ("inference_graph", of_a_graph),
    ):
        if flags[source].value and (given := [name for name in unused if flags[name].value]):
            raise BadInputError(f"--{given[0]} does not go with --{source}")
    options.session_settings(flags)
    if on_beam and flags.output == "-":
        raise BadInputError("Beam's workers need files: give --output a prefix that they can reach")
