"""The model that a run was fine-tuned from, and what a checkpoint's folder means beside it."""

import dataclasses
import functools
import os
from typing import Any

from heartbeat.errors import BadInputError, WrongCheckpointError, excerpt
from predictor import files
from predictor.checkpoints.follow import has_changed
from predictor.checkpoints.layouts import Checkpoint
from predictor.checkpoints.layouts.adapter import Adapter, Tensors, adapter_config
from predictor.checkpoints.layouts.model_folder import MODEL_FOLDER, is_bare_adapter
from predictor.checkpoints.layouts.tensors import model_tensors
from predictor.checkpoints.layouts.weight_files import ADAPTER_CONFIG_FILE, CONFIG_FILE
from predictor.models.hugging_face import hub
from predictor.text.tokenizer_files import read_json


@dataclasses.dataclass(eq=False)
class BaseModel:
    """A job holds it to be what it was when first read."""

    folder: str
    named_as: tuple[Any, Any] | None = None
    """The name and the revision by which an adapter led to it. None if the user named it."""

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return read_json(os.path.join(self.folder, CONFIG_FILE))

    @functools.cached_property
    def fingerprint(self) -> str:
        return MODEL_FOLDER.identify(self._checkpoint)

    def tensors(self) -> Tensors:
        """Raises BadCheckpointError, and file errors."""
        self.require_unchanged()
        return self._tensors

    def require_unchanged(self) -> None:
        if has_changed(MODEL_FOLDER, self._checkpoint, self.fingerprint):
            raise WrongCheckpointError(f"the base in {self.folder} has changed since the job began")

    def require_base_of(self, folder: str) -> None:
        """Refuses an adapter that names another model than the one which described the run."""
        if self.named_as in (None, _base_named_in(folder)):
            return
        if (other := _base_of_adapter(folder)).fingerprint != self.fingerprint:
            raise WrongCheckpointError(
                f"{os.path.basename(folder)} is an adapter of {other.folder}, and the run's base "
                f"is {self.folder}"
            )

    @functools.cached_property
    def _checkpoint(self) -> Checkpoint:
        return MODEL_FOLDER.read(*os.path.split(self.folder), [])

    @functools.cached_property
    def _tensors(self) -> Tensors:
        return model_tensors(self.folder)


def base_of(folder: str, base_model: str) -> BaseModel | None:
    """The model of --base_model, or else the one that an adapter in `folder` names and needs.

    Raises BadInputError if that is not to be had, and WrongCheckpointError for a bad adapter.
    """
    if base_model:
        base = BaseModel(hub.base_folder(base_model))
    elif is_bare_adapter(folder):
        base = _base_of_adapter(folder)
    else:
        return None
    if base.config.get("quantization_config"):
        raise BadInputError(
            f"the base in {base.folder} is quantised, as to 4 bits, and cannot be read; name the "
            "full model that it was made from with --base_model"
        )
    return base


def config_of(folder: str, base: BaseModel | None) -> dict[str, Any]:
    """The config of the model that `folder` stands for, with its adapter if it has one."""
    if is_bare_adapter(folder):
        config = _required(base, folder).config
    else:
        config = read_json(os.path.join(folder, CONFIG_FILE))
    return adapter.config_from(config) if (adapter := adapter_in(folder, config)) else config


def tensors_of(folder: str, base: BaseModel | None) -> Tensors:
    """That model's tensors. An adapter is merged into each as it is read.

    As in transformers, an adapter that lies beside a whole model goes with that model.
    """
    if is_bare_adapter(folder):
        base = _required(base, folder)
        config, tensors = base.config, base.tensors()
    elif files.exists(os.path.join(folder, ADAPTER_CONFIG_FILE)):
        config = read_json(os.path.join(folder, CONFIG_FILE))
        tensors = model_tensors(folder, refuses_adapter=False)
    else:
        return model_tensors(folder)
    adapter = adapter_in(folder, config)
    return adapter.applied_to(tensors, config) if adapter else tensors


def adapter_in(folder: str, base_config: dict[str, Any]) -> Adapter | None:
    if not files.exists(os.path.join(folder, ADAPTER_CONFIG_FILE)):
        return None
    return Adapter.read(folder, base_config.get("model_type", ""))


def _required(base: BaseModel | None, folder: str) -> BaseModel:
    if not base:
        name = os.path.basename(folder)
        raise WrongCheckpointError(f"{name} holds an adapter, in a run of whole models")
    base.require_base_of(folder)
    return base


def _base_named_in(folder: str) -> tuple[Any, Any]:
    config = adapter_config(folder)
    return config.get("base_model_name_or_path"), config.get("revision")


def _base_of_adapter(folder: str) -> BaseModel:
    name, revision = named_as = _base_named_in(folder)
    is_named = name and isinstance(name, str) and isinstance(revision, str | None)
    # A config is not the user's word, so it may not send a job to an object store.
    if is_named and files.is_local(name) and (found := hub.on_this_machine(name, revision)):
        return BaseModel(found, named_as)
    raise BadInputError(
        f"{folder} holds an adapter of '{excerpt(name)}', which is neither a folder on this "
        "machine nor in the hub's cache; give its folder or its name on the hub with --base_model"
    )
