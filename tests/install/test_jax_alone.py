"""The hardware tests and their benchmark run where TensorFlow and Lingvo cannot be imported."""

import subprocess
import sys

import pytest

from tests.runs import ROOT

WITHOUT = """
import runpy, sys
sys.modules.update(dict.fromkeys(["tensorflow", "lingvo", "keras", "tests.runs"]))
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "pytest --confcutdir=tests/hardware -m hardware tests/hardware",
        "benchmarks accelerator",
    ],
)
def test_the_share_of_the_floor_is_printed(command):
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT, *command.split()], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "memory-bandwidth floor" in done.stdout
