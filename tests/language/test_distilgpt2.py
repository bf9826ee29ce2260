"""DistilGPT2 (Apache-2.0) from the hub, served and scored, against transformers."""

import json
import statistics

import numpy as np
import pytest

from predictor.models.hugging_face import hub
from tests.language.support import client_of, in_transformers
from tests.processes import decoder
from tests.runner.decode.support import qualities
from tests.runner.serve.servers import serving_process

pytestmark = pytest.mark.language

MODEL = "distilbert/distilgpt2"
TEXT = "The lighthouse keeper climbed the stairs at dusk, as she had for thirty years, and"


@pytest.fixture(scope="module")
def right():
    return json.loads(in_transformers("continued", hub.fetch(MODEL), TEXT))


def test_it_is_served_with_the_answers_of_transformers(right):
    with serving_process("--hub_model", MODEL) as server:
        ask = {"model": MODEL, "prompt": TEXT, "temperature": 0}
        said = client_of(server).completions.create(**ask, max_tokens=12).choices[0]
        scored = client_of(server).completions.create(**ask, max_tokens=0, echo=True, logprobs=1)
    assert said.text == right["reply"]
    ours = scored.choices[0].logprobs.token_logprobs[1:]
    assert np.abs(np.subtract(ours, right["logprobs"])).max() < 1e-3


def test_it_is_scored_with_the_loss_of_transformers(right, tmp_path):
    (tmp_path / "dev.jsonl").write_text(json.dumps({"text": TEXT}))
    flags = (
        f"--examples={tmp_path}/dev.jsonl",
        f"--output_dir={tmp_path}",
        "--metrics=loss",
        "--once",
    )
    done = decoder(f"--ckpt_dir={hub.fetch(MODEL)}", *flags)
    assert done.returncode == 0, done.stderr
    (found,) = qualities(tmp_path).values()
    loss = -statistics.fmean([*right["logprobs"], right["end_logprob"]])
    assert found["loss"] == pytest.approx(loss, rel=1e-4)
