"""What is special to the pjrt engine."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from tensorflow.python.compiler.xla.experimental import xla_sharding

from heartbeat.errors import BadInputError, DeviceLostError
from predictor.engines.connect import connect
from predictor.engines.pjrt import devices
from predictor.engines.pjrt.runtime import runtimes
from predictor.engines.settings import EngineSettings
from predictor.xla.lower import lower
from tests import runs
from tests.predictor.engines.support import (
    ENGINES,
    PAIR,
    engine_of,
    filled,
    save,
    scaling,
    started,
    vector,
)


def test_neither_a_new_checkpoint_nor_a_second_engine_compiles(compiles, tmp_path):
    toy, device = scaling(), connect(engine_of(ENGINES["pjrt"]))
    with filled(toy.open(device), None) as first, filled(toy.open(device), None) as second:
        second.restore(save(tmp_path / "ckpt-1", scale=2.0))
        assert [engine.run(vector(1, 1))[0][0] for engine in (first, second)] == [7, 2]
    assert len(compiles) == 1


def test_the_next_start_takes_the_program_from_the_cache_unless_it_is_damaged(compiles, tmp_path):
    def answer():
        with started(scaling(), EngineSettings("pjrt"), None) as engine:
            return engine.run(vector(1, 2))[0].tolist(), len(compiles)

    assert [answer(), answer()] == [([7, 14], 1)] * 2
    (entry,) = (tmp_path / "cache").glob("*/pjrt-v1/*")
    entry.write_bytes(entry.read_bytes()[:-50])
    assert [answer(), answer()] == [([7, 14], 2)] * 2


def test_each_device_gets_only_its_part_of_a_weight():
    (runtime,) = runtimes("cpu", 4)
    columns = xla_sharding.Sharding.tile(np.arange(4).reshape(1, 4)).proto.SerializeToString()
    weight = np.arange(16, dtype=np.float32).reshape(2, 8)
    shards = runtime.put(weight, columns).addressable_shards
    assert [shard.data.tolist() for shard in shards] == [p.tolist() for p in np.hsplit(weight, 4)]
    with pytest.raises(BadInputError, match="does not divide"):
        runtime.put(weight[:, :7], columns)


def test_a_program_runs_in_a_process_without_tensorflow(tmp_path):
    (tmp_path / "hlo").write_bytes(lower(scaling().computation, PAIR).hlo)
    script = """
import pathlib, sys
import numpy as np
from predictor.engines.pjrt import described, devices, runtime
(cpu,) = runtime.runtimes(devices.platform(), compile_cache=False)
program = cpu.compile("", pathlib.Path(sys.argv[1]).read_bytes)
print(cpu.finish(cpu.start(program, [cpu.put(np.float32(3))], [np.float32([1, 2])]))[0])
print("tensorflow" in sys.modules)
"""
    command = [sys.executable, "-c", script, tmp_path / "hlo"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.stdout.splitlines() == ["[3. 6.]", "False"], done.stderr


def test_the_jax_whose_private_interface_is_used_is_pinned():
    assert f"jax=={devices.JAX_VERSION};" in (runs.ROOT / "pyproject.toml").read_text()


def test_only_tpu_chips_count_among_googles_pci_devices(tmp_path):
    cards = [("0x1ae0", "0x0063"), ("0x1ae0", "0x0063"), ("0x1ae0", "0x0042"), ("0x8086", "0x0063")]
    for slot, (vendor, device) in enumerate(cards):
        (tmp_path / str(slot)).mkdir()
        (tmp_path / str(slot) / "vendor").write_text(vendor + "\n")
        (tmp_path / str(slot) / "device").write_text(device + "\n")
    assert devices.tpu_chips(tmp_path) == 2


@pytest.mark.parametrize(
    "message, error",
    [
        ("ABORTED: The TPU is already in use by process with pid 7", DeviceLostError),
        ("Unknown backend", BadInputError),
    ],
)
def test_a_busy_device_is_waited_for_and_an_absent_one_is_not(monkeypatch, message, error):
    def refuse(backend):
        raise RuntimeError(message)

    monkeypatch.setattr(jax, "local_devices", refuse)
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    with pytest.raises(error, match=message) as caught:
        runtimes("tpu")
    assert ("with --device=cpu" in str(caught.value)) == (error is DeviceLostError)
    assert os.environ.pop("XLA_PYTHON_CLIENT_PREALLOCATE") == "false"
