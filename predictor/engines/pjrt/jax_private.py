"""Every use of JAX's private interface. They hold for the one version that the package pins."""

import atexit
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import api, compiler, distributed, sharding_impls, xla_bridge
from jax._src.clusters import cloud_tpu_cluster
from jax._src.interpreters import mlir
from jax._src.lib import _jax, xla_client
from jax._src.lib.mlir import ir


@functools.cache
def cpu_devices(count: int | None) -> list[Any]:
    """Devices of a client of ours, since the number in JAX's own is fixed for the process.

    For None, as many as JAX's own would have: $JAX_NUM_CPU_DEVICES and $XLA_FLAGS can say.
    """
    if count is None and jax.config.jax_num_cpu_devices > 0:
        return cpu_devices(jax.config.jax_num_cpu_devices)
    return xla_client.make_cpu_client(num_devices=count).devices()


def bind_cpu_collectives(address: str) -> None:
    """Call it after `jax.distributed.initialize`. gloo would listen wherever the host's name is."""
    gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=address)
    factory = functools.partial(xla_bridge.make_cpu_client, gloo)
    xla_bridge.register_backend_factory("cpu", factory, priority=0, fail_quietly=False)


def skip_shutdown() -> None:
    """At exit, JAX would wait minutes for every host to come to the same point."""
    atexit.unregister(api.clean_up)


def tpu_vm_attribute(name: str) -> str:
    """Asks Google Cloud's metadata service, as libtpu does. Empty if that gives no answer."""
    try:
        text, status = cloud_tpu_cluster.get_metadata(name)
    except OSError:
        return ""
    return text if status == 200 else ""


def sharding(devices: Sequence[Any], proto: bytes) -> Any:
    """The placement that a serialized xla.OpSharding stands for. Empty means replicated."""
    if not proto:
        return sharding_impls.GSPMDSharding.get_replicated(tuple(devices))
    parsed = xla_client.OpSharding()
    parsed.ParseFromString(proto)
    return sharding_impls.GSPMDSharding(tuple(devices), parsed)


def compile_and_load(hlo: bytes, devices: Sequence[Any], tuning: Mapping[str, Any]) -> Any:
    return _compile(devices[0].client.compile_and_load, hlo, devices, tuning)


def compile_only(hlo: bytes, devices: Sequence[Any], tuning: Mapping[str, Any]) -> Any:
    """Compiles for devices that are only described."""
    return _compile(devices[0].client.compile, hlo, devices, tuning)


def serialize(executable: Any) -> bytes:
    return executable.client.serialize_executable(executable)


def deserialize(content: bytes, devices: Sequence[Any], tuning: Mapping[str, Any]) -> Any:
    return devices[0].client.deserialize_executable(
        content, _jax.DeviceList(tuple(devices)), _options(devices, tuning)
    )


def execute(executable: Any, arguments: Sequence[Any]) -> list[Any]:
    """Starts the program, and returns the first device's copy of each output."""
    results = executable.execute_sharded(arguments).disassemble_into_single_device_arrays()
    return [copies[0] for copies in results]


def _compile(method: Any, hlo: bytes, devices: Sequence[Any], tuning: Mapping[str, Any]) -> Any:
    with mlir.make_ir_context():
        module = ir.Module.parse(_jax.mlir.hlo_to_stablehlo(hlo))
        return method(module, _jax.DeviceList(tuple(devices)), _options(devices, tuning))


def _options(devices: Sequence[Any], tuning: Mapping[str, Any]) -> Any:
    options = compiler.get_compile_options(
        num_replicas=1,
        num_partitions=len(devices),
        device_assignment=np.array([[device.id for device in devices]]),
        env_options_overrides=dict(tuning),
    )
    build = options.executable_build_options
    build.use_spmd_partitioning = len(devices) > 1
    # TensorFlow writes its annotations in the older partitioner's form.
    build.use_shardy_partitioner = False
    return options
