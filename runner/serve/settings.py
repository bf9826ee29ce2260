"""The settings of `decoder serve`. Importing this module loads no TensorFlow."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence

from heartbeat.errors import BadInputError, printable
from heartbeat.origins import OriginPolicy, is_loopback
from predictor import files
from predictor.batching import BatchSettings
from predictor.checkpoints.choose import BEST, LATEST, Policy, Retries, Target
from predictor.engines.settings import EngineSettings, SessionSettings
from predictor.generation.settings import LanguageSettings
from predictor.models import ModelSpec
from predictor.text.tokenizer import PromptSettings
from runner.startup import StartupSettings

DEEPEST_NESTING = 32
_LOCAL_POLL_SECONDS = 0.1
_REMOTE_POLL_SECONDS = 5.0


@dataclasses.dataclass(frozen=True)
class Limits:
    request_bytes: int = 32 << 20
    tensor_elements: int = 8 << 20
    """The most elements in all the tensors of one request together."""
    rest_timeout: float = 30.0


@dataclasses.dataclass(frozen=True)
class Tls:
    cert_file: str
    key_file: str
    client_ca_file: str = ""


@dataclasses.dataclass(frozen=True)
class Pems:
    key: bytes = dataclasses.field(repr=False)
    cert: bytes
    client_ca: bytes = b""


@dataclasses.dataclass(frozen=True)
class WireSettings:
    host: str = "127.0.0.1"
    rest_port: int | None = 8501
    grpc_port: int | None = 8500
    token: str | None = dataclasses.field(default=None, repr=False)
    origin_policy: OriginPolicy = dataclasses.field(default_factory=OriginPolicy)
    tls: Tls | None = None
    limits: Limits = Limits()
    tensor_content: bool = False
    grpc_socket: str = ""
    grpc_pems: Pems | None = None
    """TLS for gRPC alone."""
    grpc_options: Sequence[tuple[str, str | int]] = ()
    cors: bool = False
    """Whether any web page may call the API."""
    metrics_path: str | None = "/monitoring/prometheus/metrics"
    """Where TensorFlow Serving's metrics and ours are served. None takes all pages off the port."""
    processes: int = 1
    """Above 1, this many front processes handle connections for the main process."""
    opens_late: bool = False
    """Whether the ports open only once the models are loaded."""

    def __post_init__(self) -> None:
        if self.rest_port is None and self.grpc_port is None and not self.grpc_socket:
            raise BadInputError("--rest_api_port and --port are both off")
        if self.tls and self.grpc_pems:
            raise BadInputError("pass one of --ssl_config_file and --tls_cert_file")
        if self.processes < 1:
            raise BadInputError("--processes must be at least 1")

    @property
    def sends_cors_headers(self) -> bool:
        """Whether some other site's pages may read the API's replies."""
        return self.cors or bool(self.origin_policy.origins)

    @property
    def exposure(self) -> str | None:
        """A warning, if other machines can reach the model unprotected."""
        pems = self.grpc_pems if self.rest_port is None else None
        has_key = self.token or (self.tls and self.tls.client_ca_file) or (pems and pems.client_ca)
        guards = ("TLS (--tls_cert_file)", self.tls or pems), ("a token (--token_file)", has_key)
        lacks = [what for what, has in guards if not has]
        if not lacks or is_loopback(self.host):
            return None
        what = "REST, which --ssl_config_file does not cover," if self.grpc_pems else "the model"
        return (
            f"{'the model' if pems else what} is open to the network without {' or '.join(lacks)}"
        )


@dataclasses.dataclass(frozen=True)
class RolloutSettings:
    canary: float = 0.0
    """The share of requests that a new version answers while it is on trial."""
    shadow: bool = False
    """Whether the new version also gets a copy of the requests that it does not answer."""
    requests: int = 200
    seconds: float = 30.0
    slowdown: float = 2.0

    def __post_init__(self) -> None:
        if not 0 <= self.canary <= 1:
            raise BadInputError("--canary is a share from 0 to 1, such as 0.1")
        if not self.slowdown >= 1:
            raise BadInputError("--rollout_slowdown must be at least 1")

    @property
    def is_on(self) -> bool:
        return bool(self.canary or self.shadow)


@dataclasses.dataclass(frozen=True)
class LogSettings:
    prefix: str
    rate: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.rate <= 1:
            raise BadInputError(
                f"the share of requests to log must be from 0 to 1, not {self.rate}"
            )
        if not files.is_local(self.prefix):
            raise BadInputError(f"requests are logged to local files only, not to {self.prefix}")


def check_model_name(name: str, what: str) -> None:
    if not name or re.search(r"[/:\x00-\x1f\ud800-\udfff]", name):
        raise BadInputError(f"{what} must be a name without '/' or ':', in UTF-8")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServeSettings:
    """The flags of `decoder serve`, typed. See its --help."""

    ckpt_dir: str = ""
    saved_model: str = ""
    base_path: str = ""
    """Numbered SavedModels, or a run of any layout."""
    model_config_file: str = ""
    config_poll_seconds: float = 0.0
    """How often the config file is read. 0 reads it once."""
    allows_unavailable_labels: bool = False
    checkpoint_pattern: str = ""
    inference_graph: str = ""
    output_dir: str = ""
    model: ModelSpec = dataclasses.field(default_factory=lambda: ModelSpec(""))
    policy: Policy = dataclasses.field(default_factory=Policy)
    """Chooses the version that answers a request which names none."""
    labels: Sequence[str] = (LATEST, BEST)
    model_name: str = "default"
    wire: WireSettings = WireSettings()
    batching: BatchSettings = dataclasses.field(default_factory=BatchSettings)
    pad_values: Mapping[str, str] = dataclasses.field(default_factory=dict)
    batch_safe: Sequence[str] = ()
    """The signatures whose rows are declared independent."""
    pads_all: bool = False
    has_per_model_batching: bool = False
    take_turns: bool | None = None
    """Whether the model and the event loop take turns. None decides by the number of cores."""
    rollout: RolloutSettings = RolloutSettings()
    request_log: LogSettings | None = None
    saved_model_tags: Sequence[str] = ()
    checks_methods: bool = False
    retries: Retries | None = None
    load_threads: int = 4
    warm_up: bool = True
    warmup_file: str = ""
    poll_interval: float | None = None
    """Seconds between scans. None picks by the storage; infinity stops once a version is loaded."""
    drain_timeout: float = 30.0
    prompts: PromptSettings = dataclasses.field(default_factory=PromptSettings)
    batch_size: int | None = None
    """The number of prompts that a language model runs at once."""
    language: LanguageSettings = dataclasses.field(default_factory=LanguageSettings)
    hub_model: str = ""
    """The hub's name for the model in `ckpt_dir`, if it was fetched from there."""
    engine: EngineSettings = dataclasses.field(default_factory=EngineSettings)
    session: SessionSettings = dataclasses.field(default_factory=SessionSettings)
    startup: StartupSettings = dataclasses.field(default_factory=StartupSettings)

    def __post_init__(self) -> None:
        sources = self.ckpt_dir, self.saved_model, self.base_path, self.model_config_file
        if sum(map(bool, sources)) != 1:
            raise BadInputError(
                "pass one of --ckpt_dir and --saved_model, or --hub_model, --model_base_path or "
                "--model_config_file; see --help"
            )
        for flag, is_given in {
            "model": self.model.name,
            "inference_graph": self.inference_graph,
            "warmup_file": self.warmup_file,
            "checkpoint_pattern": self.checkpoint_pattern,
            "follow": self.policy.follow != LATEST,
            "best_metric": self.policy.metric,
        }.items():
            if is_given and self.model_config_file:
                raise BadInputError(f"--{flag} is for one model, not for --model_config_file")
        check_model_name(self.model_name, "--model_name")
        if not set(self.labels) <= {LATEST, BEST}:
            raise BadInputError("--version_labels may hold latest and best, and nothing else")

    @property
    def path(self) -> str:
        return files.absolute(self.ckpt_dir or self.saved_model or self.base_path)

    @property
    def takes_new_config(self) -> bool:
        return bool(self.model_config_file or self.base_path)

    @property
    def alias(self) -> str:
        """A second name for the model in OpenAI's routes, besides `model_name`."""
        return printable(self.hub_model or os.path.basename(self.path))

    @property
    def targets(self) -> list[Target]:
        """The steps and labels to keep loaded, beginning with the one that is followed."""
        labels = [label for label in self.labels if label == LATEST or self.policy.metric]
        return list(dict.fromkeys([self.policy.follow, *labels]))

    @property
    def poll_seconds(self) -> float:
        usual = _LOCAL_POLL_SECONDS if files.is_local(self.path) else _REMOTE_POLL_SECONDS
        return self.poll_interval or usual


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSettings(ServeSettings):
    """The settings of one model in a server. `config.models.settings_of` makes them."""

    is_required: bool = False
    """Whether the server ends if the model cannot be served, or does not fit the flags."""
    namespace: str = ""
    """Sets the model's metrics, log lines and status apart. Empty if they are the server's own."""
    moving_labels: Sequence[str] = ()
    """The labels that follow the run, such as `best`. A config's labels name fixed steps."""
    has_own_threads: bool = False
    """Whether its TensorFlow sessions each get a thread pool, so as to wait for no other model."""

    @property
    def metric_prefix(self) -> str:
        """What stands before a signature's name in the metrics' `subgraph` label."""
        return self.namespace and f"{self.namespace}/"

    @property
    def log_prefix(self) -> str:
        return self.namespace and f"model '{self.namespace}': "
