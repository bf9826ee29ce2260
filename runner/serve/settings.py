"""What `decoder serve` can be told. Importing this loads no TensorFlow."""

import dataclasses
import re
from collections.abc import Mapping, Sequence

from heartbeat.errors import BadInputError, excerpt
from predictor.batching import BatchSettings

LATEST = "latest"
BEST = "best"
DEEPEST_NESTING = 32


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


@dataclasses.dataclass(frozen=True)
class Policy:
    """Which checkpoints to hold."""

    follow: str | int = LATEST
    """What answers a request that names no version: LATEST, BEST or a step."""
    labels: Sequence[str] = (LATEST, BEST)
    metric: str = ""
    lower_is_better: bool = False
    dataset: str = ""

    @property
    def targets(self) -> list[str | int]:
        """All that is kept loaded, the followed one first."""
        labels = [label for label in self.labels if label == LATEST or self.metric]
        return list(dict.fromkeys([self.follow, *labels]))


def parse_follow(text: str) -> tuple[str | int, str]:
    """The target and the metric that a --follow value names."""
    kind, _, metric = text.partition(":")
    if text == LATEST or (kind == BEST and metric):
        return kind, metric
    if match := re.fullmatch(r"(?:ckpt-)?([0-9]{1,18})", text):
        return int(match[1]), ""
    raise BadInputError(f"--follow must be latest, best:METRIC or a step, not '{excerpt(text)}'")


@dataclasses.dataclass(frozen=True)
class ServeSettings:
    model_name: str = "default"
    policy: Policy = Policy()
    wire: WireSettings = WireSettings()
    batching: BatchSettings = dataclasses.field(default_factory=BatchSettings)
    pad_values: Mapping[str, str] = dataclasses.field(default_factory=dict)
    batch_safe: Sequence[str] = ()
    """The signatures whose rows are declared independent."""
    take_turns: bool | None = None
    """None leaves it to the number of cores."""
    warm_up: bool = True
    warmup_file: str = ""
    poll_interval: float = 0.1
    drain_timeout: float = 30.0
