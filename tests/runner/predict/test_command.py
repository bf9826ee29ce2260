"""`decoder predict` as a process."""

import json
import os
import re
import signal
import subprocess

import psutil
import pytest

from runner.cli import main
from tests import runs
from tests.processes import Daemon, decoder, get, metric, wait_for
from tests.runner.decode import support as decoding
from tests.runner.predict import support


def test_a_killed_job_resumes_and_each_row_lands_once(run, mixed, tmp_path):
    path, expected = mixed
    lines = path.read_text().splitlines(keepends=True)
    arguments = "predict", "--ckpt_dir", run, "--input=-", "--input_format=jsonl"
    arguments += "--output", tmp_path / "out"
    with Daemon(*arguments, "--metrics_port=0", stdin=subprocess.PIPE) as job:
        job.popen.stdin.write("".join(lines[:2500]))
        job.popen.stdin.flush()
        url = job.url
        wait_for(lambda: metric(url, "decoder_rows_total") == 2048)
        assert metric(url, "decoder_rows_total", outcome="failed") == 21
    job.popen.stdin.close()
    assert not (tmp_path / "out.jsonl").exists()

    done = decoder(*arguments, "--", "--runner=DirectRunner", input="".join(lines))
    assert done.returncode == 1, done.stderr
    assert "resuming after 2,048 rows" in done.stderr
    assert "handing 3 chunks to Beam" in done.stderr
    assert f"52 of 5,000 rows failed; see {tmp_path}/out.errors.jsonl" in done.stderr
    assert "Traceback" not in done.stderr
    renamed = [content.replace(os.fsencode(path), b"standard input") for content in expected]
    assert support.Files(tmp_path / "out").contents == renamed


def test_the_status_page_says_that_rows_failed(run, mixed, tmp_path):
    arguments = "--input=-", "--input_format=jsonl", "--output", tmp_path / "out"
    with Daemon(
        "predict", "--ckpt_dir", run, *arguments, "--metrics_port=0", stdin=subprocess.PIPE
    ) as job:
        assert get(job.url)[0] == 200
        with job.popen.stdin as rows:
            rows.writelines([*mixed[0].read_text().splitlines(keepends=True)[:2], "{}\n"])
        wait_for(lambda: re.search(r"has failed \(\d of 3 rows failed", get(job.url)[1]))
        assert job.wait() == 1


def test_rows_go_to_standard_output(run):
    arguments = "--subgraph=text", "--fetch=length", "--input=-", "--input_format=text"
    done = decoder("predict", "--ckpt_dir", run, *arguments, "--output=-", input="one\nthree\n")
    assert done.returncode == 0, done.stderr
    assert list(map(json.loads, done.stdout.splitlines())) == [
        {"file": "standard input", "line": 1, "outputs": {"length": 3}},
        {"file": "standard input", "line": 2, "outputs": {"length": 5}},
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--input=in.jsonl --output=out", "either --ckpt_dir or --saved_model"),
        ("--saved_model=m --model=a.B --input=in.jsonl --output=out", "--model does not go with"),
        ("--ckpt_dir=run --input=absent.jsonl --output=out", "there is no file absent.jsonl"),
        ("--ckpt_dir=run --input=*.jsonl --output=in", "both an input and an output"),
        ("--ckpt_dir=run --input=in.jsonl --output=results/", "is a prefix"),
        ("--ckpt_dir=run --input=- --input_format=tfrecord --output=out", "not from a pipe"),
        ("--ckpt_dir=run --input=in.jsonl --output=- -- --runner=Direct", "workers need files"),
    ],
)
def test_bad_flags_exit_with_2(arguments, message, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(main.console, "set_up", lambda verbose: None)
    (tmp_path / "in.jsonl").write_text("[1]\n")
    assert main.run(["predict", *arguments.split()]) == 2
    assert message in caplog.text
    assert os.listdir(tmp_path) == ["in.jsonl"]


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["term", "kill"])
def test_a_job_on_beam_that_is_ended_leaves_no_worker_and_resumes(run, tmp_path, how):
    path = support.write_rows(tmp_path / "in.jsonl", support.mixed_rows(100_000))
    arguments = "predict", "--ckpt_dir", run, "--input", path, "--output", tmp_path / "out"
    with Daemon(*arguments, "--", "--direct_num_workers=2") as job:
        wait_for((tmp_path / "out.jsonl.partial" / "progress.json").exists)
        workers = list(support.beam_workers(psutil.Process(job.popen.pid)))
        job.send(how)
        assert job.wait() == (0 if how == signal.SIGTERM else -how)
    assert len(workers) == 2
    wait_for(lambda: not any(map(_is_running, workers)), "the workers to end")
    done = decoder(*arguments)
    assert "resuming after" in done.stderr
    expected = support.predict(run, path, tmp_path / "undisturbed").contents
    assert support.Files(tmp_path / "out").contents == expected


def _is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_the_decoder_takes_beams_options_beside_lingvos_flags(tmp_path):
    run = runs.new_run(decoding.DIGITS, tmp_path / "run")
    flags = "--once", "--dataset=dev,test", "--noenable_asserts"
    done = decoder("--ckpt_dir", run, *flags, "--", "--direct_num_workers=2")
    assert done.returncode == 0, done.stderr
    steps = [int(line.split()[2]) for line in done.stdout.splitlines()]
    assert steps == sorted(decoding.STEPS * 2)
