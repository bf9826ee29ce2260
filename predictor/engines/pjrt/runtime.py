"""Compiles HLO and runs it on some devices. The code is the same for CPU, GPU and TPU."""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable

from heartbeat.errors import (
    BadInputError,
    CompileError,
    DeviceError,
    DeviceLostError,
    ModelError,
    OutOfMemoryError,
    excerpt,
)
from heartbeat.metrics import package_version
from heartbeat.resources import reserving
from predictor import cache
from predictor.engines.pjrt import jax_private
from predictor.engines.pjrt.devices import DeviceMemory

log = logging.getLogger(__name__)

_BYTES_OF_A_COMPILE = 64 << 20
_BUSY = re.compile(r"already in use|resource busy|lockfile|OUT_OF_MEMORY|UNAVAILABLE|ABORTED")
_TPU_IS_TAKEN = (
    ". A TPU admits one process at a time. If a trainer has it, run this job beside the trainer "
    "with --device=cpu, or on another machine that sees the checkpoints. If another job of "
    "decoder has it, stop that one, or give one of the two --device=cpu"
)
_CACHE_KIND = "pjrt-v1"
_CACHE_BYTES = 4 << 30
_DIGEST_BYTES = 32
_DEVICE_STATUSES = ("UNAVAILABLE", "ABORTED", "DATA_LOSS", "FAILED_PRECONDITION", "INTERNAL")
_LOST_HOST = "UNKNOWN: Gloo"


def runtimes(
    platform: str, partitions: int = 1, replicas: int = 0, compile_cache: bool = True
) -> list["Runtime"]:
    """One for each replica. With no number given, as many as the devices are enough for.

    With no partitions, one replica takes every device.
    """
    found = _open(platform, None)
    partitions = partitions or len(found)
    count = replicas or max(len(found) // partitions, 1)
    if platform == "cpu" and len(found) < count * partitions:
        found = _open(platform, count * partitions)
    if len(found) < count * partitions:
        raise BadInputError(
            f"the model needs {count * partitions} {platform} devices, for {count} replicas of "
            f"{partitions} partitions, and there are {len(found)}"
        )
    return [
        Runtime(platform, found[index * partitions :][:partitions], compile_cache)
        for index in range(count)
    ]


class Runtime:
    """Devices of one platform, which run one program together. Thread-safe."""

    def __init__(self, platform: str, devices: Sequence[Any], compile_cache: bool = True) -> None:
        self.devices = devices
        self.local_devices = [d for d in devices if d.process_index == d.client.process_index()]
        """Those of this host."""
        self.platform = platform
        self._compile_cache = compile_cache
        self._tuning: dict[str, Any] = {}
        self._replicated = jax_private.sharding(self.devices, b"")
        # A long program would hold up a probe in its device's queue; a CPU has more to spare.
        self._probed = _open(platform, 1) if platform == "cpu" else self.local_devices

    def compile(self, key: str, lower: Callable[[], bytes]) -> Any:
        """The executable for the HLO that `lower()` gives, which `key` identifies in the cache."""
        return self._cached(
            key,
            lambda: jax_private.compile_and_load(lower(), self.devices, self._tuning),
            jax_private.serialize,
            lambda content: jax_private.deserialize(content, self.devices, self._tuning),
        )

    def compile_jax(
        self, key: str, lower: Callable[[], Any], options: Mapping[str, Any], origin: Any = None
    ) -> Any:
        """The same for a function that JAX lowers. A cached one is not even traced.

        `origin` is the `Programs` and the key from which other hosts can make the same program.
        """
        # What JAX loads from a cache of its own would be stored here without its code.
        is_kept_by_jax = jax.config.jax_compilation_cache_dir
        return self._cached(
            "" if is_kept_by_jax else repr((key, options)),
            lambda: lower().compile(dict(options)),
            lambda compiled: pickle.dumps(serialize_executable.serialize(compiled)),
            lambda content: serialize_executable.deserialize_and_load(
                *pickle.loads(content), self.devices[0].client, self.devices
            ),
        )

    @reserving(_BYTES_OF_A_COMPILE, "another compiled program")
    def _cached(
        self,
        key: str,
        build: Callable[[], Any],
        dump: Callable[[Any], bytes],
        load: Callable[[bytes], Any],
    ) -> Any:
        entry = self._cache_entry(key) if key else None
        if entry and (content := _read_entry(entry)):
            try:
                return load(content)
            except jax.errors.JaxRuntimeError as error:
                log.debug("compiling again, since %s does not load: %s", entry, error)
        try:
            executable = build()
        except jax.errors.JaxRuntimeError as error:
            raise CompileError(
                f"the {self.platform} compiler refused the program: {excerpt(error, 1500)}"
            ) from error
        if entry:
            try:
                _write_entry(entry, dump(executable))
            except (OSError, jax.errors.JaxRuntimeError) as error:
                log.warning("the compiled program could not be cached: %s", excerpt(error))
        return executable

    def put(self, value: np.ndarray, sharding: bytes = b"") -> Any:
        """Gives each device its part of `value`, as a serialized xla.OpSharding says."""
        placement = jax_private.sharding(self.devices, sharding) if sharding else self._replicated
        try:
            placement.shard_shape(value.shape)
        except ValueError as error:
            raise BadInputError(
                f"a weight of shape {value.shape} does not divide among the partitions"
            ) from error
        # JAX would otherwise narrow 64-bit values.
        with translated(), jax.enable_x64(True):
            return jax.device_put(value, placement)

    def place(self, value: np.ndarray, sharding: Any) -> Any:
        """`jax.device_put`, which also works where the devices are those of several hosts."""
        return jax.device_put(value, sharding)

    def place_weights(self, placement: Any, weights: Iterable[tuple[str, np.ndarray]]) -> Any:
        """`placement.put(weights)`, of which the same is true."""
        return placement.put(weights)

    def start(self, executable: Any, weights: Sequence[Any], feeds: Sequence[np.ndarray]) -> list:
        """Queues one run. `finish` waits for its outputs."""
        with translated():
            return jax_private.execute(executable, [*weights, *map(self.put, feeds)])

    def finish(self, outputs: Sequence[Any]) -> list[np.ndarray]:
        with translated():
            return [np.array(output) for output in outputs]

    def memory(self) -> DeviceMemory | None:
        """That of the fullest device. None for a CPU, which has no memory of its own."""
        stats = [device.memory_stats() or {} for device in self.local_devices]
        if self.platform == "cpu" or not all("bytes_limit" in each for each in stats):
            return None
        limit = min(each["bytes_limit"] for each in stats)
        in_use = max(each["bytes_in_use"] for each in stats)
        return DeviceMemory(limit, in_use, is_shared=self.platform != "tpu")

    def probe(self) -> None:
        """Sends a number to every device and back, which waits behind no running program."""
        for device in self._probed:
            with translated():
                if np.asarray(jax.device_put(np.float32(2), device)) != 2:
                    raise DeviceLostError(f"{device} gave back another number than it was sent")

    def _cache_entry(self, key: str) -> Path | None:
        if not self._compile_cache:
            return None
        client = self.devices[0].client
        identity = (
            key,
            client.platform_version,
            [(device.device_kind, device.id) for device in self.devices],
            [package_version(name) for name in ("jaxlib", "libtpu", "tensorflow")],
            [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")],
            self._tuning,
            # Home directories are shared between machines, and code for one CPU can crash another.
            cpu_features(),
        )
        try:
            return (
                cache.cache_dir(_CACHE_KIND) / hashlib.sha256(repr(identity).encode()).hexdigest()
            )
        except OSError as error:
            log.warning("compiled programs will not be cached: %s", error)
            return None


def _open(platform: str, cpus: int | None) -> list[Any]:
    if platform == "cpu":
        return jax_private.cpu_devices(cpus)
    # Otherwise JAX takes most of a GPU at once, from TensorFlow and from any trainer beside us.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if not jax.config.jax_platforms:
        # Otherwise JAX starts every plugin that is installed.
        jax.config.update("jax_platforms", f"{platform},cpu")
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError as error:
        kind = DeviceLostError if _BUSY.search(str(error)) else BadInputError
        advice = _TPU_IS_TAKEN if kind is DeviceLostError and platform == "tpu" else ""
        raise kind(f"JAX cannot open the {platform}: {excerpt(error, 600)}{advice}") from error


@contextlib.contextmanager
def translated() -> Iterator[None]:
    """Turns JAX's errors into ours."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        # JAX has one class for every status, and puts the status first in the message.
        cause = excerpt(error, 600)
        if cause.startswith("RESOURCE_EXHAUSTED") or "Out of memory" in cause:
            raise OutOfMemoryError(f"the device ran out of memory: {cause}") from error
        if cause.startswith((*_DEVICE_STATUSES, _LOST_HOST)):
            raise DeviceError(f"the device failed: {cause}") from error
        raise ModelError(f"the program failed: {cause}") from error
    except ValueError as error:
        # JAX gives some of its statuses this class.
        if not str(error).startswith(_LOST_HOST):
            raise
        raise DeviceError(f"the device failed: {excerpt(error, 600)}") from error


@functools.cache
def cpu_features() -> str:
    """The kernel's line of them, with spaces between."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return ""


def _read_entry(entry: Path) -> bytes | None:
    try:
        content = entry.read_bytes()
        entry.touch()
    except OSError:
        return None
    digest, program = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return program if hashlib.sha256(program).digest() == digest else None


def _write_entry(entry: Path, program: bytes) -> None:
    cache.store(entry, hashlib.sha256(program).digest() + program)
    # Another process may be trimming too.
    with contextlib.suppress(FileNotFoundError):
        entries = [(path.stat(), path) for path in entry.parent.iterdir()]
        total = 0
        for status, path in sorted(entries, key=lambda pair: -pair[0].st_mtime):
            total += status.st_size
            if total > _CACHE_BYTES and path != entry:
                path.unlink()
