"""The project works once installed, away from the checkout and without the pinned requirements.

The wheel is built from the working tree, and the git URL gives the last commit.
"""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import tensorflow as tf

from predictor.checkpoints.scores import ScoreDirectory, read_outputs
from tests.language import support as language
from tests.processes import Process, get
from tests.runner.decode.scorers.support import Line
from tests.runner.decode.support import DIGITS
from tests.runner.serve.servers import PORTS, Client
from tests.runs import ROOT, trained

pytestmark = [pytest.mark.install, pytest.mark.timeout(3600)]

UV = Path(sys.executable).with_name("uv")
READ_A_STRIP = """
import json, sys
import predictor
from predictor import ModelSpec, Predictor

assert predictor.__file__.startswith(sys.prefix), predictor.__file__
model = Predictor(ModelSpec("runner.demo.reader.DigitStrips"), checkpoint="demo_run")
images = json.load(open("demo_run/request.json"))["instances"]
print(model.Run("text", image=images)[0].decode())
"""
A_KERAS_FILE = """
import keras
from predictor import Predictor

adding = keras.layers.Dense(1, kernel_initializer="ones", name="sum")
keras.Model(x := keras.Input([2], name="x"), adding(x)).save("model.keras")
model = Predictor("model.keras")
assert model.feed_shapes == {"x": [None, 2]}
print(model.Run("sum", x=[[1, 2]])[0, 0])
"""


def environment(**variables):
    ours = "PYTHONPATH", "VIRTUAL_ENV"
    return {name: value for name, value in os.environ.items() if name not in ours} | variables


def run(*command, cwd, env=None):
    done = subprocess.run(
        command, cwd=cwd, env=env or environment(), capture_output=True, text=True, timeout=1200
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def from_a_wheel_with_uv(python, directory):
    run(UV, "build", "--wheel", "--out-dir", directory, ROOT, cwd=directory)
    (wheel,) = directory.glob("*.whl")
    tops = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {top for top in tops if "dist-info" not in top} == {"heartbeat", "predictor", "runner"}
    run(UV, "pip", "install", "--python", python, wheel, cwd=directory)


def from_a_git_url_with_pip(python, directory):
    run(python, "-m", "pip", "install", "--no-compile", f"git+{ROOT.as_uri()}", cwd=directory)


@pytest.fixture
def outside(tmp_path):
    assert ROOT not in tmp_path.parents
    yield tmp_path
    # It is gigabytes, and pytest keeps the last few runs.
    shutil.rmtree(tmp_path / "venv", ignore_errors=True)


@pytest.mark.parametrize("install", [from_a_wheel_with_uv, from_a_git_url_with_pip])
def test_the_demo_and_predictor_work(install, outside):
    run(sys.executable, "-m", "venv", "venv", cwd=outside)
    python, decoder = outside / "venv/bin/python", outside / "venv/bin/decoder"
    install(python, outside)
    as_a_new_user = {"cwd": outside, "env": environment(XDG_CACHE_HOME=str(outside / "cache"))}

    demo = [decoder, "demo", "--model_params_override=train.max_steps:601"]
    with Process(demo, **as_a_new_user) as running:
        status, page = get(running.expect(r"status and metrics at (\S+)")[1])
        assert (status, "<style>:root" in page) == (200, True)
        assert running.popen.wait(1200) == 0
    assert "exact_match" in (outside / "demo_run/report.html").read_text()

    _, first_strip = next(read_outputs(str(max(outside.glob("demo_run/*/outputs-*.jsonl")))))
    assert first_strip["read"].isdigit()
    assert run(python, "-c", READ_A_STRIP, **as_a_new_user).strip() == first_strip["read"]

    assert re.search("pjrt +ok", run(decoder, "doctor", **as_a_new_user))


@pytest.fixture(scope="module")
def on_a_newer_python(tmp_path_factory):
    """The directory of an installation on $NEWER_PYTHON, where Lingvo is no dependency."""
    directory = tmp_path_factory.mktemp("newer")
    newer = os.environ.get("NEWER_PYTHON", "python3.13")
    run(UV, "venv", "--no-python-downloads", "--python", newer, "venv", cwd=directory)
    from_a_wheel_with_uv(directory / "venv/bin/python", directory)
    yield directory
    shutil.rmtree(directory / "venv")


@contextlib.contextmanager
def serving(directory, *flags):
    command = [directory / "venv/bin/decoder", "serve", *PORTS, *flags]
    with Process(command, cwd=directory, env=environment()) as server:
        server.expect("serving step")
        yield Client(server.expect(r"REST at (\S+)")[1], "")


def assert_a_hugging_face_run_is_scored_and_served(directory, output_dir):
    path, answers = language.made("fine_tune")
    flags = f"--ckpt_dir={language.checkpoint(240)}", f"--output_dir={output_dir}", *language.SMALL
    scoring = *flags, f"--examples={path}/dev.jsonl", "--metrics=loss"
    run(directory / "venv/bin/decoder", *scoring, cwd=directory)
    score = ScoreDirectory(str(output_dir / "decoder_dev")).scan()[240]
    assert score.metrics["loss"] == pytest.approx(answers["240"]["loss"], rel=1e-3)
    with serving(directory, *flags) as client:
        asked = {"model": "default", "prompt": "1 2", "max_tokens": 2}
        status, reply, _ = client.post(asked, "/v1/completions")
        assert status == 200 and reply["usage"]["completion_tokens"]


def test_a_newer_python_scores_and_serves_a_hugging_face_run(on_a_newer_python, tmp_path):
    assert_a_hugging_face_run_is_scored_and_served(on_a_newer_python, tmp_path)


def test_a_newer_python_serves_a_saved_model_and_a_keras_file(on_a_newer_python, tmp_path):
    tf.saved_model.save(model := Line(3), str(tmp_path / "saved" / "1"), model.__call__)
    with serving(on_a_newer_python, f"--saved_model={tmp_path}/saved") as client:
        assert client.post({"instances": [2]})[:2] == (200, {"predictions": [6]})
    assert run(on_a_newer_python / "venv/bin/python", "-c", A_KERAS_FILE, cwd=tmp_path) == "3.0\n"


def test_a_newer_python_says_what_a_lingvo_run_needs(on_a_newer_python, tmp_path):
    decoder = on_a_newer_python / "venv/bin/decoder"
    command = [decoder, f"--ckpt_dir={trained(DIGITS)}", f"--output_dir={tmp_path}"]
    with Process(command, cwd=tmp_path, env=environment()) as job:
        assert job.wait() == 2
    assert re.fullmatch(
        r".* holds Lingvo checkpoints\nerror: .* needs Lingvo.*3\.11.*\n", job.output
    )
    assert re.search("lingvo +no .*3.11(?s:.*)session +ok", run(decoder, "doctor", cwd=tmp_path))


def test_a_hugging_face_run_needs_no_tensorflow_installed(on_a_newer_python, tmp_path):
    python = on_a_newer_python / "venv/bin/python"
    packages = run(UV, "pip", "freeze", "--python", python, cwd=tmp_path).split()
    pins = [pin for pin in packages if pin.startswith(("tensorflow", "keras"))]
    run(UV, "pip", "uninstall", "--python", python, *pins, cwd=tmp_path)
    try:
        is_absent = "import importlib.util as u; assert not u.find_spec('tensorflow')"
        run(python, "-c", is_absent, cwd=tmp_path)
        assert_a_hugging_face_run_is_scored_and_served(on_a_newer_python, tmp_path)
    finally:
        run(UV, "pip", "install", "--python", python, *pins, cwd=tmp_path)
