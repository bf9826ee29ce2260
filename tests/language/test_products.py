"""Each form of a CPU's product gives NumPy's result, and the loop makes no copy of the weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from predictor.language.products import Product, quantised


def compiled(dtype, weights, x):
    product = Product(dtype, "cpu", x.shape[1])
    jitted = jax.jit(lambda weights, x: product(weights, "w", x))
    return jitted.lower(weights, x).compile(product.compiler_options)


def stored(dtype, matrix):
    return quantised("w", matrix) if dtype == "int8" else {"w": matrix.astype(jnp.dtype(dtype))}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("rows, columns", [(1, 1), (50, 1), (2, 2), (4, 5), (50, 7), (48, 33)])
def test_sizes_that_the_tiles_do_not_divide(dtype, rows, columns):
    random = np.random.default_rng(0)
    matrix, x = (random.standard_normal(shape, "f") for shape in ((rows, 37), (37, columns)))
    weights = stored(dtype, matrix) | {"w_bias": random.standard_normal(rows, "f")}
    exact = weights["w"].astype("d") * np.reshape(weights.get("w_scale", 1), (-1, 1))
    right = exact @ x + weights["w_bias"][:, None]
    np.testing.assert_allclose(compiled(dtype, weights, x)(weights, x), right, atol=1e-5)


def test_a_column_that_overflows_stays_so_and_spoils_no_other():
    weights, x = {"w": np.full((7, 64), 2, "f")}, np.ones((64, 5), "f")
    x[3, 1], x[60, 3] = 3e38, np.nan
    found = compiled("float32", weights, x)(weights, x)
    np.testing.assert_array_equal(found, [[128, np.inf, 128, np.nan, 128]] * 7)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("columns", [1, 16])
def test_the_loop_reads_the_weights_where_they_lie(dtype, columns):
    weights, x = stored(dtype, np.ones((1001, 1024), "f")), np.ones((1024, columns), "f")
    spare = compiled(dtype, weights, x).memory_analysis().temp_size_in_bytes
    assert spare < weights["w"].size / 4
