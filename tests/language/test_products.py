"""Each form of a CPU's product gives NumPy's result, and the loop makes no copy of the weights."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from predictor.engines.pjrt.runtime import runtimes
from predictor.language import products, tiles
from predictor.language.architecture import DTYPES
from predictor.language.products import Product, quantised
from predictor.language.programs import Programs
from predictor.language.settings import LanguageSettings
from predictor.models import llama
from tests.language.support import folder


@pytest.fixture(params=["avx2", "avx512f", "avx512f amx_bf16"])
def features(request, monkeypatch):
    """Any processor can run the forms that are meant for another."""
    for module in (products, tiles):
        monkeypatch.setattr(module, "cpu_features", lambda: request.param)
    return request.param


def compiled(dtype, weights, x):
    product = Product(dtype, "cpu", x.shape[1])
    jitted = jax.jit(lambda weights, x: product(weights, "w", x))
    return jitted.lower(weights, x).compile(product.compiler_options)


def stored(dtype, matrix):
    return quantised("w", matrix) if dtype == "int8" else {"w": matrix.astype(jnp.dtype(dtype))}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows, columns", [(1, 1), (50, 1), (2, 2), (4, 5), (50, 8), (48, 33)])
def test_sizes_that_the_tiles_do_not_divide(features, dtype, rows, columns):
    random = np.random.default_rng(0)
    matrix, x = (random.standard_normal(shape, "f") for shape in ((rows, 37), (37, columns)))
    weights = stored(dtype, matrix) | {"w_bias": random.standard_normal(rows, "f")}
    exact = weights["w"].astype("d") * np.reshape(weights.get("w_scale", 1), (-1, 1))
    is_rounded = "amx" in features and dtype != "float32" and columns > 8
    right = exact @ (x.astype(jnp.bfloat16).astype("f") if is_rounded else x)
    right += weights["w_bias"][:, None]
    np.testing.assert_allclose(compiled(dtype, weights, x)(weights, x), right, atol=1e-5)


def test_a_column_that_overflows_stays_so_and_spoils_no_other():
    weights, x = {"w": np.full((7, 64), 2, "f")}, np.ones((64, 5), "f")
    x[3, 1], x[60, 3] = 3e38, np.nan
    found = compiled("float32", weights, x)(weights, x)
    np.testing.assert_array_equal(found, [[128, np.inf, 128, np.nan, 128]] * 7)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("columns", [1, 16])
def test_the_loop_reads_the_weights_where_they_lie(dtype, columns):
    weights, x = stored(dtype, np.ones((1001, 1024), "f")), np.ones((1024, columns), "f")
    spare = compiled(dtype, weights, x).memory_analysis().temp_size_in_bytes
    assert spare < weights["w"].size / 4


def programs_of(dtype, **changes):
    architecture = dataclasses.replace(llama.architecture_at(str(folder("llama3"))), **changes)
    capacity = LanguageSettings(dtype=dtype, cache_mib=1).capacity(architecture, "cpu", 1, 1)
    return Programs(architecture, dtype, capacity, "cpu", runtimes("cpu", 1, 1)[0].devices)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_step_loops_over_its_layers_and_copies_none_out_of_their_stack(dtype):
    programs = programs_of(dtype, layers=4, width=512, hidden=1024)
    step = dict(programs.all())["advance", 0, 1, 1]
    lowered = step.lower()
    assert lowered.args_info[0][0]["*/down"].shape == (4, 512, 1024)
    assert lowered.compile(step.options).memory_analysis().temp_size_in_bytes < 512 * 1024 / 4


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_stack_and_its_matrices_are_the_same_memory(dtype):
    programs = programs_of(dtype)
    parts = programs.architecture.parts
    placed = programs.put((name, np.ones(part.shape, "f")) for name, part in parts.items())
    stack, second = placed.stacked[0]["*/up"], placed.stages[0]["1/up"]
    assert second.unsafe_buffer_pointer() == stack.unsafe_buffer_pointer() + second.nbytes
