"""`decoder doctor`, on this installation and on broken ones."""

import os
import re

import pytest

from heartbeat.metrics import package_version
from runner import doctor
from tests.processes import decoder


def with_module(directory, name, source):
    """An environment in which `name` is that source."""
    (directory / f"{name}.py").write_text(source)
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(directory), os.environ["PYTHONPATH"]])}


def test_a_working_installation_is_described():
    done = decoder("doctor")
    assert (done.returncode, done.stderr) == (0, "")
    for line in (
        rf"tensorflow +{package_version('tensorflow')}",
        r"CPU +\d+ cores, \d+ GiB",
        r"lingvo +ok +imports, and its ops load",
        r"session +ok .*",
        r"tpu +no .*--tpu.*",
        rf"pjrt +{'no' if package_version('jax') == 'absent' else 'ok'} .*",
    ):
        assert re.search(f"^  {line}$", done.stdout, re.MULTILINE), line


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("import os, signal; os.kill(os.getpid(), signal.SIGILL)", "processor with AVX"),
        ("raise ImportError('libfoo.so is gone')", "libfoo.so is gone; install the project into"),
        ("raise ImportError('No module named pkg_resources')", "pip install 'setuptools<81'"),
    ],
)
def test_a_broken_tensorflow_is_reported_with_the_fix(tmp_path, source, advice):
    done = decoder("doctor", env=with_module(tmp_path, "tensorflow", source), cwd=tmp_path)
    assert (done.returncode, done.stderr) == (1, "")
    assert advice in done.stdout
    assert re.search(r"session +no", done.stdout)


def test_an_engine_that_lacks_its_package_names_the_command(monkeypatch):
    monkeypatch.setattr(doctor, "_try_tensorflow", lambda: doctor._Trial([], None))
    monkeypatch.setattr(doctor.devices, "package_version", lambda name: "absent")
    diagnosis = doctor.diagnose()
    (pjrt,) = (finding for finding in diagnosis.sections["Engines"] if finding.subject == "pjrt")
    assert diagnosis.is_sound
    assert not pjrt.ok
    assert "pip install" in pjrt.detail
