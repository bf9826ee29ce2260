"""`stored_3e05fdf.tar.gz` was written by that release's own commands, in a directory /data.

digits/   a run with steps 61 and 91, scored with --keep_best=1 --best_metric=max_logit, and the
          report's CSV and JSON
small/    a run whose step 2 was served, then deleted, and an unfinished `predict` on it
cache/    the graph cache of small.pbtxt
beam/     a task and a failure, as Beam's workers get and leave them
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf import text_format

from heartbeat.errors import WrongCheckpointError
from predictor import LoadInferenceGraph
from predictor.checkpoints.layouts import Checkpoint
from runner.beam.exchange import Exchange
from tests import runs
from tests.predictor.engines.support import PAIR, scaling
from tests.processes import PATIENCE, decoder
from tests.runner.decode import support as decoding
from tests.runner.predict.support import predict
from tests.runner.serve.servers import serving

HERE = Path(__file__).parent


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.unpack_archive(HERE / "stored_3e05fdf.tar.gz", tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_its_program_runs(tmp_path):
    command = [sys.executable, HERE / "program_3e05fdf.py", runs.trained(decoding.DIGITS), tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.stdout.endswith("all is as it was\n"), done.stderr[-3000:]


def test_its_scores_are_carried_on_and_its_best_directory_loses_nothing(stored):
    run, results = stored / "digits", stored / "digits" / "decoder_dev"
    names = "record-*", "score-*", "outputs-*", "examples.tfrecord", "best/*"
    before = {path: path.read_bytes() for name in names for path in results.glob(name)}
    assert len(before) == 9
    decoding.delete(run / "train" / "ckpt-00000091")
    decoding.write_checkpoint(run / "train", 200, scale=0.01)
    # The other direction, as the corrected ranking of an error rate is.
    outcome = decoding.once(run, keep_best=1, best_metric="max_logit", best_lower_is_better=True)
    assert (outcome.scored, outcome.failed) == (1, 0)
    assert {path: path.read_bytes() for path in before} == before
    assert sorted(path.stem for path in results.glob("best/*.index")) == [
        "ckpt-00000091",
        "ckpt-00000200",
    ]


@pytest.mark.parametrize("format", ["csv", "json"])
def test_its_scores_give_the_same_report(stored, format):
    done = decoder("report", f"--ckpt_dir={stored}/digits", f"--format={format}")
    assert (
        done.stdout.replace(str(stored), "/data")
        == (stored / f"digits/report.{format}").read_text()
    )


def test_its_servers_pin_is_served(stored):
    with serving(f"--ckpt_dir={stored}/small") as server:
        assert server.ask() == (2, 2)


def test_its_unfinished_rows_are_resumed_on_their_own_checkpoint(stored):
    # The pin's directory is named after the run's path, which a real resume does not change.
    source = hashlib.sha256(f"{stored}/small/train/None".encode()).hexdigest()[:16]
    for path in sorted(stored.glob("out.jsonl.partial/checkpoint-*")):
        path.rename(path.with_name(f"checkpoint-{source}{path.suffix}"))
    done = json.loads((stored / "out.jsonl.partial/progress.json").read_text())["records"]
    written = predict(stored / "small", "in.jsonl", "out", batch_size=1)
    assert done == 256 and written.outputs("y") == [[2 * n + 2] * 2 for n in range(300)]


def test_its_graph_cache_is_read(stored, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(stored / "cache"))
    os.chmod(stored / "cache" / "tpu-decoder", 0o700)
    monkeypatch.setattr(text_format, "Parse", lambda *arguments: pytest.fail("it was parsed"))
    assert "default" in LoadInferenceGraph(stored / "small.pbtxt").subgraphs


def test_its_compiled_programs_keep_their_keys(stored):
    """The entries themselves hold for one kind of processor only."""
    assert repr((scaling().computation.digest, PAIR)) == (stored / "compile_key").read_text()


def test_its_beam_messages_are_read(stored):
    exchange = Exchange(str(stored / "beam"))
    step, prefix, stamps = exchange.get("tasks/one").fields["checkpoint"]
    assert Checkpoint(step, prefix, tuple(map(tuple, stamps))).name == "ckpt-00000061"
    assert type(exchange.get("notes/failure").error) is WrongCheckpointError
