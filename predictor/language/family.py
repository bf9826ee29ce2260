"""What a family of models must say for the one decoder to run it. Importing this loads no JAX."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from heartbeat.errors import BadCheckpointError, BadInputError
from predictor.engines.choose import Engine, choose
from predictor.engines.settings import EngineSettings, SessionSettings
from predictor.generation.settings import LanguageSettings
from predictor.language.prompts import Tokenizer

if TYPE_CHECKING:
    from predictor.layers.causal_lm import CausalLM

Parts = Iterator[tuple[str, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Transformer:
    """A model with no weights and no device."""

    name: str
    architecture: "CausalLM"
    read: Callable[[str], Parts]
    """Gives every part of the checkpoint at a path, or raises BadCheckpointError."""
    tokenizer_at: Callable[[str | None], Tokenizer]
    """That of the checkpoint at a path, or the run's."""
    search_steps: int | None = None
    """Lingvo's `decoder_max_steps`, if plain calls are answered as its `DecodeIds` would."""
    is_bfloat16: bool = False
    """Whether the model's own code holds its weights so. It may not fit in float32."""

    def settings_from(self, asked: LanguageSettings) -> LanguageSettings:
        is_too_wide = self.is_bfloat16 and asked.dtype == "float32"
        return dataclasses.replace(asked, dtype="bfloat16") if is_too_wide else asked

    def parts_at(self, path: str | None) -> Parts:
        """Random ones for None."""
        for name, value in self.architecture.random_weights() if path is None else self.read(path):
            if not np.isfinite(value).all():
                kind = "NaN" if np.isnan(value).any() else "Inf"
                raise BadCheckpointError(f"{os.path.basename(path or '')} holds {kind} in {name}")
            yield name, value


def why_not_stepped(settings: EngineSettings, session: SessionSettings) -> str | None:
    """Why these flags rule the language engine out."""
    if settings.name not in ("auto", "pjrt") or settings.xla:
        flag = "--xla" if settings.xla else f"--engine={settings.name}"
        return f"it runs on the pjrt engine, and not with {flag}"
    if session.master or settings.tpu not in ("", "local"):
        return "it runs on this machine's devices, and not on a worker"
    return "it is sharded over the chips, and has no --replicas" if settings.replicas > 1 else None


def engine_for_steps(settings: EngineSettings, session: SessionSettings) -> Engine:
    """`pjrt`, over every chip of the host. Raises BadInputError."""
    if reason := why_not_stepped(settings, session):
        raise BadInputError(f"these flags do not go with this model: {reason}")
    engine = choose(dataclasses.replace(settings, name="pjrt"), session, partitions=0)
    return dataclasses.replace(engine, reason="the model runs a step at a time")
