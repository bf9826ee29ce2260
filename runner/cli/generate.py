"""decoder generate --ckpt_dir DIR | --hub_model NAME --input FILE|- --output FILE|-

Continues prompts with a Hugging Face or GShard language model. Each line is a text or token ids,
and each row of JSON or of a table has a `prompt` or `messages`. Writes one row for each, in the
input's order. If the job is killed, the same command resumes it.
"""

import contextlib
import logging
from collections.abc import Sequence

from absl.flags import FlagValues

from predictor.generation.requests import Sampling
from predictor.models.open import needs_tensorflow
from predictor.text.structured import read_grammar
from runner.cli import console, engine_options, hosts, language_options, options, prompt_options
from runner.generate.formats import RowFormat
from runner.generate.settings import ContinuationSettings, GenerateSettings
from runner.rows import lines, records
from runner.rows.loop import STDOUT, open_rows

log = logging.getLogger(__name__)

_LARGEST_BATCH = 1 << 16


def define_flags(flags: FlagValues) -> None:
    define = options.Definer(flags)
    define.text("ckpt_dir", "", "A log directory, its train/, one checkpoint, or a model's folder.")
    language_options.define_hub_flag(flags)
    define.texts("input", "", "Files or patterns of prompts, or - for standard input.")
    define.choice(
        "input_format",
        None,
        [name for name in records.FORMATS if name != "tfrecord_bytes"],
        "By default as each file's name tells, or else text.",
    )
    define.text("output", "-", "The file to write, or - for standard output.")
    define.choice(
        "output_format", None, ["tsv", "jsonl"], "By default jsonl for *.jsonl, else tsv."
    )
    define.switch("output_score", False, "Add each continuation's score to the TSV.")
    define.switch("output_all_samples", False, "Write every beam, best first.")
    define.switch("restart", False, "Throw away an unfinished job's rows instead of resuming it.")
    prompt_options.define_prompt_flags(flags)
    define.switch("chat", False, "Give each prompt as a user's message, by the chat template.")
    language_options.define_ending_flags(flags)
    define.number("temperature", 0, "0 takes the likeliest token, and 1 draws as the model says.")
    define.count("top_k", 0, "Draw among this many of the likeliest tokens. 0: all.")
    define.number("top_p", 1, "Draw among the likeliest tokens that have this share together.")
    define.number("min_p", 0, "Leave out tokens less likely than this share of the likeliest.")
    define.number("repetition_penalty", 1, "Above 1, it weighs against tokens that have come.")
    define.count("seed", 0, "With each prompt's line number, it decides the draws.")
    language_options.define_language_flags(flags)
    define.count(
        "batch_size",
        None,
        "Prompts at once: 32, or more on an accelerator. A beam search takes the model's own, or "
        "more on a CPU.",
        least=1,
        most=_LARGEST_BATCH,
    )
    define.switch("random_weights", False, "Run without a checkpoint, to measure or to test.")
    options.define_follow_flags(flags)
    options.define_model_flags(flags)
    engine_options.define_engine_flags(flags)
    hosts.define_flags(flags)
    options.define_device_flags(flags)
    options.define_monitor_flags(flags)


def run(flags: FlagValues, rest: Sequence[str]) -> int:
    if not (flags.ckpt_dir or flags.hub_model):
        options.require(flags, "model" if flags.random_weights else "ckpt_dir")
    options.require(flags, "input", "output")
    engine = engine_options.engine_settings(flags)
    inputs = lines.expand(flags.input)
    is_jsonl = flags.output.lower().endswith((".jsonl", ".ndjson"))
    sampling = Sampling(
        *(flags.temperature, flags.top_k, flags.top_p),
        repetition_penalty=flags.repetition_penalty,
        seed=flags.seed,
        min_p=flags.min_p,
    )
    continuation = ContinuationSettings(
        flags.chat,
        flags.max_tokens,
        sampling,
        language_options.stops(flags),
        read_grammar(flags.json_schema),
    )
    directory = language_options.model_directory(flags)

    with (
        open_rows([flags.output], inputs, flags.restart) as rows,
        options.daemon(flags, "generate", needs_tensorflow(directory)) as daemon,
    ):
        from runner.generate.job import generate

        settings = GenerateSettings(
            options.model_spec(flags),
            directory,
            inputs,
            prompt_options.prompt_settings(flags),
            RowFormat(
                flags.output_format or ("jsonl" if is_jsonl else "tsv"),
                flags.output_score,
                flags.output_all_samples,
            ),
            flags.batch_size,
            engine,
            options.session_settings(flags),
            options.startup_settings(flags),
            options.policy(flags),
            language_options.language_settings(flags),
            continuation,
            flags.input_format,
        )
        progress = console.RowProgress("generating", rows.done, flags.output == STDOUT)
        with contextlib.closing(progress):
            generate(settings, rows, daemon.monitor, daemon.stop, progress.show)
        where = "standard output" if flags.output == "-" else flags.output
        daemon.summary = f"wrote the continuations of {rows.done:,} prompts to {where}"
    log.info("%s", daemon.summary)
    return 0
