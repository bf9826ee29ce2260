"""Reads what sentence-transformers saves beside a model. It raises BadInputError.

A folder without those files is read as that library reads it: an encoder pools by the mean.
"""

import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from heartbeat.errors import BadInputError, excerpt
from predictor import files
from predictor.checkpoints.layouts.hugging_face import MODULES_FILE, is_module_folder
from predictor.checkpoints.layouts.tensors import file_tensors, select
from predictor.encoding import pooling
from predictor.encoding.inputs import Prompts
from predictor.encoding.pooling import POOLINGS, Dense, Pooling, Step
from predictor.layers.config import Config, not_implemented
from predictor.text.tokenizer_files import read_json

_ACTIVATIONS: dict[str, Step] = {
    "Identity": lambda x: x,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": pooling.sigmoid,
    "Tanh": np.tanh,
}
# Older releases have a switch for each way of pooling, and join the results in this order.
_SWITCHES = "cls_token max_tokens mean_tokens mean_sqrt_len_tokens weightedmean_tokens lasttoken"
_OF_THE_TRANSFORMER = "processing_kwargs", "query_length", "document_length", "query_expansion"


class Settings(NamedTuple):
    limit: int | None
    lowers_case: bool
    prompts: Prompts
    dimensions: int | None
    """An embedding is cut to this many."""
    activation: Step | None
    """What a cross-encoder applies to its logits."""


def settings_in(folder: str) -> Settings:
    own, whole, model = (
        Config(read_json(os.path.join(folder, f"{name}.json")), {})
        for name in ("sentence_bert_config", "config_sentence_transformers", "config")
    )
    for name in filter(own.get, _OF_THE_TRANSFORMER):
        raise not_implemented(name, own.get(name))
    given = whole.get("prompts") or {}
    if not isinstance(given, dict) or not all(isinstance(p, str | None) for p in given.values()):
        raise BadInputError("prompts must give a string for each name")
    prompts = {name: text or "" for name, text in given.items()}
    in_config = model.get("sentence_transformers")
    activation = (
        whole.get("activation_fn")
        or (isinstance(in_config, dict) and in_config.get("activation_fn"))
        or model.get("sbert_ce_default_activation_function")
    )
    return Settings(
        own.count("max_seq_length") if own.get("max_seq_length") else None,
        own.flag("do_lower_case"),
        Prompts(prompts, prompts.get(str(whole.get("default_prompt_name")), "")),
        whole.count("truncate_dim") if whole.get("truncate_dim") else None,
        _activation("activation_fn", activation) if activation else None,
    )


def modules_in(folder: str) -> list[tuple[str, str]]:
    """The class and the folder of each module after the transformer."""
    if not files.exists(path := os.path.join(folder, MODULES_FILE)):
        return []
    try:
        listed = json.loads(files.read_bytes(path))
        first, *rest = [(each["type"].rpartition(".")[2], each["path"]) for each in listed]
        if not all(each["type"].startswith("sentence_transformers.") for each in listed):
            raise ValueError("a module is not one of sentence-transformers' own")
        if first != ("Transformer", "") or not all(is_module_folder(name) for _, name in rest):
            raise ValueError("the transformer must be first, and in the model's own folder")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise BadInputError(f"{MODULES_FILE} cannot be used: {excerpt(error)}") from error
    return [(kind, os.path.join(folder, name)) for kind, name in rest]


def embedding_steps(folder: str, hidden_size: int) -> tuple[Pooling, list[Step]]:
    if not (modules := modules_in(folder)):
        return Pooling(), []
    (kind, home), *rest = modules
    if kind != "Pooling":
        raise not_implemented(f"the second of {MODULES_FILE}", kind, "; it must be Pooling")
    pooled = _pooling(_config_in(home))
    width, steps = hidden_size * len(pooled.modes), list[Step]()
    for kind, home in rest:
        if kind == "Dense":
            steps.append(dense := _dense(home, width))
            width = len(dense.weight)
        elif kind == "Normalize":
            steps.append(pooling.normalized)
        elif kind != "Dropout":
            raise not_implemented(f"a module of {MODULES_FILE}", kind)
    return pooled, steps


def _config_in(home: str) -> Mapping[str, Any]:
    """Raises FileNotFoundError, since the file may still be on its way."""
    files.stamp(path := os.path.join(home, "config.json"))
    return read_json(path)


def _pooling(config: Mapping[str, Any]) -> Pooling:
    switches = zip(POOLINGS, _SWITCHES.split(), strict=True)
    switched_on = [mode for mode, name in switches if config.get(f"pooling_mode_{name}")]
    modes = config.get("pooling_mode") or switched_on or "mean"
    modes = modes if isinstance(modes, list) else [modes]
    if not all(str(mode) in POOLINGS for mode in modes):
        raise not_implemented("pooling_mode", modes)
    return Pooling(modes, bool(config.get("include_prompt", True)))


def _dense(home: str, width: int) -> Dense:
    config = Config(_config_in(home), {"bias": True, "activation_function": "torch.nn.Tanh"})
    for name in ("use_residual", "module_input_name", "module_output_name"):
        if config.get(name) not in (None, False, "sentence_embedding"):
            raise not_implemented(name, config.get(name))
    if files.exists(os.path.join(home, "pytorch_model.bin")) and not files.exists(
        os.path.join(home, "model.safetensors")
    ):
        raise BadInputError(f"{home} has pickled weights, which are not read; save it again")
    size = config.count("out_features")
    wanted: dict[str, tuple[int, ...]] = {"linear.weight": (size, width)}
    wanted |= {"linear.bias": (size,)} if config.flag("bias") else {}
    stored = select(file_tensors(os.path.join(home, "model.safetensors")), wanted)
    weight, *bias = (each.read().astype(np.float32) for each in stored.values())
    if not all(np.isfinite(each).all() for each in (weight, *bias)):
        raise BadInputError(f"{home} holds NaN or Inf")
    activation = _activation("activation_function", config.get("activation_function"))
    return Dense(weight, bias[0] if bias else 0.0, activation)


def _activation(field: str, path: Any) -> Step:
    name = str(path).rpartition(".")[2]
    if not str(path).startswith("torch.") or name not in _ACTIVATIONS:
        raise not_implemented(field, path)
    return _ACTIVATIONS[name]
