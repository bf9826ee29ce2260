"""Finds the layout of a model's checkpoints, even before the trainer has written the first."""

import os

from heartbeat.errors import BadInputError
from predictor import files
from predictor.checkpoints.choose import Policy
from predictor.checkpoints.follow import layout_for
from predictor.checkpoints.layouts import Layout, Run
from predictor.checkpoints.layouts.bundle import BUNDLE
from predictor.checkpoints.layouts.recognise import layout_of_versions
from predictor.checkpoints.layouts.saved_model import SAVED_MODEL
from predictor.models.base import ModelOptions
from predictor.models.run_params import is_lingvo_run


def layout_of_source(
    path: str,
    options: ModelOptions,
    policy: Policy,
    checkpoint_pattern: str = "",
    *,
    is_saved_model: bool = False,
    is_base_path: bool = False,
    is_run: bool = False,
) -> Layout | None:
    """The layout at `path`, or None while it is too early to tell. Raises BadInputError.

    The last three arguments say what the user called the path. Numbered folders in a base path are
    taken for SavedModels that are still arriving, and a run of a named model need not exist yet.
    """
    layout: Layout | None = SAVED_MODEL
    if not is_saved_model:
        layout = layout_for(path, policy, checkpoint_pattern, options.output_dir)
    if layout is None and is_base_path:
        layout = layout_of_versions(path)
    run = (layout or BUNDLE).locate(path)
    if not files.is_directory(run.log_dir):
        if files.exists(run.log_dir):
            raise BadInputError(f"{run.log_dir} is neither a directory nor a checkpoint")
        if not (is_run and options.spec.name):
            return None
    if layout is None:
        return BUNDLE if _is_a_young_lingvo_run(run, options) else None
    if layout is SAVED_MODEL and (options.inference_graph or options.spec.name):
        raise BadInputError("a SavedModel has its own graph")
    return layout


def _is_a_young_lingvo_run(run: Run, options: ModelOptions) -> bool:
    """Whether the options, or the files that Lingvo writes at its start, name a Lingvo model."""
    return bool(
        is_lingvo_run(run, None, options.spec)
        or options.inference_graph
        or run.only
        or files.names_in(os.path.join(run.log_dir, "inference_graphs"))
    )
