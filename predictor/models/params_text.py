"""Compares Lingvo's params in the text form that trainers and decoders write."""

import re
import shlex
from collections.abc import Collection, Mapping

from heartbeat.errors import excerpt

_ENTRY = re.compile(r"^([\w.\[\]\"'/-]+) : ", re.M)
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
# These say where and how a model is trained, or which checkpoints are decoded. Restored weights
# give the same outputs whatever they are.
_NO_BEARING = re.compile(
    r"model|inference_driver_name|cluster\..*|(.*\.)?params_init\..*"
    r"|(task_probs|task_schedule)\b.*"
    r"|(task\.|task_params\.\w+\.)?train\.(?!ema_decay(_moving_vars)?$).*"
    r"|.*\beval\.(start_\w+|load_checkpoint_from|decode_all_checkpoints|eval_all_checkpoints)"
)
_NAMED_AT_MOST = 8


def entries(text: str) -> dict[str, str]:
    """Every param. A value may run over several lines."""
    _, *parts = _ENTRY.split("\n".join(text.splitlines()))
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return {key: _ADDRESS.sub("", value.strip()) for key, value in pairs}


def parse(text: str) -> dict[str, str]:
    """The params that can alter an output."""
    return {key: value for key, value in entries(text).items() if not _NO_BEARING.fullmatch(key)}


def settings_of(override: str) -> list[str]:
    """The `key:value` settings of an override."""
    return [each.strip() for each in re.split(r"[;\n]", override) if each.strip()]


def keys_of(override: str) -> set[str]:
    return {each.partition(":")[0].strip() for each in settings_of(override)}


def with_bearing(override: str) -> str:
    """Those of an override's settings that can alter an output, in one spelling."""
    pairs = (each.partition(":") for each in settings_of(override))
    settings = {key.strip(): value.strip() for key, _, value in pairs}
    return ";".join(f"{k}:{v}" for k, v in sorted(settings.items()) if not _NO_BEARING.fullmatch(k))


def written(params: Mapping[str, object]) -> str:
    return "".join(f"{key} : {value}\n" for key, value in params.items())


def changed(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """A key on one side only comes with another version of the code, which says nothing."""
    return sorted(key for key in before.keys() & now.keys() if before[key] != now[key])


def describe(keys: Collection[str], before: Mapping[str, str], now: Mapping[str, str]) -> str:
    named = [
        f"{key} was {excerpt(before[key], 200)} and is {excerpt(now[key], 200)}" for key in keys
    ]
    if len(named) > _NAMED_AT_MOST:
        named[_NAMED_AT_MOST:] = [f"and {len(named) - _NAMED_AT_MOST} more"]
    return "; ".join(named)


def override_flag(settings: Collection[str]) -> str:
    """For a shell, from `key:value` settings."""
    return f"--model_params_override={shlex.quote(';'.join(settings))}"
