"""`open_model`, the one place that decides what a checkpoint is.

A framework is imported only once the checkpoint has turned out to need it.
"""

import contextlib
import dataclasses
import os
from typing import Any

from heartbeat.errors import BadInputError
from predictor import files, lingvo_ops
from predictor.checkpoints.follow import layout_for
from predictor.checkpoints.layouts import Layout, Run
from predictor.checkpoints.layouts.bundle import BUNDLE, BundleLayout
from predictor.checkpoints.layouts.model_folder import CONFIG_FILE, MODEL_FOLDER
from predictor.checkpoints.layouts.orbax import ORBAX
from predictor.checkpoints.layouts.recognise import describe_contents, recognise
from predictor.distributed import group
from predictor.models import ModelSpec, hugging_face
from predictor.models.base import Capability, Model, ModelOptions, TaskModel, WrongKindOfModelError
from predictor.models.language import SteppedModel
from predictor.models.run_params import is_lingvo_run, model_of_run

_OF_LINGVO = Capability.PREDICT | Capability.GENERATE | Capability.DECODE


def open_model(
    source: Any,
    wanted: Capability,
    options: ModelOptions = ModelOptions(),  # noqa: B008
    layout: Layout = BUNDLE,
    checkpoint: str = "",
) -> Model:
    """The model of `source`, in a form that can do at least one of the things that are `wanted`.

    `source` is a `Run` in `layout`, a path, a `ModelSpec`, or an InferenceGraph or a Keras model in
    memory. Where checkpoints describe their model, `checkpoint` does, or else the newest whole one.

    It may take long, since a Lingvo model's code is imported. It raises WrongKindOfModelError,
    another BadInputError, or a TransientError while the first checkpoint is being written.
    """
    model = _open(source, wanted, options, layout, checkpoint)
    if group.current and not isinstance(model, SteppedModel):
        raise BadInputError(
            f"only a decoder-only language model runs on several hosts, and {model.name} is not "
            "one; run it on one host, with --num_hosts=1"
        )
    return model


def _open(
    source: Any, wanted: Capability, options: ModelOptions, layout: Layout, checkpoint: str
) -> Model:
    if isinstance(source, str | os.PathLike):
        return _at_path(files.absolute(source), wanted, options)
    if isinstance(source, ModelSpec):
        return _of_lingvo(None, wanted, dataclasses.replace(options, spec=source))
    if not isinstance(source, Run):
        from predictor.models.graphs import graph_model

        return graph_model.of_one_graph(source)
    if not layout.holds_graphs:
        _require(wanted, ~Capability.DECODE, source, layout)
        model = _layered_model(source, layout, options, checkpoint)
        _require(wanted, model.capabilities, source, layout)
        return model
    if isinstance(layout, BundleLayout):
        _require(wanted, _OF_LINGVO, source, layout)
        return _of_lingvo(source, wanted, options)
    _require(wanted, Capability.PREDICT, source, layout)
    from predictor.models.graphs import graph_model

    return graph_model.of_versions(source, layout, options, checkpoint)


def _layered_model(run: Run, layout: Layout, options: ModelOptions, checkpoint: str) -> Model:
    if layout is not ORBAX:
        return hugging_face.model_of(run, layout, options, checkpoint)
    from predictor.models import orbax

    return orbax.model_of(run, options)


def holds_layered_model(path: str) -> bool:
    """Whether it has Hugging Face's or Orbax's checkpoints, whose models are made of our layers."""
    return bool((layout := _layout_seen_at(path)) and not layout.holds_graphs)


def needs_tensorflow(path: str) -> bool:
    """False for a model of our layers, and for a `path` that holds no checkpoint yet."""
    return not path or bool((layout := _layout_seen_at(path)) and layout.holds_graphs)


def _layout_seen_at(path: str) -> Layout | None:
    """It raises nothing, and leaves it to `open_model` to report any trouble."""
    with contextlib.suppress(BadInputError, OSError):
        return (recognise(path) or _layout_of_a_config(path)) if path else None
    return None


def _at_path(path: str, wanted: Capability, options: ModelOptions) -> Model:
    layout = None
    with files.reading(path):
        if files.is_directory(path):
            layout = layout_for(path, options.policy)
            layout = layout or (None if options.spec.name else _layout_of_a_config(path))
    if layout and not layout.holds_graphs:
        return open_model(layout.locate(path), wanted, options, layout)
    from predictor.models.graphs import graph_model

    return graph_model.at_path(path, options) or _of_lingvo(BUNDLE.locate(path), wanted, options)


def _layout_of_a_config(path: str) -> Layout | None:
    """A config without weights is enough to tell a model's size."""
    return MODEL_FOLDER if files.exists(os.path.join(files.absolute(path), CONFIG_FILE)) else None


def _of_lingvo(run: Run | None, wanted: Capability, options: ModelOptions) -> Model:
    if not lingvo_ops.is_installed():
        raise _without_lingvo(run, options)
    from predictor.models import gshard
    from predictor.models.graphs import graph_model, registered

    if Capability.PREDICT in wanted and not _needs_its_code(run, wanted, options):
        return graph_model.of_lingvo(run, options)
    spec = registered.with_run_defaults(options.spec, run) if run else options.spec
    has_no_choice = not wanted & (Capability.PREDICT | Capability.DECODE)
    if Capability.GENERATE in wanted and (has_no_choice or gshard.is_language_model(spec)):
        return gshard.model_of(spec, run, options, Capability.SAMPLE in wanted)
    if Capability.DECODE in wanted:
        return TaskModel(name=spec.name, spec=spec)
    return graph_model.of_lingvo(run, options)


def _without_lingvo(run: Run | None, options: ModelOptions) -> BadInputError:
    if run is None:
        return lingvo_ops.missing(options.spec.name)
    with files.reading(run.log_dir):
        is_named = options.inference_graph or is_lingvo_run(run, None, options.spec)
        if is_named or recognise(run.train_dir):
            return lingvo_ops.missing(f"the model of {run.log_dir}")
        # A directory that holds nothing known is tried as Lingvo's last, and is no fault of Lingvo.
        return BadInputError(f"there is no model; {describe_contents(run.log_dir)}")


def _needs_its_code(run: Run | None, wanted: Capability, options: ModelOptions) -> bool:
    """Whether a Lingvo model's code may offer something that is wanted more than its graph is."""
    if options.inference_graph or not wanted & (Capability.GENERATE | Capability.DECODE):
        return False
    if options.spec.name or run is None:
        return True
    # A run with a graph of its own is served without its model's code.
    is_exported = files.names_in(os.path.join(run.log_dir, "inference_graphs"))
    return bool(model_of_run(run)) and (Capability.DECODE in wanted or not is_exported)


def _require(wanted: Capability, offered: Capability, run: Run, layout: Layout) -> None:
    if not wanted & offered:
        is_graph = layout.holds_graphs
        commands = "serve and predict" if is_graph else "serve, generate, predict and decode"
        if not is_graph and Capability.GENERATE not in offered:
            commands = "serve, predict and decode"
        raise WrongKindOfModelError(
            f"{run.train_dir} holds {layout.title}, which this cannot run; {commands} can"
        )
