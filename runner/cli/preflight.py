"""decoder preflight --model NAME | --saved_model DIR | --ckpt_dir DIR --tpu_topology v5e:2x2

Compiles a model with the real TPU compiler, on a machine with no TPU and without its weights.
Prints whether it compiles, its memory on each chip against the chip's HBM, and the compile time.
A Hugging Face model needs only its config, and gets an estimate where there is no compiler.
Exits with 1 if it does not compile or does not fit.
"""

import dataclasses
import functools
import json
import logging
import os
from collections.abc import Callable, Sequence

from absl.flags import FlagValues

from heartbeat.errors import BadInputError
from heartbeat.monitor import Monitor
from predictor import files
from predictor.engines.pjrt import devices
from predictor.models.base import Capability, ModelOptions
from predictor.models.hugging_face import hub
from predictor.models.hugging_face.seq2seq import Seq2SeqModel
from predictor.models.language import SteppedModel
from predictor.models.layered import LayeredModel
from predictor.models.open import holds_layered_model, open_model
from runner.cli import console, language_options, options, process, prompt_options
from runner.preflight import topology
from runner.preflight.topology import Topology
from runner.preflight.verdict import Verdict
from runner.preflight.waiting import verdict_within

log = logging.getLogger(__name__)

# Exit code 0 would say that the model fits.
STOPPED_CODE = 1


def define_flags(flags: FlagValues) -> None:
    define = options.Definer(flags)
    options.define_model_flags(flags)
    define.text("ckpt_dir", "", "A run or a Hugging Face folder, in place of --model.")
    language_options.define_hub_flag(flags)
    language_options.define_language_flags(flags)
    define.text("saved_model", "", "A SavedModel, or a directory of numbered ones.")
    define.text("inference_graph", "", "A .pbtxt or .pb.")
    define.text(
        "subgraph", "", "The subgraph or signature to compile, in place of a task's decode."
    )
    define.text("tpu_topology", "", "A v4, v5e, v5p or v6e slice, as in v5e:2x2 or v5litepod-4.")
    define.count(
        "batch_size", None, "Rows in a batch. By default a language model's own, or 1.", 1, 1 << 16
    )
    define.count("sequence_length", None, "Each other size that a signature leaves open.", 1)
    prompt_options.define_length_flag(flags)
    define.text(
        "dataset", "", "For other models, the dataset that gives the shapes. By default dev."
    )
    define.switch("json", False, "Print the result as JSON.")
    define.seconds("compile_timeout", 86400, "Seconds allowed for compiling the program.")


def run(flags: FlagValues, rest: Sequence[str]) -> int:
    if not (flags.ckpt_dir or flags.hub_model or flags.saved_model or flags.inference_graph):
        options.require(flags, "model")
    options.require(flags, "tpu_topology")
    wanted = topology.parse(flags.tpu_topology)
    # Only the compiler is wanted, even on a machine that has a TPU.
    os.environ["JAX_PLATFORMS"] = "cpu"
    directory = language_options.model_directory(flags, with_weights=False)
    with process.stop_on_signals(STOPPED_CODE) as stop:
        check = _of_folder(flags, directory, wanted) or _of_graph(flags, wanted)
        verdict = verdict_within(check, flags.compile_timeout, stop)
    console.say(json.dumps(verdict.as_json(), indent=2) if flags.json else verdict.as_text())
    return 0 if verdict.fits else 1


def _of_folder(flags: FlagValues, path: str, wanted: Topology) -> Callable[[], Verdict] | None:
    """A config is enough, without the weights."""
    if not holds_layered_model(path):
        return None
    from runner.preflight.language import verdict_on

    others = "model", "subgraph", "saved_model", "inference_graph", "dataset", "sequence_length"
    if given := [name for name in (*others, "prefix_max_len") if flags[name].present]:
        raise BadInputError(f"--{given[0]} is not for a Hugging Face model")
    settings = language_options.language_settings(flags)
    if settings.base_model:
        base = hub.base_folder(settings.base_model, with_weights=False)
        settings = dataclasses.replace(settings, base_model=base)
    model = open_model(path, ~Capability.DECODE, ModelOptions(language=settings))
    name = flags.hub_model or files.absolute(path)
    if isinstance(model, Seq2SeqModel):
        from runner.preflight import seq2seq

        return functools.partial(seq2seq.verdict_on, name, model, wanted, flags.batch_size)
    if not isinstance(model, SteppedModel):
        from runner.preflight import modules

        assert isinstance(model, LayeredModel)
        return functools.partial(modules.verdict_on, name, model, wanted)
    return functools.partial(verdict_on, name, model, wanted, settings, flags.batch_size)


def _of_graph(flags: FlagValues, wanted: Topology) -> Callable[[], Verdict]:
    language_options.language_settings(flags).require_unused("this is not a Hugging Face model")
    if problem := devices.libtpu_problem():
        raise BadInputError(f"preflight needs the TPU compiler, but {problem}")
    console.import_tensorflow(flags.verbose)
    from runner.preflight.check import preflight
    from runner.preflight.program import PreflightSettings

    settings = PreflightSettings(
        options.model_spec(flags),
        wanted,
        flags.batch_size,
        flags.prefix_max_len,
        flags.dataset,
        flags.ckpt_dir,
        flags.saved_model,
        flags.inference_graph,
        flags.subgraph,
        flags.sequence_length,
    )
    log.info("compiling for %s", wanted.name)
    return functools.partial(preflight, settings, Monitor())
