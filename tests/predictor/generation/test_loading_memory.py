"""The peak memory of a process that loads a sharded checkpoint."""

import json
import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy

from benchmarks.harness import peak_mb
from predictor.backends import backend_for
from predictor.engines.pjrt.runtime import runtimes
from predictor.generation.placement import Placement
from predictor.models import families
from predictor.models.base import Capability, ModelOptions
from predictor.models.open import open_model
from tests.processes import PATIENCE

CONFIG = {
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 8,
    "num_hidden_layers": 2,
    "vocab_size": 10240,
}
LARGEST_TENSOR_MB = 2 * 10240 * 1024 / 1e6
# Huge pages are taken whole, and a band of rows is widened at a time.
SLACK_MB = 8
CASES = ("bfloat16", 1), ("float32", 1), ("int8", 1), ("bfloat16", 2)


def write(folder):
    parameters = families.from_config(CONFIG).all_parameters.values()
    shapes = [pair for each in parameters for pair in each.sources.items()]
    homes = {}
    for shard in range(3):
        name = f"model-{shard + 1:05}-of-00003.safetensors"
        own = {key: np.ones(shape, ml_dtypes.bfloat16) for key, shape in shapes[shard::3]}
        safetensors.numpy.save_file(own, folder / name)
        homes |= dict.fromkeys(own, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (folder / "config.json").write_text(json.dumps(CONFIG))


def megabytes_over_the_weights(folder, dtype, chips):
    model = open_model(folder, Capability.GENERATE, ModelOptions())
    devices = runtimes("cpu", chips, 1)[0].devices
    placement = Placement(model.architecture, backend_for("cpu", dtype), devices)
    # The first array on a device starts JAX's threads.
    runtimes("cpu", chips, 1)[0].place(np.ones(chips), placement.sharding(0))
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_mb()
    placement.put(model.weights_at(folder))
    return peak_mb() - before - chips * model.architecture.weight_bytes(dtype, chips) / 1e6


def test_loading_needs_the_weights_and_one_tensor(tmp_path):
    write(tmp_path)
    # The C library then gives these small tensors back at once, as it does a real model's.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(1 << 17)}
    command = [sys.executable, "-m", __name__, str(tmp_path)]
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stderr
    found = dict(zip(CASES, json.loads(done.stdout), strict=True))
    assert all(0 < over < LARGEST_TENSOR_MB + SLACK_MB for over in found.values()), found


if __name__ == "__main__":
    print([megabytes_over_the_weights(sys.argv[1], *case) for case in CASES])
