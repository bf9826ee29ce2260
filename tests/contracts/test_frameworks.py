"""No command imports a framework that its model does not need.

A forbidden module is shadowed by one that ends the process, so that no `except` can hide an import.
"""

import os
import shutil
import subprocess
import sys

import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from predictor.checkpoints.scores import ScoreDirectory
from tests import runs
from tests.language.support import SMALL, checkpoint, made
from tests.processes import PATIENCE, Daemon, decoder
from tests.runner.decode.scorers.support import PATTERN, Line, save_numbers, scorer, write_rows
from tests.runner.decode.support import DIGITS
from tests.runner.serve.servers import PORTS, Client, new_run, request, serving, serving_process

FORBIDDEN = """
import os, sys, traceback
traceback.print_stack(file=sys.stdout)
sys.stdout.flush()
os._exit(99)
"""
NEEDS_LINGVO = "needs Lingvo, which is not installed; install this project on Python 3.11"


def forbidding(directory, *names):
    """An environment in which importing one of `names` is fatal, in child processes too."""
    (stubs := directory / "forbidden").mkdir()
    for name in names:
        (stubs / f"{name}.py").write_text(FORBIDDEN)
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(stubs), os.environ["PYTHONPATH"]])}


@pytest.fixture
def no_tensorflow(tmp_path):
    return forbidding(tmp_path, "tensorflow", "lingvo")


def succeeds(*arguments, **options):
    done = decoder(*arguments, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def without_installed(name, *arguments):
    """Runs the command as if the package `name` were not installed."""
    start = f"import sys; sys.modules[{name!r}] = None; from runner.cli.main import main; main()"
    command = [sys.executable, "-c", start, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)


def arrive(run):
    """A Hugging Face run of two checkpoints appears at once."""
    staging = run.with_name("staging")
    for step in (80, 240):
        shutil.copytree(checkpoint(step), staging / f"checkpoint-{step}")
    staging.rename(run)


def test_a_hugging_face_run_is_awaited_scored_reported_and_averaged(tmp_path, no_tensorflow):
    run, dev = tmp_path / "run", made("fine_tune")[0] / "dev.jsonl"
    flags = f"--examples={dev}", "--metrics=loss", "--keep_best=1", "--best_metric=loss", *SMALL
    with Daemon(f"--ckpt_dir={run}", "--metrics_port=0", *flags, env=no_tensorflow) as job:
        job.expect("waiting for a training run")
        arrive(run)
        job.expect("training has finished.*: 2 scored")
        assert job.wait() == 0
    of_the_run = f"--ckpt_dir={run}"
    report = succeeds("report", of_the_run, f"--html={tmp_path}/report.html", env=no_tensorflow)
    assert "loss" in report.stdout
    mean = f"--output_dir={tmp_path}/mean"
    succeeds("average", of_the_run, "--steps=last:2", mean, env=no_tensorflow)
    assert list(tmp_path.glob("mean/*/model.safetensors"))


def test_a_hugging_face_run_is_awaited_and_served(tmp_path, no_tensorflow):
    run = tmp_path / "run"
    with Daemon("serve", f"--ckpt_dir={run}", *PORTS, *SMALL, env=no_tensorflow) as server:
        client = Client(server.expect(r"REST at (\S+)")[1], "")
        server.expect("waiting for")
        arrive(run)
        server.expect("serving step 240")
        asked = {"model": "default", "prompt": "1 2", "max_tokens": 2}
        assert client.post(asked, "/v1/completions")[0] == 200
        assert server.stop() == 0


def test_a_server_that_awaited_a_graph_answers_tensorflow_servings_grpc(tmp_path):
    run = tmp_path / "run"
    with serving(f"--ckpt_dir={run}", ready=False) as server:
        new_run(tmp_path / "staging", 3).rename(run)
        server.await_step(3)
        reply = server.stub.Predict(request(x=[[1.0, 1.0]]), timeout=PATIENCE)
        assert tf.make_ndarray(reply.outputs["y"]).tolist() == [[9, 9]]


def test_preflight_of_a_hugging_face_model(no_tensorflow):
    folder = f"--ckpt_dir={checkpoint(80)}"
    succeeds("preflight", folder, "--tpu_topology=v5e:1x1", *SMALL, env=no_tensorflow)


def test_a_function_scores_and_tensorboard_reads_the_events(tmp_path, no_tensorflow):
    run = save_numbers(tmp_path / "run", {1: 0.5, 2: 0.25})
    flags = f"--checkpoint_pattern={PATTERN}", f"--scorer={scorer(tmp_path)}", "--once"
    succeeds(f"--ckpt_dir={run}", *flags, env=no_tensorflow)
    events = EventAccumulator(str(run / "decoder_dev")).Reload()
    assert [(each.step, each.value) for each in events.Scalars("value")] == [(1, 0.5), (2, 0.25)]
    (text,) = tf.make_ndarray(events.Tensors("params.txt")[0].tensor_proto)
    assert text.startswith(b"scorer : a function  \n")


def test_a_saved_model_is_scored_and_served_without_lingvo(tmp_path):
    no_lingvo, run = forbidding(tmp_path, "lingvo"), tmp_path / "run"
    tf.saved_model.save(model := Line(3), str(run / "1"), model.__call__)
    dev = write_rows(tmp_path / "dev.jsonl", [{"x": 1, "target": 2}])
    done = succeeds(
        f"--ckpt_dir={run}", f"--examples={dev}", "--metrics=mae", "--once", env=no_lingvo
    )
    assert ScoreDirectory(str(run / "decoder_dev")).scan()[1].metrics["mae"] == 1
    # TensorFlow was imported in the middle of the job, and still said nothing.
    assert len(done.stderr.splitlines()) == 4, done.stderr
    with serving_process(f"--saved_model={run}", env=no_lingvo) as client:
        assert client.post({"instances": [2]})[:2] == (200, {"predictions": [6]})


def test_a_saved_model_that_uses_lingvos_ops_gets_them(tmp_path):
    from lingvo.core import ops

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "text")])
    def tokenise(text):
        return {"ids": ops.ascii_to_token_id(text, append_eos=False, maxlen=3)[1]}

    tf.saved_model.save(tf.Module(), str(tmp_path), tokenise)
    program = (
        "import sys, predictor; print(predictor.Predictor(sys.argv[1]).Run('ids', text=['abc']))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path], timeout=PATIENCE)
    assert printed.decode().strip() == str(tokenise(["abc"])["ids"].numpy())


@pytest.mark.parametrize("command", ["decode", "serve", "generate"])
def test_a_lingvo_run_is_told_what_it_needs(command, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("a\n")
    flags = {"decode": ["--once"], "serve": PORTS, "generate": [f"--input={prompts}"]}[command]
    run = runs.new_run(DIGITS, tmp_path / "run", slice(1))
    done = without_installed("lingvo", command, f"--ckpt_dir={run}", *flags)
    assert done.returncode == 2, done.stderr
    assert f"error: the model of {run} {NEEDS_LINGVO}" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("command", ["demo", "lingvo"])
def test_lingvos_own_commands_say_what_they_need(command):
    done = without_installed("lingvo", command)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and f"decoder {command} {NEEDS_LINGVO}" in line


def test_tensorflows_checkpoints_say_that_they_need_it(tmp_path):
    run = runs.new_run(DIGITS, tmp_path / "run", slice(1))
    flags = f"--ckpt_dir={run}", f"--scorer={scorer(tmp_path)}", "--once"
    done = without_installed("tensorflow", *flags)
    assert done.returncode == 2, done.stderr
    assert "needs TensorFlow, which is not installed" in done.stderr.splitlines()[-1]
