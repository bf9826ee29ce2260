"""Keras's own ModelCheckpoint, scored, kept, compared and served."""

import json
import shutil
import sys

import case_keras
import keras
import numpy as np
import pytest

from heartbeat.errors import BadInputError
from runner.beam.cluster import Cluster
from runner.beam.decode import decode_on_beam
from tests import runs
from tests.processes import PATIENCE, Daemon, Process, decoder, wait_for
from tests.runner.decode import support as decoding
from tests.runner.decode.scorers.support import examples, outputs, write_rows
from tests.runner.predict import support as predicting
from tests.runner.serve.servers import PORTS, Client


def accuracies(directory):
    return {step: each["accuracy"] for step, each in decoding.qualities(directory).items()}


def test_a_live_run_is_scored_kept_compared_and_served_as_the_readme_shows(tmp_path):
    (run := tmp_path / "run").mkdir()
    case_keras.write_examples(tmp_path / "dev.jsonl")
    serve = "serve --ckpt_dir run --examples dev.jsonl --metrics accuracy "
    serve += "--follow best:accuracy --keep_best 2"
    compare = "report --ckpt_dir run --compare first,best"
    assert all(f"decoder {c}" in (runs.ROOT / "README.md").read_text() for c in (serve, compare))
    train = [sys.executable, runs.MODELS / "case_keras.py", run, "epoch-{epoch:02d}.keras", 5, 1, 1]
    with Daemon(*serve.split(), *PORTS, cwd=tmp_path) as server:
        server.expect("waiting for a training run.*is empty; expected")
        server.expect("waiting for a checkpoint.*is empty")
        with Process(train) as trainer:
            own = dict(enumerate(json.loads(trainer.expect(r"accuracies (.*)\n")[1]), 1))
        server.expect("dev  step 5 ")
        assert accuracies(run) == pytest.approx(own)
        best = sorted(own, key=lambda step: -own[step])[:2]
        server.expect(f"serving step {best[0]} ")
        client = Client(server.expect(r"REST at (\S+)")[1], None)
        status, reply, step = client.post({"instances": case_keras.IMAGES[case_keras.DEV].tolist()})
        assert server.stop() == 0
    assert (status, step) == (200, best[0])
    right = np.argmax(reply["predictions"], 1) == case_keras.LABELS[case_keras.DEV]
    assert right.mean() == pytest.approx(own[step])
    assert "warning" not in server.output
    kept = {path.name for path in (run / "decoder_dev" / "best").glob("*.keras")}
    assert kept == {f"epoch-{step:02d}.keras" for step in best}
    assert f"step {best[0]} is better than step 1" in decoder(*compare.split(), cwd=tmp_path).stdout


def test_weights_alone_need_a_model(keras_run, tmp_path):
    own = case_keras.train(tmp_path, "{epoch}.weights.h5", 2)
    asked = examples(keras_run[2], "accuracy")
    with pytest.raises(BadInputError, match="holds weights alone; pass --model"):
        decoding.once(tmp_path, examples=asked)
    for number, model in enumerate(["case_keras:build", str(min(keras_run[0].glob("*.keras")))]):
        decoding.once(tmp_path, model=model, examples=asked, output_dir=tmp_path / f"out{number}")
        assert accuracies(tmp_path / f"out{number}") == pytest.approx({1: own[0], 2: own[1]})


def test_one_name_that_is_overwritten_counts_by_the_optimizers_steps(keras_run, tmp_path):
    source, own, rows = keras_run
    options = {"examples": examples(rows, "accuracy"), "keep_best": 3, "best_metric": "accuracy"}
    with decoding.running(tmp_path, **options) as job:
        for epoch, path in enumerate(sorted(source.glob("*.keras")), 1):
            shutil.copyfile(path, tmp_path / "model.keras")
            job.wait_for(lambda epoch=epoch: 15 * epoch in job.scored_steps)
        wait_for((tmp_path / "decoder_dev" / "best" / "model.step-45.keras").exists)
    assert accuracies(tmp_path) == pytest.approx({15 * epoch: a for epoch, a in own.items()})
    kept = tmp_path / "decoder_dev" / "best" / "model.step-15.keras"
    assert kept.read_bytes() == min(source.glob("*.keras")).read_bytes()
    assert decoding.once(tmp_path / "model.keras", **options).scored == 0


def test_beam_and_predict_take_keras_files(keras_run, tmp_path):
    run, own, rows = keras_run
    settings = decoding.settings(
        run, output_dir=tmp_path, examples=examples(rows, "accuracy"), once=True
    )
    assert decode_on_beam(settings, Cluster(["--runner=DirectRunner"], PATIENCE)).scored == 3
    assert accuracies(tmp_path) == pytest.approx(own)

    images = write_rows(tmp_path / "in.jsonl", case_keras.IMAGES[case_keras.DEV][:5].tolist())
    answered = predicting.predict(shutil.copytree(run, tmp_path / "run"), images, tmp_path / "out")
    logits = [next(iter(row["outputs"].values())) for row in answered.rows]
    scored = [row["numbers"] for row in outputs(tmp_path / "decoder_dev", 3)[:5]]
    np.testing.assert_allclose(logits, scored, atol=1e-5)


def test_a_models_own_code_is_run_only_when_it_is_named(tmp_path, caplog, capfd):
    model = case_keras.build_doubling()
    model.set_weights([np.full((1, 1), 3), np.zeros(1)])
    model.save(tmp_path / "1.keras")
    asked = examples(write_rows(tmp_path / "dev.jsonl", [{"x": [1], "target": 5}]), "mae")
    with_a_lambda = tmp_path / "lambda"
    with_a_lambda.mkdir()
    keras.Sequential([keras.Input([1]), model.double]).save(with_a_lambda / "1.keras")
    assert decoding.once(with_a_lambda, examples=asked).failed == 1
    assert "pass --model MODULE:FUNCTION" in caplog.text
    decoding.once(tmp_path, model="case_keras:build_doubling", examples=asked)
    assert decoding.qualities(tmp_path) == {1: {"mae": 1}}
    assert not capfd.readouterr().out
