"""`decoder serve --examples` on a fine-tuning run of transformers' own Trainer."""

import json
import os
import re

import pytest

from predictor.models.hugging_face import hub
from tests import runs
from tests.language.support import ENDLESS, PYTHON, SMALL, client_of, made
from tests.language.test_following import add, rows
from tests.processes import Daemon, Process, get
from tests.runner.decode.support import qualities
from tests.runner.pages.browser import chromium, complaints, texts
from tests.runner.serve.servers import PORTS, Client


def test_one_engine_scores_the_run_and_answers_from_its_best(tmp_path):
    (run := tmp_path / "run").mkdir()
    path, right = made("fine_tune")
    flags = f"--examples={path}/dev.jsonl", "--follow=best:loss", "--max_tokens=24"
    with Daemon("serve", f"--ckpt_dir={run}", *flags, *SMALL, *PORTS) as daemon:
        server = Client(daemon.expect(r"REST at (\S+)")[1], None)
        client, asked = client_of(server), {"model": "run", "messages": rows()[0]["messages"]}
        add(run, 80)
        server.await_step(80)
        assert not server.metric("time_to_first_token_seconds_count")

        for step in (160, 240):
            add(run, step)
        while "step 240 " not in daemon.output:
            assert client.chat.completions.create(**asked, **ENDLESS).usage.completion_tokens == 400
        best = min(right, key=lambda step: right[step]["loss"])
        server.await_step(int(best))
        daemon.expect("scoring has ended, and serving goes on: training has finished")
        done = client.chat.completions.create(**asked, temperature=0, max_tokens=24)
        assert done.choices[0].message.content == right[best]["answers"][0]
        assert get(f"{server.url}/compare?dataset=dev&before=80&after=best")[0] == 200
        assert daemon.stop() == 0
    assert daemon.output.count("cache: ") == daemon.output.count("engine: ") == 1
    losses = {str(step): each["loss"] for step, each in qualities(run).items()}
    assert losses == pytest.approx({step: each["loss"] for step, each in right.items()}, rel=2e-3)


DATASETS = """
datasets:
  sums: {examples: sums.jsonl, extract: '#### (\\d+)', metrics: numeric_match, max_tokens: 9}
  quiz: {examples: quiz.jsonl, metrics: accuracy}
"""


@pytest.mark.language
@pytest.mark.timeout(1800)
def test_one_command_follows_a_lora_run_and_its_page_shows_the_gain(tmp_path):
    base, pairs = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        [(a, b) for a in range(1, 10) for b in (2, 4, 6, 8)],
    )
    hub.fetch(base)
    sums = [{"prompt": f"{a} + {b} =", "target": str(a + b), "second": b} for a, b in pairs]
    quiz = [
        {"prompt": f"{a} + {b} =", "choices": [f" {a + b}", f" {a + b + 1}"], "answer": 0}
        for a, b in pairs[:6]
    ]
    for name, examples in (("sums", sums), ("quiz", quiz)):
        (tmp_path / f"{name}.jsonl").write_text("".join(f"{json.dumps(e)}\n" for e in examples))
    (tmp_path / "datasets.yaml").write_text(DATASETS)
    flags = "--datasets_file=datasets.yaml", "--follow=best:numeric_match", "--slice_by=second"
    engine = "--batch_size=1", "--cache_mib=32"
    train = PYTHON, runs.MODELS / "case_arithmetic.py", base, "run"

    with Daemon("serve", "--ckpt_dir=run", *flags, *engine, *PORTS, cwd=tmp_path) as daemon:
        server = Client(daemon.expect(r"REST at (\S+)")[1], None)
        with Process(train, cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"}) as trainer:
            assert trainer.popen.wait(1200) == 0
        daemon.expect("scoring has ended")
        found = {
            s: each["numeric_match"] for s, each in qualities(tmp_path / "run", "sums").items()
        }
        assert sorted(found) == sorted(qualities(tmp_path / "run", "quiz")) == [0, 30, 60]
        server.await_step(best := max(found, key=found.get))
        asked = {"model": "run", "prompt": [each["prompt"] for each in sums], "max_tokens": 9}
        choices = client_of(server).completions.create(**asked, temperature=0).choices
        right = [c.text.endswith(f"#### {e['target']}") for c, e in zip(choices, sums, strict=True)]
        assert sum(right) / len(right) == pytest.approx(found[best])

        with chromium() as browser:
            browser.get(server.url)
            gain = rf"Step {best} is better than the base \(numeric_match \+.*, 95% interval \+"
            assert any(re.match(gain, each) for each in texts(browser, ".standing"))
            assert sorted(texts(browser, ".slices td.text")) == ["2", "4", "6", "8"]
            assert not complaints(browser)
    assert daemon.output.count("cache: ") == 1
