"""Intervals and p-values, and reports of several runs."""

import csv
import io
import json
import random

import numpy as np
import pytest
import sacrebleu
from lingvo.core import scorers
from sacrebleu.significance import PairedTest
from selenium.webdriver.common.by import By

from runner import measures
from runner.report import bootstrap
from tests.runner.pages.stored import store, translation

WORDS = [f"w{number}" for number in range(40)]


def sentences(count, rng):
    return [" ".join(rng.choices(WORDS, k=rng.randint(6, 14))) for _ in range(count)]


def garbled(references, share, rng):
    return [
        " ".join(rng.choice(WORDS) if rng.random() < share else word for word in line.split())
        for line in references
    ]


def rows(answers, targets):
    return [{"answer": a, "target": t} for a, t in zip(answers, targets, strict=True)]


def uncertainty(name, first, second, targets, seed=0):
    measure = measures.named([name])[name]
    old, new = (measure.statistics(rows(answers, targets)) for answers in (first, second))
    return bootstrap.paired(old, new, measure.value, seed)


@pytest.mark.parametrize("share", [0.2, 0.19, 0.18, 0.17, 0.1])
def test_the_p_value_agrees_with_sacrebleus_paired_tests(share):
    rng = random.Random(1)
    targets = sentences(300, rng)
    systems = [("a", garbled(targets, 0.2, rng)), ("b", garbled(targets, share, rng))]
    ours = uncertainty("bleu", systems[0][1], systems[1][1], targets).p
    theirs = {
        kind: PairedTest(systems, {"BLEU": sacrebleu.BLEU()}, [targets], kind, 4000)()[1]["BLEU"][
            1
        ].p_value
        for kind in ("ar", "bs")
    }
    assert ours == pytest.approx(theirs["ar"], abs=0.05)
    # Its bootstrap takes the absolute difference first, and so gives about one tail.
    assert theirs["bs"] - 0.03 <= ours <= 2.6 * theirs["bs"] + 0.03


def test_equal_systems_are_called_different_about_one_time_in_twenty(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLES", 400)
    rng, ones = np.random.default_rng(0), np.ones(300)
    accuracy, called = measures.named(["accuracy"])["accuracy"], 0
    for trial in range(1000):
        ease = rng.beta(4, 1, 300)
        first, second = (np.stack([rng.random(300) < ease, ones], 1) for _ in range(2))
        called += bootstrap.paired(first, second, accuracy.value, trial).is_real
    assert 30 <= called <= 70


def test_a_few_examples_prove_nothing():
    assert not uncertainty("exact_match", "xxxxx", "abcde", "abcde").is_real
    assert uncertainty("exact_match", "xxxxxxxx", "abcdefgh", "abcdefgh").is_real
    assert uncertainty("exact_match", "ab", "ab", "ax") == bootstrap.Uncertainty(0, 0, 1)


def store_translations(directory, step, answers, targets, beams=1):
    scorer = scorers.BleuScorer()
    for answer, target in zip(answers, targets, strict=True):
        scorer.AddSentence(target, answer)
    pairs = enumerate(zip(targets, answers, strict=True))
    outputs = [translation(f"s{n}", target, *[answer] * beams) for n, (target, answer) in pairs]
    store(directory, "dev", step, {"corpus_bleu": scorer.ComputeOverallScore()}, outputs)


@pytest.fixture(scope="module")
def two_runs(tmp_path_factory):
    """In `wide`, steps 2 and 3 are equally good. `narrow` has step 3's answers, with one beam."""
    home, rng = tmp_path_factory.mktemp("runs"), random.Random(2)
    targets = sentences(200, rng)
    for step, share in {1: 0.5, 2: 0.1, 3: 0.1}.items():
        store_translations(home / "wide", step, answers := garbled(targets, share, rng), targets, 4)
    store_translations(home / "narrow", 3, answers, targets)
    return home / "wide", home / "narrow"


def test_words_say_whether_steps_can_be_told_apart(report, two_runs):
    wide = two_runs[0]
    assert "cannot be told from the runner-up, step" in report("--ckpt_dir", wide)[1]
    assert "step 3 cannot be told from step 2" in report("--ckpt_dir", wide, "--compare=2,3")[1]
    assert (
        "p < 0.001)\n    step 1 is worse than step 3"
        in report("--ckpt_dir", wide, "--compare=3,1")[1]
    )
    bleu = json.loads(report("--ckpt_dir", wide, "--compare=1,3", "--format=json")[1])["scores"][
        "corpus_bleu"
    ]
    assert 0 < bleu["interval"][0] < bleu["after"] - bleu["before"] < bleu["interval"][1]


def test_one_checkpoint_is_compared_across_runs(report, two_runs):
    wide, narrow = two_runs
    out = report("--ckpt_dir", wide, f"--compare=3,{narrow}:latest")[1]
    assert out.startswith(
        "dev, wide step 3 to narrow step 3: of 200 examples, 200 the same (200 with"
    )
    assert "(+0, 95% interval +0 to +0, p = 1)" in out
    assert out == report("--ckpt_dir", wide, "--ckpt_dir", narrow, "--compare=3,3")[1]
    assert out == report(f"--ckpt_dir={narrow},{wide}", "--compare=wide:3,narrow:3")[1]

    flags = f"--compare={narrow}:3,2", "--format=csv", "--kind=worse"
    table = list(csv.DictReader(io.StringIO(report("--ckpt_dir", wide, *flags)[1])))
    assert {(r["kind"], r["before_run"], r["after_run"], r["after_step"]) for r in table} == {
        ("worse", "narrow", "wide", "2")
    }
    assert "--kind takes worse" in report("--ckpt_dir", wide, "--compare=2,3", "--kind=bad")[2]


def test_several_runs_are_printed_and_drawn_together(report, two_runs, browser, tmp_path):
    flags = [f"--ckpt_dir={run}" for run in two_runs]
    assert "narrow: dev corpus_bleu" in report(*flags)[1]
    table = list(csv.DictReader(io.StringIO(report(*flags, "--format=csv")[1])))
    assert [row["run"] for row in table] == ["wide"] * 3 + ["narrow"]
    assert list(json.loads(report(*flags, "--format=json")[1])["runs"]) == ["wide", "narrow"]
    report(*flags, "--compare=1,3", f"--html={tmp_path}/report.html")
    browser.get(f"file://{tmp_path}/report.html")

    def texts(selector):
        return [each.text for each in browser.find_elements(By.CSS_SELECTOR, selector)]

    assert texts(".chart .name") == ["wide · dev", "narrow · dev"]
    assert "cannot be told from the runner-up" in texts(".standing")[0]
    assert "narrow step 3 is better than wide step 1" in texts(".verdict")[0]


def test_a_scorers_own_numbers_for_each_example_are_used_only_if_they_add_up(report, tmp_path):
    for step, shift in ((1, 0.0), (2, -0.5)):
        losses = np.random.default_rng(step).normal(3 + shift, 1, 200)
        outputs = [(n, {"nll": loss, "said": "x"}) for n, loss in enumerate(losses)]
        store(tmp_path, "dev", step, {"loss": losses.mean(), "auc": 0.1 * step}, outputs)
    out = report("--ckpt_dir", tmp_path, "--compare=1,2")[1]
    assert "step 2 is better than step 1" in out
    assert "There is no interval for 'auc'" in out
    assert "69 worse, 131 better" in out and "Better and worse are by loss." in out


def test_other_examples_get_no_interval(report, tmp_path):
    for step in (1, 2):
        store(tmp_path, "dev", step, {"gain": 1.0}, [(n + step, 1.0) for n in range(9)])
    assert "because the examples differ" in report("--ckpt_dir", tmp_path, "--compare=1,2")[1]
