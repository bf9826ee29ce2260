"""Notices that a remote session's worker has gone.

TensorFlow does not: a call to a dead or frozen master waits for it until the call's own timeout.
"""

import contextlib
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

import grpc
import tensorflow as tf

from heartbeat.errors import DeviceLostError
from heartbeat.threads import in_daemon_thread
from predictor.engines.choose import Engine, worker_of
from predictor.engines.connect import connect
from predictor.engines.device import Device

T = TypeVar("T")

_LOOK_EVERY_SECONDS = 1.0
_HANDSHAKE_SECONDS = 5.0
_FIRST_PROBE_SECONDS = 30.0


def while_reachable(master: str, work: Callable[[], T]) -> T:
    """Calls `work`, but abandons it with UnavailableError if `master` stops taking connections."""
    if not master.startswith("grpc://"):
        return work()
    result = in_daemon_thread("remote-call", work)
    while not futures.wait([result], _LOOK_EVERY_SECONDS).done:
        # A handshake, since an op could queue behind the very work that is being waited for.
        options = [("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(master.removeprefix("grpc://"), options) as channel:
            ready = grpc.channel_ready_future(channel)
            connected: futures.Future = futures.Future()
            ready.add_done_callback(connected.set_result)
            done, _ = futures.wait([result, connected], _HANDSHAKE_SECONDS, futures.FIRST_COMPLETED)
            ready.cancel()
        if not done:
            raise tf.errors.UnavailableError(None, None, f"{master} does not answer")
    return result.result()


class Link:
    """A Predictor's device: opened when first wanted, and again once it fails a probe."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.worker = worker_of(engine.settings, engine.session)
        self._device: Device | None = None

    def device(self) -> Device:
        """For one thread at a time. Raises UnavailableError while the worker is away."""
        if self._device and self.worker and not self.answers():
            self.close()
        if self._device is None:
            self._device = while_reachable(self.worker, self._connect)
        return self._device

    def answers(self) -> bool:
        """Whether the device passes a probe, and is still the one that was opened."""
        try:
            if device := self._device:
                while_reachable(self.worker, lambda: device.probe(_HANDSHAKE_SECONDS))
        except Exception:
            return False
        return device is not None

    def close(self) -> None:
        device, self._device = self._device, None
        if device:
            device.close()

    def _connect(self) -> Device:
        try:
            with contextlib.ExitStack() as on_error:
                device = connect(self.engine)
                on_error.callback(device.close)
                if self.worker:
                    # Only a probe that has met this worker can tell that it has restarted.
                    device.probe(_FIRST_PROBE_SECONDS)
                on_error.pop_all()
        except (DeviceLostError, TimeoutError, tf.errors.DeadlineExceededError) as error:
            raise tf.errors.UnavailableError(
                None, None, f"{self.worker} does not answer"
            ) from error
        return device
