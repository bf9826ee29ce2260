"""Runs of adapters through whole jobs."""

import json
import shutil

import pytest

from heartbeat.errors import BadInputError
from predictor.generation.settings import LanguageSettings
from runner.report.compare import compare
from runner.report.read import read_report
from tests.language.adapters import run_of, saved
from tests.language.support import edited
from tests.runner.decode import support as decoding
from tests.runner.decode.scorers.support import examples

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
    run = run_of(tmp_path / "run", "patterns", "rslora")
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

    # A full fine-tune gains a step 0, and keeps the scores that it has.
    whole = tmp_path / "whole"
    (shutil.copytree(other, whole / "checkpoint-5") / "trainer_state.json").write_text("{}")
    assert [score(whole, base).scored for base in ("", moved, moved)] == [1, 1, 0]
    assert losses(whole) == pytest.approx({0: first[0], 5: losses(run)[0]}, rel=1e-5)
