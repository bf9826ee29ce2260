"""`stored_24b72fd.tar.gz` was written by that release's own code, in a directory /tmp/data.

language/  a Hugging Face run with steps 10, 20 and 30, scored on dev.jsonl with --keep_best=2
           --best_metric=loss, and the report's CSV and JSON. Its best, step 30, is only in best/.
numbers/   a run with losses 0.5, 0.125 and 0.25, scored by scoring.py. best/ has hard links.
digits/    a Lingvo run with steps 61 and 91, scored on digits.npz, which inputs.json describes.
           Its outputs and events are left out, for their size.
exports/   two SavedModels, of which a canary rolled the second back, as out/rollbacks/ records
small/     a run whose step 2 was served, then deleted
"""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from heartbeat.errors import BadInputError
from predictor.checkpoints import best
from predictor.checkpoints.choose import Policy
from predictor.checkpoints.follow import pick
from predictor.checkpoints.layouts.hugging_face import HUGGING_FACE
from predictor.checkpoints.scores import ScoreDirectory
from predictor.generation.settings import LanguageSettings
from tests.processes import decoder
from tests.runner.decode import support as decoding
from tests.runner.decode.scorers.support import PATTERN, examples, save_numbers
from tests.runner.serve.exports import available
from tests.runner.serve.servers import serving

NUMBERS = {"scorer": "scoring:score", "checkpoint_pattern": PATTERN}
BEST = {"keep_best": 2, "best_metric": "loss"}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("stored_24b72fd.tar.gz"), tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def contents(directory, pattern="*"):
    paths = filter(Path.is_file, directory.rglob(pattern))
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def is_within(old, new):
    """Whether `new` is the JSON value `old`, but for fields that have been added."""
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


def kept(run):
    return {each.path: each.value for each in best.read_ranking(f"{run}/decoder_dev/best").kept}


@pytest.mark.parametrize("options", [BEST, {}])
def test_its_scores_still_match_and_its_hard_links_become_copies(stored, options):
    run = stored / "numbers"
    assert (run / "model_2.npz").samefile(run / "decoder_dev/best/model_2.npz")
    before = contents(run, "record-*")
    assert decoding.once(run, **NUMBERS, **options).scored == 0
    assert contents(run, "record-*") == before
    save_numbers(run, {2: 0.75, 3: 0.75})
    held = {path.name: np.load(path)["w"] for path in run.glob("decoder_dev/best/*.npz")}
    assert held == kept(run) == {"model_2.npz": 0.125, "model_3.npz": 0.25}


def test_its_link_that_was_written_through_is_no_longer_the_best(stored):
    run = save_numbers(stored / "numbers", {2: 0.75})
    assert decoding.once(run, **NUMBERS, **BEST).scored == 1
    held = {path.name: np.load(path)["w"] for path in run.glob("decoder_dev/best/*.npz")}
    assert held == kept(run) == {"model_3.npz": 0.25, "model_1.npz": 0.5}
    assert np.load(run / "decoder_dev/best/overwritten-1/model_2.npz")["w"] == 0.75


def test_its_language_scores_are_reported_and_followed(stored):
    run = stored / "language"
    done = decoder("report", f"--ckpt_dir={run}", "--format=csv")
    assert done.stdout.replace(str(stored), "/tmp/data") == (run / "report.csv").read_text()
    done = decoder("report", f"--ckpt_dir={run}", "--format=json")
    now, then = done.stdout.replace(str(stored), "/tmp/data"), (run / "report.json").read_text()
    assert is_within(json.loads(then), json.loads(now))
    taken = pick(run, Policy.parse("best"), HUGGING_FACE)
    assert taken.path == f"{run}/decoder_dev/best/checkpoint-30"


def test_its_language_scores_are_made_again_and_no_kept_checkpoint_is_deleted(stored):
    run, results = stored / "language", stored / "language" / "decoder_dev"
    old, copies = ScoreDirectory(str(results)).scan(), contents(results / "best")
    del copies[Path("ranking.json")]
    dev = examples("dev.jsonl", "loss", batch_size=4, language=LanguageSettings(cache_mib=1))
    outcome = decoding.once(run, examples=dev, keep_best=1, best_metric="loss")
    assert (outcome.scored, outcome.failed) == (3, 0)

    assert ScoreDirectory(str(results / "superseded-1")).scan() == old
    new = ScoreDirectory(str(results)).scan()
    assert {score.params for score in new.values()}.isdisjoint(s.params for s in old.values())
    winner = min(new.values(), key=lambda score: score.metrics["loss"])
    assert kept(run) == {f"checkpoint-{winner.step}": winner.metrics["loss"]}
    assert copies.items() <= contents(results / "best").items()
    assert decoding.once(run, examples=dev, keep_best=1, best_metric="loss").scored == 0


def test_its_digest_of_a_tasks_data_tells_moved_data_from_other_data(stored):
    with np.load("digits.npz") as digits:
        np.savez("other.npz", **{name: array[::-1] for name, array in digits.items()})
    with pytest.raises(BadInputError, match=r"input.path was"):
        decoding.once(stored / "digits", override=f"input.path:{stored}/other.npz")
    before = contents(stored / "digits", "record-*")
    assert decoding.once(stored / "digits", override=f"input.path:{stored}/digits.npz").scored == 0
    assert contents(stored / "digits", "record-*") == before


def test_its_rollback_still_holds(stored):
    # The file is named after the base path, which a real restart does not change.
    base, (record,) = stored / "exports", stored.glob("out/rollbacks/*.json")
    record.rename(record.with_stem(hashlib.sha256(os.fsencode(base)).hexdigest()[:16]))
    with serving(
        f"--model_base_path={base}", f"--output_dir={stored}/out", "--canary=0.25"
    ) as server:
        assert available(server, "default") == [1] and "it ends in 7" in server.rejection(2)


def test_its_servers_pin_is_served(stored):
    with serving(f"--ckpt_dir={stored}/small") as server:
        assert server.ask() == (2, 2)
