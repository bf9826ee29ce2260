"""Whether an encoder, or another model that the generation engine does not run, fits a slice."""

import time
from collections.abc import Sequence
from typing import Any

import jax

from heartbeat.errors import CompileError, excerpt
from predictor.backends import backend_for
from predictor.backends.base import Backend
from predictor.encoding.programs import EncoderPrograms, batch_shapes
from predictor.engines.pjrt import devices
from predictor.generation.module_runner import ModuleRunner
from predictor.layers.dense_attention import DenseAttention
from predictor.layers.encoder import Encoder
from predictor.models.layered import LayeredModel
from runner.preflight.topology import Topology
from runner.preflight.verdict import Verdict, needed_bytes

# A batch's widest activations and its attention scores are each held a few times over.
_COPIES = 4


def verdict_on(name: str, model: LayeredModel, topology: Topology) -> Verdict:
    """It reads the config alone. Only an encoder is compiled, and only with a TPU compiler."""
    # An encoder is split over the chips of one host, and any other such model runs on one chip.
    chips = topology.chips // topology.hosts if isinstance(model.architecture, Encoder) else 1
    dtype = model.options.language.dtype or model.saved_dtype
    architecture, backend = model.architecture, backend_for("tpu", dtype)
    shapes = batch_shapes(architecture, backend)
    parts = list(architecture.modules())
    heads = max(each.config.num_heads for each in parts if isinstance(each, DenseAttention))
    widest = max(getattr(each, "out_features", 0) for each in parts)
    working = 4 * _COPIES * max(rows * n * (widest + heads * n) for rows, n in shapes)
    weights, hbm = architecture.weight_bytes(dtype, chips), topology.hbm_bytes
    memory: int | None = weights + working
    began, error, compiles = time.monotonic(), None, None
    if isinstance(architecture, Encoder) and not devices.libtpu_problem():
        from predictor.engines.pjrt.described import Slice

        described = Slice.of(topology.generation, topology.mesh)
        try:
            memory = weights + compiled_bytes(architecture, backend, described.chips[:chips])
        except CompileError as refusal:
            error, memory = str(refusal), needed_bytes(str(refusal))
        hbm, compiles = described.hbm_bytes, error is None
    return Verdict(
        model=name,
        topology=topology.name,
        chips=topology.chips,
        partitions=chips,
        inputs=[list(shapes[-1]), list(max(shapes, key=lambda shape: shape.length))],
        compiles=compiles,
        hbm_bytes=hbm,
        weight_bytes=weights,
        memory_bytes=memory,
        compile_seconds=0.0 if compiles is None else round(time.monotonic() - began, 2),
        error=error,
    )


class _Compiler:
    """Stands in for the Runtime of chips that are only described, and notes each program's size."""

    def __init__(self, chips: Sequence[Any]) -> None:
        self.devices = chips
        self.memories: list[Any] = []

    def compile_jax(self, key: str, lower: Any, options: Any) -> None:
        try:
            self.memories.append(lower().compile().memory_analysis())
        except jax.errors.JaxRuntimeError as error:
            raise CompileError(excerpt(error, 600)) from error


def compiled_bytes(architecture: Encoder, backend: Backend, chips: Sequence[Any]) -> int:
    """The code of every program, and the most that one needs beside the weights."""
    compiler: Any = _Compiler(chips)
    EncoderPrograms(architecture, ModuleRunner(architecture, backend, compiler)).compile()
    code = sum(each.generated_code_size_in_bytes for each in compiler.memories)
    return code + max(m.temp_size_in_bytes + m.output_size_in_bytes for m in compiler.memories)
