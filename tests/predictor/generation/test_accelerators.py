"""What makes the engine fit for an accelerator, as far as that shows without one."""

import dataclasses
import math
import re
from unittest.mock import Mock

import jax
import numpy as np
import pytest

from predictor.backends import XlaBackend, backend_for
from predictor.backends.base import AttentionConfig
from predictor.engines.pjrt.devices import DeviceMemory
from predictor.engines.pjrt.runtime import runtimes
from predictor.engines.settings import EngineSettings
from predictor.generation.capacity import Capacity
from predictor.generation.engine import GenerationEngine
from predictor.generation.model_runner import ModelRunner
from predictor.generation.placement import Placement
from predictor.generation.programs import Programs
from predictor.generation.requests import Request, Sampling
from predictor.generation.sampling import Draw
from predictor.generation.scheduler import Row, Stream, Table
from predictor.generation.settings import LanguageSettings
from predictor.layers.attention import SelfAttention
from predictor.layers.linear import Embedding
from predictor.layers.mlp import GatedMLP
from predictor.layers.norms import RMSNorm
from predictor.models import families
from predictor.models.base import Capability, ModelOptions
from predictor.models.gshard.unitransformer import UniTransformer, _DecoderLayer
from predictor.models.open import open_model
from tests.language.support import edited, folder, supervision
from tests.predictor.generation.test_scheduler import World

GIB = 2**30
SIZES = "hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size".split()  # noqa: SIM905
SHAPES = {
    "Llama 3 8B": (4096, 14336, 32, 8, 128256),
    "Llama 3 70B": (8192, 28672, 64, 8, 128256),
    "Qwen2.5 7B, with a token added": (3584, 18944, 28, 4, 152065),
    "SmolLM2 135M": (576, 1536, 9, 3, 49152),
    "Mixtral 8x7B": (4096, 14336, 32, 8, 32000, "mixtral"),
    "Qwen3 30B-A3B": (2048, 6144, 32, 4, 151936, "qwen3_moe"),
}
COLLECTIVE = re.compile(
    r" = (.*?) (all-gather|all-reduce|all-to-all|collective-\w+|reduce-scatter)(?:-start)?\("
)


def llama(sizes, layers=1):
    config = {"model_type": "llama", "num_hidden_layers": layers, "max_position_embeddings": 8192}
    return families.from_config(config | dict(zip([*SIZES, "model_type"], sizes, strict=False)))


def started(model, chips=1, backend=XlaBackend("float32"), **options):  # noqa: B008
    """A runner with the fewest programs there can be."""
    runtime = runtimes("cpu", chips, 1)[0]
    runner = ModelRunner(model, backend, Capacity(1, 64, 1, (8,)), runtime, **options)
    runner.compile()
    return runner


def logprobs(runner, model):
    """Those of a short text, with random weights."""
    stream, weights = Stream(range(1, 9), 0, None), runner.put(model.random_weights())
    stream.tables = [Table([0])]
    _, hidden = runner.forward(weights, runner.new_cache(), [Row(stream, 0, stream.tokens)])
    draws = [Draw(Request([1]), 0, token) for token in range(2, 10)]
    sampled = runner.sample(weights, hidden, range(8), draws, 0)
    return [token.logprob for token in runner.tokens(sampled, draws)]


def collectives(compiled):
    """The kind of each, and the bytes of its result."""
    return [
        (kind, sum(map(bytes_of, re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", result))))
        for result, kind in COLLECTIVE.findall(compiled.as_text())
    ]


def bytes_of(array):
    bits, shape = array
    return int(bits or 8) // 8 * math.prod(map(int, filter(None, shape.split(","))))


@pytest.mark.parametrize(
    "name, chips, dtype",
    [
        ("Llama 3 8B", 4, "bfloat16"),
        ("Llama 3 8B", 8, "int8"),
        ("Llama 3 70B", 4, "int8"),
        ("Llama 3 70B", 8, "bfloat16"),
        ("Qwen2.5 7B, with a token added", 8, "bfloat16"),
        ("SmolLM2 135M", 4, "bfloat16"),
        ("Mixtral 8x7B", 8, "bfloat16"),
        ("Qwen3 30B-A3B", 4, "int8"),
    ],
)
def test_chips_exchange_activations_and_never_weights_or_the_cache(name, chips, dtype):
    model = llama(SHAPES[name])
    placement = Placement(model, backend_for("tpu", dtype), runtimes("cpu", chips, 1)[0].devices)
    for key, program in Programs(placement, Capacity(256, 8192, 32, (32, 512))).all():
        found, tokens = collectives(program.lower().compile()), key[-1]
        if key[0] in ("embed", "layers"):
            assert [kind for kind, _ in found] == ["all-reduce"] * (1 if key[0] == "embed" else 2)
            assert all(0 < size <= 4 * model.hidden_size * tokens for _, size in found), key
        elif key[0] == "sample":
            logits = 4 * tokens * chips * math.ceil(model.vocab_size / chips)
            assert found == [("all-gather", logits)]
        else:
            assert not found, key


@pytest.mark.parametrize(
    "name, chips, heads, kv_heads",
    [
        ("Llama 3 70B", 8, 8, 1),
        ("Llama 3 70B", 16, 4, 1),
        ("Qwen2.5 7B, with a token added", 8, 4, 1),
        ("SmolLM2 135M", 2, 6, 2),
        ("SmolLM2 135M", 4, 3, 1),
    ],
)
def test_each_chip_holds_only_its_share_of_attention(name, chips, heads, kv_heads):
    model = llama(SHAPES[name])
    placement = Placement(model, backend_for("tpu", "int8"), runtimes("cpu", chips, 1)[0].devices)
    specs = placement.stage_specs(model.layers) | placement.cache_specs(model.layers, 1)._asdict()
    held = {name: spec.sharding.shard_shape(spec.shape) for name, spec in specs.items()}
    head_dim = model.attention.head_dim
    assert held["0/self_attn.qkv_proj.weight"][0] == (heads + 2 * kv_heads) * head_dim
    assert held["0/self_attn.o_proj.weight"][1] == heads * head_dim
    assert held["keys"][2] == kv_heads
    assert 2 * 2 * math.prod(held["keys"]) == model.block_bytes("int8", chips)


def test_biases_by_head_and_by_token_are_padded_with_their_matrices():
    config = AttentionConfig(num_heads=3, num_kv_heads=1, head_dim=4, scale=1, sink=0.5)
    norm, mlp = RMSNorm(8, 1e-6), GatedMLP.of(8, 5, "silu", bias=True)
    layer = _DecoderLayer(norm, SelfAttention.of(8, config, None, qkv_bias=True), norm, mlp, 6)
    model = UniTransformer(11, 8, 64, (layer,), Embedding(11, 8), None, norm, 1, True, None)
    one, two = (logprobs(started(model, chips), model) for chips in (1, 2))
    assert two == pytest.approx(one, abs=1e-5)


@pytest.mark.parametrize("lengths", [[2], [9], [64], [65], [512], [513], [1500], [40, 300, 600]])
def test_prompts_take_the_fewest_passes_that_their_size_allows(lengths):
    world = World(Capacity.of(llama(SHAPES["Llama 3 8B"]), backend_for("tpu", "bfloat16"), 4))
    for number, length in enumerate(lengths):
        world.add([number] * length, 1)
    passes = 0
    while world.ends:
        passes += len(world.turn())
    assert passes == math.ceil(sum(lengths) / 512)


def test_what_a_penalty_uploads_does_not_grow_with_the_vocabulary(monkeypatch):
    how = Sampling(frequency_penalty=1, repetition_penalty=1.5, logit_bias={7: 100})
    draw, uploads = Draw(Request([3, 4], sampling=how), 3, -1, [3, 4, 5]), []
    call, put = jax.stages.Compiled.__call__, jax.device_put

    def counted(function):
        def counting(*arguments):
            leaves = jax.tree.leaves(arguments)
            uploads[-1] += sum(each.nbytes for each in leaves if isinstance(each, np.ndarray))
            return function(*arguments)

        return counting

    for vocabulary in (100, 100_000):
        runner = started(model := llama((8, 8, 1, 1, vocabulary)))
        weights, hidden = runner.put(model.random_weights()), np.ones((8, 8), "f")
        uploads.append(0)
        with monkeypatch.context() as patch:
            patch.setattr(jax.stages.Compiled, "__call__", counted(call))
            patch.setattr(jax, "device_put", counted(put))
            assert runner.tokens(runner.sample(weights, hidden, [0], [draw], 0), [draw])[0].id == 7
    assert 0 < uploads[0] == uploads[1] < 100_000


@pytest.mark.parametrize(
    "memory, chips, context, tokens, streams",
    [
        (None, 4, 8192, 16384, 32),
        (DeviceMemory(int(15.75 * GIB)), 4, 8192, 98304, 64),
        (DeviceMemory(int(31.25 * GIB)), 4, 8192, 327680, 256),
        (DeviceMemory(int(31.25 * GIB)), 4, 131072, 327680, 64),
        (DeviceMemory(int(31.25 * GIB), in_use=14 * GIB), 4, 8192, 98304, 64),
        (DeviceMemory(60 * GIB, is_shared=True), 1, 8192, 49152, 32),
        # There is no room for a swap, whatever the cache.
        (DeviceMemory(int(31.25 * GIB)), 1, 8192, 16384, 32),
    ],
)
def test_the_cache_and_the_batch_follow_the_memory(memory, chips, context, tokens, streams):
    model = dataclasses.replace(llama(SHAPES["Llama 3 8B"], 32), max_positions=context)
    found = Capacity.of(model, XlaBackend("bfloat16"), chips, memory=memory)
    assert (found.blocks * 64, found.streams) == (tokens, streams)
    given = Capacity.of(model, XlaBackend("bfloat16"), chips, 64, 5, memory)
    assert (given.blocks * model.block_bytes("bfloat16", chips), given.streams) == (64 << 20, 5)


def test_an_engine_is_sized_for_the_fullest_of_its_chips(monkeypatch):
    runtime = runtimes("cpu", 4, 1)[0]
    assert runtime.memory() is None
    used = {"bytes_limit": int(31.25 * GIB), "bytes_in_use": 14 * GIB}
    stats = [used | {"bytes_in_use": 0}] * 3 + [used]
    runtime.platform, runtime.devices = "tpu", [Mock(memory_stats=each.copy) for each in stats]
    runtime.local_devices = runtime.devices
    monkeypatch.setattr(ModelRunner, "of", Mock())
    model, settings = llama(SHAPES["Llama 3 8B"], 32), LanguageSettings("bfloat16")
    engine = GenerationEngine(model, runtime, settings, supervision())
    assert (engine.capacity.blocks * 64, engine.capacity.streams) == (98304, 64)
    assert ModelRunner.of.call_args.args[-1].name == "pallas"


@pytest.mark.parametrize(
    "saved, device, given, dtype",
    [
        ("bfloat16", "cpu", None, "float32"),
        ("bfloat16", "tpu", None, "bfloat16"),
        ("float16", "tpu", None, "bfloat16"),
        ("float32", "tpu", None, "float32"),
        ("bfloat16", "tpu", "float32", "float32"),
    ],
)
def test_an_accelerator_takes_the_checkpoints_type(saved, device, given, dtype, tmp_path):
    path = edited(folder("qwen2"), tmp_path / "model", dtype=saved)
    options = ModelOptions(language=LanguageSettings(given), engine=EngineSettings(device=device))
    assert open_model(path, Capability.GENERATE, options).dtype == dtype
