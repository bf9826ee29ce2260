"""The real TPU compiler. One process at a time may load libtpu, so all its tests are here."""

import importlib.util
import json
import os
import signal
import subprocess
import sys

import pytest

from heartbeat.errors import BadInputError
from predictor.engines.pjrt.runtime import runtimes
from predictor.models import ModelSpec
from predictor.xla.lower import lower
from runner.preflight import topology
from runner.preflight.program import PreflightSettings, program_of
from tests import runs
from tests.processes import PATIENCE, Process, decoder, wait_for

GIB = 1 << 30
needs_libtpu = pytest.mark.skipif(
    importlib.util.find_spec("libtpu") is None,
    reason="libtpu is not installed, so the TPU compiler is UNTESTED; run make test-tpu-compiler",
)


def preflight(model, slice_name, *flags):
    done = decoder(
        "preflight", f"--model={model}", f"--tpu_topology={slice_name}", "--json", *flags
    )
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


@needs_libtpu
def test_the_compiler_accepts_the_small_model_on_four_chips():
    code, verdict = preflight("case_gshard.CountingSharded", "v5e:2x2", "--prefix_max_len=8")
    assert (code, verdict["compiles"], verdict["fits"], verdict["partitions"]) == (0, True, True, 4)
    assert verdict["hbm_bytes"] == pytest.approx(15.75 * GIB, rel=0.001)
    # All of its weights take 103,040 bytes.
    assert 103_040 / 4 < verdict["weight_bytes"] < 103_040 / 2 < verdict["memory_bytes"]


@needs_libtpu
def test_a_model_that_does_not_fit_is_told_by_how_much():
    done = decoder("preflight", "--model=case_engines.HugeVocabulary", "--tpu_topology=v5e:1x1")
    assert done.returncode == 1, done.stderr
    assert "on v5e:1x1 does not fit: it needs" in done.stdout
    missing = float(done.stdout.split("it needs ")[1].split(" GiB more HBM")[0])
    assert 20 - 15.75 < missing < 40 - 15.75


@needs_libtpu
def test_the_compiler_accepts_a_classifiers_decode():
    code, verdict = preflight("case_image.Digits", "v6e-1")
    assert (code, verdict["fits"], verdict["topology"]) == (0, True, "v6e:1x1")
    assert [32, 8, 8, 1] in verdict["inputs"]


def test_without_libtpu_preflight_says_how_to_get_it():
    hidden = "import sys; sys.modules['libtpu'] = None; from runner.cli.main import main; main()"
    flags = "--model=case_image.Digits", "--tpu_topology=v6e-1"
    done = subprocess.run(
        [sys.executable, "-c", hidden, "preflight", *flags],
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert "libtpu is not installed" in done.stderr
    assert "pip install 'jax[tpu]==0.10.2'" in done.stderr


_WITHOUT_A_COMPILER = """
import time
from predictor.engines.pjrt import devices
from runner.cli import console, main
devices.libtpu_problem = lambda: None
console.import_tensorflow = lambda verbose: (print("busy", flush=True), time.sleep(600))
main.main()
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_preflight_never_says_that_the_model_fits(number):
    flags = "--model=case_image.Digits", "--tpu_topology=v6e-1"
    with Process([sys.executable, "-c", _WITHOUT_A_COMPILER, "preflight", *flags]) as job:
        job.expect("busy")
        wait_for(lambda: job.send(number) or job.popen.poll() is not None)
        assert job.wait() == 1


@pytest.mark.parametrize(
    "model, shapes, partitions",
    [("case_gshard.CountingSharded", [(4, 8), (4,)], 4), ("case_image.Digits", None, 1)],
)
def test_what_preflight_would_give_the_tpu_compiler_compiles_for_the_cpu(model, shapes, partitions):
    settings = PreflightSettings(
        ModelSpec(model), topology.parse("v5e:2x2"), prefix_max_len=shapes and 8
    )
    program = program_of(settings)
    found = [shape for shape, _ in program.shapes]
    assert found == shapes if shapes else (32, 8, 8, 1) in found
    (cpus,) = runtimes("cpu", program.partitions, compile_cache=False)
    compiled = cpus.compile("", lambda: lower(program.computation, program.shapes).hlo)
    assert len(compiled.local_devices()) == partitions


@pytest.mark.parametrize(
    "text, name",
    [
        ("v5e:2x2", "v5e:2x2"),
        ("V5E:2X4 ", "v5e:2x4"),
        ("v4:2x2", "v4:2x2x1"),
        ("v5litepod-8", "v5e:2x4"),
        ("v4-8", "v4:2x2x1"),
        ("v5p-32", "v5p:2x2x4"),
    ],
)
def test_the_names_of_slices(text, name):
    assert topology.parse(text).name == name


@pytest.mark.parametrize("text", ["", "v5e", "v9:2x2", "v5e:3x3", "v5e:2x2x2", "v5e:0x2", "v4-6"])
def test_a_slice_that_does_not_exist_is_refused(text):
    with pytest.raises(BadInputError):
        topology.parse(text)


@pytest.mark.slow
@pytest.mark.parametrize("slice_name, hbm", [("v4:2x2x1", 31), ("v5p:2x2x1", 96), ("v6e:2x2", 31)])
@needs_libtpu
def test_every_generation_accepts_the_small_model(slice_name, hbm):
    code, verdict = preflight("case_gshard.CountingSharded", slice_name)
    assert (code, round(verdict["hbm_bytes"] / GIB)) == (0, hbm)


@pytest.mark.slow
@pytest.mark.timeout(1200)
@needs_libtpu
def test_billions_of_weights_are_refused_on_one_v5e_chip_and_accepted_on_four():
    code, whole = preflight("case_gshard.Huge", "v5e:1x1")
    assert (code, whole["fits"]) == (1, False)
    assert whole["over_bytes"] >= whole["weight_bytes"] - whole["hbm_bytes"] > 12 * GIB
    code, sharded = preflight("case_gshard.HugeSharded", "v5e:2x2")
    assert (code, sharded["fits"]) == (0, True)
    assert whole["weight_bytes"] / 4 <= sharded["weight_bytes"] < sharded["memory_bytes"]


@pytest.mark.hardware
@pytest.mark.parametrize("model", ["case_gshard.Counting", "case_gshard.CountingSharded"])
@pytest.mark.parametrize("mode", ["--infeed", "--noinfeed"])
def test_a_real_tpu_counts(model, mode):
    """On a TPU VM with four chips. $DECODER_TEST_TPU is `local` (the default) or a worker."""
    tpu = os.environ.get("DECODER_TEST_TPU", "local")
    done = decoder(
        *("generate", f"--ckpt_dir={runs.trained('case_gshard.Counting')}", f"--model={model}"),
        *(f"--tpu={tpu}", mode, "--input=-", "--noadd_bos", "--recovery_timeout=60"),
        input="25 26 27\n29\n",
        env={name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"},
    )
    assert done.returncode == 0, done.stderr
    assert ("engine: pjrt on tpu" if tpu == "local" else "engine: tpu") in done.stderr
    assert done.stdout == "25 26 27\t28 29 30 31 1\n29\t30 31 1\n"
