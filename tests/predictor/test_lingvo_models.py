"""Inference graphs as files, and exported on the fly from real training runs."""

import logging

import numpy as np
import pytest
import tensorflow.compat.v1 as tf1
from absl import flags
from google.protobuf import text_format
from lingvo.core import predictor as stock

from heartbeat.errors import BadInputError
from predictor import LoadInferenceGraph, ModelSpec, Predictor
from predictor.models.graphs import exports, inference_graphs
from tests import runs

IMAGE = np.random.default_rng(0).random((8, 8, 1), "f")


@pytest.fixture(scope="module")
def digits():
    return exports.export(ModelSpec("case_image.Digits"))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tpu-decoder" / "graphs-v1"


def logits(predictor):
    return predictor.Run("logits", normalized_image=IMAGE).tolist()


def test_every_source_of_one_model_agrees_with_lingvo(predictor_of, digits, tmp_path, cache):
    run = runs.trained("case_image.Digits")
    first, *_, last = map(str, runs.checkpoints(run))
    (tmp_path / "g.pbtxt").write_text(text_format.MessageToString(digits))
    (tmp_path / "g.pb").write_bytes(digits.SerializeToString())
    theirs = stock.Predictor(str(tmp_path / "g.pbtxt"), checkpoint=last, device_type="cpu")
    expected = logits(theirs)
    for source in (digits, tmp_path / "g.pb", str(tmp_path / "g.pbtxt")):
        assert logits(predictor_of(source, checkpoint=last)) == expected
    assert logits(predictor_of(ModelSpec("case_image.Digits"), checkpoint=run)) == expected
    assert logits(predictor_of(run)) == expected
    theirs.Load(first)
    assert logits(predictor_of(first)) == logits(theirs) != expected


def test_a_runs_own_graph_is_used_without_its_code(predictor_of, digits, tmp_path, cache):
    run = runs.new_run("case_image.Digits", tmp_path / "run", slice(-1, None))
    (run / "train" / "trainer_params.txt").write_text("model : 'gone.Model@/src/gone.py:1'\n")
    with pytest.raises(BadInputError, match=r"unknown model gone\.Model"):
        Predictor(run)
    (run / "inference_graphs").mkdir()
    (run / "inference_graphs" / "inference.pbtxt").write_text(text_format.MessageToString(digits))
    assert logits(predictor_of(run)) == logits(predictor_of(digits, checkpoint=run))


def test_exporting_leaves_lingvos_assertions_as_they_were(monkeypatch, digits):
    flag = flags.FLAGS["enable_asserts"]
    monkeypatch.setattr(flag, "value", True)
    monkeypatch.setattr(flag, "using_default_value", True)
    exports.export(ModelSpec("case_image.Digits"))
    assert flag.value


def test_a_task_without_inference_is_named():
    with pytest.raises(BadInputError, match=r"NoInferenceTask has no Inference\(\) method"):
        Predictor(ModelSpec("case_decode.NoInference"))


def test_ema_weights_are_used_or_else_warned_of(predictor_of, digits, caplog):
    run = runs.trained("case_image.DigitsEma")
    with caplog.at_level(logging.WARNING, "predictor"):
        averaged = predictor_of(run)
        assert "EMA weights" not in caplog.text
        raw = predictor_of(digits, checkpoint=run)
    assert "holds EMA weights" in caplog.text
    assert logits(averaged) != logits(raw)


def test_text_is_parsed_once_for_each_content(digits, tmp_path, cache, monkeypatch):
    parses, parse = [], text_format.Parse
    monkeypatch.setattr(text_format, "Parse", lambda *args: parses.append(1) or parse(*args))
    path = tmp_path / "g.pbtxt"
    path.write_text(text_format.MessageToString(digits))
    assert LoadInferenceGraph(path) == LoadInferenceGraph(path) == digits
    assert len(parses) == 1

    (entry,) = cache.iterdir()
    entry.write_bytes(entry.read_bytes().replace(b"probs", b"broke"))
    assert LoadInferenceGraph(path) == digits

    monkeypatch.setattr(inference_graphs, "_CACHE_ENTRIES", 1)
    path.write_text(path.read_text().replace('key: "probs"', 'key: "odds!"'))
    assert "odds!" in LoadInferenceGraph(path).subgraphs["default"].fetches
    assert len(parses) == 3 and len(list(cache.iterdir())) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_saved_on_windows_loads(layer, tmp_path, cache, encoding):
    path = tmp_path / "graph.txt"
    path.write_text(text_format.MessageToString(layer), encoding, newline="\r\n")
    assert LoadInferenceGraph(path) == layer


def test_what_is_not_a_model_is_refused_by_name(layer, tmp_path):
    broken = type(layer)(graph_def=layer.graph_def)
    broken.subgraphs["default"].fetches["y"] = "absent:0"
    contents = {
        "short.pb": (layer.SerializeToString()[:-9], "short.pb is not an InferenceGraph"),
        "graph_def.pb": (layer.graph_def.SerializeToString(), "is not an InferenceGraph"),
        "empty.pb": (b"", "No subgraphs"),
        "broken.pb": (broken.SerializeToString(), "'y' stands for 'absent:0'"),
    }
    for name, (content, message) in contents.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(BadInputError, match=message):
            Predictor(tmp_path / name)
    for source, message in [(tmp_path, "holds no model"), (7, "not int")]:
        with pytest.raises(BadInputError, match=message):
            Predictor(source)


def test_device_placement_is_cleared_on_request_without_changing_the_callers_proto(layer, steps):
    placed = type(layer).FromString(layer.SerializeToString())
    for node in placed.graph_def.node:
        node.device = "/job:trainer/device:GPU:7"
    options = {"checkpoint": steps[1], "device_type": "cpu", "session_config": tf1.ConfigProto()}
    with pytest.raises(tf1.errors.InvalidArgumentError, match="job:trainer"):
        Predictor(placed, **options)
    with Predictor(placed, clear_device_placement=True, **options) as ours:
        assert ours.Run("total", x=[[1, 1, 1, 1]]) == 20
    assert placed.graph_def.node[0].device
