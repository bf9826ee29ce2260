"""How a language model is run. Importing this loads no JAX."""

import dataclasses

from heartbeat.errors import BadInputError

DTYPES = ("float32", "bfloat16", "int8")
MOST_DRAFTED = 7


@dataclasses.dataclass(frozen=True)
class LanguageSettings:
    dtype: str = "float32"
    cache_mib: float | None = None
    """On each chip. None: room for 16,384 tokens, within 4 GiB."""
    draft_tokens: int = MOST_DRAFTED
    backend: str | None = None
    """A name in `predictor.backends.BACKENDS`. None: the best one for the device."""

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise BadInputError(f"--dtype is one of {', '.join(DTYPES)}")
        if not 0 <= self.draft_tokens <= MOST_DRAFTED:
            raise BadInputError(f"--draft_tokens is from 0 to {MOST_DRAFTED}")

    def require_unused(self, reason: str) -> None:
        """For a model that does not run a step at a time, which would ignore these settings."""
        for field in dataclasses.fields(self):
            if getattr(self, field.name) != field.default:
                raise BadInputError(f"--{field.name} is for the language engine, and {reason}")
