"""How a language model is run. Importing this loads no JAX."""

import dataclasses
from collections.abc import Sequence

from heartbeat.errors import BadInputError

DTYPES = ("float32", "bfloat16", "int8")
MOST_DRAFTED = 7
MOST_BEAMS = 32
SEQ2SEQ_FIELDS = "source_prefix", "num_beams", "language", "task"


@dataclasses.dataclass(frozen=True)
class LanguageSettings:
    dtype: str | None = None
    """None: float32 on a CPU, and the checkpoint's own type on an accelerator."""
    cache_mib: float | None = None
    """On each chip. None: `Capacity.of` decides."""
    draft_tokens: int = MOST_DRAFTED
    backend: str | None = None
    """A name in `predictor.backends.BACKENDS`. None: the best one for the device."""
    base_model: str = ""
    """The folder or the hub's name of the model that the run was fine-tuned from."""
    source_prefix: str = ""
    """This field and the next three are for a model with an encoder and a decoder."""
    num_beams: int | None = None
    language: str = ""
    task: str = ""

    def __post_init__(self) -> None:
        if self.dtype not in (None, *DTYPES):
            raise BadInputError(f"--dtype is one of {', '.join(DTYPES)}")
        if not 0 <= self.draft_tokens <= MOST_DRAFTED:
            raise BadInputError(f"--draft_tokens is from 0 to {MOST_DRAFTED}")

    def require_unused(self, reason: str) -> None:
        """For a model that does not run a step at a time, which would ignore these settings."""
        for field in dataclasses.fields(self):
            if getattr(self, field.name) not in (field.default, "float32"):
                raise BadInputError(f"--{field.name} is for the language engine, and {reason}")

    def refuse(self, names: Sequence[str], reason: str) -> None:
        if given := [name for name in names if getattr(self, name)]:
            raise BadInputError(f"--{given[0]} does not go with this model: {reason}")
