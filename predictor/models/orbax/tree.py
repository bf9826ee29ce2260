"""Finds a language model's weights among the arrays of an Orbax step."""

import re
import uuid
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple

from heartbeat import resources
from heartbeat.errors import WrongCheckpointError, listed
from predictor.checkpoints.layouts.orbax_arrays import OPTIMIZER_NAMES, StoredArray, trees_of
from predictor.layers.causal_lm import CausalLM
from predictor.models.orbax import maxtext, tunix
from predictor.models.orbax.views import Bands, View

# No other key may lead to the weights, since an optimizer's moments have the same names.
_ROOT = "((?:params/|model/|base/|transformer/)*)"
_NOT_OF_THE_TEXT = re.compile(
    rf"(step|{'|'.join(OPTIMIZER_NAMES)}|vision_encoder|embedder/mm_\w+|(.*/)?rngs)(/.*)?"
)
_OF_AN_ADAPTER = re.compile(r"lora[_/][ab]\b")
_FLOATS = "float16", "bfloat16", "float32", "float64"
_SHARE_OF_FREE_MEMORY = 1 / 8


class Tree(NamedTuple):
    trainer: ModuleType
    """The file here that knows its names."""
    arrays: dict[str, StoredArray]

    @property
    def embedding(self) -> StoredArray:
        return self.arrays[self.trainer.EMBEDDING]

    def config_from(self, base: Mapping[str, Any]) -> dict[str, Any]:
        """The base's config, with what trainers change: they pad the vocabulary, or untie it."""
        if base.get("model_type") == "gemma3" and isinstance(text := base.get("text_config"), dict):
            base = text | {"model_type": "gemma3_text"}
        rows, is_tied = self.embedding.shape[:1], self.trainer.OUTPUT_LAYER not in self.arrays
        return {**base, "vocab_size": sum(rows), "tie_word_embeddings": is_tied}

    def tensors(self, model: CausalLM, config: Mapping[str, Any]) -> dict[str, View]:
        """By Hugging Face's names. Raises WrongCheckpointError for an array that has none."""
        leaves = self.trainer.leaves(self.arrays, model, config)
        known = {path: leaf for path, leaf in leaves.items() if leaf}
        if unknown := [path for path in leaves if path not in known]:
            raise WrongCheckpointError(f"the model has no use for {listed(unknown, 3)}")
        room = resources.free_memory() * _SHARE_OF_FREE_MEMORY
        bands = Bands(min(room / model.weight_bytes("float32"), 1), uuid.uuid4().hex)
        found: dict[str, View] = {}
        for path, array in self.arrays.items():
            if array.dtype.name not in _FLOATS:
                raise WrongCheckpointError(
                    f"{path} is stored as {array.dtype.name}, and quantised weights are not read"
                )
            if (views := known[path].views(array, bands)) is None:
                raise WrongCheckpointError(
                    f"{path} has shape {list(array.shape)}, which is not that of a model of "
                    f"{len(model.layers)} layers"
                )
            found |= views
        return found


def tree_of(step: str) -> Tree:
    """Raises WrongCheckpointError if no trainer's is there, or BadCheckpointError for damage."""
    seen: list[str] = []
    for stored in trees_of(step):
        # Flax NNX saves each variable as a tree with one value.
        arrays = {path.removesuffix("/value"): array for path, array in stored.items()}
        if adapters := [path for path in arrays if _OF_AN_ADAPTER.search(path)]:
            raise WrongCheckpointError(
                f"{step} holds LoRA factors such as {listed(adapters, 1)}, which are not "
                "read from Orbax: the arrays lack the alpha that scales them, and most often the "
                "base's weights too. Export the merged model with the trainer, and pass that"
            )
        for trainer in (maxtext, tunix):
            embedding = re.compile(_ROOT + trainer.EMBEDDING)
            if match := next(filter(None, map(embedding.fullmatch, arrays)), None):
                own = (path.removeprefix(match[1]) for path in arrays if path.startswith(match[1]))
                of_text = (path for path in own if not _NOT_OF_THE_TEXT.fullmatch(path))
                return Tree(trainer, {path: arrays[match[1] + path] for path in of_text})
        seen += arrays
    # An optimizer's arrays would crowd the others out.
    seen.sort(key=lambda path: path.partition("/")[0] in OPTIMIZER_NAMES)
    raise WrongCheckpointError(
        f"{step} is not a language model of MaxText, Tunix or Flax's Gemma: it has neither "
        f"{maxtext.EMBEDDING} nor {tunix.EMBEDDING}; it holds {listed(seen, 8) or 'no arrays'}"
    )
