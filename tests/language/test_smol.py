"""SmolLM2-135M-Instruct (Apache-2.0) by the README's lines, against transformers and lm-eval."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

from predictor.models.hugging_face import hub
from tests import runs
from tests.language.support import client_of, in_transformers
from tests.processes import PATIENCE
from tests.runner.serve.servers import serving_process

pytestmark = pytest.mark.language

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
README = (runs.ROOT / "README.md").read_text()
FACTS = {
    "The capital of Italy is": ["Rome", "Oslo", "Lima"],
    "Bees make": ["honey", "steel", "wool"],
    "Seven times eight is": ["56", "54", "64"],
    "The opposite of narrow is": ["wide", "thin", "short"],
    "東京 is a city in": ["Japan", "China", "Korea"],
    "The longest river of Wales is the": ["Towy", "Thames", "Nile"],
}


@pytest.fixture(scope="module")
def server():
    assert f"decoder serve --hub_model {MODEL}\n" in README
    with serving_process("--hub_model", MODEL) as server:
        yield server


def test_the_readmes_chat_streams_what_transformers_says(server):
    (code,) = re.findall(r"```python\n(from openai .*?)```", README, re.S)
    messages = [{"role": "user", "content": re.search(r'"content": "(.*?)"', code)[1]}]
    text = " ".join(README.split()[:250])
    right = json.loads(in_transformers("pretrained", hub.fetch(MODEL), text, json.dumps(messages)))
    command = sys.executable, "-c", code.replace("http://localhost:8501", server.url)
    printed = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert printed.stdout.startswith(right["chat"]["reply"]), printed.stderr

    asked = {"model": MODEL, "prompt": text, "echo": True, "logprobs": 5, "max_tokens": 0}
    ours = client_of(server).completions.create(**asked).choices[0].logprobs
    error = np.abs(np.subtract(ours.token_logprobs[1:], right["text"]["logprobs"])).max()
    print(f"the largest error in {len(ours.tokens)} log-probabilities is {error:.2g}")
    assert error < 1e-3


def test_lm_eval_gives_it_the_scores_of_transformers(server, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    rows = [{"asked": asked, "choices": choices} for asked, choices in FACTS.items()]
    (tmp_path / "facts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"dataset_path": "json", "test_split": "train", "doc_to_text": "{{asked}}"}
    data["dataset_kwargs"] = {"data_files": str(tmp_path / "facts.jsonl")}
    tasks = {
        "choosing": {
            "output_type": "multiple_choice",
            "doc_to_choice": "choices",
            "doc_to_target": 0,
        },
        "likelihood": {"output_type": "loglikelihood", "doc_to_target": " {{choices[0]}}"},
        "writing": {"output_type": "generate_until", "doc_to_target": " {{choices[0]}}"},
    }
    tasks["writing"]["generation_kwargs"] = {
        "until": [".", ",", "\n"],
        "max_gen_toks": 8,
        "do_sample": False,
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, **data, **task}))

    def scores(kind, arguments):
        command = [runs.ROOT / ".cache/env-language/bin/lm_eval", f"--model={kind}", "--device=cpu"]
        command += [f"--model_args={arguments}", f"--tasks={','.join(tasks)}", "--batch_size=4"]
        command += [f"--include_path={tmp_path}", f"--output_path={tmp_path / kind}"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
        assert done.returncode == 0, done.stderr[-3000:]
        results = json.loads(next((tmp_path / kind).rglob("results*.json")).read_text())["results"]
        return {
            (t, m): v
            for t in tasks
            for m, v in results[t].items()
            if m.endswith(",none") and "stderr" not in m
        }

    folder = hub.fetch(MODEL)
    address = f"base_url={server.url}/v1/completions,tokenizer={folder}"
    ours = scores("local-completions", f"model={MODEL},{address}")
    theirs = scores("hf", f"pretrained={folder},dtype=float32")
    print(ours, theirs)
    assert len(ours) >= 5 and ours == pytest.approx(theirs, rel=1e-3)
    assert 0 < ours["choosing", "acc,none"] < 1
