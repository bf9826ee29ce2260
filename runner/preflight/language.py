"""Whether a Hugging Face folder's model and cache fit a slice. It reads the config alone."""

import time
from collections.abc import Sequence
from typing import Any

import jax

from heartbeat.errors import CompileError, excerpt
from predictor.backends import backend_for
from predictor.backends.base import BLOCK_SIZE
from predictor.engines.pjrt import devices
from predictor.engines.pjrt.devices import DeviceMemory
from predictor.generation.capacity import Capacity
from predictor.generation.placement import Placement
from predictor.generation.programs import Programs
from predictor.generation.settings import LanguageSettings
from predictor.layers.causal_lm import CausalLM
from predictor.models.language import SteppedModel
from runner.preflight.topology import Topology
from runner.preflight.verdict import Verdict, needed_bytes


def verdict_on(
    name: str,
    model: SteppedModel,
    topology: Topology,
    settings: LanguageSettings,
    streams: int | None,
) -> Verdict:
    """An estimate, where there is no TPU compiler."""
    chips, dtype = topology.chips, settings.dtype or model.saved_dtype
    architecture, backend = model.architecture, backend_for("tpu", dtype)
    capacity = Capacity.of(
        architecture, backend, chips, settings.cache_mib, streams, DeviceMemory(topology.hbm_bytes)
    )
    weights = architecture.weight_bytes(dtype, chips) + architecture.slot_bytes
    cache = capacity.blocks * architecture.block_bytes(dtype, chips)
    began, error, hbm = time.monotonic(), None, topology.hbm_bytes
    memory: int | None = weights + cache + working_bytes(architecture, capacity)
    if not (is_estimate := bool(devices.libtpu_problem())):
        from predictor.engines.pjrt.described import Slice

        described = Slice.of(topology.generation, topology.mesh)
        try:
            memory = (
                weights + cache + compiled_bytes(architecture, dtype, capacity, described.chips)
            )
        except CompileError as refusal:
            error, memory = str(refusal), needed_bytes(str(refusal))
        hbm = described.hbm_bytes
    return Verdict(
        model=name,
        topology=topology.name,
        chips=topology.chips,
        partitions=chips,
        inputs=[[capacity.streams, 1], [1, capacity.batch_sizes[-1]]],
        compiles=None if is_estimate else error is None,
        hbm_bytes=hbm,
        weight_bytes=weights,
        memory_bytes=memory,
        compile_seconds=0.0 if is_estimate else round(time.monotonic() - began, 2),
        error=error,
        cache_bytes=cache,
        cache_tokens=capacity.tokens,
        hosts=topology.hosts,
    )


def working_bytes(architecture: CausalLM, capacity: Capacity) -> int:
    """A guess on the high side: sixteen copies of the widest activations, or of the logits."""
    widest = max(out_features for out_features, _ in architecture.layer_matrices)
    widest += 8 * BLOCK_SIZE * architecture.attention.num_heads
    logits = capacity.logit_sizes[-1] * architecture.vocab_size
    return 16 * 4 * max(capacity.batch_sizes[-1] * widest, logits)


def compiled_bytes(
    architecture: CausalLM, dtype: str, capacity: Capacity, chips: Sequence[Any]
) -> int:
    """The code of every program, and the most that one needs beside the weights and the cache."""
    code = working = 0
    placement = Placement(architecture, backend_for("tpu", dtype), chips)
    for _, program in Programs(placement, capacity).all():
        try:
            memory = program.lower().compile().memory_analysis()
        except jax.errors.JaxRuntimeError as error:
            raise CompileError(excerpt(error, 600)) from error
        code += memory.generated_code_size_in_bytes
        outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
        working = max(working, memory.temp_size_in_bytes + outputs)
    return code + working
