"""What every host does alike: opening its chips, loading its share, and checking the others."""

import dataclasses
import functools
import hashlib
import os
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from heartbeat.errors import BadInputError, UnreadableCheckpointError, excerpt
from predictor.distributed import shares
from predictor.distributed.membership import Group
from predictor.distributed.task import Task
from predictor.distributed.wire import bytes_of
from predictor.engines.pjrt import jax_private
from predictor.engines.pjrt.runtime import Runtime, runtimes, translated
from predictor.generation.placement import Placement

HANDLES_PER_CALL = 1 << 20
"""A handle names an array or a program on every host. A call's results have consecutive ones."""


def open_devices(group: Group, platform: str, timeout: float) -> list[Any]:
    """Starts JAX's distributed runtime, and gives the chips of all the hosts."""
    own, leader = group.addresses
    host = f"[{leader}]" if ":" in leader else leader
    address = f"{host}:{group.settings.address[1] + 1}"
    # Otherwise JAX would catch SIGTERM, and start every plugin that is installed.
    jax.config.update("jax_enable_preemption_service", False)
    jax.config.update("jax_platforms", ",".join(dict.fromkeys([platform, "cpu"])))
    jax.distributed.initialize(
        address,
        group.settings.num_hosts,
        group.settings.host_index,
        cluster_detection_method="deactivate",
        initialization_timeout=int(timeout) + 1,
        # JAX answers a silent host with an abort, so our own heartbeat must notice it first.
        heartbeat_timeout_seconds=min(int(4 * group.limit) + 100, 1 << 20),
        coordinator_bind_address=address,
    )
    jax_private.bind_cpu_collectives(own)
    jax_private.skip_shutdown()
    if platform != "cpu":
        # This explains an accelerator that cannot be opened.
        runtimes(platform)
    return jax.devices(platform)


def on_devices(record: Any, devices: Sequence[Any]) -> Any:
    """A `Placement`, or a record that has one, with other devices. They cannot be sent."""
    if isinstance(record, Placement):
        return dataclasses.replace(record, devices=devices)
    return dataclasses.replace(record, placement=on_devices(record.placement, devices))


def require_same_program(task: Task, name: str, options: Mapping[str, Any], compiled: Any) -> None:
    """`name` is a digest of the model and of our code, as this host has them."""
    arguments = [(each.shape, each.dtype.name) for each in jax.tree.leaves(compiled.args_info)]
    digest = hashlib.sha256(repr((name, sorted(options.items()), arguments)).encode()).hexdigest()
    if (index := _first_to_differ(task.combine(digest))) is not None:
        raise BadInputError(
            f"host {index} would run another program than host 0; the hosts need the same "
            "installation of this package, and the same kind of processor"
        )


def sees_checkpoint(task: Task, tensors: Mapping[str, Any], path: str) -> bool:
    """Whether every host has the files. It raises if one has other files by those names."""
    found = task.combine(shares.fingerprint(tensors))
    if None not in found and (index := _first_to_differ(found)) is not None:
        raise UnreadableCheckpointError(f"host {index} sees other weights at {path} than host 0")
    return None not in found


def load_share(
    task: Task,
    runtime: Runtime,
    placement: Placement,
    tensors: Mapping[str, Any],
    path: str,
) -> Any:
    """The weights, of which this host has read and placed its own part."""
    own = [n for n, device in enumerate(runtime.devices) if device in runtime.local_devices]
    share, name = shares.Share(len(runtime.devices), own), os.path.basename(path)
    greatest = functools.partial(task.combine, reduce=lambda found: np.max(found, 0))
    is_int8 = placement.backend.dtype == "int8"
    weights = share.read(
        placement.model.all_parameters, tensors, name, greatest if is_int8 else None
    )
    try:
        with translated():
            return placement.put(weights, place_own_part)
    except OSError as error:
        raise UnreadableCheckpointError(f"{name} is unreadable: {excerpt(error)}") from error


def place_own_part(value: np.ndarray, sharding: Any) -> Any:
    """It talks to no other host, as `jax.device_put` would. The copies let `value` go."""
    return jax.make_array_from_callback(value.shape, sharding, lambda index: value[index].copy())


class StepDigest:
    """A running checksum of the programs that a host has started, and of all their inputs.

    JAX does not check that hosts agree, and would give a wrong answer if they did not.
    """

    def __init__(self) -> None:
        self._value = 0

    def add(self, program: int, handles: Sequence[int | None], values: Sequence[Any]) -> int:
        arrays = [np.asarray(each) for each in values]
        head = repr((program, handles, [(each.dtype.char, each.shape) for each in arrays]))
        self._value = zlib.crc32(head.encode(), self._value)
        for array in arrays:
            self._value = zlib.crc32(bytes_of(array), self._value)
        return self._value


def _first_to_differ(values: Sequence[Any]) -> int | None:
    return next((index for index, each in enumerate(values) if each != values[0]), None)
