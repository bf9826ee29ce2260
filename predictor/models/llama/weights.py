"""Reads a folder's safetensors as an architecture's parts. Nothing is unpickled."""

import os
from collections.abc import Callable, Mapping, Sequence

import ml_dtypes  # noqa: F401  It gives NumPy bfloat16.
import numpy as np
import safetensors

from heartbeat.errors import BadCheckpointError, WrongCheckpointError, excerpt, listed
from predictor import files
from predictor.checkpoints.layouts.model_folder import weight_files
from predictor.language.architecture import Architecture
from predictor.language.family import Parts

_NAMES = {
    "embedding": ["model.embed_tokens"],
    "final_norm": ["model.norm"],
    "head": ["lm_head"],
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "query_norm": ["self_attn.q_norm"],
    "key_norm": ["self_attn.k_norm"],
    "out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}
_FLOATS = ("F32", "BF16", "F16", "F64")


def read(architecture: Architecture, folder: str) -> Parts:
    """Every name and shape is checked before any weight is read."""
    name = os.path.basename(folder)
    try:
        homes, shapes = _index(folder)
        sources = {part: _sources(architecture, part) for part in architecture.parts}
        wanted = {key: shape for each in sources.values() for key, shape in each.items()}
        if architecture.is_tied and "lm_head.weight" in shapes:
            _require_tied(name, homes, shapes)
        if problem := _mismatch(wanted, shapes):
            raise WrongCheckpointError(f"{name} does not go with its config.json: {problem}")
        joins: Mapping[int, Callable[..., np.ndarray]] = {
            1: lambda whole: whole,
            2: architecture.gated,
            3: architecture.fused,
        }
        for part, keys in sources.items():
            yield part, joins[len(keys)](*(_tensor(homes[key], key) for key in keys))
    except safetensors.SafetensorError as error:
        raise BadCheckpointError(f"{name} is damaged: {excerpt(error)}") from error


def _index(folder: str) -> tuple[dict[str, str], dict[str, tuple[int, ...]]]:
    """The file and the shape of each tensor."""
    names, homes, shapes = files.names_in(folder), {}, {}
    if not (weights := weight_files(names)):
        raise WrongCheckpointError(
            f"{os.path.basename(folder)} has no model.safetensors, and pickled weights are not "
            f"read; it holds {listed(sorted(names), 8)}"
        )
    for path in (os.path.join(folder, name) for name in weights):
        with safetensors.safe_open(path, "numpy") as file:
            # Older writers stored a table that follows from the config.
            for key in (key for key in file.offset_keys() if not key.endswith(".inv_freq")):
                if (kind := (part := file.get_slice(key)).get_dtype()) not in _FLOATS:
                    raise WrongCheckpointError(f"{excerpt(key)} is stored as {kind}, not as floats")
                homes[key], shapes[key] = path, tuple(part.get_shape())
    return homes, shapes


def _require_tied(name: str, homes: dict[str, str], shapes: dict[str, tuple[int, ...]]) -> None:
    """Some writers keep the tied matrix under both of its names."""
    table, head = "model.embed_tokens.weight", "lm_head.weight"
    if table in shapes and not np.array_equal(
        _tensor(homes[table], table), _tensor(homes[head], head)
    ):
        raise WrongCheckpointError(f"{name} has a {head} of its own, but tie_word_embeddings is on")
    del shapes[head]


def _tensor(path: str, key: str) -> np.ndarray:
    # Opened for each tensor, since what has been read of a mapped file counts as our memory.
    with safetensors.safe_open(path, "numpy") as file:
        return file.get_tensor(key)


def _sources(architecture: Architecture, part: str) -> dict[str, tuple[int, ...]]:
    """The names and shapes of the tensors that make up a part."""
    layer, _, name = part.rpartition("/")
    stem, kind = name.removesuffix("_bias"), "bias" if name.endswith("_bias") else "weight"
    rows, *rest = architecture.parts[part].shape
    a, names = architecture, _NAMES[stem]
    sizes: Sequence[int] = [rows // len(names)] * len(names)
    if stem == "qkv":
        sizes = [heads * a.head_width for heads in (a.heads, a.memory_heads, a.memory_heads)]
    start = f"model.layers.{layer}." if layer else ""
    return {f"{start}{n}.{kind}": (size, *rest) for n, size in zip(names, sizes, strict=True)}


def _mismatch(wanted: Mapping[str, tuple], stored: Mapping[str, tuple]) -> str | None:
    if missing := [key for key in wanted if key not in stored]:
        return f"it lacks {listed(missing, 3)}"
    if surplus := [key for key in stored if key not in wanted]:
        return f"the model has no use for {listed(surplus, 3)}"
    for key, shape in wanted.items():
        if stored[key] != shape:
            return f"{key} has shape {list(stored[key])}, and should have {list(shape)}"
    return None
