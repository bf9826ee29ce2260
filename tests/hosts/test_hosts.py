"""Whole commands over two and four hosts, against transformers' answers."""

import json
import shutil
import signal
import subprocess

import numpy as np
import pytest

from predictor.backends import CpuBackend
from predictor.checkpoints.scores import ScoreBook
from predictor.generation.requests import Request
from tests.hosts.conftest import address
from tests.language import adapters
from tests.language.support import ENDLESS, checkpoint, edited, folder, made, running
from tests.processes import get, metric, wait_for

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(1500)]

LOST = 75


def add(run, step, source=None, *weights):
    run.mkdir(exist_ok=True)
    return edited(checkpoint(source or step), run / f"checkpoint-{step}", *weights)


def rows():
    return list(map(json.loads, (made("fine_tune")[0] / "dev.jsonl").read_text().splitlines()))


def assert_answers_as(client, step, source=None):
    for row, right in zip(
        rows()[:2], made("fine_tune")[1][str(source or step)]["answers"], strict=False
    ):
        asked = {"messages": row["messages"], "max_tokens": 24, "temperature": 0}
        done = client.chat.completions.create(model="run", **asked)
        assert (done.system_fingerprint, done.choices[0].message.content) == (f"step-{step}", right)


def logprobs(client, ids):
    done = client.completions.create(
        model="default", prompt=ids, max_tokens=0, echo=True, logprobs=0
    )
    return done.choices[0].logprobs.token_logprobs[1:]


def await_step(hosts, step):
    wait_for(lambda: hosts[0].is_ready() and metric(hosts[0].url, "decoder_served_step") == step)


def exit_codes(hosts):
    return [host.wait() for host in hosts]


def test_four_hosts_follow_a_run_through_a_swap_and_a_killed_host(tmp_path, serve):
    add(run := tmp_path / "run", 80)
    hosts, client = serve(4, run)
    assert_answers_as(client, 80)
    assert [host.listens_on() for host in hosts] == [{address(index)} for index in range(4)]

    asked = {"model": "run", "prompt": [7] * 10, "seed": 1, **ENDLESS}
    before = [host.bytes_read() for host in hosts]
    stream = client.completions.create(**asked | {"max_tokens": 30}, stream=True)
    size = (add(run, 240) / "model.safetensors").stat().st_size
    await_step(hosts, 240)
    assert {chunk.system_fingerprint for chunk in stream} == {"step-80"}
    assert_answers_as(client, 240)
    # A quarter, but for the norms, and for the two KV heads, each of which is on two hosts.
    for host, then in zip(hosts[1:], before[1:], strict=True):
        assert 0.24 < (host.bytes_read() - then) / size < 0.33

    stream = client.completions.create(**asked, stream=True)
    next(stream)
    hosts[2].kill()
    with pytest.raises(Exception, match=r"host 2|unloaded|closed|Connection"):
        list(stream)
    assert exit_codes(hosts) == [LOST, LOST, -signal.SIGKILL, LOST]
    assert "host 2 has gone" in hosts[0].output

    add(run, 320, 160)
    hosts, client = serve(4, run)
    assert_answers_as(client, 320, 160)
    for host in hosts:
        host.send(signal.SIGTERM)
    assert exit_codes(hosts) == [0] * 4


def test_a_checkpoint_that_one_host_cannot_use_is_used_by_none(tmp_path, serve):
    def nan_on_the_last_host(tensors):
        tensors["model.layers.1.mlp.down_proj.weight"][0, -1] = np.nan

    add(run := tmp_path / "run", 80)
    hosts, client = serve(2, run)
    add(run, 160, 160, nan_on_the_last_host)
    hosts[0].expect("on host 1, checkpoint-160 holds NaN in 1/mlp.down_proj.weight")
    assert_answers_as(client, 80)
    add(run, 240)
    await_step(hosts, 240)
    assert_answers_as(client, 240)

    # A host that is told to stop lets the requests finish. The group is then to be restarted.
    asked = ENDLESS | {"model": "run", "prompt": [7], "max_tokens": 100}
    stream = client.completions.create(**asked, stream=True)
    hosts[1].send(signal.SIGTERM)
    assert list(stream)[-1].choices[0].finish_reason == "length"
    assert exit_codes(hosts) == [LOST, 0]


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_host_ends_every_process(tmp_path, serve, frozen):
    add(run := tmp_path / "run", 80)
    hosts, client = serve(2, run, "--heartbeat_timeout=10")
    stream = client.completions.create(model="run", prompt=[7], stream=True, **ENDLESS)
    next(stream)
    hosts[frozen].send(signal.SIGSTOP)
    if frozen:
        assert "host 1" in wait_for(lambda: (r := get(f"{hosts[0].url}/readyz"))[0] == 503 and r[1])
    assert hosts[1 - frozen].wait() == LOST
    hosts[frozen].send(signal.SIGCONT)
    assert hosts[frozen].wait() == LOST
    stream.close()


@pytest.mark.parametrize("killed", [0, 1])
def test_scoring_loses_nothing_to_a_killed_host_and_scores_nothing_twice(tmp_path, start, killed):
    (dev := tmp_path / "dev.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows() * 10))
    add(run := tmp_path / "run", 80)
    flags = f"--ckpt_dir={run}", f"--examples={dev}", "--metrics=loss"
    flags += (f"--on_score=cat >> {tmp_path}/told",)
    hosts = start(2, *flags)
    wait_for(lambda: hosts[0].is_ready() and (tmp_path / "told").exists(), "a score", 600)
    add(run, 160)
    hosts[1].expect("share of .*checkpoint-160")
    hosts[killed].kill()
    assert hosts[1 - killed].wait() == LOST
    assert "reject" not in hosts[0].output and "not scored" not in hosts[0].output

    add(run, 240)
    again = start(2, *flags, "--once")
    assert exit_codes(again) == [0, 0]
    scores, right = ScoreBook(str(run)).scan()["dev"], made("fine_tune")[1]
    for step in (80, 160, 240):
        assert scores[step].quality["loss"] == pytest.approx(right[str(step)]["loss"], rel=2e-3)
        assert (hosts[0].output + again[0].output).count(f"dev  step {step} ") == 1


def test_generate_resumes_after_a_killed_host(tmp_path, start):
    add(run := tmp_path / "run", 240)
    lines = [json.dumps({"messages": row["messages"]}) + "\n" for row in rows()]
    flags = "generate", f"--ckpt_dir={run}", "--input=-", "--input_format=jsonl", "--max_tokens=24"
    flags += (f"--output={tmp_path}/out.jsonl",)
    hosts = start(2, *flags, stdin=subprocess.PIPE)
    print(*lines[:5], sep="", end="", file=hosts[0].popen.stdin, flush=True)
    wait_for(lambda: hosts[0].is_ready() and metric(hosts[0].url, "decoder_rows_total") == 5)
    hosts[1].kill()
    assert hosts[0].wait() == LOST
    again = start(2, *flags, stdin=subprocess.PIPE)
    again[0].popen.stdin.writelines(lines)
    for host in (*hosts, *again):
        host.popen.stdin.close()
    assert exit_codes(again) == [0, 0] and "resuming after 5 rows" in again[0].output
    found = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [row["continuation"] for row in found] == made("fine_tune")[1]["240"]["answers"]


def test_generate_writes_nothing_but_its_rows_to_standard_output(tmp_path, start):
    add(run := tmp_path / "run", 240)
    (prompts := tmp_path / "in.txt").write_text(rows()[0]["messages"][0]["content"] + "\n")
    flags = f"--ckpt_dir={run}", f"--input={prompts}", "--chat", "--output_format=jsonl"
    hosts = start(2, "generate", *flags, stdout_of_host_0=tmp_path / "out")
    assert exit_codes(hosts) == [0, 0]
    row = json.loads((tmp_path / "out").read_text())
    assert row["continuation"] == made("fine_tune")[1]["240"]["answers"][0]


def test_adapters_and_a_grammar_work_on_two_hosts_of_two_chips(tmp_path, serve):
    hosts, client = serve(2, run := adapters.run_of(tmp_path / "run", "patterns"), chips=2)
    for step, name in enumerate(["patterns", "dora", "tokens"], 1):
        if step > 1:
            adapters.with_settings(name, run / f"checkpoint-{step}")
        await_step(hosts, step)
        adapters.assert_as_in_peft(name, logprobs(client, adapters.answers(name)["ids"]))
    assert "host 0 reads all of" not in hosts[0].output
    schema = {"name": "colour", "schema": {"enum": ["red", "blue"]}}
    done = client.chat.completions.create(
        model="default",
        messages=rows()[0]["messages"],
        response_format={"type": "json_schema", "json_schema": schema},
        frequency_penalty=0.5,
    )
    assert json.loads(done.choices[0].message.content) in ("red", "blue")


def test_int8_is_rounded_as_on_one_host(tmp_path, serve, monkeypatch):
    monkeypatch.setattr(CpuBackend, "prompt_sizes", (32,))
    ids = made("families")[1]["gpt2"]["ids"][:40]
    _, client = serve(2, shutil.copytree(folder("gpt2"), tmp_path / "model"), "--dtype=int8")
    with running(folder("gpt2"), chips=2, dtype="int8") as engine:
        (alone,) = engine.complete(Request(ids, 0, scored_from=1))
    right = [token.logprob for token in alone.prompt_tokens]
    np.testing.assert_allclose(logprobs(client, ids), right, atol=1e-4)


def test_a_host_that_cannot_see_the_run_is_sent_its_share(tmp_path, serve):
    add(run := tmp_path / "run", 80)
    (empty := tmp_path / "empty").mkdir()
    hosts, client = serve(2, run, mounts={1: (empty, run)})
    assert "not every host can see it" in hosts[0].output
    assert_answers_as(client, 80)


def test_a_host_that_sees_other_weights_is_found_out(tmp_path, start):
    add(run := tmp_path / "run", 80)
    add(stale := tmp_path / "stale", 80, 160)
    (tmp_path / "in.txt").write_text("say sea\n")
    flags = f"--ckpt_dir={run}", f"--input={tmp_path}/in.txt"
    hosts = start(2, "generate", *flags, mounts={1: (stale, run)})
    codes = exit_codes(hosts)
    assert codes[0] == codes[1] != 0 and "host 1 sees other weights" in hosts[0].output


def test_a_model_that_cannot_be_split_is_refused(tmp_path, start):
    from tests.runner.serve.servers import new_run

    hosts = start(2, "serve", f"--ckpt_dir={new_run(tmp_path / 'run', 1)}", "--port=-1")
    assert exit_codes(hosts) == [2, 2]
    assert "only a decoder-only language model runs on several hosts" in hosts[0].output
