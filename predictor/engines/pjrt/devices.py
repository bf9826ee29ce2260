"""Which devices PJRT would use here. Nothing is imported or opened to find that out."""

import contextlib
import importlib.util
import os
from pathlib import Path
from typing import NamedTuple

from heartbeat.metrics import package_version

JAX_VERSION = "0.10.2"
_GOOGLE = "0x1ae0"
# TPU v2 and v3, v4, v5p, v5e, v6e and 7x. Google's network and disk devices have other ids.
_TPU_CHIPS = {"0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


class DeviceMemory(NamedTuple):
    """The bytes of one accelerator, as this process sees them."""

    limit: int
    in_use: int = 0
    is_shared: bool = False
    """Whether other processes can take from it too. `in_use` does not count theirs."""


def jax_problem() -> str | None:
    """Why JAX cannot be used, with the fix, or None if it can."""
    version = package_version("jax")
    if version == JAX_VERSION:
        return None
    found = "is not installed" if version == "absent" else f"is {version}, not {JAX_VERSION}"
    return f"jax {found}; on Python 3.11 or later, run: pip install 'jax=={JAX_VERSION}'"


def libtpu_problem() -> str | None:
    if importlib.util.find_spec("libtpu") is None:
        advice = f"on Python 3.11 or later, run: pip install 'jax[tpu]=={JAX_VERSION}'"
        return f"libtpu is not installed; {advice}"
    return jax_problem()


def tpu_chips(pci: Path = Path("/sys/bus/pci/devices")) -> int:
    count = 0
    for device in pci.glob("*"):
        with contextlib.suppress(OSError):
            vendor, model = ((device / name).read_text().strip() for name in ("vendor", "device"))
            count += vendor == _GOOGLE and model in _TPU_CHIPS
    return count


def platform() -> str:
    """The first of $JAX_PLATFORMS, or else the best kind of device that this machine has."""
    if named := os.environ.get("JAX_PLATFORMS", "").partition(",")[0].strip():
        return named
    if tpu_chips():
        return "tpu"
    return "cuda" if has_gpu() and not cuda_problem() else "cpu"


def has_gpu() -> bool:
    """Whether there is an NVIDIA card that $CUDA_VISIBLE_DEVICES does not hide."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return os.path.exists("/dev/nvidiactl") and not is_hidden


def cuda_problem() -> str | None:
    if all(package_version(f"jax-cuda{release}-plugin") == "absent" for release in (12, 13)):
        return f"JAX has no CUDA plugin; run: pip install 'jax[cuda12]=={JAX_VERSION}'"
    return None


def hide_accelerators() -> None:
    """Keeps this process and its children on the CPU. Call it before importing a framework."""
    os.environ.update(CUDA_VISIBLE_DEVICES="-1", JAX_PLATFORMS="cpu")
