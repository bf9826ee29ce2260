"""How a language model is run. Importing this loads no JAX."""

import dataclasses

from heartbeat.errors import BadInputError

DTYPES = ("float32", "bfloat16", "int8")
MOST_DRAFTED = 7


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
