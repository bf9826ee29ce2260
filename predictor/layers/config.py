"""The fields of a Hugging Face config.json, checked as they are read."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from heartbeat.errors import BadInputError, excerpt

_MOST_LAYERS = 1024
# Fields that change the arithmetic in some model, by the value with which they change nothing.
_NEUTRAL_AT_ONE = """embedding_multiplier is_causal logit_scale logits_scaling partial_rotary_factor
    residual_multiplier rotary_pct scale_emb"""
_NEUTRAL_WHEN_OFF = """add_cross_attention alibi attention_chunk_size attention_multiplier
    attn_logit_softcapping auto_map clip_qkv compression_config dual_chunk_attention_config
    final_logit_softcapping kv_lora_rank num_experts num_local_experts parallel_attn
    per_layer_config quantization quantization_config query_pre_attn_scalar rope_interleaved
    rope_traditional scale_depth use_bidirectional_attention use_mrope use_parallel_residual
    use_qk_norm"""
_NEUTRAL = dict.fromkeys(_NEUTRAL_AT_ONE.split(), 1) | dict.fromkeys(_NEUTRAL_WHEN_OFF.split(), 0)


class Config:
    """Every method raises a BadInputError that names the field.

    `defaults` are those of the family's class in transformers, for fields that a file leaves out.
    """

    def __init__(self, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self._fields = {**defaults, **given}
        self._read: set[str] = set()

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return self._fields.get(name, default)

    def replaced(self, **fields: Any) -> "Config":
        """A copy with other values. What is read of it counts as read of this config too."""
        other = Config(fields, self._fields)
        other._read = self._read
        return other

    def flag(self, name: str) -> bool:
        return bool(self.get(name))

    def number(self, name: str, default: float | None = None) -> float:
        value = default if self.get(name) is None else self.get(name)
        if (
            isinstance(value, bool)
            or not isinstance(value, int | float)
            or not 0 < value < math.inf
        ):
            raise BadInputError(
                f"{name} must be a positive number, and is {excerpt(repr(value), 40)}"
            )
        return float(value)

    def optional_number(self, name: str) -> float | None:
        return self.number(name) if self.get(name) else None

    def numbers(self, name: str, length: int) -> list[float]:
        if not isinstance(values := self.get(name), list) or len(values) != length:
            raise BadInputError(f"{name} must be a list of {length} numbers")
        return [Config({name: value}, {}).number(name) for value in values]

    def count(self, name: str, default: int | None = None) -> int:
        if (value := self.number(name, default)) % 1 or value >= 2**31:
            raise BadInputError(f"{name} must be a whole number below 2^31, and is {value:g}")
        return int(value)

    def choice(self, name: str, choices: Collection[str]) -> str:
        if str(value := self.get(name)) not in choices:
            raise not_implemented(name, value)
        return value

    def require_class(self, *kinds: str) -> None:
        """If the config names the model's class, that name must have one of these in it."""
        if (given := self.get("architectures")) and not any(each in str(given) for each in kinds):
            raise not_implemented("architectures", given, f"; it must be a ...{kinds[0]}")

    def layers(self, name: str = "num_hidden_layers") -> range:
        if (count := self.count(name)) > _MOST_LAYERS:
            raise BadInputError(f"{name} may be {_MOST_LAYERS} at most, and is {count}")
        return range(count)

    def by_layer(self, name: str) -> list[Any]:
        """A field with a value for each layer. It is empty if the config has none."""
        values, count = self.get(name) or [], len(self.layers())
        if values and not (isinstance(values, list) and len(values) >= count):
            raise BadInputError(f"{name} must be a list with a value for each layer")
        return values[:count]

    def sliding_windows(self, usual: Sequence[bool], is_on: bool = True) -> list[int | None]:
        """Each layer's window. `usual` says which layers have one if `layer_types` does not."""
        types = self.by_layer("layer_types")
        if any(each not in ("full_attention", "sliding_attention") for each in types):
            raise not_implemented("layer_types", types)
        window = self.count("sliding_window") if is_on and self.get("sliding_window") else None
        slides = [each == "sliding_attention" for each in types] or usual
        return [window if each else None for each in slides]

    def require_nothing_ignored(self) -> None:
        """Refuses a field that changes the arithmetic, if the family has not read it."""
        for name, neutral in _NEUTRAL.items():
            value = self._fields.get(name)
            if name not in self._read and value is not None and (value or 0) != neutral:
                advice = "; pass a copy of the model that is not quantised"
                raise not_implemented(name, value, advice * name.startswith(("quant", "compr")))


def not_implemented(name: str, value: Any, advice: str = "") -> BadInputError:
    return BadInputError(f"{name} is {excerpt(repr(value), 100)}, which is not implemented{advice}")
