"""Gives the program that a job would run to the TPU compiler."""

from heartbeat.errors import CompileError
from heartbeat.monitor import Monitor
from predictor.engines.pjrt.described import Slice
from predictor.xla.lower import lower
from runner.preflight.program import PreflightSettings, program_of
from runner.preflight.verdict import Verdict, needed_bytes


def preflight(settings: PreflightSettings, monitor: Monitor) -> Verdict:
    """Allocates no weights. A model with ops that XLA lacks is a CompileError."""
    topology = settings.topology
    described = Slice.of(topology.generation, topology.mesh)
    name, computation, shapes, partitions = program_of(settings)
    weight_bytes = sum(
        described.share_of(slot.weight.shape, slot.sharding, partitions) * slot.weight.dtype.size
        for slot in computation.slots.values()
    )
    began, error = monitor.clock(), None
    hlo = lower(computation, shapes).hlo
    try:
        memory_bytes: int | None = described.compile(hlo, partitions)
    except CompileError as refusal:
        error = str(refusal)
        memory_bytes = needed_bytes(error)
    return Verdict(
        model=name,
        topology=topology.name,
        chips=topology.chips,
        partitions=partitions,
        inputs=[list(shape) for shape, _ in shapes],
        compiles=error is None,
        hbm_bytes=described.hbm_bytes,
        weight_bytes=weight_bytes,
        memory_bytes=memory_bytes,
        compile_seconds=round(monitor.clock() - began, 2),
        error=error,
    )
