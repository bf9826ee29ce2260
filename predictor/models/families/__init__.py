"""Hugging Face's model families. Each is one file here, named for its `model_type`.

A family's file has `DEFAULTS`, the values of the fields that a config.json may leave out, and
`from_config(config)`, which gives its `Architecture`. Nothing else has to list it.
"""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from heartbeat.errors import BadInputError
from predictor.layers.config import Config, not_implemented

if TYPE_CHECKING:
    from predictor.layers.architecture import Architecture

MODEL_TYPES = tuple(module.name for module in pkgutil.iter_modules(__path__))


def from_config(given: Mapping[str, Any]) -> "Architecture":
    """Raises a BadInputError that names the field which stands in the way."""
    model_type, classes = given.get("model_type"), given.get("architectures")
    if "vision_config" in given:
        raise BadInputError(
            "vision_config says that the model reads images, and vision models are not "
            "implemented; save its language model alone, and pass that"
        )
    if (name := str(model_type).replace("-", "_")) not in MODEL_TYPES:
        raise not_implemented(
            "model_type", model_type, f"; the families are {', '.join(MODEL_TYPES)}"
        )
    family = importlib.import_module(f"{__name__}.{name}")
    config = Config(given, family.DEFAULTS)
    model = family.from_config(config)
    is_causal = any(kind in str(classes) for kind in ("ForCausalLM", "LMHeadModel"))
    if model.kind == "causal_lm" and classes and not is_causal:
        raise not_implemented("architectures", classes, "; it must be a causal language model")
    config.require_nothing_ignored()
    return model
