"""A LoRA adapter as peft saves it, and the tensors that it makes of its base's.

It knows no model family, imports neither TensorFlow nor JAX, and unpickles nothing.
"""

import dataclasses
import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from heartbeat.errors import WrongCheckpointError, excerpt
from predictor.checkpoints.layouts.hugging_face import model_files
from predictor.checkpoints.layouts.tensors import StoredTensor, file_tensors
from predictor.checkpoints.layouts.weight_files import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_FILE,
    read_object,
)

Tensors = Mapping[str, StoredTensor]

OUTPUT_LAYER = "lm_head.weight"
_EMBEDDING = re.compile(r"(\w+\.)?(embed_tokens|wte)\.weight")
_SHARED = re.compile(r"(model\.)?(shared|(en|de)coder\.embed_tokens)\.weight")
_FACTOR = re.compile(r"(.*)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(\.weight)?")
_TOKENS = ".trainable_tokens_delta"
_FLOAT32 = np.dtype(np.float32)
# Settings that are implemented, that the saved tensors show, or that matter only in training.
_KNOWN = frozenset(
    """alpha_pattern auto_mapping base_model_name_or_path bias ensure_weight_tying eva_config
    exclude_modules fan_in_fan_out inference_mode init_lora_weights layers_pattern
    layers_to_transform lora_alpha lora_dropout megatron_core modules_to_save peft_type peft_version
    qalora_group_size r rank_pattern revision target_modules task_type trainable_token_indices
    use_dora use_rslora""".split()  # noqa: SIM905
)
# The other ways to begin, such as PiSSA and LoftQ, rewrite the base's weights as well.
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal"


@dataclasses.dataclass(frozen=True)
class Update:
    """What an adapter does to a matrix W that has a row for each output: W + scale * b @ a."""

    a: StoredTensor
    b: StoredTensor
    scale: float
    magnitude: StoredTensor | None
    """With DoRA, the length that each row of that sum is then given."""
    is_transposed: bool
    """Whether the base stores W with a row for each input, as it does an embedding."""

    def factors(self) -> tuple[np.ndarray, np.ndarray]:
        """`a`, and `b` with the scale."""
        return _floats(self.a), _floats(self.b) * np.float32(self.scale)

    def row_scales(self, base: StoredTensor) -> np.ndarray:
        """What DoRA multiplies each row of the sum by."""
        return self._row_scales(self._sum(base))

    def merged(self, base: StoredTensor) -> np.ndarray:
        weight = self._sum(base)
        if self.magnitude:
            weight *= self._row_scales(weight)[:, None]
        return weight.T if self.is_transposed else weight

    def _sum(self, base: StoredTensor) -> np.ndarray:
        (a, b), weight = self.factors(), _floats(base)
        return b @ a + (weight.T if self.is_transposed else weight)

    def _row_scales(self, weight: np.ndarray) -> np.ndarray:
        assert self.magnitude
        return _floats(self.magnitude) / np.sqrt(np.einsum("oi,oi->o", weight, weight))


@dataclasses.dataclass(frozen=True)
class ComputedTensor(StoredTensor):
    """A tensor that lies in no file, and is made from `source` whenever it is read."""

    source: StoredTensor
    compute: Callable[[StoredTensor], np.ndarray]
    update: Update | None = None
    """Set if `compute` merges this."""

    def read(self, index: Any = ...) -> np.ndarray:
        return np.ascontiguousarray(self.compute(self.source)[index])


@dataclasses.dataclass(frozen=True)
class Adapter:
    """Each mapping is by the name of one of the model's weights."""

    name: str
    updates: Mapping[str, Update]
    frozen: Tensors
    """Weights under an update that were saved too, as an embedding is that may have grown."""
    replaced: Tensors
    """Weights that were trained whole, such as those of `modules_to_save`."""
    tokens: Mapping[str, tuple[list[int], StoredTensor]]
    """Some rows of an embedding, and their new values."""
    unties: bool
    """Whether it changes the embedding and the output layer apart from each other."""

    @classmethod
    def read(cls, folder: str, model_type: str) -> "Adapter":
        """Reads only the headers. Raises BadCheckpointError, and file errors."""
        name, paths = os.path.basename(folder), model_files(folder)
        config = adapter_config(folder)
        if ADAPTER_FILE not in paths:
            raise WrongCheckpointError(
                f"{name} has no {ADAPTER_FILE}, and pickled weights are not read"
            )
        try:
            return cls._of(name, config, file_tensors(paths[ADAPTER_FILE]), model_type)
        except (KeyError, TypeError, AttributeError, re.error) as error:
            cause = excerpt(repr(error))
            raise WrongCheckpointError(
                f"{ADAPTER_CONFIG_FILE} in {name} does not go with its tensors: {cause}"
            ) from error

    @classmethod
    def _of(cls, name: str, config: dict[str, Any], stored: Tensors, model_type: str) -> "Adapter":
        factors: dict[str, dict[str, StoredTensor]] = {}
        frozen, replaced, tokens = {}, {}, {}
        for saved_as, tensor in stored.items():
            key = saved_as.removeprefix("base_model.model.").replace(".token_adapter.", ".")
            if match := _FACTOR.fullmatch(key):
                factors.setdefault(match[1], {})[match[2]] = tensor
            elif key.endswith(_TOKENS):
                module = key.removesuffix(_TOKENS)
                tokens[f"{module}.weight"] = _token_indices(config, module), tensor
            elif ".base_layer." in key:
                frozen[key.replace(".base_layer.", ".")] = tensor
            # A resized embedding of `modules_to_save` is saved under these two names as well.
            elif ".original_module." not in key and ".modules_to_save." not in key:
                replaced[key] = tensor
        updates = {
            f"{module}.weight": _update(config, module, own, model_type)
            for module, own in factors.items()
        }
        copies = tuple(f"{module}.weight" for module in config.get("modules_to_save") or ())
        apart = *updates, *(key for key in replaced if key.endswith(copies))
        return cls(name, updates, frozen, replaced, tokens, any(map(_is_by_token, apart)))

    def config_from(self, base: Mapping[str, Any]) -> dict[str, Any]:
        """The config.json of the merged model, from that of the base."""
        saved = {**self.frozen, **self.replaced}
        sizes = [each.shape[0] for key, each in saved.items() if _is_by_token(key) and each.shape]
        config = dict(base) | ({"vocab_size": sizes[0]} if sizes else {})
        return config | ({"tie_word_embeddings": False} if self.unties else {})

    def applied_to(self, base: Tensors, config: Mapping[str, Any]) -> dict[str, StoredTensor]:
        """The merged model's tensors, from the base's and its config. It reads none of them."""
        found, embedding = dict(base), _embedding_in(base)
        is_tied = embedding and (OUTPUT_LAYER not in base or config.get("tie_word_embeddings"))
        tied = [embedding, OUTPUT_LAYER] if is_tied else []
        if tied:
            found[OUTPUT_LAYER] = base[embedding]
        if shared := next(filter(_SHARED.fullmatch, (*self.updates, *self.replaced)), None):
            raise WrongCheckpointError(
                f"{self.name} changes {excerpt(shared)}, an embedding that several parts of the "
                "model share; merge it with peft first"
            )

        def own(key: str) -> str:
            # A base may be stored without the prefix that its class gives every name.
            if (name := key if key in found else key.partition(".")[2]) not in found:
                raise WrongCheckpointError(f"{self.name} has {excerpt(key)}, which its base lacks")
            return name

        def with_twin(key: str) -> list[str]:
            return tied if own(key) in tied else [own(key)]

        for key, tensor in self.frozen.items():
            found |= dict.fromkeys(with_twin(key), tensor)
        for key, (indices, rows) in self.tokens.items():
            tensor = self.replaced.get(key, found[own(key)])
            found |= dict.fromkeys(with_twin(key), self._with_rows(key, tensor, indices, rows))
        found |= {own(key): each for key, each in self.replaced.items() if key not in self.tokens}
        for key, update in self.updates.items():
            found[own(key)] = self._updated(key, found[own(key)], update)
        if tied and not self.unties:
            del found[OUTPUT_LAYER]
        return found

    def _updated(self, key: str, base: StoredTensor, update: Update) -> StoredTensor:
        shape = update.b.shape[0], update.a.shape[1]
        if base.shape != (shape := shape[::-1] if update.is_transposed else shape):
            raise WrongCheckpointError(
                f"{self.name} is of another base: its {key} has shape {list(shape)}, and the "
                f"base's {list(base.shape)}"
            )
        return ComputedTensor(base.path, 0, base.shape, _FLOAT32, base, update.merged, update)

    def _with_rows(
        self, key: str, base: StoredTensor, indices: list[int], rows: StoredTensor
    ) -> StoredTensor:
        has_place = all(type(each) is int and 0 <= each < base.shape[0] for each in indices)
        if not has_place or rows.shape != (len(indices), *base.shape[1:]):
            raise WrongCheckpointError(
                f"trainable_token_indices in {self.name} does not fit {key}, which has shape "
                f"{list(base.shape)}; if it was resized, save with save_embedding_layers=True"
            )

        def with_rows(source: StoredTensor) -> np.ndarray:
            values = _floats(source)
            values[indices] = _floats(rows)
            return values

        return ComputedTensor(base.path, 0, base.shape, _FLOAT32, base, with_rows)


def adapter_config(folder: str) -> dict[str, Any]:
    """Raises a WrongCheckpointError that names any setting which is not implemented."""
    name, config = os.path.basename(folder), read_object(os.path.join(folder, ADAPTER_CONFIG_FILE))
    if config is None:
        raise WrongCheckpointError(f"{ADAPTER_CONFIG_FILE} in {name} is not a JSON object")
    refused = ["peft_type"] if config.get("peft_type") != "LORA" else []
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        refused.append("init_lora_weights")
    if refused := refused or [key for key, value in config.items() if value and key not in _KNOWN]:
        raise WrongCheckpointError(
            f"in {ADAPTER_CONFIG_FILE} of {name}, {excerpt(refused[0], 60)} is "
            f"{excerpt(repr(config.get(refused[0])), 100)}, which is not implemented; merge the "
            "adapter with peft first"
        )
    return config


def fitted(base: Tensors, vocab_size: int, has_output_layer: bool) -> dict[str, StoredTensor]:
    """A base's tensors as a fine-tune began with them, which may have resized or untied them.

    A new token has the mean of the others' rows, which is where transformers starts it.
    """

    def resized(source: StoredTensor) -> np.ndarray:
        rows = _floats(source)
        added = np.tile(rows.mean(0), (max(vocab_size - len(rows), 0), 1))
        return np.concatenate([rows[:vocab_size], added])

    found = dict(base)
    if has_output_layer and (embedding := _embedding_in(base)):
        found.setdefault(OUTPUT_LAYER, base[embedding])
    for name, each in found.items():
        if _is_by_token(name) and len(each.shape) == 2 and each.shape[0] != vocab_size:
            shape = vocab_size, each.shape[1]
            found[name] = ComputedTensor(each.path, 0, shape, _FLOAT32, each, resized)
    return found


def _update(config: Mapping[str, Any], module: str, stored: Tensors, model_type: str) -> Update:
    is_embedding = "embedding_A" in stored
    a, b = (stored[f"embedding_{each}" if is_embedding else each] for each in "AB")
    magnitude = stored["magnitude_vector"] if config.get("use_dora") else None
    rank = _by_pattern(config.get("rank_pattern"), module, config["r"])
    is_of_rank = len(a.shape) == 2 and rank > 0 and a.shape[:1] == b.shape[1:] == (rank,)
    if not is_of_rank or (magnitude and magnitude.shape != b.shape[:1]):
        raise TypeError(f"the factors of {module} are not of rank {rank}")
    alpha = _by_pattern(config.get("alpha_pattern"), module, config["lora_alpha"])
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    # peft's own fan_in_fan_out is one flag, which cannot tell GPT-2's layers from its output layer.
    is_transposed = is_embedding or (model_type == "gpt2" and module != "lm_head")
    return Update(a, b, scale, magnitude, is_transposed)


def _by_pattern(patterns: Mapping[str, Any] | None, module: str, default: Any) -> Any:
    """The value of the first pattern that matches the end of the module's name, from a dot on."""
    for pattern, value in (patterns or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return value
    return default


def _token_indices(config: Mapping[str, Any], module: str) -> list[int]:
    given = config["trainable_token_indices"]
    if isinstance(given, dict):
        given = next((each for name, each in given.items() if module.endswith(name)), None)
    return list(given)


def _embedding_in(tensors: Tensors) -> str:
    return next(filter(_EMBEDDING.fullmatch, tensors), "")


def _is_by_token(name: str) -> bool:
    return name == OUTPUT_LAYER or bool(_EMBEDDING.fullmatch(name))


def _floats(tensor: StoredTensor) -> np.ndarray:
    return tensor.read().astype(np.float32, copy=False)
