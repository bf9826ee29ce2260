"""Each form of a CPU's product gives NumPy's result, and the loop makes no copy of the weights."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from predictor.backends import CpuBackend, cpu
from predictor.engines.pjrt.runtime import runtimes
from predictor.generation.capacity import Capacity
from predictor.generation.placement import Placement, quantised
from predictor.generation.programs import Programs
from predictor.generation.settings import DTYPES
from predictor.layers.module import ForwardContext
from predictor.models import families
from tests.language.support import folder


def compiled(dtype, weights, x):
    backend = CpuBackend(dtype)
    jitted = jax.jit(lambda weights, x: backend.matmul(weights["w"], weights.get("w_scale"), x))
    return jitted.lower(weights, x).compile(backend.compiler_options())


def stored(dtype, matrix):
    return quantised("w", matrix) if dtype == "int8" else {"w": matrix.astype(jnp.dtype(dtype))}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows, columns", [(1, 1), (50, 1), (2, 2), (4, 5), (50, 8), (48, 33)])
def test_sizes_that_the_tiles_do_not_divide(features, dtype, rows, columns):
    random = np.random.default_rng(0)
    matrix, x = (random.standard_normal(shape, "f") for shape in ((rows, 37), (37, columns)))
    weights = stored(dtype, matrix)
    exact = weights["w"].astype("d") * np.reshape(weights.get("w_scale", 1), (-1, 1))
    is_rounded = "bf16" in features and dtype != "float32" and columns > 8
    right = exact @ (x.astype(jnp.bfloat16).astype("f") if is_rounded else x)
    np.testing.assert_allclose(compiled(dtype, weights, x)(weights, x), right, atol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_narrow_weights_are_widened_a_band_at_a_time(features, dtype, monkeypatch):
    monkeypatch.setattr(cpu, "_BAND_SIZE", 1 << 15)
    random = np.random.default_rng(0)
    matrix, x = random.integers(-127, 128, (1001, 512)), random.integers(-9, 9, (512, 40))
    matrix[:, 0], x = 127, x.astype("f")
    weights = stored(dtype, matrix.astype("f"))
    weights["w"] = weights["w"].view(CpuBackend(dtype).matrix_dtype)
    product = compiled(dtype, weights, x)
    np.testing.assert_array_equal(product(weights, x), matrix @ x)
    assert product.memory_analysis().temp_size_in_bytes < matrix.size


@pytest.mark.parametrize("rows", [1, 257, 5001])
@pytest.mark.parametrize("name", ["add", "maximum", "minimum"])
def test_many_rows_are_reduced_as_numpy_does(name, rows):
    x = np.random.default_rng(0).integers(-999, 999, (rows, 3)).astype("f")
    reduce_rows, operation = CpuBackend("float32").reduce_rows, getattr(jnp, name)
    found = jax.jit(lambda x: reduce_rows(operation, x, lambda rows: rows + 1))(x)
    np.testing.assert_array_equal(found, getattr(np, name).reduce(x + 1))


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


def placement_of(dtype, **changes):
    config = json.loads((folder("llama3") / "config.json").read_text()) | changes
    model = families.from_config(config)
    return Placement(model, CpuBackend(dtype), runtimes("cpu", 1, 1)[0].devices)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_step_loops_over_its_layers_and_copies_none_out_of_their_stack(dtype):
    place = placement_of(dtype, num_hidden_layers=4, hidden_size=512, intermediate_size=1024)
    step = dict(Programs(place, Capacity.of(place.model, place.backend, 1, 1, 1)).all())[
        "layers", 0, 1
    ]
    lowered = step.lower()
    assert lowered.args_info[0][0]["*/mlp.down_proj.weight"].shape == (4, 512, 1024)
    assert lowered.compile(step.options).memory_analysis().temp_size_in_bytes < 512 * 1024 / 4


@pytest.mark.parametrize("size", [1, 4, 128])
def test_no_batch_copies_the_cache(size):
    place = placement_of("float32")
    program = dict(Programs(place, Capacity.of(place.model, place.backend, 1, 64, 4)).all())[
        "layers", 0, size
    ]
    assert program.lower().compile(program.options).memory_analysis().temp_size_in_bytes < 4 << 20


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_stack_and_its_matrices_are_the_same_memory(dtype):
    place, name = placement_of(dtype), "mlp.down_proj.weight"
    placed = place.put(place.model.random_weights())
    stack, second = placed.stacked[0][f"*/{name}"], placed.stages[0][f"1/{name}"]
    assert second.unsafe_buffer_pointer() == stack.unsafe_buffer_pointer() + second.nbytes


@pytest.mark.parametrize("tokens", [1, 16])
def test_rows_of_whole_pages_are_stored_longer_and_give_the_same_logits(features, tokens):
    place = placement_of("bfloat16", num_hidden_layers=1, hidden_size=2048, intermediate_size=8)
    weights = dict(place.model.random_weights())
    ends, ids = place.put(weights.items()).ends, np.arange(tokens)
    lengths = {each.shape[1] for each in ends.values() if each.ndim == 2}
    assert lengths == {2080 if "bf16" in features else 2048}

    def logits(backend, ends):
        model = place.model.bind(ends, ForwardContext(backend))
        return model.logits(model.embed(ids, ids))

    right = logits(CpuBackend("float32"), {name: weights[name] for name in ends})
    np.testing.assert_allclose(logits(place.backend, ends), right, atol=0.02 * np.abs(right).max())
