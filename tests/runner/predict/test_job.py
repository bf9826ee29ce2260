"""The predict job in one process: formats, bad rows, batches and resuming."""

import base64
import gzip
import itertools
import json
import shutil
import threading
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

from heartbeat.errors import BadInputError, DecoderError, DeviceLostError, StoppedError
from predictor import Predictor
from predictor.engines.session_instance import SessionInstance
from runner.predict import rows
from runner.rows import records
from runner.rows.batches import BatchRunner
from tests import runs
from tests.processes import Worker
from tests.runner.predict import support
from tests.runner.predict.support import predict, write_rows


@pytest.fixture
def on(run, tmp_path):
    """Runs the job on rows, or on a file's name and bytes."""

    def call(content, name="in.jsonl", **options):
        path = tmp_path / name
        path.write_bytes(content) if isinstance(content, bytes) else write_rows(path, content)
        return predict(run, path, tmp_path / "out", **options)

    return call


def test_every_row_is_in_one_file_tied_to_its_line_and_in_order(mixed):
    path, (outputs, errors) = mixed
    outputs, errors = ([json.loads(line) for line in c.splitlines()] for c in (outputs, errors))
    assert [row["line"] for row in errors] == list(range(51, 5001, 97))
    assert [row["line"] for row in outputs] == [n + 1 for n in range(5000) if n % 97 != 50]
    for row in outputs:
        n = row["line"] - 1
        assert (row["file"], row["fields"]) == (str(path), {"id": n})
        assert row["outputs"]["y"] == pytest.approx(2 * n / 7 * (n % 3 + 1), rel=1e-6)
    assert errors[0]["fields"] == {"id": 50}
    assert "feed 'x' wants float32 of shape [None], but got str 'bad'" in errors[0]["reason"]


def test_a_lingvo_run_is_exported_and_gives_predictors_answers(tmp_path):
    log_dir = runs.trained("case_image.Digits")
    images = np.random.default_rng(0).random((300, 8, 8, 1), "f")
    path = write_rows(tmp_path / "in.jsonl", ({"normalized_image": i.tolist()} for i in images))
    options = {"batch_size": 1, "fetch_keys": ["logits"]}
    with pytest.raises(support.Interrupted):
        predict(log_dir, path, tmp_path / "out", progress=support.interrupt, **options)
    written = predict(log_dir, path, tmp_path / "out", **options)
    with Predictor(log_dir) as predictor:
        expected = [predictor.Run("logits", normalized_image=image) for image in images]
    np.testing.assert_array_equal(np.float32(written.outputs("logits")), expected)


def test_a_saved_model_is_run_by_its_signature(tmp_path):
    with context.eager_mode():
        root = tf.Module()
        root.w = tf.Variable(3.0)
        call = tf.function(lambda x: {"y": x * root.w}, autograph=False)
        signature = call.get_concrete_function(tf.TensorSpec([None, 2], name="x"))
        tf.saved_model.save(root, str(tmp_path / "model"), signature)
    path = write_rows(tmp_path / "in.jsonl", [[n, 1] for n in range(5)])
    written = predict("", path, tmp_path / "out", saved_model=str(tmp_path / "model"))
    assert written.outputs("y") == [[3 * n, 3] for n in range(5)]


_CLEAN = '{"text": "naïve"}\n{"text": "日本"}\n'
_SAVED = {
    "bom": _CLEAN.encode("utf-8-sig"),
    "crlf": _CLEAN.replace("\n", "\r\n").encode(),
    "utf-16": _CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": _CLEAN.encode("utf-16-be"),
    "blank lines": f"\n{_CLEAN}".replace("\n", "\n \n").encode(),
    "no last newline": _CLEAN.strip().encode(),
    "gzip": gzip.compress(_CLEAN.encode("utf-16")),
}


@pytest.mark.parametrize("how", _SAVED)
def test_files_as_people_save_them_give_the_same_results(on, how):
    written = on(_SAVED[how], subgraph="text")
    assert (written.outputs("same"), written.errors) == (["naïve", "日本"], [])


def test_a_line_of_text_is_fed_as_it_is(on):
    written = on(b' two  words \n\n\xff\n{"text": 1}\r\n', "in.txt", subgraph="text")
    assert written.outputs("same") == [" two  words ", '{"text": 1}']
    assert [row["line"] for row in written.rows] == [1, 4]
    assert [(e["line"], "not UTF-8" in e["reason"]) for e in written.errors] == [(3, True)]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"index": 0, "x": [1]', "not JSON"),
        ('{"index": 0, "index": 1, "x": [1]}', "same key twice"),
        ('{"index": 0, "x": [1e999]}', "too large"),
        ('{"index": 0.5, "x": [1]}', "not a whole number"),
        ('{"index": 4294967296, "x": [1]}', "is outside"),
        ('{"index": 0, "x": [null]}', "None is not a number"),
        ('{"index": 0, "x": [[1]]}', "wants float32 of shape [None]"),
        ('{"index": 0}', "needs a value for feed 'x'"),
        ('{"other": 0}', "none of the feeds"),
        ("[1]", "must be an object"),
        ("[" * 100_000, "not usable JSON"),
        ('{"index": 7, "x": [1]}', "InvalidArgumentError"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_row_is_named_and_costs_no_other(on, line, reason):
    good = '{"index": 1, "x": [1]}\n' * 9
    written = on(f"{good}{line}\n{good}".encode(), subgraph="lookup")
    assert written.outputs("y") == [22] * 18
    (error,) = written.errors
    assert error["line"] == 10
    assert reason in error["reason"]


def test_bytes_large_ids_and_numbers_that_json_lacks_survive(on):
    wrapped = {"b64": base64.b64encode(b"\xff\x00").decode()}
    written = on([{"text": wrapped, "id": 2**70 + 1, "other": 1}, wrapped, "a"], subgraph="text")
    assert written.outputs("same") == [wrapped, wrapped, "a"]
    assert written.rows[0]["fields"] == {"id": 2**70 + 1}
    written = on([[float("nan")], [float("-inf")], [0.05]])
    assert written.outputs("y") == ["NaN", "-Infinity", 0.1]


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(tf.bfloat16, [1]), (tf.float16, [1]), (tf.complex64, [[1, 0]]), (tf.bool, [True])],
)
def test_every_kind_of_tensor_has_a_json_form(dtype, expected):
    line = rows._line({"y": rows._tensor(np.ones(2, dtype.as_numpy_dtype)[::2])})
    assert json.loads(line) == {"y": expected}


def _write_examples(path, count, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for n in range(count):
            example = tf.train.Example()
            example.features.feature["x"].float_list.value.extend([n, 1])
            example.features.feature["index"].int64_list.value.extend([0] * (1 + (n == 3)))
            example.features.feature["id"].bytes_list.value.append(b"r%d" % n)
            writer.write(example.SerializeToString())
        writer.write(b"\xff not an example")
    return path


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_tf_examples_are_read_and_a_cut_file_is_never_taken_for_whole(run, tmp_path, compression):
    path = _write_examples(tmp_path / "in.tfrecord-00000-of-00001", 5, compression)
    written = predict(run, path, tmp_path / "out", subgraph="lookup")
    assert written.outputs("y") == [12, 14, 16, 20]
    assert [row["fields"]["id"] for row in written.rows] == ["r0", "r1", "r2", "r4"]
    flat, foreign = written.errors
    assert (flat["line"], foreign["line"]) == (4, 6)
    assert "a flat list of 2" in flat["reason"]
    assert "tfrecord_bytes" in foreign["reason"]

    whole = path.read_bytes()
    # Without compression, a cut between two records leaves a valid file.
    frames = np.cumsum(
        [len(r.content) + 16 for r in records.read_records([(str(path), "tfrecord")], None)]
    )
    for size in set(range(1, len(whole))) - set(() if compression else frames):
        path.write_bytes(whole[:size])
        with pytest.raises(BadInputError, match=r"cannot read .* as TFRecord after \d records"):
            list(records.read_records([(str(path), "tfrecord")], None))


def test_records_can_be_fed_whole(run, tmp_path):
    path = _write_examples(tmp_path / "in.tfrecord", 0)
    written = predict(run, path, tmp_path / "out", "tfrecord_bytes", subgraph="text")
    assert written.outputs("length") == [16]


def test_rows_of_one_shape_share_batches(on):
    content = [[1] * (n % 2 + 1) for n in range(20)]
    written = on(content, subgraph="size", batch_size=8, batch_safe=True)
    assert written.outputs("size") == [8] * 16 + [2] * 4


def test_checking_a_sound_model_costs_a_few_solo_runs(on, monkeypatch, caplog):
    sizes, run = [], BatchRunner.run
    monkeypatch.setattr(BatchRunner, "run", lambda s, f: sizes.append(len(f["x"])) or run(s, f))
    on([[n] for n in range(640)])
    assert sorted(sizes) == [1] * 6 + [64] * 10
    assert "one at a time" not in caplog.text


@pytest.mark.parametrize(
    ("subgraph", "content", "key", "expected"),
    [
        ("centred", [[n] for n in range(9)], "y", [0] * 9),
        ("mean", [[n] for n in range(9)], "mean", list(range(0, 18, 2))),
        ("words", ["a b", "c d e", "f", "g"], "words", [["a", "b"], list("cde"), ["f"], ["g"]]),
    ],
)
def test_a_model_whose_rows_affect_each_other_runs_them_alone(
    on, caplog, subgraph, content, key, expected
):
    assert on(content, subgraph=subgraph).outputs(key) == expected
    assert f"one at a time, because fetch '{key}'" in caplog.text


def test_beams_scalars_defaults_and_fixed_shapes_keep_their_meaning(on):
    assert on([[n] for n in range(4)], subgraph="beams").outputs("y") == [
        [2 * n] * 2 for n in range(4)
    ]
    scaled = [{"index": 0, "x": [0], **more} for more in [{}, {"scale": 2}, {"scale": 3}] * 4]
    assert on(scaled, subgraph="lookup").outputs("y") == [10, 20, 30] * 4
    assert on([[[1, 2], [3, 4]]], subgraph="whole").outputs("y") == [[[1, 3], [2, 4]]]
    assert on([[[1], [3]]], subgraph="centred", whole_feeds=True).outputs("y") == [[-2, 2]]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("in.xml", {}, "set --input_format"),
        ("in.csv", {}, "no header that names a column 'x'"),
        ("in.txt", {}, "needs one feed that takes a string"),
        ("in.jsonl", {"subgraph": "absent"}, "Valid subgraphs"),
        ("in.jsonl", {"fetch_keys": ["z"]}, "no fetch 'z'; use some of: rows, y"),
        ("in.jsonl", {"saved_model": "absent"}, "no saved_model.pb"),
    ],
)
def test_a_job_that_cannot_work_is_refused_and_leaves_nothing(on, tmp_path, name, options, message):
    with pytest.raises(BadInputError, match=message):
        on([[1]], name, **options)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_an_empty_input_replaces_earlier_results(on):
    assert on([[1], "bad"]).errors
    assert on([]).contents == [b"", b""]


def test_a_job_resumes_on_its_own_checkpoint_after_the_trainer_moved_on(mixed, tmp_path):
    path, expected = mixed
    run, stop, seen = support.make_run(tmp_path / "run"), threading.Event(), []
    with pytest.raises(StoppedError):
        predict(run, path, tmp_path / "out", progress=lambda _: stop.set(), stop=stop)
    assert not (tmp_path / "out.jsonl").exists()
    shutil.rmtree(run / "train")
    support.add_checkpoint(run, 5)
    with pytest.raises(BadInputError, match="differs in: fetches"):
        predict(run, path, tmp_path / "out", fetch_keys=["y"])
    with pytest.raises(BadInputError, match="no longer starts as it did"):
        predict(run, shutil.copy(path, tmp_path / "moved.jsonl"), tmp_path / "out")
    assert predict(run, path, tmp_path / "out", progress=seen.append).contents == expected
    assert seen == [2048, 3072, 4096, 5000]


def test_a_batch_that_never_ends_is_the_devices_fault_and_not_a_rows(on):
    with pytest.raises(DeviceLostError, match="did not answer in time"):
        on([1], subgraph="endless", stall_timeout=5)


@pytest.mark.slow
def test_a_job_that_lost_its_worker_resumes_on_another(run, mixed, tmp_path):
    path, expected = mixed
    with Worker() as worker, pytest.raises(DeviceLostError):
        options = {"tf_master": worker.target, "recovery_timeout": 1}
        predict(run, path, tmp_path / "out", progress=lambda _: worker.kill(), **options)
    with Worker() as worker:
        assert predict(run, path, tmp_path / "out", tf_master=worker.target).contents == expected


def test_large_records_make_short_chunks():
    large = [records.Record("f", n, "text", None, b"x" * 40) for n in range(7)]
    assert list(map(len, records.in_chunks(large, 100, most_bytes=100))) == [3, 3, 1]


def test_ten_times_the_rows_take_no_more_memory(run, tmp_path):
    def peak(count):
        path = write_rows(tmp_path / "in.jsonl", ([n] for n in range(count)))
        tracemalloc.start()
        try:
            predict(run, path, tmp_path / "out", batch_size=16)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    few = peak(1500)
    assert peak(15_000) < 1.3 * few


@pytest.mark.parametrize(
    "error",
    [tf.errors.InternalError, tf.errors.UnknownError, tf.errors.ResourceExhaustedError],
)
def test_a_failing_device_is_not_written_down_as_the_rows_fault(
    run, mixed, tmp_path, monkeypatch, error
):
    path, expected = mixed
    real, calls = SessionInstance.run, itertools.count()

    def breaks_down(self, *arguments):
        if next(calls) > 40:
            raise error(None, None, "the device has broken down")
        return real(self, *arguments)

    with monkeypatch.context() as patches, pytest.raises(DecoderError, match="broken down"):
        patches.setattr(SessionInstance, "run", breaks_down)
        predict(run, path, tmp_path / "out")
    assert predict(run, path, tmp_path / "out").contents == expected


def test_only_the_row_that_always_takes_too_much_memory_fails(on, monkeypatch):
    real, once = SessionInstance.run, [tf.errors.UnavailableError(None, None, "just now")]

    def limited(self, name, feeds, fetches):
        if (feeds["x"] == 5).any():
            raise tf.errors.ResourceExhaustedError(None, None, "OOM")
        if feeds["x"].tolist() == [[4]] and once:
            raise once.pop()
        return real(self, name, feeds, fetches)

    monkeypatch.setattr(SessionInstance, "run", limited)
    written = on([[n] for n in range(8)])
    assert written.outputs("y") == [0, 2, 4, 6, 8, 12, 14] and not once
    assert [(row["line"], "out of memory" in row["reason"]) for row in written.errors] == [
        (6, True)
    ]
