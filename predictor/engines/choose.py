"""The one place that chooses an engine. Choosing imports no TensorFlow and opens no device."""

import dataclasses
import os

from heartbeat.errors import BadInputError
from heartbeat.metrics import package_version
from predictor.engines.pjrt import devices
from predictor.engines.settings import EngineSettings, SessionSettings

EXACT = "it gives TensorFlow's own numbers"


@dataclasses.dataclass(frozen=True)
class Machine:
    """What this machine offers."""

    jax_problem: str | None
    platform: str
    """The kind of device that JAX would use."""
    has_gpu: bool
    cuda_problem: str | None = None
    """Why JAX cannot use a GPU, with the fix."""
    is_platform_named: bool = False
    """Whether `platform` was asked for, and is not just the best that there is."""

    @classmethod
    def here(cls) -> "Machine":
        found = devices.jax_problem(), devices.platform(), devices.has_gpu(), devices.cuda_problem()
        return cls(*found, is_platform_named=bool(os.environ.get("JAX_PLATFORMS")))

    def limited_to(self, device: str) -> "Machine":
        """As a job with this --device sees it."""
        if device == "cpu":
            return dataclasses.replace(self, platform="cpu", has_gpu=False)
        if device != "gpu":
            return self
        if not self.has_gpu:
            raise BadInputError(
                "--device=gpu, but this machine has no NVIDIA driver, or $CUDA_VISIBLE_DEVICES "
                "hides its cards"
            )
        problem = self.jax_problem or self.cuda_problem
        return dataclasses.replace(self, platform="cuda", jax_problem=problem)

    def require_no_idle_gpu(self) -> None:
        """For a model that is far slower on a CPU, and that only JAX can run."""
        if self.platform == "cpu" and self.has_gpu and not self.is_platform_named:
            raise BadInputError(
                f"this machine has an NVIDIA GPU, but {self.cuda_problem}; or pass --device=cpu"
            )


@dataclasses.dataclass(frozen=True)
class Engine:
    """A way to run a model, and where."""

    settings: EngineSettings
    """Its name is never `auto`."""
    session: SessionSettings
    reason: str
    platform: str
    """Where the program runs: cpu, cuda, tpu, or worker if it is another process's device."""
    partitions: int = 1
    """The devices that one replica is split over, as the model's annotations say."""

    @property
    def label(self) -> str:
        name = "session with XLA" if self.settings.xla else self.settings.name
        return f"{name} on {self.platform}" if self.settings.name == "pjrt" else name

    @property
    def compiles(self) -> bool:
        return self.settings.xla or self.settings.name != "session"

    @property
    def uses_this_hosts_memory(self) -> bool:
        """Whether the weights lie in this process, and not on an accelerator or a worker."""
        return self.platform == "cpu" and not worker_of(self.settings, self.session)

    @property
    def compiles_for_cpu(self) -> bool:
        return self.platform == "cpu" and (self.settings.xla or self.settings.name == "pjrt")


def worker_of(settings: EngineSettings, session: SessionSettings) -> str:
    """The address or name of the process that holds the weights. Empty: this one."""
    return session.master or ("" if settings.tpu == "local" else settings.tpu.partition(",")[0])


def choose(
    settings: EngineSettings,
    session: SessionSettings,
    machine: Machine | None = None,
    *,
    partitions: int = 1,
    compiles: bool = True,
    exact: bool = False,
) -> Engine:
    """The engine that was named, or else the fastest for a model that `compiles` or does not.

    A compiler rounds differently, so with `exact` one is used only if the settings ask for it.
    No `partitions` means a model of the language engine, which is split over every device.
    """
    machine, master = (machine or Machine.here()).limited_to(settings.device), session.master
    platform = "tpu" if settings.tpu == "local" else machine.platform
    if master and settings.device != "auto":
        raise BadInputError("--device is for this machine, and --tf_master names a worker")
    if master and settings.tpu:
        raise BadInputError("--tpu and --tf_master both name a worker; pass one of them")
    if master and settings.name == "pjrt":
        raise BadInputError("--engine=pjrt runs in this process; leave --tf_master out")

    def take(name: str, reason: str, xla: bool = settings.xla) -> Engine:
        where = {
            "pjrt": platform,
            "tpu": "tpu",
            "tpu_on_cpu": "cpu",
            "session": "worker" if master else "cuda" if machine.has_gpu else "cpu",
        }
        if name == "pjrt" and machine.jax_problem:
            raise BadInputError(f"the pjrt engine cannot run: {machine.jax_problem}")
        if not partitions and not settings.tpu:
            machine.require_no_idle_gpu()
        chosen = dataclasses.replace(settings, name=name, xla=xla)
        return Engine(chosen, session, reason, where[name], 1 if name == "session" else partitions)

    if settings.name != "auto":
        return take(settings.name, "as asked")
    if settings.xla:
        return take("session", "as --xla asks")
    if settings.tpu == "local":
        return take("pjrt", "TensorFlow's wheel has no runtime for a local TPU")
    if settings.tpu:
        return take("tpu", "--tpu names a worker")
    if exact:
        return take("session", EXACT)
    if not compiles:
        return take("session", "the model has ops that XLA cannot compile")
    if master:
        return take("session", "the model compiles, and --tf_master names a worker", xla=True)
    if machine.jax_problem:
        return take("session", f"the model compiles, but {machine.jax_problem}", xla=True)
    if platform == "cpu" and machine.has_gpu:
        return take("session", "the model compiles, and JAX has no plugin for the GPU", xla=True)
    if platform == "cpu" and partitions > 1:
        return take("session", "the model compiles, and partitions only slow a CPU", xla=True)
    return take("pjrt", "the model compiles, and compiled programs are kept for the next start")


@dataclasses.dataclass(frozen=True)
class Availability:
    engine: str
    usable: bool
    detail: str
    """What it would run on, or else the fix."""


def availability() -> list[Availability]:
    """Whether each engine, and preflight, can run on this machine. No device is opened."""
    machine = Machine.here()
    tensorflow = package_version("tensorflow") != "absent"
    no_tensorflow = "TensorFlow is not installed; install the project again (see docs/install.md)"
    libtpu = devices.libtpu_problem()
    pjrt = libtpu if machine.platform == "tpu" else machine.jax_problem
    return [
        Availability(
            "session", tensorflow, "this machine, or --tf_master" if tensorflow else no_tensorflow
        ),
        Availability(
            "tpu",
            False,
            "needs a tensorflow-tpu worker: pass its address as --tpu (see docs/tpu.md)",
        ),
        Availability("tpu_on_cpu", tensorflow, "the CPU" if tensorflow else no_tensorflow),
        Availability("pjrt", not pjrt, pjrt or f"the {machine.platform.upper()}"),
        Availability("preflight", not libtpu, libtpu or "the TPU compiler, with no TPU"),
    ]
