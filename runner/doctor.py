"""Examines this installation. TensorFlow is tried in a child, since a bad build can crash."""

import dataclasses
import json
import os
import platform
import signal
import subprocess
import sys

import psutil

from heartbeat.errors import excerpt
from heartbeat.metrics import package_version
from heartbeat.threads import cores
from predictor import cache, lingvo_ops
from predictor.engines import choose
from predictor.engines.pjrt import devices

_PACKAGES = ("tpu-decoder", "tensorflow", "lingvo", "numpy", "apache-beam", "jax", "libtpu")
_ON_JAX = ("pjrt", "preflight")
_TRIAL_SECONDS = 300
_REINSTALL = "install the project into a new virtual environment (see docs/install.md)"
_MARK = "decoder doctor: "
_TRIAL = f"""
import json, predictor, tensorflow as tf
def tell(**facts):
    print({_MARK!r} + json.dumps(facts), flush=True)
details = map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU"))
assert tf.add(1, 2) == 3
tell(gpus=[detail.get("device_name", "GPU") for detail in details])
if predictor.lingvo_ops.is_installed():
    from lingvo.core import base_model, ops
    ops.str_to_vocab_tokens
tell(finished=True)
"""


@dataclasses.dataclass(frozen=True)
class Finding:
    subject: str
    detail: str
    """What was found. If that is not `ok`, it ends with the fix."""
    ok: bool | None = None
    """None for a plain fact."""


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    sections: dict[str, list[Finding]]
    is_sound: bool


@dataclasses.dataclass(frozen=True)
class _Trial:
    gpus: list[str] | None
    """None if TensorFlow does not work."""
    failure: str | None


def diagnose() -> Diagnosis:
    trial = _try_tensorflow()
    engines = [Finding(one.engine, one.detail, one.usable) for one in choose.availability()]
    if trial.gpus is None:
        engines = [
            one if one.subject in _ON_JAX else Finding(one.subject, "mend TensorFlow first", False)
            for one in engines
        ]
    sections = {
        "Versions": _versions(),
        "Devices": _devices(trial.gpus),
        "Checks": [*_checks(trial), _cache()],
        "Engines": engines,
    }
    return Diagnosis(sections, trial.failure is None)


def _versions() -> list[Finding]:
    system = " ".join([platform.system(), platform.machine(), *platform.libc_ver()])
    return [
        Finding("system", system.strip()),
        Finding("python", f"{platform.python_version()} ({sys.executable})"),
        *(Finding(name, package_version(name)) for name in _PACKAGES),
    ]


def _devices(gpus: list[str] | None) -> list[Finding]:
    memory, chips = psutil.virtual_memory().total / 2**30, devices.tpu_chips()
    gpu = Finding("GPU", "unknown" if gpus is None else ", ".join(gpus) or "none")
    if gpus == [] and os.path.exists("/dev/nvidiactl"):
        gpu = Finding(
            "GPU",
            "there is a driver, but TensorFlow sees no GPU; check $CUDA_VISIBLE_DEVICES, and run: "
            f"pip install 'tensorflow[and-cuda]=={package_version('tensorflow')}'",
            False,
        )
    return [
        Finding("CPU", f"{cores()} cores, {memory:.0f} GiB"),
        gpu,
        Finding("TPU", f"{chips} chips" if chips else "none"),
    ]


def _checks(trial: _Trial) -> list[Finding]:
    if trial.gpus is None:
        return [Finding("tensorflow", trial.failure or "", False)]
    problem = trial.failure if lingvo_ops.is_installed() else lingvo_ops.missing("a Lingvo run")
    return [
        Finding("tensorflow", "runs an op", True),
        Finding("lingvo", str(problem or "imports, and its ops load"), not problem),
    ]


def _cache() -> Finding:
    try:
        return Finding("cache", str(cache.cache_dir("")), True)
    except OSError as error:
        return Finding("cache", str(error), False)


def _try_tensorflow() -> _Trial:
    try:
        done = subprocess.run(
            [sys.executable, "-c", _TRIAL],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TRIAL_SECONDS,
            # The child must not import a module of the user's from the working directory.
            cwd=os.path.dirname(os.path.dirname(__file__)),
        )
    except subprocess.TimeoutExpired:
        return _Trial(None, f"did not start within {_TRIAL_SECONDS} s; check the GPU's driver")
    facts = {}
    for line in done.stdout.splitlines():
        if line.startswith(_MARK):
            facts.update(json.loads(line.removeprefix(_MARK)))
    failure = None if "finished" in facts else _failure(done.returncode, done.stderr)
    return _Trial(facts.get("gpus"), failure)


def _failure(code: int, errors: str) -> str:
    if code == -signal.SIGILL:
        return "illegal instruction; TensorFlow's wheels need an x86-64 processor with AVX"
    last_line = errors.strip().rpartition("\n")[2]
    if "pkg_resources" in last_line:
        return "Lingvo imports pkg_resources; run: pip install 'setuptools<81'"
    cause = f"killed by signal {-code}" if code < 0 else excerpt(last_line)
    return f"{cause}; {_REINSTALL}"
