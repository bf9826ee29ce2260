"""`decoder report` on the command line."""

import csv
import io
import json
import math
import pickle
import subprocess
import sys

import pytest
import tensorflow as tf

from predictor.checkpoints.rank import sounds_like_a_cost
from tests.runner.decode import stock
from tests.runner.pages.stored import HOSTILE, store, store_a_drop


@pytest.fixture
def run(tmp_path):
    return store_a_drop(tmp_path / "run")


def test_scores_are_printed_by_dataset_and_step_with_the_outputs_place(report, run):
    assert report("--ckpt_dir", run)[:2] == (
        0,
        f"""dev
  step   bleu      wer
   100   0.25     0.75
   200  0.875 *  0.125 *
   300    0.5    0.375
  * highest bleu: step 200
  * lowest wer: step 200
  outputs: {run}/decoder_dev/outputs-STEP.jsonl

test
  step  bleu     wer
   200  0.75 *  0.25 *
  * highest bleu: step 200
  * lowest wer: step 200
  the task has no outputs; its scores are in {run}/decoder_test

""",
    )


def test_csv_and_json_hold_the_same_scores(report, run):
    rows = list(csv.DictReader(io.StringIO(report("--ckpt_dir", run, "--format=csv")[1])))
    assert [(r["dataset"], r["step"], r["bleu"], r["wer"]) for r in rows] == [
        ("dev", "100", "0.25", "0.75"),
        ("dev", "200", "0.875", "0.125"),
        ("dev", "300", "0.5", "0.375"),
        ("test", "200", "0.75", "0.25"),
    ]
    content = json.loads(report("--ckpt_dir", run, "--format=json")[1])
    dev = content["datasets"]["dev"]
    assert (content["version"], content["model"]) == (1, "toy.Model")
    assert dev["best"]["wer"] == {"step": 200, "value": 0.125, "lower_is_better": True}
    assert [score["metrics"]["bleu"] for score in dev["scores"]] == [0.25, 0.875, 0.5]
    assert dev["scores"][0]["outputs"] == rows[0]["outputs"]
    assert rows[0]["outputs"] == f"{run}/decoder_dev/outputs-00000100.jsonl"


def test_a_diverged_checkpoint_is_never_best_and_json_stays_strict(report, tmp_path):
    for step, value in enumerate([math.nan, -2.0, math.nan]):
        store(tmp_path, "dev", step, {"gain": value, "broken": math.nan})
    text = report("--ckpt_dir", tmp_path, "--format=json")[1]
    dev = json.loads(text, parse_constant=pytest.fail)["datasets"]["dev"]
    assert dev["best"] == {"gain": {"step": 1, "value": -2.0, "lower_is_better": False}}
    assert dev["scores"][0]["metrics"]["gain"] == "NaN"
    assert "dev,1,nan,-2.0," in report("--ckpt_dir", tmp_path, "--format=csv")[1]


@pytest.mark.parametrize(
    ("name", "is_cost"),
    [
        *((n, True) for n in ("wer", "norm_wer", "error_rates/ins", "log_pplx", "WER", "valLoss")),
        *((n, False) for n in ("corpus_bleu", "accuracy", "answer_f1", "power", "sacc")),
    ],
)
def test_the_direction_is_guessed_from_whole_words(name, is_cost):
    assert sounds_like_a_cost(name) is is_cost


def test_the_direction_can_be_stated(report, run):
    out = report("--ckpt_dir", run, "--best_metric=wer", "--nobest_lower_is_better")[1]
    assert "* highest wer: step 100\n  * highest bleu: step 200" in out


def test_any_directory_of_the_run_will_do(report, run):
    (run / "train").mkdir()
    whole = report("--ckpt_dir", run)[1]
    assert report("--ckpt_dir", run / "train")[1] == whole
    assert report("--ckpt_dir=elsewhere", "--output_dir", run)[1] == whole
    only_test = report("--ckpt_dir", run / "decoder_test")[1]
    assert only_test == report("--ckpt_dir", run, "--dataset=Test")[1] == whole.partition("\n\n")[2]


def test_a_run_on_another_file_system_is_read(report, run):
    remote = f"ram://{run.parent.name}"
    for path in run.glob("*/*"):
        tf.io.gfile.makedirs(f"{remote}/{path.parent.name}")
        with tf.io.gfile.GFile(f"{remote}/{path.parent.name}/{path.name}", "wb") as file:
            file.write(path.read_bytes())
    flags = "--compare=200,300", "--format=json"
    assert report("--output_dir", remote, *flags)[:2] == report("--output_dir", run, *flags)[:2]


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--dataset=dve"], 2, "dataset 'dve'; did you mean dev?"),
        (["--metrics=rouge"], 2, "metric 'rouge'; use one of: bleu, examples/sec"),
        (["--compare=200"], 2, "takes two checkpoints"),
        (["--compare=200,250"], 2, "no score for '250'; use first, best, latest or one of: 100, "),
        (["--compare=best,latest", "--dataset=test"], 2, "step 200 has no outputs"),
        (["--best_lower_is_better"], 2, "--best_metric is needed"),
        (["--html={run}/absent/report.html"], 1, "No such file or directory"),
        (["--ckpt_dir={run}/absent"], 2, "there is no directory"),
        (["--ckpt_dir={run}/.."], 2, "there are no scores in"),
    ],
)
def test_mistakes_are_named(report, run, flags, code, message):
    result = report("--ckpt_dir", run, *(flag.format(run=run) for flag in flags))
    assert result[:2] == (code, "")
    assert message in result[2]


@pytest.mark.parametrize("content", [b'{"key": "a", "val', b"[1]", b'{"key": 1}', b"\xff\xfe\xfd"])
def test_damaged_outputs_are_named(report, run, content):
    path = run / "decoder_dev" / "outputs-00000300.jsonl"
    path.write_bytes(path.read_bytes() + content)
    code, _, message = report("--ckpt_dir", run, "--compare=200,300")
    assert code == 2
    assert f"line 6 of {path} is not a JSON object" in message


def test_a_damaged_score_is_left_out_with_a_warning(report, run):
    (run / "decoder_dev" / "score-00000400.txt").write_text("bleu: 0.9\nwe")
    code, out, message = report("--ckpt_dir", run)
    assert code == 0
    assert "* highest bleu: step 200" in out
    assert "incomplete or damaged" in message
    assert "score-00000400.txt" in message


def test_a_comparison_starts_with_what_got_worst(report, run):
    out = report("--ckpt_dir", run, "--compare=best,latest")[1]
    assert out.startswith(
        """dev, step 200 to step 300: of 5 examples, 2 worse, 1 better, \
2 the same (1 with minor changes beside the answer)
  bleu: 0.875 to 0.5 (-0.375)
  wer: 0.125 to 0.375 (+0.25, 95% interval -0.4 to +0.545, p = 0.54)
    step 300 cannot be told from step 200
There is no interval for 'bleu', because the outputs do not add up to the score.
Better and worse are by wer.

worse (wer 0 to 0.6667): one two three
    tgt      eins zwei drei
  - hyp0     eins zwei drei
  + hyp0     eins
"""
    )


def test_model_output_stays_text(report, tmp_path):
    store(tmp_path, "dev", 1, {"=cmd": 1.0}, [(text, "plain") for text in HOSTILE])
    store(tmp_path, "dev", 2, {"=cmd": 2.0}, [(text, text) for text in HOSTILE])
    flags = "--ckpt_dir", tmp_path, "--compare=1,2"

    table = report(*flags, "--format=csv")[1].replace("\x00", "")
    rows = list(csv.DictReader(io.StringIO(table, newline="")))
    assert [row["after"] for row in rows[:4]] == [*HOSTILE[:3], "'" + HOSTILE[3]]
    assert rows[3]["key"] == "'" + HOSTILE[3]
    assert report("--ckpt_dir", tmp_path, "--format=csv")[1].startswith("dataset,step,'=cmd,")

    changes = json.loads(report(*flags, "--format=json")[1])["changes"]
    assert [change["after"]["output"] for change in changes] == HOSTILE
    assert "\x1b" not in report(*flags)[1]


def test_a_local_report_imports_no_tensorflow(run):
    script = (
        "import sys; from runner.cli import main;"
        "sys.exit(main.run(sys.argv[1:]) or 'tensorflow' in sys.modules)"
    )
    flags = f"--ckpt_dir={run}", "--compare=best,latest", f"--html={run}/report.html"
    done = subprocess.run([sys.executable, "-c", script, "report", *flags], capture_output=True)
    assert done.returncode == 0, done.stderr


def test_the_scores_of_lingvos_own_decoder_are_read_without_unpickling(report, monkeypatch):
    log_dir = stock.decoded("case_image.Digits")
    assert list(log_dir.glob("decoder_dev/decoder_out_*"))
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, pytest.fail)

    scores = json.loads(report("--ckpt_dir", log_dir, "--format=json")[1])["datasets"]["dev"]
    written = sorted(log_dir.glob("decoder_dev/score-*.txt"))
    assert [score["step"] for score in scores["scores"]] == [int(p.stem[6:]) for p in written]
    assert len(written) > 1
    for score, path in zip(scores["scores"], written, strict=True):
        assert f"accuracy: {score['metrics']['accuracy']:.8g}\n" in path.read_text()
    assert "decoder_dev/decoder_out_STEP" in report("--ckpt_dir", log_dir)[1]
    code, _, message = report("--ckpt_dir", log_dir, "--compare=first,latest")
    assert code == 2
    assert "pickles and are never opened; decode it again" in message
