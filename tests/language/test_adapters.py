"""Runs of adapters through whole jobs."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest

from heartbeat.errors import BadInputError
from predictor.engines.pjrt.runtime import Runtime
from predictor.generation.placement import Placement
from predictor.generation.requests import Request
from predictor.generation.settings import LanguageSettings
from predictor.models.hugging_face import hub
from runner.average.job import AverageSettings, average
from runner.report.compare import compare
from runner.report.read import read_report
from tests import runs
from tests.language.adapters import answers, assert_as_in_peft, run_of, saved, with_settings
from tests.language.support import (
    PYTHON,
    SMALL,
    client_of,
    edited,
    in_transformers,
    model_at,
    running,
)
from tests.processes import Daemon, Process, decoder, wait_for
from tests.runner.decode import support as decoding
from tests.runner.decode.scorers.support import examples
from tests.runner.serve.servers import serving, serving_process

pytestmark = pytest.mark.usefixtures("few_programs")


def score(run, base_model="", **settings):
    dev = run.parent / "dev.jsonl"
    dev.write_text("".join(json.dumps({"text": t}) + "\n" for t in ("red sea", "say blue sky")))
    language = LanguageSettings(cache_mib=1, base_model=str(base_model))
    asked = examples(dev, "loss", batch_size=4, language=language)
    return decoding.once(run, examples=asked, **settings)


def losses(run):
    return {step: found["loss"] for step, found in decoding.qualities(run).items()}


def test_the_base_is_step_0_and_a_part_of_every_adapters_identity(tmp_path):
    run = run_of(tmp_path / "run", "patterns", "dora")
    assert score(run, keep_best=3, best_metric="loss").scored == 3
    first = losses(run)
    assert sorted(first) == [0, 1, 2] and len(set(first.values())) == 3
    kept = sorted(path.name for path in run.glob("decoder_dev/best/*/"))
    assert kept == ["checkpoint-1", "checkpoint-2"]
    assert compare(read_report(str(run)), "dev", "base", "best")

    moved = shutil.copytree(saved("bases/tied"), tmp_path / "moved")
    assert score(run, moved).scored == 0

    def double(tensors):
        tensors["model.norm.weight"] *= 2

    other = edited(moved, tmp_path / "other", double)
    with pytest.raises(BadInputError, match=r"base_model was .* --rescore"):
        score(run, other)
    assert score(run, other, rescore=True).scored == 3
    assert all(losses(run)[step] != first[step] for step in first)

    with (
        pytest.raises(BadInputError, match="scored for dev on another base"),
        serving(f"--ckpt_dir={run}", "--follow=best:loss", *SMALL),
    ):
        pass

    # A full fine-tune gains a step 0, and keeps the scores that it has.
    whole = tmp_path / "whole"
    (shutil.copytree(other, whole / "checkpoint-5") / "trainer_state.json").write_text("{}")
    assert [score(whole, base).scored for base in ("", moved, moved)] == [1, 1, 0]
    assert losses(whole) == pytest.approx({0: first[0], 5: losses(run)[0]}, rel=1e-5)


def logprobs(server, model, ids):
    asked = {"prompt": ids, "echo": True, "logprobs": 0, "max_tokens": 0}
    return (
        client_of(server)
        .completions.create(model=model, **asked)
        .choices[0]
        .logprobs.token_logprobs
    )


def test_every_step_and_the_base_answer_and_a_new_step_costs_only_its_adapter(
    tmp_path, monkeypatch
):
    run = run_of(tmp_path / "run", "usual", "dora")

    def check(names):
        for version, name in names.items():
            assert_as_in_peft(name, logprobs(server, f"run@{version}", answers(name)["ids"])[1:])

    def steps():
        return {step for step, each in server.states().items() if each["state"] == "AVAILABLE"}

    with serving(f"--ckpt_dir={run}", *SMALL) as server:
        wait_for(lambda: steps() == {0, 1, 2})
        check({1: "usual", 2: "dora", "base": "bases/tied"})
        monkeypatch.delattr(Runtime, "compile_jax")
        monkeypatch.delattr(Placement, "put")
        with_settings("rslora", run / "checkpoint-3")
        server.await_step(3)
        check({3: "rslora", 1: "usual"})


def test_average_merges_one_adapter_or_the_mean_of_several_updates(tmp_path):
    def merged(run, steps):
        output_dir = str(tmp_path / f"{run.name}{steps}")
        path = average(AverageSettings(ckpt_dir=str(run), steps=steps, output_dir=output_dir)).path
        model = model_at(output_dir)
        assert not model.adapted_folder and model.tokenizer_at(path).template
        return dict(model.weights_at(path))

    def as_adapter(path):
        return dict(model_at(str(path)).weights_at(str(path)))

    # Their ranks differ, so their factors have no mean.
    run = run_of(tmp_path / "run", "usual", "dora")
    one, other = (as_adapter(run / f"checkpoint-{step}") for step in (1, 2))
    for name, mean in merged(run, "last:2").items():
        np.testing.assert_allclose(mean, (one[name] + other[name]) / 2, atol=1e-6)
    grown = run_of(tmp_path / "grown", "added_to_the_input")
    np.testing.assert_equal(merged(grown, "1"), as_adapter(grown / "checkpoint-1"))


@pytest.mark.language
def test_generate_and_preflight_take_an_adapter_and_transformers_takes_its_merge(tmp_path):
    run, right = run_of(tmp_path / "run", "added_and_adapted"), answers("added_and_adapted")
    (prompts := tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": right["ids"]}))
    flags = f"--input={prompts}", "--max_tokens=6", "--output_format=jsonl", *SMALL
    done = decoder("generate", f"--ckpt_dir={run}", *flags)
    assert done.returncode == 0, done.stderr
    with running(run / "checkpoint-1") as merged:
        (same,) = merged.complete(Request(merged.tokenizer.from_ids(right["ids"]).ids, 6))
    assert json.loads(done.stdout)["ids"] == same.ids

    sizes = []
    for path in (run, saved("bases/untied")):
        done = decoder("preflight", f"--ckpt_dir={path}", "--tpu_topology=v5e:1x1", "--json")
        assert done.returncode == 0, done.stderr
        sizes.append(json.loads(done.stdout)["weight_bytes"])
    assert sizes[0] - sizes[1] > model_at(str(run)).architecture.slot_bytes > 0

    done = decoder("average", f"--ckpt_dir={run}", "--steps=1", f"--output_dir={tmp_path}/merged")
    found = in_transformers("answer", done.stdout.strip(), right["ids"], script="case_lora")
    assert_as_in_peft("added_and_adapted", json.loads(found)["logprobs"])


@pytest.mark.language
def test_a_model_from_the_hub_is_scored_outside_the_hubs_cache(tmp_path):
    home = tmp_path / "cache" / "models--a--small"
    shutil.copytree(saved("bases/tied"), home / "snapshots" / ("1" * 40))
    (home / "refs").mkdir()
    (home / "refs" / "main").write_text("1" * 40)
    (tmp_path / "dev.jsonl").write_text(json.dumps({"text": "red sea"}))
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(home.parent)}
    flags = "--hub_model=a/small", "--examples=dev.jsonl", "--batch_size=1", "--cache_mib=1"
    done = decoder(*flags, cwd=tmp_path, env=environment)
    assert done.returncode == 0, done.stderr
    assert list(losses(tmp_path / "small")) == [1]


@pytest.mark.language
@pytest.mark.timeout(1800)
def test_a_live_lora_run_is_scored_compared_with_its_base_and_served(tmp_path):
    base, run, dev = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "run", tmp_path / "dev.jsonl"
    hub.fetch(base)
    rows = [
        {
            "prompt": [{"role": "user", "content": f"{a}+{b}"}],
            "completion": [{"role": "assistant", "content": f"[sum]{a + b}"}],
        }
        for a, b in [(1, 2), (2, 2), (30, 45)]
    ]
    dev.write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = [PYTHON, runs.MODELS / "case_lora.py", "train", base, run, dev]
    options = {"stdin": subprocess.PIPE, "env": os.environ | {"HF_HUB_OFFLINE": "1"}}
    engine = "--batch_size=1", "--cache_mib=32"

    flags = f"--examples={dev}", "--metrics=loss", "--keep_best=1", "--best_metric=loss"
    with Daemon(f"--ckpt_dir={run}", *flags, *engine) as daemon:
        daemon.expect("waiting for a training run")
        with Process(command, **options) as trainer, trainer.popen.stdin:
            right = {0: float(trainer.expect(r"step 0 has (.*)\n")[1])}
            for step in (2, 4):
                right[step] = float(trainer.expect(rf"step {step} has (.*)\n")[1])
                wait_for(lambda step=step: step in losses(run), f"the score of step {step}")
                print(file=trainer.popen.stdin, flush=True)
            assert trainer.wait() == 0
        assert daemon.wait() == 0
    assert losses(run) == pytest.approx(right, rel=1e-3)
    assert right[0] > right[2] > right[4]

    done = decoder("report", f"--ckpt_dir={run}", "--compare=base,best", "--format=json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["scores"]["loss"]["interval"]

    with serving_process(f"--ckpt_dir={run}", "--follow=best:loss", *engine) as server:
        server.await_step(4)
        wait_for(lambda: "run@base" in [each.id for each in client_of(server).models.list()])
        for model, step in (("run", 4), ("run@base", 0)):
            each_ones = []
            for row in json.loads(trainer.expect(r"scored (\[.*)\n")[1]):
                found = zip(logprobs(server, model, row["input_ids"]), row["labels"], strict=True)
                each_ones.append([-logprob for logprob, label in found if label != -100])
            # The trainer's batches are of two rows and of one.
            served = (2 * np.mean(each_ones[0] + each_ones[1]) + np.mean(each_ones[2])) / 3
            assert served == pytest.approx(right[step], rel=1e-3)
