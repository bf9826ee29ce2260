"""Which checkpoint a job takes, and for how long it can be read."""

import contextlib
import io
import os
import shutil

import numpy as np
import pytest
import tensorflow as tf

from heartbeat.errors import BadInputError
from runner.rows.checkpoint import held
from runner.rows.writer import ResumableRows, StreamRows
from tests.predictor.graphs import checkpoint

FAR = "a-cloud-tpu"


def write(run, step):
    return checkpoint(run / "train" / f"ckpt-{step}", {"step": np.int64(step)})


def read(prefix):
    return str(tf.train.load_variable(prefix, "step"))


def stream():
    return StreamRows([io.BytesIO()], "memory")


def test_the_newest_whole_checkpoint_is_taken(tmp_path):
    with pytest.raises(BadInputError, match="no checkpoint"), held(str(tmp_path), stream(), ""):
        pass
    write(tmp_path, 1)
    write(tmp_path, 2)
    os.remove(f"{write(tmp_path, 3)}.data-00000-of-00001")
    with held(str(tmp_path), stream(), "") as prefix:
        assert prefix == f"{tmp_path}/train/ckpt-2"


def test_a_worker_reads_a_pin_in_the_run_and_only_dead_jobs_lose_theirs(tmp_path):
    write(tmp_path, 1)
    (tmp_path / "generate_pins" / "v1-killed" / "pin").mkdir(parents=True)
    with held(str(tmp_path), stream(), FAR) as first, held(str(tmp_path), stream(), FAR) as second:
        for path in tmp_path.glob("train/*"):
            path.unlink()
        assert first.startswith(f"{tmp_path}/generate_pins/")
        assert (read(first), read(second)) == ("1", "1")
    assert os.listdir(tmp_path) == ["train"]


@pytest.mark.parametrize("worker", ["", FAR])
def test_without_hard_links_a_resumed_job_still_takes_its_own(worker, tmp_path, monkeypatch):
    def refuse(source, target):
        raise OSError("Invalid cross-device link")

    monkeypatch.setattr(os, "link", refuse)
    for step in (1, 2):
        write(tmp_path, step)
        with (
            contextlib.closing(ResumableRows([str(tmp_path / "out.tsv")])) as rows,
            held(str(tmp_path), rows, worker) as prefix,
        ):
            assert read(prefix) == "1"
            rows.commit([b"prompt"], [b"row\n"])


def test_a_resumed_job_does_not_take_a_pin_that_was_written_through(tmp_path):
    def prefix_taken():
        with (
            contextlib.closing(ResumableRows([str(tmp_path / "out.tsv")])) as rows,
            held(str(tmp_path), rows, "") as prefix,
        ):
            rows.commit([b"prompt"], [b"row\n"])
            return prefix

    write(tmp_path, 1)
    write(tmp_path / "other", 9)
    pin = prefix_taken()
    assert prefix_taken() == pin
    for path in tmp_path.glob("other/train/ckpt-9.*"):
        shutil.copyfile(path, tmp_path / "train" / path.name.replace("-9", "-1", 1))
    # The original's fingerprint then refuses the rows that are there.
    assert prefix_taken() == f"{tmp_path}/train/ckpt-1" and not os.path.exists(f"{pin}.index")
