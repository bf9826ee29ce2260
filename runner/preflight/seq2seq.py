"""Whether a model with an encoder and a decoder fits one chip, which is all that it uses."""

from predictor.backends.base import BLOCK_SIZE, Backend
from predictor.models.hugging_face.seq2seq import Seq2SeqModel
from predictor.seq2seq.capacity import Capacity
from runner.preflight.topology import Topology
from runner.preflight.verdict import Verdict

# The widest activations, the attention scores and the logits are each held a few times over.
_COPIES = 4


def verdict_on(name: str, model: Seq2SeqModel, topology: Topology, rows: int | None) -> Verdict:
    """An estimate from the configs."""
    settings, architecture = model.options.language, model.architecture
    dtype, config = settings.dtype or model.saved_dtype, model.tokenizer_at(None).generation
    capacity = Capacity.of(architecture, config, dtype, settings.cache_mib, rows)
    weights = architecture.weight_bytes(dtype)
    cache = capacity.blocks * architecture.block_bytes(dtype)
    length = architecture.max_source_positions
    widest = max(getattr(each, "out_features", 0) for each in architecture.modules())
    encoding = length * (widest + architecture.attention.num_heads * Backend.pack_sizes[-1])
    logits = max(capacity.rows, architecture.max_positions) * architecture.vocab_size
    return Verdict(
        model=name,
        topology=topology.name,
        chips=topology.chips,
        partitions=1,
        inputs=[[capacity.rows, 1], [1, length]],
        compiles=None,
        hbm_bytes=topology.hbm_bytes,
        weight_bytes=weights,
        memory_bytes=weights + cache + 4 * _COPIES * max(encoding, logits),
        compile_seconds=0.0,
        cache_bytes=cache,
        cache_tokens=capacity.blocks * BLOCK_SIZE,
    )
