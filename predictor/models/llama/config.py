"""Reads a Hugging Face config.json as an architecture, or names what stands in the way."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from heartbeat.errors import BadInputError, excerpt
from predictor.language.architecture import Architecture

Config = Mapping[str, Any]

# Each family's defaults, for the fields that a config may leave out.
FAMILIES: dict[str, Config] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": {"num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {"num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128},
    "smollm3": {"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True},
}
_COMMON = {
    "hidden_act": "silu",
    "max_position_embeddings": 32768,
    "max_window_layers": 28,
    "no_rope_layer_interval": 4,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
}
# Fields that change the arithmetic in some model.
_ONE_BY_DEFAULT = """embedding_multiplier is_causal logit_scale logits_scaling partial_rotary_factor
    residual_multiplier rotary_pct scale_emb"""
_OFF_BY_DEFAULT = """alibi attention_chunk_size attention_multiplier attn_logit_softcapping auto_map
    clip_qkv compression_config dual_chunk_attention_config final_logit_softcapping kv_lora_rank
    num_experts num_local_experts parallel_attn per_layer_config quantization quantization_config
    query_pre_attn_scalar rope_interleaved rope_traditional scale_depth use_bidirectional_attention
    use_mrope use_parallel_residual use_qk_norm"""
_NOT_IMPLEMENTED = dict.fromkeys(_ONE_BY_DEFAULT.split(), 1) | dict.fromkeys(
    _OFF_BY_DEFAULT.split(), 0
)
_ACTIVATIONS = {
    **{"silu": "silu", "swish": "silu", "relu": "relu", "relu2": "relu_squared", "gelu": "gelu"},
    **{"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"},
}
_ORIGINAL = "original_max_position_embeddings"
_ROPE_FIELDS = {
    "default": (),
    # It differs from the default only past max_position_embeddings, which no request gets to.
    "dynamic": ("factor", _ORIGINAL),
    "linear": ("factor",),
    "llama3": ("factor", _ORIGINAL, "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", _ORIGINAL, "attention_factor", "beta_fast", "beta_slow", "truncate"),
}
_MOST_LAYERS = 1024


def architecture_of(given: Config) -> Architecture:
    """Raises BadInputError."""
    family = given.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise _not_implemented("model_type", family, f"; the families are {', '.join(FAMILIES)}")
    classes = given.get("architectures")
    if classes and "ForCausalLM" not in str(classes):
        raise _not_implemented("architectures", classes, "; it must be a causal language model")
    config = {**_COMMON, **FAMILIES[family], **given}
    for name, neutral in _NOT_IMPLEMENTED.items():
        if config.get(name) is not None and (config[name] or 0) != neutral:
            raise _not_implemented(name, config[name])
    if str(config["hidden_act"]) not in _ACTIVATIONS:
        raise _not_implemented("hidden_act", config["hidden_act"])

    width, heads = _count(config, "hidden_size"), _count(config, "num_attention_heads")
    memory_heads = _count(config, "num_key_value_heads", heads)
    head_width = _count(config, "head_dim", width // heads)
    layers = _count(config, "num_hidden_layers")
    if heads % memory_heads or head_width % 2 or layers > _MOST_LAYERS:
        raise BadInputError(
            "num_key_value_heads must divide num_attention_heads, head_dim must be even, and "
            f"num_hidden_layers at most {_MOST_LAYERS}"
        )
    unrotated = _unrotated_layers(config, layers) if family == "smollm3" else ()
    windowed = _windowed_layers(config, layers, unrotated)
    frequencies, rotation_scale, context = _rotation(config, head_width)
    biases = {
        ("qkv",): family == "qwen2",
        ("qkv", "out"): family not in ("qwen2", "mistral") and config.get("attention_bias"),
        ("up", "down"): family in ("llama", "smollm3") and config.get("mlp_bias"),
    }
    return Architecture(
        vocabulary=_count(config, "vocab_size"),
        width=width,
        hidden=_count(config, "intermediate_size"),
        layers=layers,
        heads=heads,
        memory_heads=memory_heads,
        head_width=head_width,
        context=context,
        epsilon=_number(config, "rms_norm_eps"),
        activation=_ACTIVATIONS[config["hidden_act"]],
        is_tied=bool(config.get("tie_word_embeddings")),
        query_scale=head_width**-0.5,
        frequencies=tuple(frequencies.astype(np.float32).tolist()),
        rotation_scale=rotation_scale,
        unrotated_layers=unrotated,
        window=_count(config, "sliding_window") if windowed else 0,
        windowed_layers=windowed,
        biases=tuple(name for names, has in biases.items() if has for name in names),
        norms_heads=family == "qwen3",
    )


def _unrotated_layers(config: Config, layers: int) -> tuple[int, ...]:
    if config.get("no_rope_layers") is None:
        every = _count(config, "no_rope_layer_interval")
        return tuple(range(every - 1, layers, every))
    # In spite of its name, it has 1 for a layer that is rotated.
    return tuple(n for n, has in enumerate(_by_layer(config, "no_rope_layers", layers)) if not has)


def _windowed_layers(config: Config, layers: int, unrotated: tuple[int, ...]) -> tuple[int, ...]:
    family, kinds = config["model_type"], _by_layer(config, "layer_types", layers)
    if any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        raise _not_implemented("layer_types", kinds)
    is_on = family == "mistral" or (family != "llama" and config.get("use_sliding_window"))
    if not (is_on and config.get("sliding_window")):
        return ()
    if kinds:
        return tuple(layer for layer, kind in enumerate(kinds) if kind == "sliding_attention")
    if family == "smollm3":
        return unrotated
    has_later = family != "mistral" and config["max_window_layers"] != 0
    return tuple(range(_count(config, "max_window_layers") if has_later else 0, layers))


def _rotation(config: Config, head_width: int) -> tuple[np.ndarray, float, int]:
    """The frequencies, what the rotation is scaled by, and the context that it reaches."""
    field = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given = config.get(field) or {}
    kind = str(isinstance(given, dict) and given.get("rope_type", given.get("type", "default")))
    if kind not in _ROPE_FIELDS:
        raise _not_implemented(field, given, f"; the types are {', '.join(_ROPE_FIELDS)}")
    for name in given.keys() - {"type", "rope_type", "rope_theta", *_ROPE_FIELDS[kind]}:
        if given[name] is not None and (name, given[name]) != ("partial_rotary_factor", 1):
            raise _not_implemented(f"{field}.{name}", given[name])
    context = _count(config, "max_position_embeddings")
    rope = {"rope_theta": config["rope_theta"], _ORIGINAL: config.get(_ORIGINAL, context), **given}
    base = _number(rope, "rope_theta")
    plain = base ** (-np.arange(0, head_width, 2) / head_width)
    if kind in ("default", "dynamic"):
        return plain, 1.0, context
    factor, original, scale = _number(rope, "factor"), _count(rope, _ORIGINAL), 1.0
    # Each frequency is slowed by `factor`, or kept, or lies between, by the turns that it made
    # within the context of the first training.
    kept = np.zeros_like(plain)
    if kind == "llama3":
        few, many = _number(rope, "low_freq_factor"), _number(rope, "high_freq_factor")
        kept = np.interp(plain * original / math.tau, [few, many], [0, 1])
    elif kind == "yarn":
        turns = np.array([_number(rope, "beta_fast", 32), _number(rope, "beta_slow", 1)])
        first, last = head_width / 2 * np.log(original / math.tau / turns) / math.log(base)
        if rope.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_width - 1)
        kept = np.interp(np.arange(len(plain)), [first, max(last, first + 1e-3)], [1, 0])
        scale = _number(rope, "attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
        context = max(context, int(original * factor))
    return plain * (kept + (1 - kept) / factor), scale, context


def _by_layer(config: Config, name: str, layers: int) -> list[Any]:
    values = config.get(name) or []
    if values and not (isinstance(values, list) and len(values) >= layers):
        raise BadInputError(f"{name} must be a list with a value for each layer")
    return values[:layers]


def _number(config: Config, name: str, default: float | None = None) -> float:
    value = default if config.get(name) is None else config[name]
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise BadInputError(f"{name} must be a positive number, and is {excerpt(repr(value), 40)}")
    return float(value)


def _count(config: Config, name: str, default: int | None = None) -> int:
    if (value := _number(config, name, default)) % 1 or value >= 2**31:
        raise BadInputError(f"{name} must be a whole number below 2^31, and is {value:g}")
    return int(value)


def _not_implemented(name: str, value: Any, advice: str = "") -> BadInputError:
    return BadInputError(f"{name} is {excerpt(repr(value), 100)}, which is not implemented{advice}")
