"""Our compile cache beside the one that JAX keeps when a user asks for it."""

import os
import subprocess
import sys

from tests.processes import PATIENCE

PROGRAM = """
import jax, numpy as np
from predictor.engines.pjrt.runtime import runtimes

(runtime,) = runtimes("cpu", 1, 1)
x = jax.device_put(np.zeros(3, "f"), runtime.devices[0])
for key in ("first", "second", "second"):
    jax.clear_caches()
    lower = lambda: jax.jit(lambda x: jax.numpy.exp(x) + 1).lower(x)
    print(runtime.compile_jax(key, lower, {})(x))
"""


def test_a_program_that_jax_had_cached_runs_at_the_next_start_too(tmp_path):
    environment = os.environ | {
        "XDG_CACHE_HOME": str(tmp_path),
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [sys.executable, "-c", PROGRAM]
    for _ in range(2):
        printed = subprocess.check_output(command, env=environment, text=True, timeout=PATIENCE)
        assert printed == "[2. 2. 2.]\n" * 3
