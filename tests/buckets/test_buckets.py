"""Runs that live in an object store."""

import os
import time
import urllib.parse

import numpy as np
import pytest

from predictor import Predictor, files
from predictor.checkpoints import scores
from predictor.checkpoints.follow import Follower
from runner.beam.cluster import Cluster
from runner.beam.decode import decode_on_beam
from runner.cli.beam_options import QUIET_WORKERS
from tests import runs
from tests.buckets.conftest import upload
from tests.predictor.checkpoints import folders
from tests.processes import PATIENCE, Daemon, decoder, get, metric, wait_for
from tests.runner.average.test_average import averaged
from tests.runner.decode import support as decoding
from tests.runner.decode.scorers import support
from tests.runner.decode.support import DIGITS, STEPS, qualities
from tests.runner.serve import servers

pytestmark = pytest.mark.buckets

DATA = "data-00000-of-00001"
BEST = {"keep_best": 1, "best_metric": "accuracy"}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    decoding.once(runs.trained(DIGITS), output_dir=(directory := tmp_path_factory.mktemp("local")))
    return qualities(directory)


def put(prefix, train_dir):
    for path in sorted(prefix.parent.glob(f"{prefix.name}.[di]*")):
        files.copy(str(path), f"{train_dir}/{path.name}")


def downloads(store, path):
    """How many times over a file's content has been fetched."""
    sizes = (
        size
        for method, asked, size in list(store.requests)
        if method == "GET"
        and path[5:] in urllib.parse.unquote(asked).replace("/o/", "/")
        and (store.scheme == "s3" or "alt=media" in asked)
    )
    return sum(sizes) / files.stamp(path)[0]


def test_a_run_is_scored_through_an_outage_with_each_checkpoint_downloaded_once(
    store, bucket, tmp_path, expected
):
    run = upload(runs.new_run(DIGITS, tmp_path / "run", slice(2)), f"{bucket}/run")
    with decoding.running(run, datasets=["dev", "test"], **BEST) as job:
        job.wait_for(lambda: len(job.scored_steps) == 4)
        job.wait_for(lambda: "ckpt-00000031.index" in files.names_in(f"{run}/decoder_test/best"))
        store.is_down = True
        job.wait_for(lambda: job.metric("decoder_storage_errors_total") > 2)
        assert job.metric("decoder_ready") == 0
        store.is_down = False
        assert "ckpt-00000031.index" in files.names_in(f"{run}/decoder_dev/best")
        for prefix in decoding.digits_checkpoints()[2:]:
            put(prefix, f"{run}/train")
        outcome = job.outcome()
    assert (outcome.scored, outcome.failed) == (8, 0)
    assert [downloads(store, f"{run}/train/ckpt-{s:08d}.{DATA}") for s in STEPS] == [1] * 4
    assert qualities(run) == expected
    best = max(expected, key=lambda step: expected[step]["accuracy"])
    kept = {name.partition(".")[0] for name in files.names_in(f"{run}/decoder_dev/best")}
    assert kept == {f"ckpt-{best:08d}", "ranking"}
    for name in files.names_in(f"{run}/decoder_dev"):
        if name.startswith("events."):
            files.copy(f"{run}/decoder_dev/{name}", str(tmp_path / name))
    assert decoding.event_steps(tmp_path) == STEPS
    assert decoding.once(run, **BEST).scored == 0
    assert f"step {best}" in decoder("report", "--ckpt_dir", run, "--compare=first,best").stdout


def test_an_outage_while_it_publishes_loses_nothing(store, bucket, tmp_path):
    source = f"""
    import os, time
    def score(checkpoint):
        open("{tmp_path}/began", "w").close()
        while not os.path.exists("{tmp_path}/go"):
            time.sleep(0.01)
        return {{"size": os.path.getsize(checkpoint.path)}}
    """
    run = upload(support.save_numbers(tmp_path / "run", {1: 1}), f"{bucket}/run")
    options = {"scorer": support.scorer(tmp_path, source), "checkpoint_pattern": support.PATTERN}
    with decoding.running(run, keep_best=1, best_metric="size", **options) as job:
        job.wait_for((tmp_path / "began").exists)
        files.remove(f"{run}/model_1.npz")
        store.is_down = True
        (tmp_path / "go").touch()
        job.wait_for_rejection(1, "cannot write")
        store.is_down = False
        job.wait_for_steps(1)
        job.wait_for(lambda: files.exists(f"{run}/decoder_dev/best/model_1.npz"))
    assert qualities(run) == {1: {"size": os.path.getsize(tmp_path / "run" / "model_1.npz")}}


def test_a_hugging_face_run_is_downloaded_once_and_a_small_rewrite_is_seen(
    store, bucket, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    source = """
    from safetensors.numpy import load_file
    def score(checkpoint):
        return {"sum": load_file(checkpoint.path + "/model.safetensors")["w"].sum()}
    """
    options = {"scorer": support.scorer(tmp_path, source), "keep_best": 1, "best_metric": "sum"}
    run, values = f"{bucket}/run", np.zeros(3 << 20, np.float32)
    for value in (1, 2):
        values[5000] = value
        folder = folders.save(tmp_path / "checkpoint-1", {"w": values}, 1)
        for name in ("config.json", "model.safetensors", "trainer_state.json"):
            files.copy(str(folder / name), f"{run}/checkpoint-1/{name}")
        assert decoding.once(run, **options).scored == 1
        assert decoding.once(run, **options).scored == 0
        assert qualities(run) == {1: {"sum": value}}
        if value == 1:
            assert 1 <= downloads(store, f"{run}/checkpoint-1/model.safetensors") < 1.5


def test_an_idle_poll_costs_the_same_however_long_the_run(store, tmp_path, monkeypatch):
    monkeypatch.setattr(files.DirectoryWatch, "_HERALD_SECONDS", 0)
    (empty := tmp_path / "empty").touch()
    costs = []
    for count in (3, 60):
        run = f"{store.new_bucket()}/run"
        for step in range(count):
            for suffix in (".data-00000-of-00001", ".index"):
                files.copy(str(empty), f"{run}/train/ckpt-{step}{suffix}")
            files.write_atomically(f"{run}/decoder_dev/{scores.score_file(step)}", "a: 1")
        files.copy(str(empty), f"{run}/decoder_dev/{scores.PROCESSED_FILE}")
        follower, book = Follower(run), scores.ScoreBook(run)
        for _ in range(3):
            store.requests.clear()
            assert len(follower.scan()) == len(book.scan()["dev"]) == count
        costs.append(len(store.requests))
    # gcsfs looks a name up as a file and as a folder at once, and may cancel the slower.
    assert max(costs) <= 5


def test_a_server_follows_a_bucket_and_shows_an_outage(store, bucket, tmp_path):
    run = upload(servers.new_run(tmp_path / "run", 1), f"{bucket}/run")
    with Daemon(
        "serve", "--ckpt_dir", run, *servers.PORTS[:2], "--file_system_poll_wait_seconds=0.2"
    ) as server:
        client = servers.Client(server.expect(r"REST at (\S+)")[1], None)
        server.expect("serving step 1 ")
        store.is_down = True
        wait_for(lambda: metric(client.url, "decoder_storage_errors_total"))
        wait_for(lambda: "cannot look for checkpoints" in get(client.url)[1])
        assert client.ask() == (1, 1)
        store.is_down = False
        put(servers.save(tmp_path / "run" / "train", 2), f"{run}/train")
        server.expect("serving step 2 ")
        assert client.ask() == (2, 2)
        assert downloads(store, f"{run}/train/ckpt-00000002.{DATA}") == 1
        time.sleep(1)
        assert "cannot look for checkpoints" not in get(client.url)[1]


def test_saved_models_are_scored_averaged_served_and_predicted(bucket, tmp_path):
    for step in (1, 3):
        support.export(support.Line(step), tmp_path / "run" / str(step))
    run = upload(tmp_path / "run", f"{bucket}/run")
    files.write_atomically(rows := f"{bucket}/dev.jsonl", '{"x": 1, "target": 2}\n')
    averaged(run, "last:2", mean := f"{bucket}/mean")
    decoding.once(mean, examples=support.examples(rows, "mae"))
    assert qualities(mean) == {3: {"mae": 0}}
    with Daemon("serve", "--saved_model", mean, *servers.PORTS[:2]) as server:
        server.expect("serving step 3 ")
        client = servers.Client(server.expect(r"REST at (\S+)")[1], None)
        assert client.post({"instances": [4]})[1] == {"predictions": [8]}
    done = decoder("predict", "--ckpt_dir", mean, "--input", rows, "--output", f"{bucket}/out")
    assert b'"y":2.0' in files.read_bytes(f"{bucket}/out.jsonl"), done.stderr


def test_beams_workers_fetch_their_own_checkpoints(bucket, tmp_path, expected):
    run = upload(runs.new_run(DIGITS, tmp_path / "run"), f"{bucket}/run")
    cluster = Cluster(["--direct_num_workers=2"], PATIENCE, QUIET_WORKERS)
    assert decode_on_beam(decoding.settings(run, once=True, **BEST), cluster).scored == 4
    assert qualities(run) == expected
    assert not [name for name in files.stamps_under(run) if ".partial" in name]


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_predictor_reads_a_store_that_tensorflow_cannot(bucket, tmp_path):
    with Predictor(upload(servers.new_run(tmp_path / "run", 2), f"{bucket}/run")) as model:
        assert model.Run("y", x=[[1, 1]]).tolist() == [[6, 6]]
