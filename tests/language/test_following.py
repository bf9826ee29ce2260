"""A fine-tuning run of transformers' own Trainer: scored, and served as it goes."""

import csv
import json
import math
import os
import shutil

import numpy as np
import pytest

from predictor.engines.pjrt.runtime import Runtime
from tests.language.support import ENDLESS, SMALL, checkpoint, client_of, edited, made, overflow
from tests.processes import Daemon, decoder, wait_for
from tests.runner.decode.support import qualities
from tests.runner.serve.exports import available, entry, export, times, write_config
from tests.runner.serve.servers import serving


def add(run, step, source=None, *weights, **config):
    run.mkdir(exist_ok=True)
    return edited(checkpoint(source or step), run / f"checkpoint-{step}", *weights, **config)


def rows():
    return [
        json.loads(line) for line in (made("fine_tune")[0] / "dev.jsonl").read_text().splitlines()
    ]


def test_each_checkpoint_gets_the_loss_and_the_answers_of_transformers(tmp_path):
    (run := tmp_path / "run").mkdir()
    path, right = made("fine_tune")
    flags = f"--examples={path}/dev.jsonl", "--keep_best=1", "--best_metric=loss", "--max_tokens=24"
    with Daemon(f"--ckpt_dir={run}", *flags, *SMALL) as daemon:
        daemon.expect("waiting for a training run")
        for step in (80, 160, 240):
            add(run, step)
            daemon.expect(f"step {step} ")
        assert daemon.wait() == 0
    for step, found in qualities(run).items():
        loss, answers = right[str(step)]["loss"], right[str(step)]["answers"]
        exact = np.mean(
            [a.strip() == row["target"] for a, row in zip(answers, rows(), strict=True)]
        )
        assert found.pop("chrf") > 0
        expected = {"loss": loss, "perplexity": math.exp(loss), "exact_match": exact}
        assert found == pytest.approx(expected, rel=2e-3)
    compared = decoder("report", f"--ckpt_dir={run}", "--compare=80,240", "--format=json")
    assert compared.returncode == 0, compared.stderr
    scores = json.loads(compared.stdout)["scores"]
    assert scores["loss"]["interval"] and scores["perplexity"]["lower_is_better"]
    assert scores["perplexity"]["interval"]

    best = min(right, key=lambda step: right[step]["loss"])
    with serving(f"--ckpt_dir={run}", "--follow=best:loss", *SMALL) as server:
        client, asked = client_of(server), {"messages": rows()[0]["messages"], "max_tokens": 24}
        wait_for(lambda: len(client.models.list().data) == 3)
        for model, step in (("run", best), ("run@latest", "240"), ("default@240", "240")):
            done = client.chat.completions.create(model=model, temperature=0, **asked)
            assert done.system_fingerprint == f"step-{step}"
            assert done.choices[0].message.content == right[step]["answers"][0]
    for folder in run.glob("checkpoint-*"):
        shutil.rmtree(folder)
    shutil.rmtree(run / "serve_pins")
    with serving(f"--ckpt_dir={run}", "--follow=best", *SMALL) as server:
        done = client_of(server).chat.completions.create(model="run", temperature=0, **asked)
        assert done.choices[0].message.content == right[best]["answers"][0]


def test_a_late_tokenizer_is_waited_for_and_each_checkpoint_has_its_own_template(tmp_path):
    (path, right), run = made("fine_tune"), tmp_path / "run"
    names = "chat_template.jinja", "tokenizer_config.json", "tokenizer.json"
    first, second = add(run, 80), add(run, 81, 80)
    for name in names:
        (first / name).unlink()
    template = second / "chat_template.jinja"
    template.write_text(template.read_text().replace("<|turn|>", "### "))
    flags = f"--ckpt_dir={run}", f"--examples={path}/dev.jsonl", "--metrics=loss"
    with Daemon(*flags, *SMALL) as daemon:
        daemon.expect("checkpoint-80 has no tokenizer yet")
        for name in names:
            shutil.copy(checkpoint(80) / name, run)
        wait_for(lambda: len(qualities(run)) == 2)
        assert daemon.stop() == 0
    losses = {step: found["loss"] for step, found in qualities(run).items()}
    assert losses[80] == pytest.approx(right["80"]["loss"], rel=2e-3) != losses[81]


def test_examples_may_be_chats_prompts_or_texts_in_any_table(tmp_path):
    def scores(name, *flags):
        output = tmp_path / f"out-{name}"
        done = decoder(
            *(f"--ckpt_dir={model}", f"--output_dir={output}", f"--examples={tmp_path / name}"),
            *("--once", *SMALL, *flags),
        )
        return qualities(output)[1] if done.returncode == 0 else done.stderr

    # A model's own folder, with links for files, as the hub's cache has it.
    (model := tmp_path / "model").mkdir()
    for file in checkpoint(80).glob("*"):
        if file.name != "trainer_state.json":
            os.symlink(file, model / file.name)
    chats = [[*row["messages"], {"role": "assistant", "content": row["target"]}] for row in rows()]
    with open(tmp_path / "chats.csv", "w", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([["Messages"], *([json.dumps(c)] for c in chats)])
    prompts = [
        {
            "prompt": f"<|turn|>user\n{r['messages'][0]['content']}</s><|turn|>assistant\n",
            "target": r["target"],
        }
        for r in rows()
    ]
    (tmp_path / "prompts.json").write_text(json.dumps(prompts, indent=1))
    loss = {"loss": pytest.approx(made("fine_tune")[1]["80"]["loss"], rel=2e-3)}
    assert scores("chats.csv", "--metrics=loss") == scores("prompts.json", "--metrics=loss") == loss
    (tmp_path / "texts.jsonl").write_text('{"text": "say sea"}\n{"text": "red sky"}\n')
    assert set(scores("texts.jsonl")) == {"loss", "perplexity"}
    (tmp_path / "bad.jsonl").write_text('{"text": "say sea"}\n{"prompt": "red sky"}\n')
    assert "bad.jsonl, line 2: the row has no target" in scores("bad.jsonl")


def test_a_swap_compiles_nothing_and_a_stream_ends_on_its_own_weights(tmp_path, gate, monkeypatch):
    run, asked = tmp_path / "run", {"model": "run", "prompt": [7] * 100, "seed": 1, **ENDLESS}
    add(run, 80)
    with serving(f"--ckpt_dir={run}", *SMALL) as server:
        client = client_of(server)
        old = client.completions.create(**asked).choices[0].text
        monkeypatch.setattr(Runtime, "compile_jax", None)
        gate.clear()
        gate.passes.release()
        stream = client.completions.create(**asked, stream=True)
        chunks = [next(stream)]
        add(run, 240)
        # A step at a time, so that the stream is still going when the swap has been made.
        wait_for(lambda: server.metric("served_step") == 240 or gate.passes.release())
        shutil.rmtree(run / "checkpoint-80")
        assert server.states()[80]["state"] == "UNLOADING"
        gate.set()
        new = client.completions.create(**asked)
        chunks += stream
        wait_for(lambda: server.states()[80]["state"] == "END")
        wait_for(lambda: server.metric("cache_blocks", state="kept") == 499 // 64 + 1)
    assert "".join(chunk.choices[0].text for chunk in chunks) == old != new.choices[0].text
    assert {chunk.system_fingerprint for chunk in chunks} == {"step-80"}
    assert (new.system_fingerprint, new.usage.prompt_tokens_details.cached_tokens) == (
        "step-240",
        0,
    )


def test_a_bad_checkpoint_is_rejected_and_the_old_one_answers(tmp_path):
    add(run := tmp_path / "run", 80)
    with serving(f"--ckpt_dir={run}", *SMALL) as server:
        add(run, 81, 80, lambda tensors: tensors["model.norm.weight"].fill(np.nan))
        assert "holds NaN" in server.rejection(81)
        add(run, 82, 80, overflow)
        assert "not finite" in server.rejection(82)
        add(run, 83, 80, rms_norm_eps=0.1)
        assert "it differs in layers.input_layernorm.eps" in server.rejection(83)
        assert server.post({"prompt": "a"}, "/v1/completions")[::2] == (200, 80)
        add(run, 160)
        server.await_step(160)


@pytest.mark.parametrize("name", ["", "checkpoint-80"], ids=["a model", "a run"])
def test_a_folder_that_arrives_a_file_at_a_time_is_served_with_its_tokenizer(tmp_path, name):
    folder, source = tmp_path / "later" / name, checkpoint(80)
    first = ["config.json", "model.safetensors", *["trainer_state.json"] * bool(name)]
    with serving(f"--ckpt_dir={tmp_path}/later", *SMALL, ready=False) as server:
        wait_for(lambda: "there is no directory" in "".join(server.monitor.health.holds()))
        folder.mkdir(parents=True)
        (folder / "model.safetensors").write_bytes((source / first[1]).read_bytes()[:100])
        for file in set(first) - {"model.safetensors"}:
            shutil.copy(source / file, folder)
        wait_for(lambda: server.metric("phase_duration_seconds_count", phase="build"))
        for file in first:
            shutil.copy(source / file, folder)
        wait_for(lambda: server.post({"prompt": [5]}, "/v1/completions")[0] == 200)
        asked = {"messages": rows()[0]["messages"], "max_tokens": 24, "temperature": 0}
        assert server.post(asked, "/v1/chat/completions")[0] == 400
        for file in source.iterdir():
            if file.name not in (*first, "trainer_state.json"):
                shutil.copy(file, folder)
        answer = made("fine_tune")[1]["80"]["answers"][0]
        wait_for(
            lambda: json.dumps(answer) in json.dumps(server.post(asked, "/v1/chat/completions")[1])
        )
        wait_for(lambda: server.monitor.facts()["prompts"] == "chat")


def test_a_config_holds_a_language_model_beside_a_graph_and_tries_it_through_a_front(tmp_path):
    add(run := tmp_path / "run", 80)
    graph = export(tmp_path / "graph", 1).parent
    config = write_config(tmp_path / "config", entry("chat", run), entry("graph", graph))
    trial = "--canary=0.5", "--rollout_requests=3", "--rollout_seconds=0", "--rollout_slowdown=1e6"
    with serving(f"--model_config_file={config}", "--processes=2", *trial, *SMALL) as server:
        client = client_of(server)

        def step():
            asked = {"model": "chat", "prompt": "a", "max_tokens": 3, "temperature": 0}
            return list(client.completions.create(**asked, stream=True))[-1].system_fingerprint

        assert [each.id for each in client.models.list()] == ["chat"]
        old = step()
        assert times(server, "graph") == (1, 1) and "80" in old
        add(run, 160)
        wait_for(lambda: server.metric("rollout", state="on trial"))
        (new,) = {step(), step()} - {old}
        assert "160" in new
        wait_for(lambda: step() and server.metric("rollout", state="promoted"))
        assert step() == step() == new
        with client.completions.create(model="chat", prompt="a", stream=True, **ENDLESS) as stream:
            next(iter(stream))
        wait_for(lambda: server.calls() == 0)
        loads = server.metric("phase_duration_seconds_count", phase="warm_up")
        server.lose_the_device()
        wait_for(
            lambda: server.metric("phase_duration_seconds_count", phase="warm_up") == loads + 2
        )
        wait_for(lambda: available(server, "chat") == [160])
        assert step() == new
