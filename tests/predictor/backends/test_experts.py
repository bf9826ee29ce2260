"""A mixture of experts costs what its tokens use, in every type of weight and on every device."""

import jax
import numpy as np
import pytest

from predictor.backends import CpuBackend, XlaBackend, backend_for
from predictor.backends.routing import routed_sum
from predictor.engines.pjrt.runtime import runtimes
from predictor.generation.capacity import Capacity
from predictor.generation.placement import Placement, quantised
from predictor.generation.programs import Programs
from predictor.layers.experts import SparseMoE
from predictor.layers.module import ForwardContext
from predictor.models import families

LAYER = SparseMoE(32, 16, num_experts=16, experts_per_token=2, activation="relu", normalizes=True)
QWEN3_30B = {"model_type": "qwen3_moe", "hidden_size": 2048, "num_attention_heads": 32}
QWEN3_30B |= {"head_dim": 128, "vocab_size": 151936, "num_hidden_layers": 2}


def drawn(tokens):
    random = np.random.default_rng(0)
    weights = {
        name: random.standard_normal(each.shape, np.float32) * each.shape[1] ** -0.5
        for name, each in LAYER.parameters().items()
    }
    return weights, random.standard_normal((32, tokens), np.float32)


def dense(weights, x):
    """The layer's result by every expert on every token, and which experts the tokens chose."""
    gates = np.exp(weights["gate.weight"] @ x)
    gates[gates < np.sort(gates, 0)[-2]] = 0
    gate, up = np.split(weights["experts.gate_up_proj"].reshape(16, 32, 32) @ x, 2, 1)
    each = weights["experts.down_proj"].reshape(16, 32, 16) @ (np.maximum(gate, 0) * up)
    return (each * gates[:, None]).sum(0) / gates.sum(0), gates > 0


def run(backend, weights, x, real):
    def layer(weights, x):
        return LAYER.bind(weights, ForwardContext(backend, {LAYER: np.arange(len(x.T)) < real}))(x)

    return np.asarray(jax.jit(layer)(weights, x))[:, :real]


@pytest.mark.parametrize("kind", [CpuBackend, XlaBackend])
@pytest.mark.parametrize("tokens, real", [(1, 1), (32, 3)])
def test_only_the_experts_that_real_tokens_chose_are_multiplied(kind, tokens, real):
    products = []

    class Counting(kind):
        def matmul(self, weight, scales, x):
            jax.debug.callback(lambda: products.append(weight.size))
            return super().matmul(weight, scales, x)

    weights, x = drawn(tokens)
    right, chosen = dense(weights, x[:, :real])
    np.testing.assert_allclose(run(Counting("float32"), weights, x, real), right, atol=1e-5)
    jax.effects_barrier()
    assert sum(products) == chosen.any(1).sum() * 3 * 32 * 16


def test_every_token_is_served_once_however_uneven_the_loads():
    loads, widths = np.array([0, 1, 4, 5, 24, 25, 48, 49, 72, 73, 127, 128]), []
    chosen = np.random.default_rng(0).permuted(np.arange(128) < loads[:, None], axis=1)

    def expert(number, x):
        jax.debug.callback(lambda: widths.append(x.shape[1]))
        return x * 2**number

    gates, x = jax.numpy.ones(chosen.shape), jax.numpy.arange(1.0, 129)[None]
    found = routed_sum(CpuBackend("float32"), expert, x, jax.numpy.array(chosen), gates, 32)
    np.testing.assert_array_equal(found, x * (2 ** np.arange(12) @ chosen))
    jax.effects_barrier()
    assert len(set(widths)) == 2 and sum(widths) < 1.3 * loads.sum()


@pytest.mark.parametrize("kind, tokens", [(CpuBackend, 4), (CpuBackend, 256), (XlaBackend, 4)])
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_narrow_experts_stay_close(dtype, kind, tokens):
    backend, (weights, x) = kind(dtype), drawn(tokens)
    right, _ = dense(weights, x)
    for name in ("experts.gate_up_proj", "experts.down_proj"):
        if dtype == "int8":
            weights |= quantised(name, weights[name])
        else:
            weights[name] = weights[name].astype("bfloat16").view(backend.sliced_dtype)
    assert 1e-4 < np.abs(run(backend, weights, x, tokens) - right).max() < 0.1


def layers_program(backend, chips, tokens):
    model = families.from_config(QWEN3_30B)
    placement = Placement(model, backend, runtimes("cpu", chips, 1)[0].devices)
    programs = Programs(placement, Capacity(4, 256, 1, (tokens,)))
    return next(program for key, program in programs.all() if key[0] == "layers")


@pytest.mark.parametrize("dtype, tokens", [("float32", 1), ("bfloat16", 1), ("bfloat16", 256)])
def test_a_cpu_neither_copies_nor_widens_all_the_experts(features, dtype, tokens):
    program = layers_program(CpuBackend(dtype), 1, tokens)
    memory = program.lower().compile(dict(program.options)).memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 16


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_experts_lower_for_a_tpu(dtype):
    traced = layers_program(backend_for("tpu", dtype), 4, 512).trace()
    assert "stablehlo.while" in traced.lower(lowering_platforms=("tpu",)).as_text()
