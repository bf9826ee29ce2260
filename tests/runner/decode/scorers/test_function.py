"""--scorer, --on_score and --patience."""

import json
import re
import shlex
import signal

import psutil
import pytest

from heartbeat.errors import BadInputError
from runner.beam.cluster import Cluster
from runner.beam.decode import decode_on_beam
from runner.decode.provenance import Provenance
from runner.decode.results import Results
from runner.decode.scorers import code_digests
from tests.processes import PATIENCE, Daemon, wait_for
from tests.runner.decode import support as decoding
from tests.runner.decode.scorers.support import (
    PATTERN,
    READS_A_NUMBER,
    outputs,
    save_numbers,
    scorer,
)
from tests.runner.decode.support import qualities

TROUBLE = """
import ctypes, os, subprocess, sys, threading, time
import numpy as np

def score(checkpoint):
    print("noise")
    if checkpoint.step == 2:
        {}
    return {{"value": np.load(checkpoint.path)["w"], "pid": os.getpid()}}
"""


@pytest.fixture
def run(tmp_path):
    return save_numbers(tmp_path / "run", {1: 0.25, 2: 0.75, 3: 0.5})


def once(run, source=READS_A_NUMBER, **options):
    options = {"scorer": scorer(run.parent, source), "checkpoint_pattern": PATTERN, **options}
    return decoding.once(run, **options)


def test_its_results_are_those_of_any_decode(run):
    assert once(run, keep_best=1, best_metric="value").scored == 3
    directory = run / "decoder_dev"
    assert (directory / "score-00000002.txt").read_text() == "step: 2\nvalue: 0.75"
    assert sorted(p.name for p in (directory / "best").iterdir()) == ["model_2.npz", "ranking.json"]
    assert [step for step, tag in decoding.events(directory) if tag == "value"] == [1, 2, 3]
    assert once(run).scored == 0


def test_outputs_and_the_dataset_reach_the_files(run):
    source = """
    import numpy as np
    def score(checkpoint):
        return {"n": 1}, [{"on": checkpoint.dataset, "ids": np.arange(2), "x": float("nan")}] * 2
    """
    once(run, source, datasets=["dev", "Test"])
    assert outputs(run / "decoder_test", 3) == [{"on": "test", "ids": [0, 1], "x": "NaN"}] * 2
    assert "total_samples: 2" in (run / "decoder_dev" / "score-00000001.txt").read_text()


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ("1 / 0", r'my_scorer.py", line 8, in score\n    1 / 0(.|\n)*raised ZeroDivisionError'),
        ("ctypes.string_at(0)", r"was ended by signal 11"),
        ("os.kill(os.getpid(), 9)", "as when memory runs out"),
        ("os._exit(3)", "exited with code 3"),
        ("sys.exit('no data')", "raised SystemExit: no data"),
        ("return 0.5", "returned 0.5, not a dict of numbers"),
        ("return {'a': 'high'}", "returned 'high' for 'a', not a number"),
        ("return {'a\\nb: 1': 1}", "use one line of text"),
        ("return {'a': 1}, [object()]", "which JSON cannot hold"),
    ],
)
def test_a_failure_costs_one_checkpoint(run, caplog, trouble, words):
    outcome = once(run, TROUBLE.format(trouble))
    assert (outcome.scored, outcome.failed) == (2, 1)
    assert re.search(words, caplog.text)
    assert len({each["pid"] for each in qualities(run).values()}) == 2


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


HANGS = (
    "print('pids', os.getpid(), subprocess.Popen(['sleep', '999']).pid, flush=True); "
    "ctypes.PyDLL(None).sleep(999) or time.sleep(999)"
)


def test_a_hang_is_shown_and_ended_with_all_that_it_started(run, tmp_path):
    scorer(tmp_path, TROUBLE.format(HANGS.replace("ctypes.PyDLL(None).sleep(999) or", "")))
    flags = "--scorer=my_scorer:score", f"--checkpoint_pattern={PATTERN}", "--stall_timeout=5"
    with Daemon("--ckpt_dir=run", *flags, "--once", cwd=tmp_path) as daemon:
        assert daemon.wait() == 1
    assert daemon.output.startswith(f"{run} holds checkpoints named {PATTERN}\n")
    assert re.search(r'my_scorer.py", line 8 in score(.|\n)*within 5 s', daemon.output)
    assert all(has_ended(int(pid)) for pid in daemon.expect(r"pids (\d+) (\d+)").groups())
    assert list(qualities(run)) == [1, 3]


def test_a_killed_job_leaves_no_scorer_behind(run, tmp_path):
    flags = f"--scorer={scorer(tmp_path, TROUBLE.format(HANGS))}", f"--checkpoint_pattern={PATTERN}"
    with Daemon(f"--ckpt_dir={run}", *flags) as daemon:
        pids = daemon.expect(r"pids (\d+) (\d+)").groups()
        daemon.send(signal.SIGKILL)
        wait_for(lambda: all(has_ended(int(pid)) for pid in pids), "the scorer's end", 60)


def test_a_failed_checkpoint_is_tried_again_after_the_trainer_has_deleted_it(run, tmp_path):
    first_time = f"os.path.exists('{run}/model_2.npz') and (os.remove('{run}/model_2.npz'), 1 / 0)"
    options = {
        "scorer": scorer(tmp_path, TROUBLE.format(first_time)),
        "checkpoint_pattern": PATTERN,
    }
    with decoding.running(run, **options) as job:
        job.wait_for(lambda: sorted(job.scored_steps) == [1, 2, 3])


@pytest.mark.parametrize(
    ("name", "source", "words"),
    [
        ("{}", "import absent_package", "raised ModuleNotFoundError"),
        ("{}", "def other(): pass", "has no 'score'"),
        ("{}", "def score(:", "raised SyntaxError"),
        ("absent:score", "", "names no module"),
        ("absent.py:score", "", "names no file"),
        ("score", "", "is MODULE:FUNCTION"),
    ],
)
@pytest.mark.parametrize("has_checkpoints", [True, False])
def test_a_scorer_that_cannot_be_imported_ends_the_job_at_once(
    tmp_path, name, source, words, has_checkpoints
):
    run = save_numbers(tmp_path / "run", {1: 1} if has_checkpoints else {})
    options = {"scorer": name.format(scorer(tmp_path, source)), "checkpoint_pattern": PATTERN}
    with decoding.running(run, **options) as job, pytest.raises(BadInputError, match=words):
        job.outcome()


def test_another_function_does_not_mix_with_the_old_scores(run):
    once(run)
    assert once(run, f"# A comment.\n{READS_A_NUMBER}\nOTHER = 1").scored == 0
    doubled = READS_A_NUMBER.replace('["w"]', '["w"] * 2')
    with pytest.raises(BadInputError, match=r"scorer.code was \w+ and is \w+"):
        once(run, doubled)
    assert once(run, doubled, rescore=True).scored == 3
    assert qualities(run)[2]["value"] == 1.5


def test_an_edit_while_the_job_runs_changes_no_score(run, tmp_path):
    with decoding.running(run, scorer=scorer(tmp_path), checkpoint_pattern=PATTERN) as job:
        job.wait_for_steps(1, 2, 3)
        scorer(tmp_path, "def score(checkpoint): return {'value': -1}")
        save_numbers(run, {4: 4.0, 5: 5.0})
        job.wait_for_steps(1, 2, 3, 4, 5)
    assert qualities(run)[5]["value"] == 5


IMPORTS = {
    "at the top": "import helper\ndef score(c): return {'value': helper.SCALE * c.step}",
    "lazily": "def score(c):\n  from helper import SCALE\n  return {'value': SCALE * c.step}",
    "by a computed path": """
    import importlib.util, os
    def score(c):
        spec = importlib.util.spec_from_file_location("h", os.path.dirname(__file__) + "/helper.py")
        spec.loader.exec_module(helper := importlib.util.module_from_spec(spec))
        return {"value": helper.SCALE * c.step}
    """,
}


@pytest.mark.parametrize("source", IMPORTS.values(), ids=IMPORTS)
def test_an_edit_to_a_module_that_it_imports_never_mixes_scales(tmp_path, source):
    run, helper = save_numbers(tmp_path / "run", {1: 0}), tmp_path / "helper.py"
    helper.write_text("from scale import SCALE")
    (scale := tmp_path / "scale.py").write_text("SCALE = 100")
    with decoding.running(run, scorer=scorer(tmp_path, source), checkpoint_pattern=PATTERN) as job:
        job.wait_for_steps(1)
        scale.write_text("SCALE = 1")
        save_numbers(run, {2: 0})
        job.wait_for_steps(1, 2)
    assert [each["value"] for each in qualities(run).values()] == [100, 200]
    with pytest.raises(BadInputError, match="the module scale, which the scorer imports, has chan"):
        once(run, source)
    scale.write_text("SCALE = 100  # Per cent.")
    assert once(run, source).scored == 0
    scale.write_text("SCALE = 1")
    assert once(run, source, rescore=True).scored == 2
    assert [each["value"] for each in qualities(run).values()] == [1, 2]


def test_a_module_that_changed_before_another_process_imported_it_is_refused(tmp_path):
    provenance = Provenance("scorer : a function\n")
    provenance.confirm(str(tmp_path), {"helper": {"path": "/a/helper.py", "digest": "1"}})
    with pytest.raises(BadInputError, match=r"helper in /b/helper\.py, which the scorer imports"):
        provenance.confirm(str(tmp_path), {"helper": {"path": "/b/helper.py", "digest": "2"}})


@pytest.mark.parametrize(
    "source",
    [
        "def score(c): return {'value': int(open('DEV').read())}",
        "X = int(open('DEV').read())\ndef score(c): return {'value': X}",
    ],
    ids=["in the call", "on import"],
)
def test_a_data_file_that_changes_is_refused_in_a_running_job_and_at_a_start(tmp_path, source):
    (dev := tmp_path / "dev.txt").write_text("100")
    run, source = save_numbers(tmp_path / "run", {1: 0}), source.replace("DEV", str(dev))
    words = r"dev\.txt, which the scorer reads, has changed"
    with decoding.running(run, scorer=scorer(tmp_path, source), checkpoint_pattern=PATTERN) as job:
        job.wait_for_steps(1)
        dev.write_text("1")
        save_numbers(run, {2: 0})
        with pytest.raises(BadInputError, match=words):
            job.outcome()
    with pytest.raises(BadInputError, match=words):
        once(run, source)
    dev.write_text("100")
    assert once(run, source).scored == 1
    assert [each["value"] for each in qualities(run).values()] == [100, 100]


def test_what_the_scorer_or_the_trainer_writes_may_change(run, tmp_path):
    source = f"""
    import os
    def score(c):
        seen = open("{tmp_path}/history").read() + open("{run}/train.log").read()
        open("{tmp_path}/next", "w").write(seen)
        os.replace("{tmp_path}/next", "{tmp_path}/history")
        return {{"value": len(seen)}}
    """
    (tmp_path / "history").write_text("")
    (run / "train.log").write_text("a")
    assert once(run, source).scored == 3
    (run / "train.log").write_text("bb")
    assert once(save_numbers(run, {4: 0}), source).scored == 1
    assert [each["value"] for each in qualities(run).values()] == [1, 2, 3, 5]


def test_the_scorers_own_package_counts_even_if_it_is_installed(run, tmp_path, monkeypatch):
    (package := tmp_path / "site-packages" / "mine").mkdir(parents=True)
    (package / "scoring.py").write_text("from .unit import X\ndef score(c): return {'value': X}")
    (package / "unit.py").write_text("X = 100")
    monkeypatch.setenv("PYTHONPATH", str(package.parent))
    assert once(run, scorer="mine.scoring:score").scored == 3
    (package / "unit.py").write_text("X = 1")
    with pytest.raises(BadInputError, match=r"the module mine\.unit, which"):
        once(run, scorer="mine.scoring:score")


def test_installed_and_generated_modules_are_not_recorded(run, tmp_path):
    source = f"""
    import importlib, json, time, numpy
    def score(c):
        time.sleep(0.05)
        open("{tmp_path}/made.py", "w").write(f"STEP = {{c.step}}")
        importlib.invalidate_caches()
        return {{"value": importlib.import_module("made").STEP}}
    """
    assert once(run, source).scored == 3
    assert json.loads((run / "decoder_dev" / "inputs.json").read_text())["modules"] == {}


BESIDE = """
SCALE = 100
RATE = 0.1
TABLE = {}
TABLE["unit"] = 5
def error(x): return SCALE * x
def train(): return RATE + 7
def score(c): return {"error": error(c.step) + TABLE["unit"]}
if __name__ == "__main__":
    train(3)
"""


@pytest.mark.parametrize(
    "old, new, differs",
    [
        ("100", "1", True),
        ("SCALE * x", "SCALE / x", True),
        ("= 5", "= 6", True),
        ("0.1", "0.2", False),
        ("+ 7", "+ 8", False),
        ("train(3)", "train(4)", False),
    ],
)
def test_what_counts_as_a_change_beside_the_function(old, new, differs):
    def digests(source):
        return {
            code_digests.of_what_it_reaches(s, "score") for s in (source, source.replace(old, new))
        }

    assert len(digests(BESIDE)) == 1 + differs
    assert len(digests(BESIDE.replace("error(c.step)", "globals()['train']() + error(1)"))) == (
        1 if old == "train(3)" else 2
    )


def test_scores_from_before_modules_were_recorded_go_on_and_are_guarded_from_then(run):
    source = f"SCALE = 1{READS_A_NUMBER}".replace('["w"]', '["w"] * SCALE')
    once(run, source)
    params = run / "decoder_dev" / "params.txt"
    params.write_text(re.sub(r"scorer\.module .*\n", "", params.read_text()))
    (run / "decoder_dev" / "inputs.json").write_text('{"version": 1, "digests": {}}')
    assert once(save_numbers(run, {4: 1}), source).scored == 1
    with pytest.raises(BadInputError, match=r"scorer.module was \w+ and is \w+"):
        once(run, source.replace("SCALE = 1", "SCALE = 100"))


def test_side_by_side_it_still_publishes_in_order(run):
    once(run, TROUBLE.replace("== 2", "== 1").format("time.sleep(1)"), parallel_checkpoints=3)
    assert [s for s, tag in decoding.events(run / "decoder_dev") if tag == "value"] == [1, 2, 3]


def test_patience_ends_the_job_and_the_command_hears_every_score(tmp_path, caplog):
    run = save_numbers(tmp_path / "run", dict(enumerate([1, 3, 2, 4, 4, 3, 9], 1)))
    heard = tmp_path / "heard"
    options = {
        "scorer": scorer(tmp_path),
        "checkpoint_pattern": PATTERN,
        "datasets": ["dev", "test"],
        "best_metric": "value",
        "patience": 2,
        "on_score": f"cat >> {shlex.quote(str(heard))}; exit 4",
    }
    with decoding.running(run, **options) as job:
        assert job.outcome().reason == "value has not improved for 2 checkpoints"
    assert list(qualities(run)) == list(qualities(run, "test")) == [1, 2, 3, 4, 5, 6]
    records = [json.loads(line) for line in heard.read_text().splitlines()]
    dev = [record for record in records if record["dataset"] == "dev"]
    assert [record["is_best"] for record in dev] == [True, True, False, True, False, False]
    assert [record["scores_since_best"] for record in dev] == [0, 0, 1, 0, 1, 2]
    assert (len(records), dev[1]["version"], dev[1]["metrics"]["value"]) == (12, 1, 3)
    assert "--on_score for step 6 exited with code 4" in caplog.text


def test_a_command_that_hangs_costs_no_score(run, caplog):
    assert once(run, on_score="sleep 999", on_score_timeout=0.1).scored == 3
    assert caplog.text.count("did not end within 0.1 s") == 3


def test_beam_calls_it_too(run, tmp_path):
    settings = decoding.settings(
        run, scorer=scorer(tmp_path), checkpoint_pattern=PATTERN, once=True
    )
    assert decode_on_beam(settings, Cluster(["--runner=DirectRunner"], PATIENCE)).scored == 3
    assert [each["value"] for each in qualities(run).values()] == [0.25, 0.75, 0.5]


def test_weights_that_are_saved_again_while_reads_fail_are_scored_once(tmp_path, monkeypatch):
    asked = []

    def cannot_tell(results, checkpoint):
        asked.append(checkpoint)
        return None if checkpoint.step in results.scores else False

    monkeypatch.setattr(Results, "has", cannot_tell)
    source = f"""
    import os, time
    def score(checkpoint):
        open("{tmp_path}/began", "w").close()
        while not os.path.exists("{tmp_path}/go"):
            time.sleep(0.01)
        return {{"value": 1}}
    """
    run = save_numbers(tmp_path / "run", {1: 1})
    with decoding.running(run, scorer=scorer(tmp_path, source), checkpoint_pattern=PATTERN) as job:
        job.wait_for((tmp_path / "began").exists)
        (run / "model_1.npz").touch()
        job.wait_for(lambda: len(set(asked)) == 2)
        (tmp_path / "go").touch()
        save_numbers(run, {2: 2})
        job.wait_for(lambda: 2 in job.scored_steps)
    assert job.scored_steps == [1, 2]
