"""Picks the command, parses its flags, and turns errors into exit codes."""

import difflib
import importlib
import logging
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from absl import flags as absl_flags

from heartbeat.errors import (
    BadInputError,
    DecoderError,
    DeviceLostError,
    StoppedError,
    TransientError,
)
from heartbeat.metrics import package_version
from predictor import files, lingvo_ops
from predictor.checkpoints.layouts.keras import suffix_of
from predictor.distributed import group
from predictor.engines.pjrt import devices
from runner import children
from runner.cli import console, process

log = logging.getLogger(__name__)

COMMANDS = {
    "decode": "score every checkpoint of a run as it lands (the default)",
    "serve": "answer TensorFlow Serving and OpenAI requests from the newest or best checkpoint",
    "generate": "continue prompts with a language model",
    "predict": "run a model over files of examples",
    "preflight": "compile a model for a TPU without having one",
    "report": "print or plot a run's scores, and compare checkpoints",
    "average": "write the mean of several checkpoints, in their own format",
    "doctor": "check versions, devices and engines",
    "demo": "train a small model and decode it while it trains",
    "lingvo": "run Lingvo's own trainer, with its ops made loadable",
}
_NO_TENSORFLOW = "this needs TensorFlow, which is not installed; see docs/install.md"
_FOR_LINGVOS_FLAG = {"logdir": "ckpt_dir", "job": "dataset"}


def exit_code(error: DecoderError) -> int:
    if isinstance(error, StoppedError):
        return 0
    if isinstance(error, DeviceLostError | TransientError):
        return process.DEVICE_LOST
    return 2 if isinstance(error, BadInputError) else 1


def main(only: str = "") -> None:
    children.ENVIRONMENT = dict(os.environ)
    code = run(sys.argv[1:], only)
    process.leave(group.current.end(code, process.DEVICE_LOST) if group.current else code)


def model_server() -> None:
    """The command `tensorflow_model_server`."""
    main("model_server")


def run(arguments: Sequence[str], only: str = "") -> int:
    """With `only`, the arguments are all that command's."""
    is_the_trainer = arguments[:1] == ["lingvo"] and not only
    if is_the_trainer and lingvo_ops.is_installed():
        return importlib.import_module("runner.cli.lingvo").run_trainer(arguments[1:])
    verbose, command = False, None
    console.set_up(verbose=False)
    try:
        if is_the_trainer:
            raise lingvo_ops.missing("decoder lingvo")
        arguments = arguments or ["--help"]
        name, arguments = (only, arguments) if only else _split_command(arguments)
        command = importlib.import_module(f"runner.cli.{name}")
        flags = absl_flags.FlagValues()
        flags.set_gnu_getopt(True)
        absl_flags.DEFINE_bool(
            "verbose",
            False,
            "Show TensorFlow's and Lingvo's logs, and tracebacks.",
            flag_values=flags,
        )
        command.define_flags(flags)
        ours, rest = _split_at_dashes(arguments)
        ours = _with_flagfiles(flags, ours)
        if {"--help", "-h", "--helpfull"} & set(ours):
            print(_help(name, command, flags))
            return 0
        if "--version" in ours:
            print("tpu-decoder", package_version("tpu-decoder"))
            return 0
        unknown = _parse(flags, ours)
        if "device" in flags and flags.device == "cpu":
            devices.hide_accelerators()
        verbose = flags.verbose
        console.set_up(verbose)
        if rest and not getattr(command, "TAKES_REST", False):
            raise BadInputError(f"unexpected arguments after --: {' '.join(rest)}")
        if unknown:
            _parse_model_flags(flags, unknown)
        if "coordinator" in flags:
            from runner.cli import hosts

            return hosts.run(name, flags, rest, command.run)
        return command.run(flags, rest)
    except DecoderError as error:
        level = logging.INFO if isinstance(error, StoppedError) else logging.ERROR
        log.log(level, "%s", error, exc_info=verbose)
        return exit_code(error)
    except ModuleNotFoundError as error:
        if error.name != "tensorflow":
            raise
        log.error("%s", _NO_TENSORFLOW, exc_info=verbose)
        return 2
    except KeyboardInterrupt:
        return getattr(command, "STOPPED_CODE", 0)
    except BrokenPipeError:
        # The reader, such as `head`, has all that it wants.
        return 0
    except OSError as error:
        log.error("%s", error, exc_info=verbose)
        return process.DEVICE_LOST if files.may_pass(error) else 2


def _split_command(arguments: Sequence[str]) -> tuple[str, Sequence[str]]:
    if arguments[0].startswith("-"):
        return "decode", arguments
    if arguments[0] not in COMMANDS:
        raise BadInputError(f"unknown command '{arguments[0]}'; use one of: {', '.join(COMMANDS)}")
    return arguments[0], arguments[1:]


def _split_at_dashes(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    at = arguments.index("--") if "--" in arguments else len(arguments)
    return list(arguments[:at]), list(arguments[at + 1 :])


def _with_flagfiles(flags: absl_flags.FlagValues, arguments: list[str]) -> list[str]:
    try:
        return flags.read_flags_from_files(arguments)
    except (absl_flags.Error, UnicodeError) as error:
        raise BadInputError(
            f"cannot read --flagfile: {str(error).removeprefix('ERROR:: ')}"
        ) from error


def _parse(flags: absl_flags.FlagValues, arguments: list[str]) -> list[str]:
    """Parses our flags, and returns the arguments that may be Lingvo's or the model's."""
    try:
        unknown = flags(["decoder", *arguments], known_only=True)[1:]
    except (absl_flags.Error, UnicodeError) as error:
        raise BadInputError(str(error)) from error
    if unknown and not unknown[0].startswith("-"):
        raise BadInputError(f"unexpected argument {unknown[0]!r}; see --help")
    return unknown


def _parse_model_flags(flags: absl_flags.FlagValues, arguments: list[str]) -> None:
    """Hands over flags that Lingvo or the module of --model defines, such as --enable_asserts."""
    if "model" in flags and lingvo_ops.is_installed():
        console.import_tensorflow(flags.verbose)
        from predictor.models.graphs import registered
        from runner.cli import options

        if flags.model and ":" not in flags.model and not suffix_of(flags.model):
            registered.model_class(options.model_spec(flags))
    try:
        if stray := absl_flags.FLAGS(["decoder", *arguments])[1:]:
            raise BadInputError(f"unexpected argument '{stray[0]}'; see --help")
    except absl_flags.UnrecognizedFlagError as error:
        name = _FOR_LINGVOS_FLAG.get(error.flagname, error.flagname)
        close = difflib.get_close_matches(name, list(flags), n=1)
        advice = f"did you mean --{close[0]}?" if close else "see --help"
        raise BadInputError(f"unknown flag --{error.flagname}; {advice}") from error
    except absl_flags.Error as error:
        raise BadInputError(str(error)) from error


def _help(name: str, command: ModuleType, flags: absl_flags.FlagValues) -> str:
    parts = [(command.__doc__ or "").strip()]
    if name == "decode":
        listed = (f"  {key:<10} {about}" for key, about in COMMANDS.items())
        parts.append("\n".join(["Commands (decoder COMMAND --help):", *listed]))
    lines = ["Flags:"]
    for flag in map(flags.__getitem__, [*(n for n in flags if n != "verbose"), "verbose"]):
        default = "" if flag.default in (None, "", [], False) else f" [{flag.default_unparsed}]"
        text = absl_flags.text_wrap(flag.help + default, 100, indent=" " * 6)
        lines += [f"  --{flag.name}", text]
    return "\n\n".join([*parts, "\n".join(lines)])
