"""Classify, Regress and MultiInference, on both protocols."""

import pytest
import tensorflow as tf
from grpc import StatusCode
from tensorflow_serving.apis import (
    classification_pb2,
    inference_pb2,
    input_pb2,
    prediction_log_pb2,
    regression_pb2,
)

from tests.processes import PATIENCE
from tests.runner.serve.exports import export
from tests.runner.serve.servers import MODEL, serving

CLASSIFY, REGRESS = "tensorflow/serving/classify", "tensorflow/serving/regress"
ONE = [{"x": 2.0}]


@pytest.fixture(scope="module")
def server(rich_base):
    with serving(f"--model_base_path={rich_base}", "--max_request_bytes=100000") as client:
        yield client


def post(server, method, signature, examples, **more):
    body = {"signature_name": signature, "examples": examples, **more}
    return server.post(body, f"{MODEL}:{method}")[:2]


def given(*xs, count=None):
    message = input_pb2.Input()
    listed = message.example_list if count is None else message.example_list_with_context
    for x in xs:
        listed.examples.add().features.feature["x"].float_list.value.append(x)
    if count is not None:
        listed.context.features.feature["count"].int64_list.value.append(count)
    return message


def spec(signature, name="default"):
    return {"name": name, "signature_name": signature}


@pytest.mark.parametrize(
    "method, signature, examples, more, results",
    [
        ("regress", "value", [{"x": 2.0}, {"x": [0.5]}], {}, [6, 1.5]),
        ("regress", "flat_value", ONE, {}, [6]),
        ("regress", "as_predict", ONE, {}, [6]),
        ("regress", "value", [{"x": 1.0, "count": True, "unused": []}], {}, [4]),
        ("regress", "value", [{"x": 1.0}, {"x": 2.0}], {"context": {"count": 10}}, [13, 16]),
        ("regress", "value", [{}], {"context": {"x": 1.0}}, [3]),
        ("regress", "value", [{"x": float("inf")}], {}, [float("inf")]),
        ("classify", "both", [{"x": 0.1, "name": "é"}], {}, [[["é", 0.3], ["other", -0.3]]]),
        ("classify", "scores", ONE * 2, {}, [[["", 6], ["", -6]]] * 2),
        (
            "classify",
            "classes",
            [{"x": 1.0, "name": {"b64": "YQ=="}}],
            {},
            [[["a", 0], ["other", 0]]],
        ),
    ],
)
def test_rest_gives_a_result_for_each_example(server, method, signature, examples, more, results):
    assert post(server, method, signature, examples, **more) == (200, {"results": results})


@pytest.mark.parametrize(
    "method, signature, examples, message",
    [
        ("regress", "value", [], "has no examples"),
        ("regress", "value", {"x": 1.0}, "a list of objects"),
        ("regress", "value", None, "a list of objects"),
        ("regress", "value", [1.0], "example 0 must be an object"),
        ("regress", "value", [{"x": [1, 2.5]}], "several kinds"),
        ("regress", "value", [{"x": ["a", 1]}], "several kinds"),
        ("regress", "value", [{"x": None}], "null or a nested list"),
        ("regress", "value", [{"x": [[1.0]]}], "null or a nested list"),
        ("regress", "value", [{"x": {"y": 1}}], "an object other than"),
        ("regress", "value", [{"x": 1e39}], "beyond the range of float32"),
        ("regress", "value", [{"count": 2**63}], "beyond the range of int64"),
        ("regress", "value", [{"x": 1}], "Data types don't match"),
        ("regress", "value", [{"z": 1.0}], "is required but could not be found"),
        ("regress", "none", ONE, "unknown signature 'none'"),
        ("regress", "", ONE, "one feed, 'inputs', of serialized tf.Examples"),
        ("regress", "both", ONE, "no outputs but 'outputs'"),
        ("regress", "two_values", ONE, "float32 of shape [1] or [1, 1]"),
        ("regress", "double_value", ONE, "but it is float64"),
        ("classify", "value", ONE, "no outputs but 'classes', 'scores'"),
        ("classify", "flat_scores", ONE, "of shape [1, classes]"),
        ("classify", "uneven", ONE, "differ in shape"),
    ],
)
def test_rest_says_what_is_wrong(server, method, signature, examples, message):
    status, reply = post(server, method, signature, examples)
    assert status == 400 and message in reply["error"]


def test_a_context_counts_once_for_each_example(server):
    status, reply = post(server, "regress", "value", ONE * 200, context={"name": "a" * 1000})
    assert status == 400 and "--max_request_bytes" in reply["error"]


def test_grpc_classifies_and_regresses_and_names_the_version(server):
    asked = regression_pb2.RegressionRequest(model_spec=spec("value"), input=given(1, 2, count=10))
    reply = server.stub.Regress(asked, PATIENCE)
    assert [each.value for each in reply.result.regressions] == [13, 16]
    assert (reply.model_spec.version.value, reply.model_spec.signature_name) == (3, "value")
    asked = classification_pb2.ClassificationRequest(model_spec=spec("both"), input=given(2))
    (classes,) = server.stub.Classify(asked, PATIENCE).result.classifications
    assert [(each.label, each.score) for each in classes.classes] == [("plain", 6), ("other", -6)]


@pytest.mark.parametrize(
    "model_spec, examples, code",
    [
        (spec("none"), given(1), StatusCode.INVALID_ARGUMENT),
        (spec("value"), given(), StatusCode.INVALID_ARGUMENT),
        (spec("value"), given(count=1), StatusCode.INVALID_ARGUMENT),
        (spec("value", ""), given(1), StatusCode.INVALID_ARGUMENT),
        (spec("value", "other"), given(1), StatusCode.NOT_FOUND),
        ({**spec("value"), "version": {"value": 9}}, given(1), StatusCode.NOT_FOUND),
    ],
)
def test_grpc_refuses_with_tensorflow_servings_codes(server, model_spec, examples, code):
    asked = regression_pb2.RegressionRequest(model_spec=model_spec, input=examples)
    assert server.stub.Regress.future(asked, PATIENCE).code() == code


def multi(server, *tasks):
    listed = [{"model_spec": model_spec, "method_name": method} for model_spec, method in tasks]
    asked = inference_pb2.MultiInferenceRequest(tasks=listed, input=given(2))
    return server.stub.MultiInference.future(asked, PATIENCE)


def test_multi_inference_answers_its_tasks_in_order(server):
    first, second = (
        multi(server, (spec("scores"), CLASSIFY), (spec("value"), REGRESS)).result().results
    )
    assert first.classification_result.classifications[0].classes[1].score == -6
    assert second.regression_result.regressions[0].value == 6
    assert [each.model_spec.signature_name for each in (first, second)] == ["scores", "value"]
    assert second.model_spec.version.value == 3


@pytest.mark.parametrize(
    "tasks, code",
    [
        ([], StatusCode.INVALID_ARGUMENT),
        ([(spec("value"), REGRESS)] * 2, StatusCode.INVALID_ARGUMENT),
        ([(spec("value"), REGRESS), (spec("both", "b"), CLASSIFY)], StatusCode.INVALID_ARGUMENT),
        ([(spec("none"), REGRESS)], StatusCode.INVALID_ARGUMENT),
        ([(spec("value"), "tensorflow/serving/predict")], StatusCode.UNIMPLEMENTED),
    ],
)
def test_multi_inference_refuses_bad_tasks(server, tasks, code):
    assert multi(server, *tasks).code() == code


def test_a_signatures_method_counts_only_when_asked(rich_base):
    with serving(
        f"--model_base_path={rich_base}", "--enable_signature_method_name_check"
    ) as server:
        assert post(server, "regress", "value", ONE) == (200, {"results": [6]})
        assert "not regress" in post(server, "regress", "as_predict", ONE)[1]["error"]
        assert server.post({"instances": [1.0]})[0] == 200


def test_warm_up_records_of_these_methods_are_run(tmp_path):
    (extra := export(tmp_path / "base", 1, rich=True) / "assets.extra").mkdir()
    record = prediction_log_pb2.PredictionLog()
    record.regress_log.request.model_spec.signature_name = "value"
    record.regress_log.request.input.CopyFrom(given(float("nan")))
    with tf.io.TFRecordWriter(str(extra / "tf_serving_warmup_requests")) as writer:
        writer.write(record.SerializeToString())
    with serving(f"--model_base_path={tmp_path}/base", ready=False) as server:
        assert "gave NaN in output 'outputs' of a warm-up of 'value'" in server.rejection(1)
