"""Language models in the Orbax steps of MaxText, Tunix and Flax's Gemma, read where they lie.

A step has only arrays. The config and the tokenizer are those of --base_model.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from heartbeat.errors import (
    BadCheckpointError,
    BadInputError,
    TransientError,
    UnreadableCheckpointError,
    WrongCheckpointError,
    excerpt,
)
from predictor import files
from predictor.checkpoints.find import Finder
from predictor.checkpoints.follow import kept_directories
from predictor.checkpoints.layouts import BASE, Checkpoint, Run
from predictor.checkpoints.layouts.entry import reading
from predictor.checkpoints.layouts.orbax import ORBAX
from predictor.checkpoints.layouts.tensors import select
from predictor.checkpoints.layouts.weight_files import CONFIG_FILE
from predictor.checkpoints.pin import place
from predictor.layers.causal_lm import CausalLM
from predictor.models import families, hugging_face
from predictor.models.base import ModelOptions
from predictor.models.hugging_face import causal_lm, hub, weights
from predictor.models.hugging_face.base_model import BaseModel
from predictor.models.language import SteppedModel
from predictor.models.layered import NamedWeights
from predictor.models.orbax.tree import tree_of

# The files that list a step's arrays and their shapes are smaller than this.
_LARGEST_DESCRIPTION_BYTES = 4 << 20


def model_of(run: Run, options: ModelOptions) -> SteppedModel:
    """As the newest readable step describes it. Raises TransientError until there is one."""
    if options.spec.name or options.inference_graph:
        raise BadInputError("the model of an Orbax run is described by --base_model")
    damage = None
    for step in _newest_first(run, options.output_dir):
        try:
            ORBAX.require_whole(step)
            with reading(step), _descriptions_of(step) as local:
                return _described_by(local, step.path, run, options)
        except WrongCheckpointError as error:
            raise BadInputError(str(error)) from error
        except BadCheckpointError as error:
            damage = damage or f": {error}"
    raise TransientError(f"no checkpoint in {run.train_dir} is whole yet{damage or ''}")


def _newest_first(run: Run, output_dir: str) -> list[Checkpoint]:
    """If the run's steps are all deleted, a `best/` describes its model."""
    for directory in (run.train_dir, *kept_directories(files.absolute(output_dir or run.log_dir))):
        if found := Finder(directory, run.only, ORBAX).scan():
            return [*reversed(found)]
    return []


@contextlib.contextmanager
def _descriptions_of(step: Checkpoint) -> Iterator[str]:
    """A local folder from which the names and shapes of the step's arrays can be read."""
    if not files.in_bucket(step.path):
        yield step.path
        return
    small = tuple(each for each in step.stamps if each[1] <= _LARGEST_DESCRIPTION_BYTES)
    with tempfile.TemporaryDirectory(prefix="decoder-") as directory:
        yield place(dataclasses.replace(step, stamps=small), directory, ORBAX).path


def _described_by(local: str, step: str, run: Run, options: ModelOptions) -> SteppedModel:
    tree = tree_of(local)
    if not options.base_model:
        raise BadInputError(
            f"{step} holds a language model's weights, but no config and no tokenizer; pass "
            "--base_model FOLDER or NAME, the Hugging Face model that has those"
        )
    base = BaseModel(hub.base_folder(options.base_model, with_weights=False))
    config = tree.config_from(base.config)
    try:
        architecture = families.from_config(config)
    except BadInputError as error:
        raise BadInputError(f"in {os.path.join(base.folder, CONFIG_FILE)}, {error}") from error
    if not isinstance(architecture, CausalLM):
        raise BadInputError(f"--base_model {options.base_model} is not a causal language model")
    locate = functools.partial(_tensors_at, architecture, config, base)
    locate(local)
    # The base's weights are needed only to score it as step 0.
    has_weights = config["model_type"] == base.config["model_type"] and any(
        name.endswith(".safetensors") for name in files.names_in(base.folder)
    )
    of_the_base = causal_lm.model_of(
        run,
        name=config["model_type"],
        options=options,
        architecture=architecture,
        read=functools.partial(_read, architecture, locate),
        locate=locate,
        base_fingerprint=(lambda: base.fingerprint) if has_weights else None,
        adapted_folder="",
        folder=base.folder,
        saved_dtype=_saved_dtype(config, tree.embedding.dtype.name),
    )
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:32]
    return dataclasses.replace(
        of_the_base,
        folder=step,
        tokenizer_at=lambda _: of_the_base.tokenizer_at(None),
        identity={"base_config": digest},
    )


def _saved_dtype(config: Mapping[str, Any], stored: str) -> str:
    """These trainers keep float32 weights for the optimizer's sake, and compute in the base's."""
    kinds = stored, config.get("dtype") or config.get("torch_dtype")
    return "bfloat16" if "bfloat16" in kinds or "float16" in kinds else "float32"


def _tensors_at(
    model: CausalLM, config: Mapping[str, Any], base: BaseModel, path: str
) -> Mapping[str, Any]:
    """The tensor for each source of a parameter, once every name and shape has been checked."""
    if path == BASE.path:
        return hugging_face.tensors_at(model, base, path)
    name, parameters = os.path.basename(path), model.all_parameters.values()
    wanted = {key: shape for each in parameters for key, shape in (each.sources or {}).items()}
    with _reading(name):
        tree = tree_of(path)
        try:
            views: Mapping[str, Any] = tree.tensors(model, config)
            return select(views, wanted)
        except WrongCheckpointError as error:
            raise WrongCheckpointError(
                f"step {name} does not go with the config.json of --base_model: {error}"
            ) from error


def _read(model: CausalLM, locate: Callable[[str], Mapping[str, Any]], path: str) -> NamedWeights:
    with _reading(os.path.basename(path)):
        yield from weights.read(model, locate(path))


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnreadableCheckpointError(f"{name} is unreadable: {excerpt(error)}") from error
