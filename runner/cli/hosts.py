"""The flags of several hosts, and the life of a process that is one of them."""

import ctypes
import functools
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any

from absl.flags import FlagValues

from heartbeat.errors import BadInputError, DeviceLostError, StoppedError, excerpt
from heartbeat.metrics import package_version
from heartbeat.threads import in_daemon_thread
from predictor.distributed import group as groups
from predictor.distributed.membership import Group
from predictor.distributed.settings import MOST_HOSTS, GroupSettings, group_settings, slice_settings
from predictor.engines.pjrt import devices
from runner.cli import engine_options, options, process

log = logging.getLogger(__name__)

_SOURCE = "hosts"
_LOOK_UP_SECONDS = 0.1
# For that long, host 0 says why it is not ready, and fails its requests with that cause.
_LAST_SECONDS = 1.0


def define_flags(flags: FlagValues) -> None:
    define = options.Definer(flags)
    define.text("coordinator", "", "HOST:PORT of host 0, to split a language model over hosts.")
    define.count("num_hosts", None, "The number of hosts. A TPU slice knows it.", 1, MOST_HOSTS)
    define.count("host_index", None, "This host's number. Host 0 does the job's own work.")


def run(name: str, flags: FlagValues, rest: Any, command: Callable[..., int]) -> int:
    """Runs the command, unless this process is only to lend its chips to host 0."""
    settings = group_settings(
        flags.coordinator, flags.num_hosts, flags.host_index, lambda: _of_slice(flags)
    )
    if not settings:
        return command(flags, rest)
    if reason := _why_alone(flags) or (rest and "Beam's workers run the model"):
        raise BadInputError(f"these flags do not go with several hosts: {reason}")
    _keep_stdout_for_python()
    options.before_job.append(functools.partial(_join, name, flags, settings))
    if not settings.host_index:
        return command(flags, rest)
    with options.daemon(flags, name, needs_tensorflow=False) as daemon:
        daemon.monitor.health.set_hold("job", None)
        # Python runs signal handlers in this thread.
        while not groups.current.ended.wait(_LOOK_UP_SECONDS):
            pass
        if (code := groups.current.exit_code) is None:
            return process.DEVICE_LOST
        daemon.exit_code = 0 if daemon.stop.is_set() else code
        daemon.summary = f"host 0 has ended, with exit code {code}"
    log.info("%s", daemon.summary)
    return daemon.exit_code


def _keep_stdout_for_python() -> None:
    """gloo reports its connections on standard output, where `generate` may write its rows."""
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)
    os.dup2(2, 1)


def _why_alone(flags: FlagValues) -> str | None:
    from predictor.models.layered import why_not_stepped

    if "scorer" in flags and flags.scorer:
        return "--scorer runs its own model"
    return why_not_stepped(engine_options.engine_settings(flags), options.session_settings(flags))


def _of_slice(flags: FlagValues) -> GroupSettings | None:
    """A slice is asked only by a job that is about to run a language model on its chips."""
    if not devices.tpu_chips() or _why_alone(flags) or _platform(flags) != "tpu":
        return None
    from predictor.engines.pjrt import jax_private
    from predictor.models.open import needs_tensorflow

    is_from_hub = "hub_model" in flags and flags.hub_model
    if not (flags.coordinator or is_from_hub) and needs_tensorflow(flags.ckpt_dir):
        return None
    return slice_settings(os.environ, jax_private.tpu_vm_attribute)


def _platform(flags: FlagValues) -> str:
    from predictor.engines.choose import Machine

    settings = engine_options.engine_settings(flags)
    return "tpu" if settings.tpu else Machine.here().limited_to(settings.device).platform


def _join(name: str, flags: FlagValues, settings: GroupSettings, daemon: options.Daemon) -> None:
    """Returns once all the hosts are there, and have opened their chips."""
    if problem := devices.jax_problem():
        raise BadInputError(f"several hosts cannot run: {problem}")
    health, startup, platform = (
        daemon.monitor.health,
        options.startup_settings(flags),
        _platform(flags),
    )

    def on_loss(cause: str) -> None:
        health.set_fault(_SOURCE, cause)
        log.error("%s; all the hosts must be started again", cause)
        timer = threading.Timer(_LAST_SECONDS, os._exit, [process.DEVICE_LOST])
        timer.daemon = True
        timer.start()

    groups.current = group = Group(settings, startup.heartbeat, daemon.stop, on_loss)
    place = f"host {settings.host_index} of {settings.num_hosts}"
    log.info("%s: waiting for the others at %s", place, settings.coordinator)
    health.set_hold(_SOURCE, "waiting for the other hosts")
    terms = {
        "the version": package_version("tpu-decoder"),
        "the command": name,
        "the kind of device": platform,
        "--heartbeat_interval": startup.heartbeat.interval,
    }
    group.join(terms, startup.recovery_timeout)
    _put_off_aborts()
    with daemon.monitor.watchdog.guard("opening every host's chips", startup.recovery_timeout):
        opening = in_daemon_thread("open", lambda: _open(group, platform, flags))
        while not futures.wait([opening], _LOOK_UP_SECONDS).done:
            if group.ended.is_set() or (daemon.stop.is_set() and group.is_leader):
                raise DeviceLostError(group.failure) if group.failure else StoppedError("stopped")
    try:
        chips = opening.result()
    except RuntimeError as error:
        raise group.lose(f"{place} cannot open its chips: {excerpt(error, 600)}") from error
    health.set_hold(_SOURCE, None)
    daemon.monitor.describe(hosts=place)
    log.info("%s: all are there, with %d chips in all", place, chips)


def _open(group: Group, platform: str, flags: FlagValues) -> int:
    from predictor.distributed import together
    from predictor.distributed.leader import GroupRuntime
    from predictor.distributed.replayer import Replayer
    from predictor.engines.pjrt.runtime import Runtime

    chips = together.open_devices(group, platform, flags.recovery_timeout)
    if group.is_leader:
        group.runtime = GroupRuntime(group, platform, chips, flags.compile_cache)
    else:
        Replayer(group, Runtime(platform, chips, flags.compile_cache)).start()
    return len(chips)


def _put_off_aborts() -> None:
    """JAX aborts a process whose host 0 has gone, and might do so before it can exit with 75.

    With libc's `sleep` as the handler, the aborting thread first waits for as many seconds as
    the signal's number, which is 6.
    """
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGABRT, ctypes.cast(libc.sleep, ctypes.c_void_p))
