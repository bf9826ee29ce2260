"""The flags that say how a language model's prompts are tokenised."""

from absl.flags import FlagValues

from predictor.text.tokenizer import PromptSettings
from runner.cli.options import Definer

_LONGEST_PROMPT = 1 << 20


def define_prompt_flags(flags: FlagValues) -> None:
    define = Definer(flags)
    define.text("spm_model", "", "A SentencePiece model. With no tokenizer, prompts are token ids.")
    define_tokenizer_flag(flags)
    define.switch("add_bos", True, "Put the model's start token before each prompt.")
    define.switch("batch_delimited_mode", False, "Put the model's end token after each prompt.")
    define_length_flag(flags)
    define_truncate_flag(flags)


def define_truncate_flag(flags: FlagValues) -> None:
    Definer(flags).switch(
        "truncate", False, "Keep the start of an over-long prompt instead of failing."
    )


def define_tokenizer_flag(flags: FlagValues) -> None:
    Definer(flags).text(
        "tokenizer", "", "A tokenizer.json or its folder. By default the run's own."
    )


def define_length_flag(flags: FlagValues) -> None:
    Definer(flags).count(
        "prefix_max_len",
        None,
        "The most tokens in a prompt. By default what the model's positions leave room for.",
        least=1,
        most=_LONGEST_PROMPT,
    )


def prompt_settings(flags: FlagValues) -> PromptSettings:
    return PromptSettings(
        flags.spm_model,
        flags.add_bos,
        flags.batch_delimited_mode,
        flags.prefix_max_len,
        flags.truncate,
        flags.tokenizer,
    )
