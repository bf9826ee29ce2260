"""The README's first screen."""

import json
import os
import re
import subprocess

import tensorflow.compat.v1 as tf1

from predictor.checkpoints.scores import outputs_file, read_outputs
from runner.demo.reader import DigitStrips
from tests import runs
from tests.processes import PATIENCE, Daemon, decoder, get, wait_for
from tests.runner.decode.support import qualities


def test_the_demo_learns_and_its_model_answers_the_readmes_request(tmp_path):
    done = decoder("demo", "--model_params_override=train.max_steps:601", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    scores = qualities(tmp_path / "demo_run")
    assert scores[1]["exact_match"] < 0.05
    assert scores[601]["exact_match"] > 0.5
    assert (tmp_path / "demo_run" / "report.html").exists()
    # The model may misread the strip. The server must then misread it as the decoder did.
    best = max(scores, key=lambda step: scores[step]["exact_match"])
    _, first_strip = next(read_outputs(str(tmp_path / "demo_run/decoder_dev" / outputs_file(best))))
    assert re.search(r"written +(\d+)", done.stdout)[1] == first_strip["truth"]

    readme = (runs.ROOT / "README.md").read_text()
    serve = re.search(r"^\S*decoder (serve .*demo_run.*)$", readme, re.M)[1].split()
    curl = re.search(r"^curl .*$", readme, re.M)[0]
    with Daemon(*serve, "--port=0", "--rest_api_port=0", cwd=tmp_path) as server:
        port = server.expect(r"http://127\.0\.0\.1:(\d+)")[1]
        wait_for(lambda: get(f"http://127.0.0.1:{port}/readyz")[0] == 200)
        command = [*curl.replace("8501", port).split(), "--dump-header", "headers"]
        reply = subprocess.run(command, capture_output=True, cwd=tmp_path, timeout=PATIENCE)
    assert f"x-model-version: {best}\n" in (tmp_path / "headers").read_text().lower()
    assert json.loads(reply.stdout)["predictions"][0]["text"] == first_strip["read"]


def test_the_demos_seed_decides_its_first_weights():
    def first_weights(seed):
        with tf1.Graph().as_default(), tf1.Session() as session:
            model = DigitStrips()
            task = model.Task().Set(input=model.Train(), random_seed=seed).Instantiate()
            session.run(tf1.global_variables_initializer())
            return [w.tobytes() for w in session.run(task.vars.Flatten()) if w.ndim == 2]

    weights = first_weights(7)
    assert weights == first_weights(7)
    assert len({*weights, *first_weights(8)}) == 2 * 7


def test_the_demo_never_clears_a_directory_that_is_not_its_own(tmp_path):
    (tmp_path / "mine.txt").touch()
    done = decoder("demo", f"--logdir={tmp_path}")
    assert (done.returncode, os.listdir(tmp_path)) == (2, ["mine.txt"])
