"""How a model's arithmetic is done on each kind of device. No backend knows a model family."""

from predictor.backends.base import Backend
from predictor.backends.cpu import CpuBackend
from predictor.backends.xla import XlaBackend

BACKENDS: dict[str, type[Backend]] = {"cpu": CpuBackend, "xla": XlaBackend}


def backend_for(platform: str, dtype: str, name: str | None = None) -> Backend:
    """The backend with that name, or else the best one for the platform."""
    return BACKENDS[name or ("cpu" if platform == "cpu" else "xla")](dtype)
