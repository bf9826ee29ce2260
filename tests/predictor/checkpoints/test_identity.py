"""A checkpoint is its content: every change is seen, and looking for one is cheap."""

import os
import shutil
import time

import numpy as np
import pytest

from heartbeat.errors import UnfinishedCheckpointError
from predictor import digests, files
from predictor.checkpoints.find import Finder
from predictor.checkpoints.layouts import same_fingerprint
from predictor.checkpoints.layouts.hugging_face import HUGGING_FACE, model_files
from predictor.checkpoints.layouts.model_folder import MODEL_FOLDER
from predictor.checkpoints.layouts.pattern import PatternLayout
from predictor.checkpoints.layouts.recognise import recognise
from predictor.checkpoints.pin import place
from tests.predictor.checkpoints.folders import found_in, save, weights, write
from tests.runner.decode.scorers.support import scorer
from tests.runner.decode.support import once, qualities

LARGE = {"w": np.zeros(1 << 18, np.float32)}
# What the last release stored for LARGE.
SAMPLED = "367fd9b47c633b7782473beac14eb6d0"
UNSAMPLED_BYTE = 20_000


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def hashed(monkeypatch):
    """The names of the files that are read to be hashed."""
    names = []

    def counting(path, mode):
        names.append(os.path.basename(path))
        return open(path, mode)

    monkeypatch.setattr(digests, "open", counting, raising=False)
    return names


def let_the_clock_tick():
    """A file that has only just been written is hashed twice."""
    time.sleep(0.03)


def flip_a_byte(path, keep_time=False):
    before = path.stat()
    with open(path, "r+b") as file:
        file.seek(UNSAMPLED_BYTE)
        file.write(b"\x01")
    if keep_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("keep_time", [False, True])
@pytest.mark.parametrize(
    "layout, name",
    [
        (HUGGING_FACE, "checkpoint-1/model.safetensors"),
        (PatternLayout("w{step}.safetensors", "{step}"), "w1.safetensors"),
    ],
)
def test_one_changed_byte_is_a_new_checkpoint(tmp_path, layout, name, keep_time):
    save(tmp_path / "checkpoint-1", LARGE, 1, age=60)
    write(tmp_path / "w1.safetensors", LARGE, age=60)
    finder = Finder(str(tmp_path), None, layout)
    (before,) = finder.scan()
    stored = layout.fingerprint(before)
    flip_a_byte(tmp_path / name, keep_time)
    (after,) = finder.scan()
    assert after != before and not layout.matches(after, stored)
    assert layout.hash_of_samples(after) == stored.partition(".")[0]
    assert not same_fingerprint(layout.fingerprint(after), stored)


def test_a_file_that_is_replaced_by_one_of_its_size_and_time_is_seen(tmp_path):
    path = save(tmp_path / "checkpoint-1", LARGE, 1, age=60) / "model.safetensors"
    finder = Finder(str(tmp_path), None, HUGGING_FACE)
    HUGGING_FACE.fingerprint(before := finder.scan()[0])
    flip_a_byte(other := shutil.copy2(path, tmp_path / "other"), keep_time=True)
    other.replace(path)
    assert finder.scan()[0] != before


def test_a_fingerprint_of_the_last_release_is_recognised_without_hashing(tmp_path, hashed):
    save(tmp_path / "checkpoint-1", LARGE, 1)
    save(tmp_path / "checkpoint-2", {"w": LARGE["w"] + 1}, 2)
    same, other = found_in(tmp_path)
    assert HUGGING_FACE.matches(same, SAMPLED) and not HUGGING_FACE.matches(other, SAMPLED)
    assert hashed == []
    assert same_fingerprint(SAMPLED, HUGGING_FACE.fingerprint(same))
    assert not same_fingerprint(HUGGING_FACE.fingerprint(other), SAMPLED)
    assert not same_fingerprint(None, SAMPLED)


def test_an_idle_poll_opens_no_file(tmp_path, monkeypatch):
    for step in (1, 2):
        save(tmp_path / f"checkpoint-{step}", weights(step), step, age=600, tokenizer=False)
    save(tmp_path, weights(3), age=60)
    let_the_clock_tick()
    finder = Finder(str(tmp_path), None, HUGGING_FACE)
    assert len(set(map(HUGGING_FACE.identify, found := finder.scan()))) == 3
    with monkeypatch.context() as patch:
        patch.setattr("builtins.open", lambda path, *_: pytest.fail(f"{path} was opened"))
        assert all(finder.scan() is found for _ in range(3))


def test_polls_and_links_neither_hash_again_nor_look_like_changes(tmp_path, hashed):
    folder = save(tmp_path / "run" / "checkpoint-1", LARGE, 1)
    let_the_clock_tick()
    finder = Finder(str(tmp_path / "run"), None, HUGGING_FACE)
    stored = HUGGING_FACE.identify((found := finder.scan())[0])
    assert sorted(hashed) == ["config.json", "model.safetensors", "tokenizer.json"]
    hashed.clear()
    with digests.relinking([str(folder)]):
        os.link(folder / "model.safetensors", link := tmp_path / "link")
    assert finder.scan() is found and HUGGING_FACE.matches(found[0], stored)
    with digests.relinking([str(link)]):
        link.unlink()
    assert finder.scan() is found and hashed == []

    # Another process's link costs one more hash.
    os.link(folder / "model.safetensors", link)
    let_the_clock_tick()
    assert finder.scan() is found and finder.scan() is found
    assert hashed == ["model.safetensors"]


def test_a_restart_hashes_only_what_has_changed_and_the_caches_are_bounded(
    tmp_path, hashed, monkeypatch
):
    for name, value in {"_LARGE_BYTES": 1, "_KEPT_ON_DISK": 4, "_KEPT_IN_MEMORY": 2}.items():
        monkeypatch.setattr(digests, name, value)
    paths = [tmp_path / f"{number}.safetensors" for number in range(8)]
    for path in paths:
        write(path, LARGE)
    let_the_clock_tick()
    (stored,) = {digests.digest(str(path)) for path in paths}
    assert len(digests._by_file.items()) == 2
    assert len(os.listdir(f"{os.environ['XDG_CACHE_HOME']}/tpu-decoder/digests-v1")) <= 4
    monkeypatch.setattr(digests, "_by_file", digests._Recent())
    hashed.clear()
    assert digests.digest(str(paths[-1])) == stored and hashed == []
    flip_a_byte(paths[-1], keep_time=True)
    assert digests.digest(str(paths[-1])) != stored


def test_a_download_lends_its_hash_to_the_remote_file(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_LARGE_BYTES", 1)
    write(path := tmp_path / "w1.safetensors", LARGE, age=60)
    stamp, content, fetched = files.stamp(str(path)), path.read_bytes(), []
    monkeypatch.setattr(files, "stamp", lambda _: stamp)
    monkeypatch.setattr(files, "read_pieces", lambda *asked: fetched.append(asked) or [content])
    local = digests.digest(str(path), path.name)
    assert digests.digest("store://run/w1.safetensors", path.name) == local and not fetched
    assert digests.digest("store://run/w2.safetensors", "w2.safetensors") == local and fetched


@pytest.mark.parametrize("layout", [HUGGING_FACE, MODEL_FOLDER])
@pytest.mark.parametrize(
    "name, counts",
    [
        ("tokenizer.json", True),
        ("tokenizer_config.json", True),
        ("chat_template.jinja", True),
        ("additional_chat_templates/tool_use.jinja", True),
        ("config.json", True),
        ("generation_config.json", True),
        ("mm_projector.bin", True),
        ("training_args.bin", False),
        ("optimizer.pt", False),
        ("eval_results.json", False),
    ],
)
def test_what_changes_an_answer_changes_the_fingerprint(tmp_path, layout, name, counts):
    folder = save(tmp_path / "checkpoint-1", weights(), 1, age=60)
    stored = layout.identify(before := layout.read(str(tmp_path), folder.name, []))
    write(folder / name, {"edited": True})
    after = layout.reread(before)
    assert (layout.identify(after) != stored) == counts
    assert layout.saved_at(after) == layout.saved_at(before)


def test_the_tokenizer_of_the_runs_root_belongs_to_checkpoints_that_have_none(tmp_path):
    run = tmp_path / "run"
    for step in range(1, 6):
        save(run / f"checkpoint-{step}", weights(step), step, age=60, tokenizer=step == 1)
    finder = Finder(str(run), None, HUGGING_FACE)
    stored, times = zip(
        *((HUGGING_FACE.identify(c), c.written_at) for c in finder.scan()), strict=True
    )
    for name in ("tokenizer.json", "chat_template.jinja"):
        write(run / name, {"name": name})
        now = [HUGGING_FACE.identify(each) for each in finder.scan()]
        assert [a == b for a, b in zip(now, stored, strict=True)] == [True] + [False] * 4
        stored = now
    assert tuple(each.written_at for each in finder.scan()) == times
    assert model_files(str(run / "checkpoint-2"))[name] == str(run / name)
    assert name not in model_files(str(run / "checkpoint-1"))

    place(finder.scan()[-1], str(tmp_path / "kept"), HUGGING_FACE)
    shutil.rmtree(run)
    assert HUGGING_FACE.identify(found_in(tmp_path / "kept")[0]) == stored[-1]


@pytest.mark.parametrize("age", [0, 300])
def test_a_folder_that_a_resumed_trainer_rewrites_is_whole_only_at_the_end(tmp_path, age):
    """With an age, the trainer was killed that long ago."""
    folder = save(tmp_path / "checkpoint-1", weights(1), 1, age=600, sharded=True)
    write(folder / "config.json", {"model_type": "llama"}, age)
    for number, key in enumerate("ab", 1):
        write(folder / f"model-0000{number}-of-00002.safetensors", {key: weights(2)[key]}, age)
        with pytest.raises(UnfinishedCheckpointError, match="is being rewritten"):
            HUGGING_FACE.identify(found_in(tmp_path)[0])
    write(folder / "trainer_state.json", {"global_step": 1}, age)
    HUGGING_FACE.identify(found_in(tmp_path)[0])


def test_a_model_folder_that_is_saved_over_is_whole_only_with_every_shard(tmp_path):
    folder = save(tmp_path / "model", weights(1), age=600, sharded=True)
    write(folder / "config.json", {"model_type": "llama"}, 300)
    write(folder / "model-00001-of-00002.safetensors", {"a": weights(2)["a"]}, 300)
    with pytest.raises(UnfinishedCheckpointError, match="is being rewritten"):
        MODEL_FOLDER.identify(MODEL_FOLDER.read(str(tmp_path), "model", []))
    write(folder / "model-00002-of-00002.safetensors", {"b": weights(2)["b"]})
    MODEL_FOLDER.identify(MODEL_FOLDER.read(str(tmp_path), "model", []))


def test_a_copy_in_another_order_and_an_edit_by_hand_are_whole_once_they_are_still(tmp_path):
    write(tmp_path / "checkpoint-1" / "trainer_state.json", {"global_step": 1}, age=60)
    save(tmp_path / "checkpoint-1", weights(), age=60, sharded=True)
    save(tmp_path / "checkpoint-2", weights(), 2, age=600)
    write(tmp_path / "checkpoint-2" / "model.safetensors", weights(1), age=60)
    assert len(set(map(HUGGING_FACE.identify, found_in(tmp_path)))) == 2


def test_the_final_model_in_the_root_is_the_runs_last_checkpoint(tmp_path):
    run = tmp_path / "run"
    for step in (10, 20):
        save(run / f"checkpoint-{step}", weights(step), step, age=600)
    finder = Finder(str(run), None, recognise(str(run)))
    assert len(finder.scan()) == 2
    save(run, weights(25))
    final = (found := finder.scan())[-1]
    assert (final.step, final.path) == (21, str(run)) and finder.scan() is found
    write(run / "trainer_state.json", {"global_step": 25})
    final = finder.scan()[-1]
    assert (final.name, final.path, len(finder.scan())) == ("final.step-25", str(run), 3)

    place(final, str(tmp_path / "kept"), HUGGING_FACE)
    (kept,) = found_in(tmp_path / "kept", recognise(str(tmp_path / "kept")))
    assert (kept.step, HUGGING_FACE.identify(kept)) == (25, HUGGING_FACE.identify(final))
    assert HUGGING_FACE.reread(final) == final
    assert sorted(os.listdir(kept.path)) == ["config.json", "model.safetensors", "tokenizer.json"]


def test_the_final_model_is_scored_and_kept(tmp_path):
    source = """
    from safetensors.numpy import load_file
    def score(checkpoint):
        return {"b": load_file(checkpoint.path + "/model.safetensors")["b"].mean()}
    """
    save((run := tmp_path / "run") / "checkpoint-10", weights(1), 10, age=600)
    save(run, weights(2), age=60)
    options = {"scorer": scorer(tmp_path, source), "keep_best": 1, "best_metric": "b"}
    assert (once(run, **options).scored, once(run, **options).scored) == (2, 0)
    assert qualities(run) == {10: {"b": 1}, 11: {"b": 2}}
    assert [each.name for each in found_in(run / "decoder_dev" / "best")] == ["final.step-11"]


@pytest.mark.parametrize(
    "value, age, steps, warns",
    [(20, 60, [10, 20], False), (10, 60, [10, 20, 21], False), (0, 900, [10, 20], True)],
    ids=["the last again", "the best, loaded at the end", "from before the run"],
)
def test_a_model_in_the_root_never_takes_a_checkpoints_step(
    tmp_path, caplog, value, age, steps, warns
):
    for step in (10, 20):
        save(tmp_path / f"checkpoint-{step}", weights(step), step, age=600)
    save(tmp_path, weights(value), 20, age=age)
    assert [each.step for each in found_in(tmp_path)] == steps
    assert ("itself is passed over" in caplog.text) == warns


@pytest.mark.parametrize("prefix", ["gemma-2b_", "v1.5_", "7b_", "step_", ""])
def test_an_orbax_step_may_have_any_prefix(tmp_path, prefix):
    for name in ("100", "200.orbax-checkpoint-tmp", "300.orbax-checkpoint-tmp-0"):
        write(tmp_path / f"{prefix}{name}" / "_CHECKPOINT_METADATA", {"commit_timestamp_nsecs": 1})
    assert [each.step for each in found_in(tmp_path, recognise(str(tmp_path)))] == [100]
