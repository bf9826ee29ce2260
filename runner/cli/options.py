"""Flags that several commands share, and the settings that they stand for."""

import contextlib
import dataclasses
import logging
import os
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags as absl_flags
from absl.flags import FlagValues

from heartbeat.beat import HeartbeatSettings
from heartbeat.errors import BadInputError, StoppedError, excerpt
from heartbeat.origins import OriginPolicy, is_loopback
from predictor.checkpoints.choose import Policy
from predictor.engines.settings import SessionSettings
from predictor.models import ModelSpec
from runner.cli import console, process
from runner.startup import StartupSettings

if TYPE_CHECKING:
    from heartbeat.endpoints import Endpoints
    from heartbeat.monitor import Monitor

log = logging.getLogger(__name__)

TOKEN_VARIABLE = "DECODER_TOKEN"
# Far beyond any real wait, and within what every timer can hold.
_LONGEST_SECONDS = 1e9


class Definer:
    """Defines absl flags in one command's own FlagValues, apart from Lingvo's global ones."""

    def __init__(self, flags: FlagValues) -> None:
        self._flags = flags

    def text(self, name: str, default: str | None, about: str) -> None:
        absl_flags.DEFINE_string(name, default, about, flag_values=self._flags)

    def texts(self, name: str, default: str, about: str) -> None:
        absl_flags.DEFINE_list(name, default, about, flag_values=self._flags)

    def repeated(self, name: str, about: str) -> None:
        absl_flags.DEFINE_multi_string(name, [], about, flag_values=self._flags)

    def switch(self, name: str, default: bool | None, about: str) -> None:
        absl_flags.DEFINE_bool(name, default, about, flag_values=self._flags)

    def choice(self, name: str, default: str | None, choices: list[str], about: str) -> None:
        absl_flags.DEFINE_enum(name, default, choices, about, flag_values=self._flags)

    def count(
        self, name: str, default: int | None, about: str, least: int = 0, most: int | None = None
    ) -> None:
        absl_flags.DEFINE_integer(name, default, about, least, most, flag_values=self._flags)
        self._flags[name].help = about

    def number(self, name: str, default: float | None, about: str) -> None:
        absl_flags.DEFINE_float(name, default, about, flag_values=self._flags)

    def seconds(self, name: str, default: float | None, about: str, zero: bool = False) -> None:
        absl_flags.DEFINE_float(name, default, about, flag_values=self._flags)
        absl_flags.register_validator(
            name,
            lambda value: value is None or 0 < value <= _LONGEST_SECONDS or (zero and value == 0),
            "must be a positive number of seconds" + ", or 0" * zero,
            self._flags,
        )


def require(flags: FlagValues, *names: str) -> None:
    for name in names:
        if not flags[name].value:
            raise BadInputError(f"--{name} is needed; see --help")


def define_pattern_flag(flags: FlagValues) -> None:
    Definer(flags).text(
        "checkpoint_pattern",
        "",
        "How checkpoints are named, as in model_{step}.pt. By default their format is recognised.",
    )


def define_model_flags(flags: FlagValues) -> None:
    define = Definer(flags)
    define.text(
        "model",
        "",
        "A Lingvo model, as module.Class; by default the run's own. For Keras "
        "weights, FILE.keras or a MODULE:FUNCTION that builds the model.",
    )
    define.texts("model_path", "", "Directories to import the model from.")
    define.text("model_task_name", "", "The task of a multi-task model.")
    define.text("model_params_override", "", "key:value settings, separated by semicolons.")


def model_spec(flags: FlagValues) -> ModelSpec:

    return ModelSpec(
        flags.model, tuple(flags.model_path), flags.model_task_name, flags.model_params_override
    )


def define_direction_flag(flags: FlagValues) -> None:
    Definer(flags).switch(
        "best_lower_is_better",
        None,
        "Which way the metric is better. By default as the decoder that keeps the best was told, "
        "or else lower for names like wer, error and loss.",
    )


def define_follow_flags(flags: FlagValues) -> None:
    define = Definer(flags)
    define.text("follow", "latest", "Which checkpoint: latest, best, best:METRIC, or a step.")
    define_direction_flag(flags)
    define.text("dataset", "", "Whose scores count. By default dev, or the only one with scores.")


def policy(flags: FlagValues) -> Policy:
    parsed = Policy.parse(flags.follow)
    other = flags.best_metric if "best_metric" in flags else ""
    if parsed.metric and other not in ("", parsed.metric):
        raise BadInputError("--follow and --best_metric name different metrics")
    return Policy(parsed.follow, parsed.metric or other, flags.best_lower_is_better, flags.dataset)


def define_device_flags(flags: FlagValues) -> None:
    define = Definer(flags)
    define.text("tf_master", "", "A TensorFlow worker's grpc:// address. By default, run here.")
    define.switch("report_oom", False, "List the live tensors when the device runs out of memory.")
    define.seconds("heartbeat_interval", 10, "Seconds between heartbeats.")
    define.seconds("heartbeat_timeout", 30, "Seconds that a heartbeat may take.")
    define.seconds("compile_timeout", 86400, "Seconds allowed for compiling the program.")
    define.seconds("stall_timeout", 3600, "Seconds that one restore or batch may take.")
    define.seconds("recovery_timeout", 600, "Seconds to seek a lost device before exiting with 75.")


def session_settings(flags: FlagValues) -> SessionSettings:

    if flags.tf_master and not flags.tf_master.startswith("grpc://"):
        raise BadInputError(f"--tf_master must be like grpc://HOST:PORT, not '{flags.tf_master}'")
    return SessionSettings(flags.tf_master, flags.stall_timeout, flags.report_oom)


def startup_settings(flags: FlagValues) -> StartupSettings:

    return StartupSettings(
        HeartbeatSettings(flags.heartbeat_interval, flags.heartbeat_timeout),
        flags.compile_timeout,
        flags.stall_timeout,
        flags.recovery_timeout,
        random_weights="random_weights" in flags and flags.random_weights,
    )


def define_monitor_flags(flags: FlagValues) -> None:
    define = Definer(flags)
    define.count(
        "metrics_port",
        None,
        "Serve the status page, /metrics, /healthz and /readyz here. 0 takes any free port.",
        most=65535,
    )
    define.text("host", "127.0.0.1", "The address to listen on.")
    define.text("token_file", "", f"A file with the bearer token. By default ${TOKEN_VARIABLE}.")
    define.texts(
        "allowed_hosts", "", "More names that a request's Host may hold, such as a proxy's."
    )
    define.texts("allowed_origins", "", "Other web sites whose pages may send requests.")


def origin_policy(flags: FlagValues, has_token: bool) -> OriginPolicy:
    return OriginPolicy.for_port(flags.host, flags.allowed_hosts, flags.allowed_origins, has_token)


def token(flags: FlagValues) -> str | None:
    if flags.token_file:
        source = f"--token_file {flags.token_file}"
        try:
            text = Path(flags.token_file).read_text("utf-8-sig").strip()
        except (OSError, UnicodeError) as error:
            raise BadInputError(f"cannot read --token_file: {error}") from error
    else:
        source, text = f"${TOKEN_VARIABLE}", os.environ.get(TOKEN_VARIABLE, "").strip()
        if not text:
            return None
    # No client could send anything else in an HTTP header or in gRPC metadata.
    if not re.fullmatch("[!-~]+", text):
        raise BadInputError(f"{source} must hold one token and nothing else, in printable ASCII")
    return text


@dataclasses.dataclass
class Daemon:
    """What the process gives to a long-running job, and what the job says of its end."""

    monitor: "Monitor"
    endpoints: "Endpoints"
    stop: threading.Event
    summary: str = ""
    """What the job has done, for the status page."""
    exit_code: int = 0


before_job: list[Callable[[Daemon], None]] = []
"""What this process must do first, once it has its signals and its metrics port."""


@contextlib.contextmanager
def daemon(flags: FlagValues, job: str, needs_tensorflow: bool = True) -> Iterator[Daemon]:
    """Handles signals, starts the watchdog and the metrics port, and may import TensorFlow.

    Without `needs_tensorflow`, it is imported later, if the run turns out to need it.
    Readiness is held back under the source "job" until the job clears that.
    """
    import prometheus_client

    from heartbeat.endpoints import Endpoints, EndpointServer
    from heartbeat.monitor import Monitor
    from heartbeat.watchdog import Watchdog
    from runner.pages.conditions import FAILED, FINISHED, STOPPED
    from runner.pages.status import StatusPage

    with contextlib.ExitStack() as stack:
        stop = stack.enter_context(process.stop_on_signals())
        watchdog = Watchdog(process.end_hang, process.Backstop())
        watchdog.start()
        stack.callback(watchdog.stop)
        prometheus_client.disable_created_metrics()
        monitor = Monitor(watchdog=watchdog)
        prometheus_client.ProcessCollector(registry=monitor.registry)
        monitor.describe(job=job)
        monitor.health.set_hold("job", "starting")
        secret = token(flags)
        status = StatusPage(monitor, has_token=secret is not None)
        stack.enter_context(status.sampling())
        endpoints = Endpoints(monitor, secret, status.pages)
        if flags.metrics_port is not None:
            allowed = origin_policy(flags, secret is not None)
            server = EndpointServer(endpoints, flags.host, flags.metrics_port, allowed)
            stack.callback(server.close)
            log.info("status and metrics at %s", server.url)
            if secret is None and not is_loopback(flags.host):
                log.warning("%s is open to the network without a token", server.url)
        console.quieten(flags.verbose)
        if needs_tensorflow:
            console.import_tensorflow(flags.verbose)
        given = Daemon(monitor, endpoints, stop)
        ending = FAILED
        try:
            for prepare in before_job:
                prepare(given)
            yield given
            ending = FAILED if given.exit_code else STOPPED if stop.is_set() else FINISHED
        except (StoppedError, BrokenPipeError):
            ending = STOPPED
            raise
        except Exception as error:
            given.summary = excerpt(error, 1000)
            raise
        finally:
            if flags.metrics_port is not None:
                status.finish(ending, given.summary)
