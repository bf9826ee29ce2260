"""Tasks through the whole decode job, against transformers and TRL."""

import json
import logging
import math
import os

import numpy as np
import pytest

from heartbeat.errors import BadInputError
from predictor.checkpoints import best
from predictor.generation.stepped import SteppedGenerator
from runner.report.compare import compare
from runner.report.read import read_report
from tests.language.support import SMALL, checkpoint, edited, made
from tests.language.tasks_support import references, score, settings, stored, write
from tests.runner.serve.servers import serving

REWARD = """
import os

def repeats(answer, row):
    assert os.getpid() != {pid}
    return answer.count(row["word"]) / 2
"""


def quiz(column="question", start=""):
    right = references()[1]
    return [
        {column: f"{start}say {word}", "choices": right["choices"], "answer": index}
        for index, word in enumerate(right["words"])
    ]


def sayings():
    """Rows for the model's own task, and what transformers has it say at step 240."""
    path, right = made("fine_tune")
    rows = map(json.loads, (path / "dev.jsonl").read_text().splitlines())
    asked = [(row["messages"][0]["content"], row["target"]) for row in rows]
    said = [answer.strip() for answer in right["240"]["answers"]]
    return [{"question": q, "answer": a, "word": q.split()[1]} for q, a in asked], said


def datasets_file(folder, **datasets):
    for name, entry in datasets.items():
        entry["examples"] = write(folder / f"{name}.jsonl", entry["examples"]).name
    (folder / "datasets.yaml").write_text(json.dumps({"datasets": datasets}, ensure_ascii=False))
    return f"--datasets_file={folder}/datasets.yaml"


def test_choices_and_pairs_get_the_likelihoods_of_transformers_and_dpo(tmp_path, caplog):
    right = references()[1]
    pairs = {name: {"examples": each["rows"]} for name, each in right["pairs"].items()}
    files = {"chat": {"examples": quiz()}, "plain": {"examples": quiz("prompt")}, **pairs}
    with caplog.at_level(logging.INFO):
        score(tmp_path, datasets_file(tmp_path, **files))
    lengths = list(map(len, right["choices"]))
    for name in ("chat", "plain"):
        metrics, outputs = stored(tmp_path, name)
        logprobs = np.array(right[name])
        assert np.array([each["logprobs"] for each in outputs]) == pytest.approx(logprobs, abs=2e-3)
        assert metrics == {
            "accuracy": np.mean(logprobs.argmax(1) == range(4)),
            "accuracy_norm": np.mean((logprobs / lengths).argmax(1) == range(4)),
        }
    for name, trl in right["pairs"].items():
        metrics, outputs = stored(tmp_path, name)
        chosen, rejected = (
            np.array([o[f"{s}_logprob"] for o in outputs]) for s in ("chosen", "rejected")
        )
        assert [chosen.mean(), rejected.mean()] == pytest.approx(
            [trl["chosen"], trl["rejected"]], abs=2e-3
        )
        assert metrics == pytest.approx(
            {
                "preference_accuracy": np.mean(chosen > rejected),
                "preference_margin": np.mean(chosen - rejected),
            },
            rel=1e-5,
        )
    assert (
        "chat: read 4 rows from 'question', 'choices', 'answer' as chats, for accuracy, "
        "accuracy_norm; scoring each choice, between « and » in "
        r"'<s><|turn|>user\nsay red</s><|turn|>assistant\n«red red!»'"
    ) in caplog.text


@pytest.mark.parametrize("words", [20, 70], ids=["within a block", "over several steps"])
def test_the_prompt_of_a_multiple_choice_is_read_once(tmp_path, words):
    rows = [row | {"question": f"{n} {'sea sky ' * words}"} for n, row in enumerate(quiz())]
    monitor = score(tmp_path, f"--examples={write(tmp_path / 'a.jsonl', rows)}")
    given, reused = (
        monitor.registry.get_sample_value("decoder_tokens_total", {"kind": kind})
        for kind in ("prompt", "reused")
    )
    # Besides one whole reading, each choice costs its own tokens and under 8 of the prompt's.
    assert given - reused < given / 4 + 16 * (8 + 8) and reused > 12 * (2 * words - 8)


def test_an_extracted_answer_and_the_users_function_are_judged_and_recorded(tmp_path):
    (rows, said), module = sayings(), tmp_path / "rewards.py"
    module.write_text(REWARD.format(pid=os.getpid()))
    path = write(tmp_path / "a.jsonl", rows)
    flags = f"--examples={path}", "--max_tokens=24", f"--metrics=exact_match,{module}:repeats"
    score(tmp_path, *flags, r"--extract=(\S+)!")
    metrics, outputs = stored(tmp_path)
    assert [each["response"] for each in outputs] == said
    assert [each["target"] for each in outputs] == [row["word"] for row in rows]
    share = np.mean(
        [text.endswith(f" {row['word']}!") for text, row in zip(said, rows, strict=True)]
    )
    assert metrics == pytest.approx({"exact_match": share, "repeats": share / 2}) and share

    with pytest.raises(BadInputError, match=r"extract was .* and is not set"):
        score(tmp_path, *flags)
    module.write_text(module.read_text().replace("/ 2", "/ 4"))
    with pytest.raises(BadInputError, match=r"metric\.repeats was"):
        score(tmp_path, *flags, r"--extract=(\S+)!")

    # A prompt needs no target if only functions judge it.
    write(path, [{"question": row["question"], "word": row["word"]} for row in rows])
    score(tmp_path, *flags, f"--metrics={module}:repeats", "--rescore")
    counts = [text.count(row["word"]) for text, row in zip(said, rows, strict=True)]
    assert stored(tmp_path)[0] == {"repeats": pytest.approx(np.mean(counts) / 4)}


def test_samples_are_seeded_and_give_pass_at_k_and_the_majority(tmp_path):
    seeds = {"first": 0, "again": 0, "other": 1}
    files = {name: {"examples": sayings()[0][:6], "seed": seed} for name, seed in seeds.items()}
    flags = "--max_tokens=16", "--samples=5", "--temperature=1.4"
    flags += ("--metrics=pass@1,pass@2,majority_accuracy",)
    score(tmp_path, datasets_file(tmp_path, **files), *flags)
    metrics, outputs = stored(tmp_path, "first")
    drawn = [[output["samples"] for output in stored(tmp_path, name)[1]] for name in seeds]
    assert drawn[0] == drawn[1] != drawn[2]
    right = np.array([each["samples"].count(each["target"]) for each in outputs])
    votes = [
        max(each["samples"], key=lambda s, e=each: e["samples"].count(s) * bool(s))
        for each in outputs
    ]
    assert [each["answer"] for each in outputs] == votes and 0 < right.sum() < 30
    assert metrics == pytest.approx(
        {
            "pass@1": right.mean() / 5,
            "pass@2": np.mean(1 - (5 - right) * (4 - right) / 20),
            "majority_accuracy": np.mean([each["answer"] == each["target"] for each in outputs]),
        }
    )


def test_few_shot_examples_go_before_the_prompt_and_are_not_scored(tmp_path):
    shot, row, unused = ({"prompt": f"say {w}", "target": f" {w}"} for w in ("red", "sea", "sky"))
    shots = str(write(tmp_path / "solved.jsonl", [shot, unused]))
    files = {
        "shots": {"examples": [row], "fewshot_examples": shots, "num_fewshot": 1},
        "written": {"examples": [row | {"prompt": "say red red\n\nsay sea"}], "stop": "\n\n"},
    }
    score(tmp_path, datasets_file(tmp_path, **files), "--max_tokens=8")
    (found,), (right,) = (stored(tmp_path, name)[1] for name in files)
    assert found == right | {"loss": pytest.approx(right["loss"], rel=1e-4)}


def test_datasets_share_the_weights_and_their_mean_picks_the_best(tmp_path, monkeypatch):
    restored, restore = [], SteppedGenerator.restore
    monkeypatch.setattr(SteppedGenerator, "restore", lambda *a: restored.append(restore(*a)))
    words = {"examples": sayings()[0], "metrics": ["rougeL", "loss"], "max_tokens": 24}
    config = datasets_file(tmp_path, words=words, quiz={"examples": quiz()})
    flags = (
        config,
        "--mean_of=words/rougeL,quiz/accuracy_norm",
        "--best_metric=mean",
        "--keep_best=1",
    )
    (run := tmp_path / "run").mkdir()
    edited(checkpoint(80), run / "checkpoint-80", lambda t: t["model.norm.weight"].__imul__(-1))
    edited(checkpoint(240), run / "checkpoint-240")
    score(tmp_path, *flags, run=run)
    assert len(restored) == 2

    def means():
        return {step: stored(tmp_path, "mean", step)[0]["mean"] for step in (80, 240)}

    def right():
        terms = ("words", "rougeL"), ("quiz", "accuracy_norm")
        return {s: np.mean([stored(tmp_path, d, s)[0][m] for d, m in terms]) for s in means()}

    assert means() == pytest.approx(right()) and means()[80] < means()[240]
    kept = [
        path.relative_to(tmp_path) for path in tmp_path.glob(f"*/{best.DIRECTORY}/checkpoint-*")
    ]
    assert list(map(str, kept)) == ["decoder_mean/best/checkpoint-240"]
    report = read_report(str(tmp_path))
    for dataset in ("words", "quiz", "mean"):
        assert all(each.uncertainty for each in compare(report, dataset, 80, 240).differences)
    with serving(
        f"--ckpt_dir={run}", f"--output_dir={tmp_path}", "--follow=best:mean", *SMALL
    ) as server:
        server.await_step(240)

    before = means()
    write(tmp_path / "quiz.jsonl", [row | {"answer": 2} for row in quiz()[:2]])
    score(tmp_path, *flags, "--rescore", run=run)
    assert means() == pytest.approx(right()) != before


def test_rows_that_a_directory_was_scored_on_keep_their_task_and_their_params(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"prompt": "say", "choices": ["a", "b"], "target": "a"}])
    flags = f"--examples={path}", "--max_tokens=2"
    score(tmp_path, *flags, "--metrics=loss,perplexity,exact_match,chrf")
    assert "option" not in (tmp_path / "decoder_dev" / "params.txt").read_text()
    before = stored(tmp_path)
    score(tmp_path, *flags)
    assert stored(tmp_path) == before and math.isfinite(before[0]["loss"])
    score(tmp_path, *flags, "--rescore")
    assert set(stored(tmp_path)[0]) == {"accuracy", "accuracy_norm"}


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--metrics=accuracy_norm"], "needs rows with 'choices'"),
        (["--metrics=preference_margin"], "needs rows with 'chosen' and 'rejected'"),
        (["--metrics=pass@3", "--samples=2"], "needs --samples 3"),
        (["--samples=2", "--temperature=0"], "would be the same"),
        (["--extract=("], "not a regular expression"),
        (["--extract=a", "--metrics=loss"], "need a metric of answers"),
        (["--metrics=nowhere.py:reward"], "--metrics nowhere.py:reward names no file"),
        (["--num_fewshot=2"], "needs --fewshot_examples"),
        (["--limit=2"], "is for --tasks"),
        (["--mean_of=loss,chrf"], "cannot mix"),
        (["--mean_of=bleu,chrf"], "names bleu, and dev has only"),
    ],
)
def test_a_task_that_cannot_be_done_is_refused(tmp_path, flags, message):
    with pytest.raises(BadInputError, match=message):
        score(tmp_path, f"--examples={write(tmp_path / 'a.jsonl', sayings()[0])}", *flags)


@pytest.mark.parametrize(
    "text, message",
    [
        ("a: {examples: a.jsonl}", "must have 'datasets'"),
        ("datasets: {a: {metrics: loss}}", "one of 'examples' and 'task'"),
        ("datasets: {a: {examples: a.jsonl, dtype: int8}}", "cannot have 'dtype'"),
        ("datasets: {a: {examples: a.jsonl, samples: 0}}", "'samples' of the dataset a is wrong"),
        ("datasets: {a: {examples: a.jsonl, prompt_template: {x}}}", "put quotes round"),
        ("version: 2\ndatasets: {}", "newer format"),
        ("datasets: [", "line 1"),
    ],
)
def test_a_bad_datasets_file_is_refused(tmp_path, text, message):
    (path := tmp_path / "datasets.yaml").write_text(text)
    with pytest.raises(BadInputError, match=message):
        settings(f"--datasets_file={path}")
