"""Which engine to use, and how to reach its device. No TensorFlow is imported here."""

import dataclasses

from heartbeat.errors import BadInputError

MOST_REPLICAS = 256
ENGINES = ("auto", "session", "tpu", "tpu_on_cpu", "pjrt")
DEVICES = ("auto", "cpu", "gpu", "tpu")


@dataclasses.dataclass(frozen=True)
class SessionSettings:
    master: str = ""
    """Empty for this process, or a worker's grpc:// address."""
    timeout: float = 3600.0
    """Seconds allowed to any call that sets no timeout of its own."""
    report_oom: bool = False


@dataclasses.dataclass(frozen=True)
class EngineSettings:
    name: str = "auto"
    xla: bool = False
    """Whether the `session` engine compiles the program."""
    tpu: str = ""
    """A Cloud TPU's name, a worker's grpc:// address, or `local`."""
    is_cloud_tpu_node: bool | None = None
    """Whether to look `tpu` up in Google Cloud. None: only if it is a name."""
    tpu_zone: str = ""
    gcp_project: str = ""
    worker_job: str = ""
    """The job of the TPU workers. Empty: the job that has the devices."""
    infeed: bool = True
    """Whether a TPU program loops on the device. Otherwise it is launched once for each batch."""
    compile_cache: bool = True
    """Whether `pjrt` keeps compiled programs in the user's cache directory."""
    replicas: int = 0
    """Copies of the model, each on devices of its own. 0: as many as there are devices for."""
    device: str = "auto"
    """The kind of this machine's devices to run on. `tpu` implies a `tpu` of `local`."""

    def __post_init__(self) -> None:
        if self.name not in ENGINES:
            raise BadInputError(f"unknown engine '{self.name}'; use one of: {', '.join(ENGINES)}")
        self._check_device()
        if not 0 <= self.replicas <= MOST_REPLICAS:
            raise BadInputError(f"replicas must be from 0 to {MOST_REPLICAS}")
        if self.xla and self.name not in ("auto", "session"):
            raise BadInputError(f"--xla is for --engine=session; {self.name} does not take it")
        if self.xla and self.tpu:
            raise BadInputError("--xla is for --engine=session, which does not take --tpu")
        if self.name == "tpu" and not self.tpu:
            raise BadInputError("--engine=tpu needs --tpu: a name, a grpc:// address or local")
        if self.tpu and self.name == "session":
            raise BadInputError("--engine=session takes its worker from --tf_master, not --tpu")
        if self.name == "pjrt" and self.tpu not in ("", "local"):
            raise BadInputError(
                "--engine=pjrt uses this machine's devices: run it on the TPU VM, with --tpu=local"
            )

    def _check_device(self) -> None:
        device = self.device
        if device not in DEVICES:
            raise BadInputError(f"unknown device '{device}'; use one of: {', '.join(DEVICES)}")
        if device in ("cpu", "gpu") and self.tpu:
            raise BadInputError(f"--device={device} and --tpu name different devices")
        if (device, self.name) in (
            ("tpu", "session"),
            ("gpu", "tpu_on_cpu"),
            ("tpu", "tpu_on_cpu"),
        ):
            raise BadInputError(f"--engine={self.name} does not run on --device={device}")
        if device == "tpu" and not self.tpu:
            object.__setattr__(self, "tpu", "local")
