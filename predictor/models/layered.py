"""Models that are made of our layers. Importing this loads no framework."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np

from heartbeat.errors import BadCheckpointError, BadInputError
from predictor.engines.choose import Engine, choose
from predictor.engines.settings import EngineSettings, SessionSettings
from predictor.models.base import Model, ModelOptions

if TYPE_CHECKING:
    from predictor.layers.architecture import Architecture

NamedWeights = Iterator[tuple[str, np.ndarray]]
M = TypeVar("M", bound="LayeredModel")

_CHECKED_AT_ONCE = 1 << 20


@dataclasses.dataclass(frozen=True)
class StoredWeights(NamedWeights):
    """A checkpoint's weights, and the tensors from which one of several hosts can read its part."""

    path: str
    locate: Callable[[], Mapping[str, Any]]
    whole: NamedWeights

    def __next__(self) -> tuple[str, np.ndarray]:
        return next(self.whole)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class LayeredModel(Model):
    options: ModelOptions
    architecture: "Architecture"
    read: Callable[[str], NamedWeights]
    """Gives every weight of the checkpoint at a path, or raises BadCheckpointError."""
    locate: Callable[[str], Mapping[str, Any]] | None = None
    """Checks as `read` does, and gives the tensors that it would read, by their sources' names."""
    folder: str = ""
    """The Hugging Face checkpoint that described it."""
    saved_dtype: str = "float32"
    """The value of --dtype that is nearest to the type of its checkpoints."""

    base_fingerprint: Callable[[], str] | None = None
    """Set if the run has a base, which is then read at the path of `BASE`."""
    adapted_folder: str = ""
    """The folder of the base, if the checkpoints are adapters that need it."""

    why_pjrt: ClassVar[str] = "the model is written in JAX"

    @property
    def dtype(self) -> str:
        if given := self.options.language.dtype:
            return given
        return "float32" if self.engine().platform == "cpu" else self.saved_dtype

    def with_dtype(self: M, dtype: str | None) -> M:
        language = dataclasses.replace(self.options.language, dtype=dtype)
        return dataclasses.replace(
            self, options=dataclasses.replace(self.options, language=language)
        )

    def weights_at(self, path: str | None) -> NamedWeights:
        """Random ones for None."""
        if path is None or not self.locate:
            return self._finite_weights(path)
        return StoredWeights(path, functools.partial(self.locate, path), self._finite_weights(path))

    def _finite_weights(self, path: str | None) -> NamedWeights:
        for name, value in self.architecture.random_weights() if path is None else self.read(path):
            require_finite(os.path.basename(path or ""), name, value)
            yield name, value
            # It must be gone before the next one is read.
            del value

    def engine(self) -> Engine:
        settings, session = self.options.engine, self.options.session
        if reason := why_not_stepped(settings, session):
            raise BadInputError(f"these flags do not go with this model: {reason}")
        engine = choose(dataclasses.replace(settings, name="pjrt"), session, partitions=0)
        return dataclasses.replace(engine, reason=self.why_pjrt)


def require_finite(checkpoint: str, name: str, value: np.ndarray) -> None:
    bands = np.array_split(np.atleast_1d(value), value.size // _CHECKED_AT_ONCE + 1)
    if not all(np.isfinite(band).all() for band in bands):
        kind = "NaN" if np.isnan(value).any() else "Inf"
        raise BadCheckpointError(f"{checkpoint} holds {kind} in {name}")


def why_not_stepped(settings: EngineSettings, session: SessionSettings) -> str | None:
    """Why these flags rule the generation engine out."""
    if settings.name not in ("auto", "pjrt") or settings.xla:
        flag = "--xla" if settings.xla else f"--engine={settings.name}"
        return f"it runs on the pjrt engine, and not with {flag}"
    if session.master or settings.tpu not in ("", "local"):
        return "it runs on this machine's devices, and not on a worker"
    return "it is sharded over the chips, and has no --replicas" if settings.replicas > 1 else None
