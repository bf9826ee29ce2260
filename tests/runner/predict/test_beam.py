"""Predicting on Beam gives the bytes that one process gives."""

import ipaddress
import pickle
import re
import threading

import apache_beam as beam
import psutil
import pytest
from apache_beam.ml.inference.base import KeyedModelHandler, RunInference
from apache_beam.testing.util import assert_that, equal_to

from heartbeat.errors import BadCheckpointError, BadInputError, DeviceLostError, StoppedError
from heartbeat.threads import in_daemon_thread
from predictor import files
from runner.beam import PredictorHandler
from runner.beam import predict as beam_predict
from runner.beam.cluster import Cluster, Running
from runner.beam.exchange import Exchange, Message
from tests import runs
from tests.processes import PATIENCE, wait_for
from tests.runner.predict import support

HERE = ["--runner=DirectRunner"]
TWO_PROCESSES = ["--direct_num_workers=2"]


def test_worker_processes_give_the_same_files(run, mixed, tmp_path):
    path, expected = mixed
    assert support.on_beam(run, path, tmp_path / "out", TWO_PROCESSES).contents == expected
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.errors.jsonl", "out.jsonl"]


def test_the_local_runner_keeps_to_loopback_and_a_dead_worker_ends_the_job(run, mixed, tmp_path):
    me = psutil.Process()
    before = {connection.laddr for connection in me.net_connections()}
    earlier = set(me.children(recursive=True))
    job = in_daemon_thread(
        "job", lambda: support.on_beam(run, mixed[0], tmp_path / "out", TWO_PROCESSES)
    )

    def both_workers():
        workers = set(support.beam_workers(me)) - earlier
        return workers if len(workers) == 2 else None

    workers = wait_for(both_workers)
    listening = {c.laddr for c in me.net_connections() if c.status == psutil.CONN_LISTEN} - before
    for worker in workers:
        worker.kill()
    assert len({address.port for address in listening}) >= 6
    for address in listening:
        assert ipaddress.ip_address(address.ip.removeprefix("::ffff:")).is_loopback
    with pytest.raises(DeviceLostError, match="a Beam worker died"):
        job.result(PATIENCE)


def test_results_that_were_not_committed_are_not_worked_out_again(
    run, mixed, tmp_path, monkeypatch
):
    path, expected = mixed
    results = tmp_path / "out.jsonl.partial" / "beam" / "results"

    def stop_once_all_are_answered(done):
        wait_for(lambda: len(list(results.glob("[!.]*"))) == 5)
        raise support.Interrupted

    with pytest.raises(support.Interrupted):
        support.on_beam(run, path, tmp_path / "out", HERE, progress=stop_once_all_are_answered)
    min(results.iterdir(), key=lambda result: result.stat().st_size).unlink()
    handed = []

    def running(cluster, exchange, names, work):
        handed.extend(names)
        return Running(cluster, exchange, names, work)

    monkeypatch.setattr(beam_predict, "Running", running)
    assert support.on_beam(run, path, tmp_path / "out", HERE).contents == expected
    assert len(handed) == 1


def test_a_job_begun_in_one_process_ends_on_beam(run, mixed, tmp_path):
    path, expected = mixed
    with pytest.raises(support.Interrupted):
        support.predict(run, path, tmp_path / "out", progress=support.interrupt)
    assert support.on_beam(run, path, tmp_path / "out", HERE).contents == expected


def test_input_and_output_may_be_on_another_file_system(run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    files.gfile.makedirs("ram://predict")
    files.write_atomically("ram://predict/in.jsonl", "[1]\n[2]\n")
    written = support.on_beam(run, "ram://predict/in.jsonl", "ram://predict/out", HERE)
    assert written.outputs("y") == [2, 4]
    assert not files.names_in("ram://predict/out.jsonl.partial/beam")


def test_a_chunk_that_comes_twice_is_written_twice(run, tmp_path):
    path = support.write_rows(tmp_path / "in.jsonl", ([n] for n in range(256)))
    written = support.on_beam(run, [path, path], tmp_path / "out", HERE, batch_size=16)
    assert written.outputs("y") == list(range(0, 512, 2)) * 2


def test_a_workers_own_error_reaches_the_user(mixed, tmp_path):
    run = support.make_run(tmp_path / "run")
    next((run / "train").glob("*.data-*")).write_bytes(b"flip")
    with pytest.raises(BadCheckpointError, match="ckpt-00000002"):
        support.on_beam(run, mixed[0], tmp_path / "out", HERE)


_release = threading.Event()


def _hang(name):
    _release.wait(PATIENCE)


def test_silent_workers_are_given_up_on_and_a_signal_is_heard(tmp_path):
    exchange, stop = Exchange(str(tmp_path)), threading.Event()
    exchange.open()
    running = Running(Cluster(HERE, patience=0.2), exchange, ["one"], beam.Map(_hang))
    with pytest.raises(DeviceLostError, match="no life"):
        running.result("one", stop)
    stop.set()
    with pytest.raises(StoppedError):
        running.result("one", stop)
    _release.set()
    running.close(finished=True)


def test_half_a_message_is_no_message(tmp_path):
    exchange, message = Exchange(str(tmp_path)), Message({"a": 1}, [b"one\n", b"", b"two"])
    exchange.put("whole", message)
    assert exchange.get("whole") == message
    content = (tmp_path / "whole").read_bytes()
    for size in range(len(content)):
        (tmp_path / "cut").write_bytes(content[:size])
        assert exchange.get("cut") is None
    (tmp_path / "newer").write_bytes(content.replace(b'"version": 1', b'"version": 2'))
    with pytest.raises(BadInputError, match="different versions"):
        exchange.get("newer")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--runner=Absent"], "bad --runner"),
        (["--direct_num_worker=2"], "Beam has no option --direct_num_worker"),
        (["--direct_num_workers=two"], "invalid int value"),
    ],
)
def test_bad_options_are_refused_before_any_work(arguments, message):
    with pytest.raises(BadInputError, match=message):
        Cluster(arguments, 1)


@pytest.mark.parametrize("arguments", [HERE, ["--runner=direct"], ["--job_name=x"]])
def test_the_default_runner_is_the_one_that_downloads_nothing(arguments):
    assert type(Cluster(arguments, 1).pipeline().runner).__name__ == "FnApiRunner"


def test_the_handler_works_in_a_users_pipeline(run):
    handler = PredictorHandler(run, "y", batch_size=4, return_errors=True)
    examples = [(n, {"x": [n, 1]}) for n in range(9)] + [(9, {"x": "bad"})]

    def plain(key, result):
        is_error = isinstance(result.inference, ValueError)
        return key, result.example, "error" if is_error else float(result.inference["y"])

    with beam.Pipeline("FnApiRunner") as pipeline:
        results = pipeline | beam.Create(examples) | RunInference(KeyedModelHandler(handler))
        expected = [(n, x, 2.0 * n + 2 if n < 9 else "error") for n, x in examples]
        assert_that(results | beam.Reshuffle() | beam.MapTuple(plain), equal_to(expected))


def test_every_worker_gets_the_checkpoint_that_was_newest_at_the_start(tmp_path):
    run = support.make_run(tmp_path)
    sent = pickle.dumps(PredictorHandler(run))
    support.add_checkpoint(run, 3)
    handler = pickle.loads(sent)
    model = handler.load_model()
    (result,) = handler.run_inference([{"x": [1]}], model)
    assert (result.inference["y"], result.model_id) == (2, str(run / "train" / "ckpt-00000002"))
    with pytest.raises(ValueError, match="feed 'x' wants"):
        handler.run_inference([{"x": [1]}, {"x": None}], model)


def test_the_manuals_examples_run(tmp_path, monkeypatch, capsys):
    page = (runs.ROOT / "docs" / "predict.md").read_text()
    names = {"log_dir": str(runs.trained("case_image.Digits"))}
    monkeypatch.chdir(tmp_path)
    for example in re.findall(r"```python\n(.*?)```", page, re.S):
        exec(example, names)
    assert "ckpt-00000091" in capsys.readouterr().out
    assert (tmp_path / "out" / "digits-00001-of-00002").read_text().count("\n") == 5
