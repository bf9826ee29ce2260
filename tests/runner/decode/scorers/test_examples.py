"""--examples: its metrics equal their makers', and its files may come as people save them."""

import csv
import json

import jiwer
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import sacrebleu

from heartbeat.errors import BadInputError
from runner import measures
from runner.decode.scorers.example_files import Example
from runner.decode.scorers.graph import row_of
from tests.runner.decode.scorers import support
from tests.runner.decode.scorers.support import examples, write_rows
from tests.runner.decode.support import once, qualities

SOURCES = ["the cat sat on the mat, purring", "a cat is here today", 'no "animal" at all', "cat"]
TARGETS = ["the dog sat on a mat, purring", "a dog is here today", 'no "animal" at all', "fox"]
ROWS = [{"text": s, "target": t} for s, t in zip(SOURCES, TARGETS, strict=True)]
ANSWERS = [source.replace("cat", "dog") for source in SOURCES]
ALL = "bleu,chrf,wer,cer,exact_match"


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    return support.export(support.Replacer("dog"), tmp_path_factory.mktemp("talker") / "7").parent


def scored(run, path, metrics=ALL, **rest):
    once(run, output_dir=path.parent / "out", examples=examples(path, metrics, **rest))
    return qualities(path.parent / "out")[7]


def expected(*references):
    return pytest.approx(
        {
            "bleu": sacrebleu.corpus_bleu(ANSWERS, references).score,
            "chrf": sacrebleu.corpus_chrf(ANSWERS, references).score,
            "wer": jiwer.wer(references[0], ANSWERS),
            "cer": jiwer.cer(references[0], ANSWERS),
            "exact_match": np.mean([a in r for a, *r in zip(ANSWERS, *references, strict=True)]),
        }
    )


def write_table(path, separator, encoding="utf-8", title=""):
    with open(path, "w", newline="", encoding=encoding) as file:
        file.write(title)
        rows = [("Target", "TEXT"), *zip(TARGETS, SOURCES, strict=True), ("", "")]
        csv.writer(file, delimiter=separator).writerows(rows)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.jsonl", lambda path: write_rows(path, ROWS)),
        ("a.json", lambda path: path.write_text(json.dumps(ROWS, indent=1))),
        ("a.csv", lambda path: write_table(path, ";", "utf-8-sig", "My test set\n\n")),
        ("a.tsv", lambda path: write_table(path, "\t", "utf-16")),
        (
            "a.parquet",
            lambda path: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), path),
        ),
    ],
)
def test_every_format_gives_the_scores_of_sacrebleu_and_jiwer(talker, tmp_path, name, write):
    write(tmp_path / name)
    assert scored(talker, tmp_path / name) == expected(TARGETS)


def test_text_files_with_two_references_and_the_signature(talker, tmp_path):
    others = [*TARGETS[:3], "dog"]
    for name, text in (
        ("en", "\n\n".join(SOURCES)),
        ("a", "\r\n".join(TARGETS)),
        ("b", "\n".join(others)),
    ):
        (tmp_path / f"test.{name}").write_text(text + "\n")
    references = [str(tmp_path / "test.a"), str(tmp_path / "test.b")]
    assert scored(talker, tmp_path / "test.en", references=references) == expected(TARGETS, others)
    record = json.loads((tmp_path / "out/decoder_dev/record-00000007.json").read_text())
    (bleu := sacrebleu.BLEU()).corpus_score(ANSWERS, [TARGETS, others])
    assert record["signatures"]["bleu"] == str(bleu.get_signature())


@pytest.mark.parametrize(
    ("source", "reference", "words"),
    [
        ("a\nb\nc\n", "a\nb\n", r"test.en has 3, .*test.de has 2"),
        ("a\n\nb\nc\n", "a\nb\n\nc\n", "line 2 is blank and its counterpart is not"),
        ("\n", "\n", "holds no examples"),
    ],
)
def test_text_files_that_do_not_line_up_are_refused(talker, tmp_path, source, reference, words):
    (tmp_path / "test.en").write_text(source)
    (tmp_path / "test.de").write_text(reference)
    with pytest.raises(BadInputError, match=words):
        scored(talker, tmp_path / "test.en", references=[str(tmp_path / "test.de")])


@pytest.mark.parametrize(
    ("rows", "metrics", "words"),
    [
        ([*ROWS, {"text": "x"}], "bleu", "line 5 has no 'target'"),
        ([*ROWS, {"text": 5, "target": "x"}], "bleu", "line 5: .*text"),
        ([{"sentence": "x", "target": "x"}], "bleu", "line 1: .*feeds: text"),
        ([], "bleu", "holds no examples"),
        (ROWS, "mse", "mse needs numbers"),
        (ROWS, "rouge", "there is no metric 'rouge'"),
    ],
)
def test_one_bad_example_refuses_them_all(talker, tmp_path, rows, metrics, words):
    with pytest.raises(BadInputError, match=words):
        scored(talker, write_rows(tmp_path / "a.jsonl", rows), metrics)
    assert not qualities(tmp_path / "out")


def test_other_examples_or_metrics_do_not_mix_but_a_moved_file_is_the_same(talker, tmp_path):
    scored(talker, write_rows(tmp_path / "a.jsonl", ROWS), "bleu")
    scored(talker, write_rows(tmp_path / "moved.jsonl", ROWS), "BLEU")
    with pytest.raises(BadInputError, match=r"scorer\.metrics was bleu and is bleu,wer"):
        scored(talker, tmp_path / "a.jsonl", "wer,bleu")
    with pytest.raises(BadInputError, match=r"scorer\.examples was"):
        scored(talker, write_rows(tmp_path / "a.jsonl", ROWS[1:]), "bleu")


def test_mean_errors_from_a_table(tmp_path):
    run = support.export(support.Line(2), tmp_path / "run" / "7").parent
    (tmp_path / "a.csv").write_text("x,target\n1,2.5\n2,2\n")
    found = scored(run, tmp_path / "a.csv", "mae,mse,rmse")
    assert found == pytest.approx({"mae": 1.25, "mse": 2.125, "rmse": 2.125**0.5})
    for rows in ("a,1,2.5\nb,2,2\nTotal,3,4.5", "a,1,0\nb,2,0\nTotal,3,0"):
        (tmp_path / "a.csv").write_text(f"id,x,target\n{rows}\n")
        with pytest.raises(BadInputError, match="line 4 is a row of totals"):
            once(run, examples=examples(tmp_path / "a.csv", "mae"))


@pytest.mark.parametrize(
    ("output", "target", "accuracy"),
    [
        ([0.1, 0.7, 0.2], 1, 1),
        ([0.1, 0.7, 0.2], [0, 0, 1], 0),
        ([0.6], 1, 1),
        ([0.4], [1], 0),
        ([np.nan, np.nan], 0, 0),
        ([[0.9, 0.1], [0.9, 0.1], [0.2, 0.8], [0.1, 0.9]], [0, 1, 1, 1], 0.75),
        ([0.9, 0.8, 0.1, 0.1], [1, 1, 0, 1], 0.75),
        (3, 3, 1),
    ],
)
def test_what_counts_as_accurate(output, target, accuracy):
    row = row_of(Example("", 1, {}, np.array(target)), np.array(output), {"labels"})
    measure = measures.named(["accuracy"])["accuracy"]
    assert measure.value(measure.statistics([row]).sum(0)) == accuracy


def test_a_target_of_another_shape_is_refused():
    with pytest.raises(BadInputError, match=r"shape \[2\].*\[3\]"):
        row_of(Example("", 1, {}, np.array([1, 0])), np.zeros(3), {"labels"})
