"""How a model's arithmetic is done on each kind of device. No backend knows a model family."""

from predictor.backends.base import Backend
from predictor.backends.cpu import CpuBackend
from predictor.backends.pallas import PallasBackend
from predictor.backends.xla import XlaBackend

BACKENDS: dict[str, type[Backend]] = {
    each.name: each for each in (CpuBackend, XlaBackend, PallasBackend)
}


def backend_for(platform: str, dtype: str, name: str | None = None) -> Backend:
    """The backend with that name, or else the best one that is known to work on the platform."""
    if name == "pallas":
        return PallasBackend(dtype, interpret=platform != "tpu")
    return BACKENDS[name or ("cpu" if platform == "cpu" else "xla")](dtype)


def candidate_for(platform: str, dtype: str) -> Backend | None:
    """A backend that may be faster than `backend_for`'s, and must prove that on the device."""
    return PallasBackend(dtype) if platform == "tpu" else None
