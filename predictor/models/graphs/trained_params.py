"""Gives a Lingvo model the params that its run was trained with, from the text that the run holds.

That text is data. It can set numbers, strings and their containers, and never names code to run.
"""

import ast
import contextlib
import enum
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from heartbeat.errors import BadInputError
from predictor.models import TrainedValue, params_text

_OF_THE_MODEL = re.compile(
    r"(task|task_params\.\w+)\.(?!input\b|eval\.).*|train\.ema_decay\w*|input\.(.*\.)?tokenizer.*"
)
# These choose an input's examples or their pace, so the trainer's say nothing of another dataset.
_OF_TRAINING_INPUT = re.compile(
    r"batch|bucket|buffer|thread|parallel|prefetch|infeed|tpu|seed|random|shuffl|repeat|epoch"
    r"|sample|summary|file|path|dir|pattern|ckpt|split|dataset|name"
)


def differences(default: Mapping[str, str], trained: Mapping[str, str]) -> list[TrainedValue]:
    """Where a run's params differ from the `default` ones of its model's code, to some effect."""
    found = [
        TrainedValue(key, default[key], trained[key])
        for key in params_text.changed(default, trained)
        if not _has_only_moved(default[key], trained[key])
    ]
    # A layer that one side has and the other has set to None.
    for key in sorted(default.keys() ^ trained.keys()):
        other = trained if key in default else default
        if any(name.startswith((f"{key}.", f"{key}[")) for name in other):
            found.append(TrainedValue(key, default.get(key, "Params"), trained.get(key, "Params")))
    return [each for each in found if is_of_the_model(each.key) or _may_shape_examples(each.key)]


def is_of_the_model(key: str) -> bool:
    """Whether the weights are only right under the value that they were trained with."""
    return bool(_OF_THE_MODEL.fullmatch(key))


def apply(values: Sequence[TrainedValue], params: Any) -> None:
    """Sets the run's values of the model. Raises BadInputError if the run's text cannot give one.

    A param that is not at its default was chosen by the model's code for this job, and stays.
    """
    due = _at_default([each for each in values if is_of_the_model(each.key)], params)
    for each in due:
        set_from_text(params, each.key, each.trained)
    now = params_text.entries(params.ToText()) if due else {}
    if unset := [each for each in due if now.get(each.key) != each.trained]:
        raise BadInputError(
            f"the model is not built as the run was trained, and the run's files cannot restore "
            f"it: {describe(unset)}. Use the code that it was trained with, or accept the change "
            f"with {params_text.override_flag(_settings(unset, now))}"
        )


def require_input_decided(values: Sequence[TrainedValue], params: Any, override: str) -> None:
    """Refuses if training changed a setting that the input in `params` shares with the trainer's.

    Only the user knows whether it holds for every dataset, as scaling does, or for training alone,
    as augmentation does.
    """
    if undecided := _at_default([each for each in values if not is_of_the_model(each.key)], params):
        raise BadInputError(
            f"the input is not built as the run was trained: {describe(undecided)}. "
            + choice_between(undecided, override)
        )


def describe(values: Sequence[TrainedValue]) -> str:
    trained = {each.key: each.trained for each in values}
    return params_text.describe(trained, trained, {each.key: each.default for each in values})


def choice_between(values: Sequence[TrainedValue], override: str) -> str:
    """Advice that gives the flag for the run's values and the flag for the model's."""
    given = params_text.settings_of(override)
    as_trained = params_text.override_flag([*given, *(f"{v.key}:{v.trained}" for v in values)])
    as_written = params_text.override_flag([*given, *(f"{v.key}:{v.default}" for v in values)])
    return f"For the run's values pass {as_trained}, and for the model's {as_written}"


def without(values: Iterable[TrainedValue], keys: Collection[str]) -> tuple[TrainedValue, ...]:
    """Leaves out the values of `keys`, and of the layers that hold those."""
    return tuple(
        each
        for each in values
        if not any(key == each.key or key.startswith(f"{each.key}.") for key in keys)
    )


def set_from_text(params: Any, key: str, text: str) -> None:
    """Sets a param to the value that `ToText` wrote as `text`, if that is plain data."""
    with contextlib.suppress(AttributeError, ValueError, SyntaxError, TypeError, LookupError):
        params.Set(**{key: _value(key, text, params.Get(key))})


def _value(key: str, text: str, present: Any) -> Any:
    # `Params.FromText` takes the type from the present value, and looks up classes and functions.
    if text == "NoneType":
        return None
    if text.startswith(("'", '"')):
        return re.sub(r"\\(.)", r"\1", text[1:-1])
    if isinstance(present, enum.Enum):
        return type(present)[text.rpartition(".")[2]]
    if isinstance(present, tf.DType) or key.endswith("dtype"):
        return tf.as_dtype(text)
    if not _is_plain(present) or re.search(r"'(type|proto)/", text):
        raise ValueError(f"the text of {key} does not give its value")
    return float(text) if text in ("inf", "-inf", "nan") else ast.literal_eval(text)


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, bool | int | float | str | None)


def _at_default(values: Sequence[TrainedValue], params: Any) -> list[TrainedValue]:
    now = params_text.entries(params.ToText()) if values else {}

    def text_of(key: str) -> str | None:
        is_a_layer = any(name.startswith((f"{key}.", f"{key}[")) for name in now)
        return "Params" if is_a_layer else now.get(key)

    return [each for each in values if text_of(each.key) == each.default]


def _settings(values: Sequence[TrainedValue], now: Mapping[str, str]) -> list[str]:
    """Settings that change nothing. A whole layer is named by its class."""
    keys = (f"{each.key}.cls" if each.default == "Params" else each.key for each in values)
    return [f"{key}:{now[key]}" for key in keys if key in now]


def _may_shape_examples(key: str) -> bool:
    return key.startswith("input.") and not _OF_TRAINING_INPUT.search(key)


def _has_only_moved(default: str, trained: str) -> bool:
    """Whether both name one class in two modules, or one file that has left its old directory."""
    if "/" not in default or os.path.basename(default) != os.path.basename(trained):
        return False
    is_a_path = trained.startswith("'") and "/" in trained
    return trained.startswith("type/") or (is_a_path and not os.path.exists(trained[1:-1]))
