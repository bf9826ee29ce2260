"""Lingvo's UniTransformer, a step at a time, against its own DecodeIds."""

import contextlib
import json
import shutil

import numpy as np
import pytest

from heartbeat.errors import BadInputError
from predictor.engines.connect import connect
from predictor.engines.settings import EngineSettings, SessionSettings
from predictor.generation import search
from predictor.generation.settings import LanguageSettings
from predictor.models import ModelSpec
from predictor.models.base import Capability, ModelOptions
from predictor.models.gshard.shapes import SearchShapes
from predictor.models.open import open_model
from predictor.text.tokenizer import PromptSettings
from tests import runs
from tests.language.support import client_of, folder, supervision
from tests.predictor.graphs import checkpoint
from tests.processes import PATIENCE, decoder
from tests.runner.serve.servers import request, serving

PROMPTS = PromptSettings(add_bos=False, prefix_max_len=80)
COUNTING = "--model=case_steps.Counting", "--noadd_bos", "--prefix_max_len=8", "--batch_size=4"


def opened(name, engine="auto", **language):
    options = ModelOptions(
        prompts=PROMPTS, language=LanguageSettings(**language), engine=EngineSettings(engine)
    )
    return open_model(ModelSpec(name), Capability.GENERATE | Capability.SAMPLE, options)


def best_beams(model, prefix, prompts, batch_size):
    plan, eos = model.plan(batch_size), model.tokenizer_at(None).vocabulary.eos
    with contextlib.closing(plan.open(connect(plan.engine), supervision())) as generator:
        generator.restore(str(prefix))
        generator.compile(PATIENCE)
        completions = generator.submit(
            [search.request_for(each, model.search.steps, eos) for each in prompts]
        )
        return [each.ended.result(PATIENCE) and each.beams[0] for each in completions]


@pytest.mark.parametrize("name", ["Rotary", "ExactlyRotary", "Relative", "SharedBias"])
def test_ids_and_scores_are_those_of_decode_ids(few_programs, tmp_path, name):
    stepped, whole = (
        opened(f"case_steps.{name}", cache_mib=1),
        opened(f"case_steps.{name}", "session"),
    )
    assert stepped.can(Capability.SAMPLE) and not whole.can(Capability.SAMPLE)
    random = np.random.default_rng(1)
    prompts = [random.integers(2, 32, n).tolist() for n in range(3, 80, 10)]
    shapes = SearchShapes(
        whole.task, 80, EngineSettings("session"), SessionSettings(), len(prompts)
    )
    values = {
        name: random.normal(2 * ("scale" in name), 0.4, tuple(weight.shape)).astype("f")
        for name, weight in shapes.weights.wanted.items()
    }
    checkpoint(prefix := tmp_path / "ckpt-1", values)
    right, found = (
        best_beams(whole, prefix, prompts, len(prompts)),
        best_beams(stepped, prefix, prompts, 1),
    )
    assert [beam.ids for beam in found] == [beam.ids for beam in right]
    assert [beam.score for beam in found] == pytest.approx([b.score for b in right], abs=2e-3)


@pytest.mark.parametrize(
    "name, engine, reason",
    [
        ("case_gshard.Counting", "auto", "it searches with 4 beams"),
        ("case_steps.Counting", "session", "not with --engine=session"),
        ("case_steps.OwnArithmetic", "auto", "its layers compute something"),
        ("case_steps.OtherNorm", "auto", "its layers compute something"),
    ],
)
def test_any_other_model_keeps_its_whole_search(name, engine, reason):
    assert reason in opened(name, engine).why_no_sampling


def test_a_model_with_bfloat16_variables_is_not_widened(run, lazy_programs):
    flags = "--model=case_engines.CountingBfloat16Weights", *COUNTING[1:]
    with serving(
        f"--ckpt_dir={run}", *flags, "--model_params_override=task.decoder_beam_size:1"
    ) as server:
        assert server.post({"instances": [[25, 26, 27]]})[1]["predictions"][0]["text"] == [
            "28 29 30 31 1"
        ]
        assert server.monitor.facts()["dtype"] == "bfloat16"


def test_a_flag_that_a_whole_search_would_ignore_is_refused():
    with pytest.raises(BadInputError, match=r"--dtype is for the language engine, .* 4 beams"):
        opened("case_gshard.Counting", dtype="int8")


@pytest.fixture
def run(tmp_path):
    return runs.new_run("case_gshard.Counting", tmp_path / "run", slice(-1, None))


def test_predict_answers_as_before_and_openais_routes_are_beside_it(run):
    body = {"instances": [[25, 26, 27, -1], [2, 3, 4, 5], [30, -1, -1, -1]]}
    with serving(f"--ckpt_dir={run}", *COUNTING, "--engine=session") as server:
        before = server.post(body)[1]["predictions"]
        assert server.get("/v1/models")[0] == 400
        status, reply, _ = server.post({"prompt": "25"}, "/v1/completions")
        assert status == 400 and "--engine=session" in reply["error"]["message"]
    with serving(f"--ckpt_dir={run}", *COUNTING) as server:
        after = server.post(body)[1]["predictions"]
        over_grpc = server.stub.Predict(request("text", text=["25 26 27"]), PATIENCE)
        assert server.post({"instances": [[99]]})[0] == 400
        done = client_of(server).completions.create(model="run", prompt="25 26 27", temperature=0)
        assert server.metric("tokens_total", kind="generated") > 10
    for old, new in zip(before, after, strict=True):
        assert new == old | {"scores": pytest.approx(old["scores"], abs=1e-3)}
    assert over_grpc.outputs["text"].string_val == [b"28 29 30 31 1"]
    assert (done.choices[0].text, done.choices[0].finish_reason) == (" 28 29 30 31", "stop")


def test_a_large_predict_is_tokenized_while_probes_are_answered(run, monkeypatch):
    from runner.serve.manager.hosts import search

    real, probes = search.prompts_of, []

    def after_a_probe(*arguments):
        probes.append(server.is_ready())
        return real(*arguments)

    row = [25, 26, 27, *[-1] * 2000]
    with serving(f"--ckpt_dir={run}", *COUNTING) as server:
        monkeypatch.setattr(search, "prompts_of", after_a_probe)
        assert server.post({"instances": [row]})[1]["predictions"][0]["text"] == ["28 29 30 31 1"]
        assert "is too long" in server.post({"instances": [[25] * 2000]})[1]["error"]
        assert "16,384 prompts" in server.post({"instances": [[25]] * 20_000})[1]["error"]
    assert probes == [True] * 3


def test_generate_writes_the_rows_that_it_did_and_a_found_tokenizer_leaves_ids_alone(run):
    (prompts := run / "in.txt").write_text("25 26 27\n2 3\n\n! $\n")
    shutil.copy(folder("qwen2") / "tokenizer.json", run)
    command = (
        "generate",
        f"--ckpt_dir={run}",
        *COUNTING,
        f"--input={prompts}",
        "--output_format=jsonl",
    )
    assert "line 4: the id 223 is outside the vocabulary" in decoder(*command).stderr
    prompts.write_text("25 26 27\n2 3\n\n!$\n")
    old, new = (decoder(*command, f"--engine={engine}") for engine in ("session", "auto"))
    assert "a step at a time" in new.stderr and "a step at a time" not in old.stderr
    old, new = ([json.loads(line) for line in done.stdout.splitlines()] for done in (old, new))
    assert new == [row | {"score": pytest.approx(row["score"], abs=1e-3)} for row in old]
    assert (new[0]["continuation"], new[2]["prompt"]) == ("28 29 30 31 1", "!$")
