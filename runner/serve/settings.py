"""What `decoder serve` can be told. Importing this loads no TensorFlow."""

import dataclasses
import os
from collections.abc import Mapping, Sequence

from heartbeat.endpoints import is_loopback
from heartbeat.errors import BadInputError
from predictor import files
from predictor.batching import BatchSettings
from predictor.checkpoints.choose import BEST, LATEST, Policy, Target
from predictor.engines.settings import EngineSettings, SessionSettings
from predictor.language.prompts import PromptSettings
from predictor.language.settings import LanguageSettings
from predictor.models import ModelSpec
from runner.startup import StartupSettings

DEEPEST_NESTING = 32
_LOCAL_POLL_SECONDS = 0.1
_REMOTE_POLL_SECONDS = 5.0


@dataclasses.dataclass(frozen=True)
class Limits:
    request_bytes: int = 32 << 20
    tensor_elements: int = 8 << 20
    """For all the tensors of one request together."""
    rest_timeout: float = 30.0


@dataclasses.dataclass(frozen=True)
class Tls:
    cert_file: str
    key_file: str
    client_ca_file: str = ""


@dataclasses.dataclass(frozen=True)
class WireSettings:
    host: str = "127.0.0.1"
    rest_port: int | None = 8501
    grpc_port: int | None = 8500
    token: str | None = dataclasses.field(default=None, repr=False)
    tls: Tls | None = None
    limits: Limits = Limits()
    tensor_content: bool = False

    def __post_init__(self) -> None:
        if self.rest_port is None and self.grpc_port is None:
            raise BadInputError("--rest_api_port and --port are both off")

    @property
    def exposure(self) -> str | None:
        """A warning, if other machines can reach the model unprotected."""
        has_key = self.token or (self.tls and self.tls.client_ca_file)
        guards = ("TLS (--tls_cert_file)", self.tls), ("a token (--token_file)", has_key)
        lacks = [what for what, has in guards if not has]
        if not lacks or is_loopback(self.host):
            return None
        return f"the model is open to the network without {' or '.join(lacks)}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServeSettings:
    """The flags of `decoder serve`, typed. See its --help."""

    ckpt_dir: str = ""
    saved_model: str = ""
    checkpoint_pattern: str = ""
    inference_graph: str = ""
    output_dir: str = ""
    model: ModelSpec = dataclasses.field(default_factory=lambda: ModelSpec(""))
    policy: Policy = dataclasses.field(default_factory=Policy)
    """What answers a request that names no version."""
    labels: Sequence[str] = (LATEST, BEST)
    model_name: str = "default"
    wire: WireSettings = WireSettings()
    batching: BatchSettings = dataclasses.field(default_factory=BatchSettings)
    pad_values: Mapping[str, str] = dataclasses.field(default_factory=dict)
    batch_safe: Sequence[str] = ()
    """The signatures whose rows are declared independent."""
    take_turns: bool | None = None
    """None leaves it to the number of cores."""
    warm_up: bool = True
    warmup_file: str = ""
    poll_interval: float | None = None
    drain_timeout: float = 30.0
    prompts: PromptSettings = dataclasses.field(default_factory=PromptSettings)
    batch_size: int | None = None
    """A language model's prompts in a run."""
    language: LanguageSettings = dataclasses.field(default_factory=LanguageSettings)
    hub_model: str = ""
    """The name that `ckpt_dir` was fetched by."""
    engine: EngineSettings = dataclasses.field(default_factory=EngineSettings)
    session: SessionSettings = dataclasses.field(default_factory=SessionSettings)
    startup: StartupSettings = dataclasses.field(default_factory=StartupSettings)

    def __post_init__(self) -> None:
        if bool(self.ckpt_dir) == bool(self.saved_model):
            raise BadInputError(
                "pass one of --ckpt_dir and --saved_model, or --hub_model; see --help"
            )
        if not self.model_name or set(self.model_name) & set("/:"):
            raise BadInputError("--model_name must be a name without '/' or ':'")
        if not set(self.labels) <= {LATEST, BEST}:
            raise BadInputError("--version_labels may hold latest and best, and nothing else")

    @property
    def path(self) -> str:
        return files.absolute(self.ckpt_dir or self.saved_model)

    @property
    def alias(self) -> str:
        """What OpenAI's routes know the model by, besides `model_name`."""
        return self.hub_model or os.path.basename(self.path)

    @property
    def targets(self) -> list[Target]:
        """All that is kept loaded, the followed one first."""
        labels = [label for label in self.labels if label == LATEST or self.policy.metric]
        return list(dict.fromkeys([self.policy.follow, *labels]))

    @property
    def poll_seconds(self) -> float:
        usual = _LOCAL_POLL_SECONDS if files.is_local(self.path) else _REMOTE_POLL_SECONDS
        return self.poll_interval or usual
