"""The flags of the language engine, and of the models that it runs."""

import os

from absl.flags import FlagValues

from heartbeat.errors import BadInputError
from predictor.generation.settings import (
    DTYPES,
    MOST_BEAMS,
    MOST_DRAFTED,
    SEQ2SEQ_FIELDS,
    LanguageSettings,
)
from runner.cli.options import Definer


def define_language_flags(flags: FlagValues) -> None:
    define = Definer(flags)
    define.choice(
        "dtype",
        None,
        list(DTYPES),
        "How a language model's weights are held: float32 on a CPU, or else the checkpoint's type.",
    )
    define.count(
        "cache_mib",
        None,
        "The attention cache on each chip: 16,384 tokens' worth, or more on an accelerator.",
        least=1,
        most=1 << 20,
    )
    define.count(
        "draft_tokens",
        MOST_DRAFTED,
        "Tokens that a lone stream guesses from its own text, and checks in one step.",
        most=MOST_DRAFTED,
    )
    define.text(
        "base_model",
        "",
        "The folder, or the name on the Hugging Face hub, of the model that the run began with.",
    )
    _define_seq2seq_flags(flags)


def _define_seq2seq_flags(flags: FlagValues) -> None:
    define = Definer(flags)
    define.text("source_prefix", "", "For T5 and its kin: a text to put before each source.")
    define.count(
        "num_beams", None, "The beams of their search. By default the model's own.", 1, MOST_BEAMS
    )
    define.text("language", "", "For Whisper: the language that is spoken. By default detected.")
    define.choice(
        "task", None, ["transcribe", "translate"], "For Whisper. It translates to English."
    )


def language_settings(flags: FlagValues) -> LanguageSettings:
    # A worker of Beam's has a working directory of its own.
    base = (
        os.path.abspath(flags.base_model) if os.path.isdir(flags.base_model) else flags.base_model
    )
    of_seq2seq = {name: value for name in SEQ2SEQ_FIELDS if (value := getattr(flags, name))}
    return LanguageSettings(
        flags.dtype, flags.cache_mib, flags.draft_tokens, base_model=base, **of_seq2seq
    )


def define_ending_flags(flags: FlagValues) -> None:
    define = Definer(flags)
    define.count("max_tokens", None, "The most tokens in an answer. By default 256.", 1, 1 << 24)
    define.repeated("stop", "A text that ends an answer. Give it once for each.")
    define.text("json_schema", "", "A file with a JSON schema, which each answer must keep to.")


def stops(flags: FlagValues) -> tuple[str, ...]:
    if "" in flags.stop:
        raise BadInputError("--stop takes a text that is not empty")
    return tuple(flags.stop)


def define_hub_flag(flags: FlagValues) -> None:
    Definer(flags).text("hub_model", "", "A language model to fetch from the Hugging Face hub.")


def model_directory(flags: FlagValues, with_weights: bool = True) -> str:
    """--ckpt_dir, or the folder of --hub_model once it has been fetched."""
    if not flags.hub_model:
        return flags.ckpt_dir
    if flags.ckpt_dir:
        raise BadInputError("pass one of --ckpt_dir and --hub_model")
    from predictor.models.hugging_face import hub

    return hub.fetch(flags.hub_model, with_weights)
