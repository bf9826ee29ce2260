"""`--report_to`. `make test-trackers` runs the tests with the real libraries."""

import json
import os
import subprocess
import sys
import threading
import types

import pytest

from predictor.checkpoints.scores import Score
from runner.decode import trackers
from tests.processes import PATIENCE, decoder, free_port, wait_for
from tests.runner.serve.servers import new_run, save
from tests.runner.serve.test_and_score import examples
from tests.runs import ROOT

READ_MLFLOW = """
import json, mlflow
client = mlflow.MlflowClient()
(run,) = client.search_runs([client.get_experiment_by_name("sums").experiment_id])
history = client.get_metric_history(run.info.run_id, "dev/mse")
print(json.dumps([[each.step, each.value] for each in history]))
"""


def test_a_tracker_that_is_down_holds_nothing_up_and_gets_each_score_once(tmp_path, monkeypatch):
    results = types.SimpleNamespace(directory=str(tmp_path), scores={})
    got, is_up, tried = {"mlflow": [], "wandb": []}, threading.Event(), threading.Event()

    def run_child(self, name, message):
        if name == "mlflow" and not is_up.is_set():
            tried.set()
            return "refused"
        got[name] += [(message["id"], *point) for point in message["points"]]
        return None

    def score(step, fingerprint="a"):
        results.scores = results.scores | {step: Score(step, step, {"loss": step}, fingerprint)}

    monkeypatch.setattr(trackers.Trackers, "_run_child", run_child)
    first = trackers.Trackers(trackers.NAMES, {"dev": results}, "run")
    for step in (1, 2):
        score(step)
        first.note_score()
    wait_for(lambda: tried.is_set() and len(got["wandb"]) == 2)
    first.close(is_in_a_hurry=False)
    assert not got["mlflow"]

    is_up.set()
    score(2, "saved again")
    trackers.Trackers(trackers.NAMES, {"dev": results}, "run").close(is_in_a_hurry=False)
    run_id = json.loads((tmp_path / trackers.LEDGER_FILE).read_text())["run_id"]
    assert got["mlflow"] == [(run_id, step, {"dev/loss": step}) for step in (1, 2)]
    assert got["wandb"] == [(run_id, step, {"dev/loss": step}) for step in (1, 2, 2)]


@pytest.mark.trackers
def test_the_real_libraries_get_every_score_though_one_was_down(tmp_path):
    run, store = new_run(tmp_path / "run", 1, 2), f"sqlite:///{tmp_path}/mlflow.db"
    flags = f"--ckpt_dir={run}", *examples(tmp_path), "--once", "--report_to=mlflow,wandb"
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], f"{ROOT}/.cache/trackers"]),
        "HOME": str(tmp_path),
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_EXPERIMENT_NAME": "sums",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
        "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{free_port()}",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_MODE": "offline",
    }
    done = decoder(*flags, env=environment, cwd=tmp_path)
    assert done.returncode == 0 and "mlflow lacks 2 scores" in done.stderr, done.stderr

    save(run / "train", 4)
    environment["MLFLOW_TRACKING_URI"] = store
    done = decoder(*flags, env=environment, cwd=tmp_path)
    assert done.returncode == 0 and "lacks" not in done.stderr, done.stderr
    command = [sys.executable, "-c", READ_MLFLOW]
    read = subprocess.check_output(command, env=environment, cwd=tmp_path, timeout=PATIENCE)
    assert sorted(json.loads(read)) == [[1, 9], [2, 0], [4, 36]]

    logs = sorted(tmp_path.glob("wandb/offline-run-*/run-*.wandb"))
    assert len({each.name for each in logs}) == 1
    assert all(b"dev/mse" in each.read_bytes() for each in logs)
    assert b"checkpoint_step" in logs[-1].read_bytes() and b"36" in logs[-1].read_bytes()
    sent = json.loads((run / "decoder_dev" / trackers.LEDGER_FILE).read_text())["sent"]
    assert [len(each) for each in sent.values()] == [3, 3]
