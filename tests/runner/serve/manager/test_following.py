"""Which checkpoint answers, as a run changes under the server."""

import errno
import gc
import math
import os
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
import tensorflow as tf
from prometheus_client.parser import text_string_to_metric_families
from tensorflow_serving.apis import prediction_log_pb2

from heartbeat.errors import BadInputError
from heartbeat.threads import in_daemon_thread
from predictor.checkpoints import scores
from predictor.checkpoints.layouts.bundle import fingerprint
from predictor.engines import calls
from predictor.engines.session_instance import SessionInstance
from runner.serve.manager import warmup
from tests.predictor.graphs import checkpoint
from tests.processes import PATIENCE, get, wait_for
from tests.runner.serve.exports import export
from tests.runner.serve.servers import MODEL, Gate, Traffic, delete, new_run, request, save, serving
from tests.runs import copy_checkpoint

ONES = {"instances": [[1, 1]]}


def score(run, step, value, label="dev", of=None):
    """Publishes a score as Lingvo does, or with `of`, a checkpoint, as our decoder does."""
    directory = run / f"decoder_{label}"
    directory.mkdir(exist_ok=True)
    if of:
        record = scores.Score(step, step, {"bleu": value}, fingerprint(str(of)))
        (directory / scores.record_file(step)).write_text(scores.record_text(record))
    (directory / ".score").write_text(f"bleu: {value}")
    os.replace(directory / ".score", directory / scores.score_file(step))


def await_label(server, label, step):
    wait_for(lambda: server.post(ONES, f"{MODEL}/labels/{label}:predict")[2] == step, label)


def write_warmup(path, *requests):
    path.parent.mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(path)) as writer:
        for each in requests:
            log = prediction_log_pb2.PredictionLog(predict_log={"request": each})
            writer.write(log.SerializeToString())


def test_it_waits_unready_for_a_first_checkpoint_even_at_step_zero(tmp_path):
    with serving(f"--ckpt_dir={new_run(tmp_path)}", ready=False) as server:
        waiting = f"waiting for a checkpoint; {tmp_path}/train is empty\n"
        wait_for(lambda: get(server.url + "/readyz") == (503, waiting))
        assert server.post(ONES)[0] == 503 and get(server.url + "/healthz")[0] == 200
        save(tmp_path / "train", 0, value=5)
        server.await_step(0)
        assert server.ask("/versions/0") == (0, 5)


@pytest.mark.parametrize("flag", ["ckpt_dir", "saved_model", "model_base_path"])
def test_it_waits_for_a_directory_that_is_not_there_yet(tmp_path, flag):
    later, staged = tmp_path / "later", tmp_path / "staged"
    with serving(f"--{flag}={later}", ready=False) as server:
        wait_for(lambda: f"there is no directory {later}" in get(server.url + "/readyz")[1])
        assert not later.exists()
        new_run(staged, 3) if flag == "ckpt_dir" else export(staged, 3)
        staged.rename(later)
        server.await_step(3)


def test_a_copy_that_arrives_index_first_is_served_only_once_it_is_whole(tmp_path):
    run = new_run(tmp_path / "run", 1)
    source = save(tmp_path / "elsewhere", 5)
    (data,) = source.parent.glob("*.data-*")
    with serving(f"--ckpt_dir={run}") as server, Traffic(server, 1, pause=0.01):
        shutil.copy(source.with_suffix(".index"), run / "train")
        assert "no data file" in server.rejection(5)
        (run / "train" / data.name).write_bytes(data.read_bytes()[:10])
        wait_for(lambda: "cut short" in server.rejection(5))
        assert server.ask() == (1, 1) and server.is_ready()
        assert server.metric("checkpoint_lag_steps") == 4
        assert list(server.monitor.backlogs()["serve"].rejected) == [5]
        (run / "train" / data.name).write_bytes(data.read_bytes())
        server.await_step(5)
        wait_for(lambda: not server.metric("checkpoints_rejected"))
        assert server.metric("checkpoint_lag_steps") == 0


def test_a_checkpoint_that_becomes_readable_without_a_visible_change_is_taken_up(tmp_path):
    run = new_run(tmp_path, 1, 2)
    (data,) = (run / "train").glob("*2.data-*")
    whole, times = data.read_bytes(), data.stat()

    def write(content):
        with data.open("r+b") as file:
            file.write(content)
        os.utime(data, ns=(times.st_atime_ns, times.st_mtime_ns))

    write(bytes([whole[0] ^ 1]))
    with serving(f"--ckpt_dir={run}") as server:
        assert "damaged" in server.rejection(2) and server.ask() == (1, 1)
        assert server.metric("checkpoint_lag_steps") == 1
        write(whole)
        server.await_step(2)


def test_nan_weights_and_another_models_weights_never_take_traffic(tmp_path):
    run = new_run(tmp_path, 1)
    with serving(f"--ckpt_dir={run}") as server, Traffic(server, 2, pause=0.005) as traffic:
        save(run / "train", 2, math.nan)
        assert "holds NaN in" in server.rejection(2)
        checkpoint(run / "train" / "ckpt-00000003", {"w": np.ones(7, "f"), "b": np.ones(2, "f")})
        assert "w has shape (7,)" in server.rejection(3)
        save(run / "train", 4)
        traffic.await_step(4)
    assert traffic.steps == {1, 4}


def test_a_checkpoint_that_is_short_of_a_shard_never_takes_traffic(tmp_path):
    run = new_run(tmp_path / "run", 1)
    parts = [
        checkpoint(tmp_path / "parts" / name, {name: np.full(shape, 2, "f")})
        for name, shape in (("w", (2, 2)), ("b", 2))
    ]
    whole = str(tmp_path / "ckpt-00000002")
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        session.run(
            tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix=whole)
        )
    first, second, index = sorted(tmp_path.glob("ckpt-*"))
    with serving(f"--ckpt_dir={run}") as server:
        for path in (first, index):
            shutil.move(path, run / "train")
        assert "only 1 of 2 data files" in server.rejection(2) and server.ask() == (1, 1)
        shutil.move(second, run / "train")
        server.await_step(2)
        assert server.ask() == (2, 2)


@pytest.mark.parametrize("has_room", [True, False])
def test_without_hard_links_or_room_a_checkpoint_deleted_mid_restore_is_whole_or_not_served(
    tmp_path, monkeypatch, has_room
):
    def refuse(code):
        def call(*arguments, **options):
            raise OSError(code, os.strerror(code))

        return call

    def delete_and_restore(version, prefix):
        if prefix.endswith("2"):
            delete(run / "train", 2)
        try:
            restore(version, prefix)
        finally:
            tried.append(prefix)

    run, restore, tried = new_run(tmp_path, 1), SessionInstance.restore, []
    monkeypatch.setattr(os, "link", refuse(errno.EPERM))
    monkeypatch.setattr(SessionInstance, "restore", delete_and_restore)
    if not has_room:
        monkeypatch.setattr(shutil, "copyfile", refuse(errno.ENOSPC))
    with serving(f"--ckpt_dir={run}") as server, Traffic(server, 1, pause=0.005) as traffic:
        traffic.await_step(1)
        save(run / "train", 2)
        wait_for(lambda: len(tried) == 2)
        if has_room:
            traffic.await_step(2)
        save(run / "train", 3)
        traffic.await_step(3)
    assert traffic.steps == ({1, 2, 3} if has_room else {1, 3})


def test_rejected_checkpoints_are_not_left_open(tmp_path):
    run = new_run(tmp_path, 1)
    gc.disable()
    try:
        with serving(f"--ckpt_dir={run}") as server:
            save(run / "train", 2, math.nan)
            server.rejection(2)
            save(run / "train", 3)
            server.await_step(3)
            held = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
            assert not [path for path in held if "ckpt-00000002" in path and str(run) in path]
    finally:
        gc.enable()


def test_a_checkpoint_that_turns_a_recent_request_into_nan_never_takes_traffic(tmp_path):
    run = new_run(tmp_path, 1)
    with serving(f"--ckpt_dir={run}") as server:
        server.post({**ONES, "signature_name": "root"})
        server.post(b'{"instances": [[NaN, 1]]}')
        save(run / "train", 2, value=-1)
        assert "NaN in output 'y' of a warm-up of 'root'" in server.rejection(2)
        save(run / "train", 3)
        server.await_step(3)


def test_a_warm_up_file_guards_even_the_first_checkpoint(tmp_path):
    run = new_run(tmp_path, 1)
    save(run / "train", 2, value=-1)
    write_warmup(run / warmup.FILE_NAME, request("root", x=np.ones((1, 2), "f")))
    with serving(f"--ckpt_dir={run}") as server:
        assert server.ask() == (1, 1) and "NaN" in server.rejection(2)
    with serving(f"--ckpt_dir={run}", "--noenable_model_warmup") as server:
        assert server.ask() == (2, -1)


def test_even_the_first_request_finds_its_call_built(tmp_path, monkeypatch):
    with serving(f"--ckpt_dir={new_run(tmp_path, 1)}") as server:
        monkeypatch.delattr(calls, "make_callable")
        assert server.ask() == (1, 1)
        assert server.post({"inputs": [[1, 1]], "signature_name": "both"})[0] == 200


def test_a_bad_warm_up_file_is_named_at_the_start(tmp_path):
    run, path = new_run(tmp_path, 1), tmp_path / "warm"
    for make, message in (
        (lambda: None, "cannot read .*warm"),
        (lambda: path.write_text("a line of text, not a record"), "cannot read .*warm"),
        (lambda: write_warmup(path, request(z=1.0)), "record 1 of .* missing feed 'x'"),
    ):
        make()
        with (
            pytest.raises(BadInputError, match=message),
            serving(f"--ckpt_dir={run}", f"--warmup_file={path}"),
        ):
            pass


class SlowFirstCall(Gate):
    """The first call with each set of weights waits until it is let through."""

    def __init__(self):
        super().__init__()
        self.warm = {3.0}

    def _pass(self, value):
        if (weights := float(value[0, 0])) not in self.warm and weights % 3 == 0:
            super()._pass(value)
            self.warm.add(weights)
        return value


def test_ten_swaps_are_each_warmed_while_the_old_version_answers(tmp_path):
    gate = SlowFirstCall()
    run = new_run(tmp_path, 1, graph=gate.build)
    with serving(f"--ckpt_dir={run}", "--noenable_batching") as server, Traffic(server) as traffic:
        traffic.await_step(1)
        for step in range(2, 12):
            gate.open.clear()
            save(run / "train", step)
            wait_for(lambda: len(gate.calls) == step - 1)  # noqa: B023
            assert server.ask() == (step - 1, step - 1) and server.is_ready()
            assert server.states()[step]["state"] == "LOADING"
            gate.open.set()
            traffic.await_step(step)
        wait_for(lambda: server.metric("swaps_total") == 10)
    assert len(gate.calls) == 10


def test_a_request_keeps_its_version_across_swaps(tmp_path):
    gate = Gate()
    run = new_run(tmp_path, 1, graph=gate.build)
    with serving(f"--ckpt_dir={run}") as server:
        gate.open.clear()
        slow = in_daemon_thread("caller", server.ask)
        wait_for(lambda: gate.calls)
        for step in (2, 3):
            save(run / "train", step)
            server.await_step(step)
        assert server.states()[1]["state"] == "UNLOADING"
        gate.open.set()
        assert slow.result(PATIENCE) == (1, 1)
        wait_for(lambda: server.states()[1]["state"] == "END")


def test_200_swaps_leave_threads_descriptors_pins_and_series_level(tmp_path):
    run = new_run(tmp_path, 1)
    sources = save(tmp_path / "a", 1, 1), save(tmp_path / "b", 1, 0)
    process = psutil.Process()

    def levels():
        server.post({**ONES, "signature_name": "root"})
        families = text_string_to_metric_families(get(server.url + "/metrics")[1])
        series = sum(len(family.samples) for family in families)
        return np.array(
            [series, process.num_threads(), process.num_fds(), process.memory_info().rss]
        )

    flags = f"--ckpt_dir={run}", "--file_system_poll_wait_seconds=0.005"
    with serving(*flags) as server, Traffic(server, 2, lambda step: step % 2, 0.005) as traffic:
        for step in range(2, 202):
            copy_checkpoint(sources[1 - step % 2], run / "train", step)
            delete(run / "train", step - 1)
            traffic.await_step(step)
            if step == 50:
                early = levels()
        assert (levels() - early <= [0, 6, 6, 30e6]).all()
        assert len(list((run / "serve_pins" / "v1-0").iterdir())) <= 3
        for subgraph in ("default", "root"):
            assert server.metric("predict_latency_seconds_count", subgraph=subgraph)
            assert server.metric("request_latency_seconds_count", subgraph=subgraph, status="OK")
        assert server.metric("served_step") == 201 and server.metric("build_info") == 1


def test_it_keeps_serving_what_the_trainer_deletes_but_follows_a_restarted_trainer(tmp_path):
    run = new_run(tmp_path, 10, 30)
    with serving(f"--ckpt_dir={run}") as server:
        delete(run / "train", 30)
        save(run / "train", 40, math.nan)
        server.rejection(40)
        assert server.ask() == (30, 30)
        delete(run / "train", 40)
        save(run / "train", 20)
        server.await_step(20)


def test_a_checkpoint_overwritten_under_its_name_is_reloaded_only_if_it_is_sound(tmp_path):
    run = new_run(tmp_path, 1, 2)
    with serving(f"--ckpt_dir={run}") as server:
        save(run / "train", 2, math.nan)
        wait_for(lambda: "NaN" in server.monitor.backlogs()["serve"].rejected.get(2, ""))
        assert server.ask() == (2, 2)
        save(run / "train", 2, 7)
        wait_for(lambda: server.ask() == (2, 7))


def test_best_moves_only_for_a_better_score_and_survives_deletion_and_restart(tmp_path):
    run = new_run(tmp_path, 1, 2)
    flags = f"--ckpt_dir={run}", "--follow=best:bleu"
    with serving(*flags, ready=False) as server:
        await_label(server, "latest", 2)
        assert server.post(ONES)[0] == 503 and "score for 'bleu'" in get(server.url + "/readyz")[1]
        score(run, 1, 0.5)
        server.await_step(1)
        score(run, 2, 0.7, of=run / "train" / "ckpt-00000002")
        server.await_step(2)
        delete(run / "train", 2)
        for step, value in ((3, 0.6), (4, 0.7), (5, math.nan)):
            score(run, step, value)
            score(run, step, 0.99, "test")
            save(run / "train", step)
            await_label(server, "latest", step)
            assert server.ask() == server.ask("/labels/best") == (2, 2)
        assert server.ask("/versions/5") == (5, 5) and server.metric("swaps_total") == 1
    with serving(*flags) as server:
        assert server.ask() == (2, 2)
    with serving(*flags, "--dataset=Test", "--version_labels=") as server:
        assert server.ask() == (3, 3) and list(server.states()) == [3]


def test_best_is_found_where_the_decoder_keeps_it_and_must_be_what_was_scored(tmp_path):
    run, output = new_run(tmp_path / "run", 2, 3), tmp_path / "output"
    (output / "decoder_dev").mkdir(parents=True)
    score(output, 1, 0.2, of=save(output / "decoder_dev" / "best", 1))
    score(output, 2, 0.1, of=save(tmp_path / "before it was overwritten", 2, value=9))
    score(output, 3, 0.3)
    flags = "--best_metric=bleu", "--best_lower_is_better", f"--output_dir={output}"
    with serving(f"--ckpt_dir={run}", *flags) as server:
        await_label(server, "best", 1)
        assert server.ask() == (3, 3) and not (run / "serve_pins").exists()


def test_a_step_pins_or_rolls_back(tmp_path):
    run = new_run(tmp_path, 1, 2)
    with serving(f"--ckpt_dir={run}", "--follow=1") as server:
        save(run / "train", 1, value=9)
        save(run / "train", 3)
        await_label(server, "latest", 3)
        assert server.ask() == (1, 1)
    with serving(f"--ckpt_dir={run}/train/ckpt-00000002") as server:
        assert server.ask() == (2, 2)


def test_servers_that_share_a_run_keep_their_own_pins(tmp_path):
    run = new_run(tmp_path, 1, 2)
    with serving(f"--ckpt_dir={run}", "--follow=1"), serving(f"--ckpt_dir={run}"):
        assert len(list(run.glob("serve_pins/*/*/ckpt-00000002.index"))) >= 1
        assert len(list(run.glob("serve_pins/v1-0/*/ckpt-00000001.index"))) == 1
        assert len(list(run.glob("serve_pins/v1-1/*/*.index"))) == 1


def test_a_run_that_cannot_be_written_is_pinned_elsewhere(tmp_path):
    run = new_run(tmp_path, 1)
    # Permissions would not stop root.
    (run / "serve_pins").touch()
    with serving(f"--ckpt_dir={run}") as server:
        assert server.ask() == (1, 1)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--follow=3", "no step 3 to serve; the newest are: 1, 5"),
        ("--follow=best:blue", "has the metric 'blue'; they have: bleu"),
        ("--follow=best", "follow best:METRIC, since no decoder keeps the best by one of: bleu"),
        ("--follow=best:", "must be latest, best, best:METRIC or a step"),
        ("--pad_values=idz:0", "--pad_values names 'idz'"),
        ("--pad_values=ids:0.5", "no value for feed 'ids'"),
        ("--batch_safe=nope", "--batch_safe names 'nope'"),
        ("--allowed_batch_sizes=8,4", "must rise"),
        ("--saved_model=x", "pass one of"),
        (f"--ckpt_dir={__file__}", "neither a directory nor a checkpoint"),
        ("--model_name=a/b", "without '/'"),
        ("--tls_cert_file=x", "--tls_key_file is needed"),
    ],
)
def test_what_waiting_cannot_cure_fails_at_the_start(tmp_path, flag, message):
    run = new_run(tmp_path, 1, 5)
    score(run, 1, 0.5)
    with pytest.raises(BadInputError, match=message), serving(f"--ckpt_dir={run}", flag):
        pass


def test_a_run_of_another_model_fails_at_the_start(tmp_path):
    checkpoint(new_run(tmp_path) / "train" / "ckpt-00000001", {"other": np.ones(1, "f")})
    with pytest.raises(BadInputError, match="w is missing"), serving(f"--ckpt_dir={tmp_path}"):
        pass
